"""Control flow in the jit form, where each loop body and each side of a branch is traced once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from pypto.error import FeError
from pypto.frontend import source
from pypto.frontend.callees import Callees
from pypto.frontend.carrying import Carried, Leftover
from pypto.frontend.indirect import Changes, Watch
from pypto.frontend.names import UNBOUND, Merged, Side, alike, is_integer
from pypto.frontend.numbers import ConcreteInt
from pypto.frontend.paths import Explorer, user_frame
from pypto.frontend.picks import Pick, is_candidate
from pypto.frontend.targets import Targets, Variables, get, put
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block, user_position
from pypto.ir.expr import ONE, Expr
from pypto.ir.prover import at_most
from pypto.language.control import Index, Loop
from pypto.language.handle import Retypings
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor


class Replay(FeError):
    """A kernel of the older dialect does what only that dialect's own rules give a meaning."""


class Structured(Explorer):
    refuses_foreign_results = True

    def __init__(self, callees: Callees, *, new_ir: bool, replays: bool) -> None:
        super().__init__()
        self.callees, self.new_ir, self.scales_factors = callees, new_ir, new_ir
        self.replays = replays  # follows the recording form's rules, with `cond` implied
        self.kernel: CodeType | None = None
        self.shared: Variables = {}  # those that any call may assign, through `nonlocal`
        self.changes = Changes()
        self.iterating: list[Targets] = []  # for each `for` that is asking for its next item

    def passes(self, loop: Loop) -> Iterator[None]:
        if self.replays:
            return super().passes(loop)
        if not self.iterating:
            return self._unrewritten(loop)
        variables = dict(self.shared)
        for targets in self.iterating:
            variables |= self.changes.variables(targets)
        if loop.count is ONE:
            return self._inlined(loop, variables)
        watches = [Watch(self.changes, targets) for targets in self.iterating]
        return self._carrying(loop, variables, self.iterating[-1].others, watches)

    def branch(self, condition: Expr, assigned: Targets | Variables) -> Branch:
        return Branch(self, condition, assigned)

    def _inlined(self, loop: Loop, variables: Variables) -> Iterator[None]:
        """A loop of one trip is only a scope. Its counter, which nothing defines, reads as 0."""
        block = self.open(self.block)
        yield from self._body(loop, variables)
        self.close(block)

    def _body(self, loop: Loop, variables: Variables) -> Iterator[None]:
        leftovers = []
        for name, cell in variables.values() if loop.is_sequel else ():
            inner = Side.of(self.here(), value := get(cell))
            if not inner.is_vacant:
                is_ours = isinstance(value, Carried) and value.body is loop.body
                put(cell, leftover := Leftover(name, value.entry if is_ours else inner, inner))
                leftovers.append((cell, leftover, value))
        yield
        for cell, leftover, value in leftovers:
            if get(cell) is leftover:
                put(cell, value)

    def _carrying(
        self, loop: Loop, variables: Variables, others: Sequence[str], watches: list[Watch]
    ) -> Iterator[None]:
        before, retypings = self.mark(), Retypings(self)
        loop.open()
        names = []
        for name, cell in variables.values():
            original = get(cell)
            carried = Carried(name, Side.of(before, original), self.here(), loop.body)
            names.append((cell, original, carried))
            if loop.body.repeats:
                put(cell, carried)
        yield from self._body(loop, variables)
        is_probed = self.changes.is_probing and loop.body.repeats
        if is_probed and (suspects := [x for watch in watches for x in watch.suspects(loop.body)]):
            for cell, _, carried in names:
                put(cell, carried)
            retypings.end_side(self.here())  # a type given in the last trip does not reach another
            yield
            for suspect in suspects:
                suspect.check()
        for watch in watches:
            watch.end_loop(loop.body, variables, may_skip=not at_most(1, loop.count))
        end = loop.close()
        finals = [Side.of(end, get(cell)) for cell, _, _ in names]
        for (_, _, carried), final in zip(names, finals):
            carried.finish(final)
        for _, _, carried in names:
            carried.connect()
        retypings.end_side(end)
        retypings.join(loop.body)
        for _, _, carried in names:
            if carried.is_carried and not self.new_ir:
                raise Replay(f"the variable '{carried.name}' is carried round this loop")
            if carried.borrowed:
                _refuse_aliases(carried.name, carried.borrowed.tensor, others)
                carried.borrowed.give_back()
        for (cell, original, carried), final in zip(names, finals):
            is_skipped = at_most(loop.count, 0) and not carried.is_vacant
            if carried.is_kept(final.value) or final.value is original or is_skipped:
                put(cell, original)
            elif carried.variable:
                put(cell, Tensor._holding(carried.variable.twin(), carried.name))
            elif at_most(1, loop.count):
                put(cell, ConcreteInt(final.value) if type(final.value) is int else final.value)
            else:
                put(cell, Merged(carried.name, [carried.entry, final], self.here(), reshape=True))

    def _unrewritten(self, loop: Loop) -> Iterator[None]:
        """Follows the recording form's rules, and refuses what those would get wrong."""
        frame = user_frame()
        if source.is_rewritten(frame.f_code):
            text = "a pypto.loop must be run by a `for` statement: its body is traced only once"
            raise FeError(SyntaxError(f"{text}\nhelp: to build a list, loop over `range`"))
        before = dict(frame.f_locals)
        for _ in super().passes(loop):
            yield
            if loop.body.repeats:
                self._check_not_carried(frame, before, loop.body)

    def _check_not_carried(self, frame: FrameType, before: dict[str, Any], body: Block) -> None:
        for name, new in frame.f_locals.items():
            old = before.get(name, new)
            if alike(old, new) or isinstance(new, Index):
                continue
            if isinstance(old, Tensor):
                is_read = body.encloses(old._handle.cell.last_reader)
            elif isinstance(old, SymbolicScalar):
                homes = (self.builder.home.get(sym, body) for sym in old._expr.syms)
                is_read = all(home.encloses(body) for home in homes)
            else:
                is_read = is_integer(old) or isinstance(old, float)
            if is_read:
                where = f"{frame.f_code.co_name}, whose source is not available to the compiler"
                text = f"the variable '{name}' cannot be carried round this loop in {where}"
                advice = "define it in a file and call it directly, or use `[:] =` on a tensor"
                raise FeError(RuntimeError(f"{text}\nhelp: {advice}"))


def _refuse_aliases(name: str, tensor: Tensor, others: Sequence[str]) -> None:
    """While a tensor's memory carries a name, the loop cannot see the tensor itself."""
    values = user_frame().f_locals
    for other in others:
        if getattr(value := values.get(other), "result", value) is tensor:
            text = f"this loop changes '{name}' both in place and by assignment, and uses '{other}'"
            advice = f"write `{name}[:] = ...` throughout, or begin with a clone"
            raise FeError(ValueError(f"{text}, which began as the same tensor\nhelp: {advice}"))


class Branch:
    """An `if` on a run-time value. Rewritten code calls the three methods in turn."""

    def __init__(self, form: Structured, condition: Expr, assigned: Targets | Variables) -> None:
        self._form, self._position = form, user_position()
        self._targets = targets = assigned if isinstance(assigned, Targets) else None
        self._condition = scalar.truth(form.visible(condition))
        self._variables = form.shared | (
            assigned if isinstance(assigned, dict) else self._assigned()
        )
        self._watch = targets and Watch(form.changes, targets)
        self._before = {key: get(cell) for key, (_, cell) in self._variables.items()}
        self._blocks = Block(form.block), Block(form.block)
        self._retypings = Retypings(form)
        self._left: list[dict[Hashable, tuple[Any, Side]]] = []
        form.note(self._condition, self._blocks[0])
        form.note(1 - self._condition, self._blocks[1])

    def then(self) -> bool:
        self._form.open(self._blocks[0])
        return True

    def otherwise(self) -> bool:
        self._close(self._blocks[0])
        for key, old in self._before.items():
            _, cell = self._variables[key]
            if isinstance(old, Carried) and get(cell) is not old:
                old.hint = get(cell)
            # In a loop of one trip the dead side may read what the live one sets for it.
            if old is not UNBOUND or self._condition.terms:
                put(cell, old)
        self._form.open(self._blocks[1])
        return True

    def end(self) -> None:
        form, (then, otherwise) = self._form, self._blocks
        self._close(otherwise)
        form.builder.emit(
            ir.If(self._condition, then.nodes, otherwise.nodes, position=self._position)
        )
        self._retypings.join()
        for key, (a, first) in self._left[0].items():
            (name, cell), (b, second) = self._variables[key], self._left[1][key]
            if a is b:
                put(cell, a)
            elif is_candidate(first) and is_candidate(second):
                put(cell, Pick(name, [first, second], form.here(), self._condition))
            else:
                put(cell, Merged(name, [first, second], form.here()))
        if self._watch:
            self._watch.end_branch()

    def _assigned(self) -> Variables:
        return self._form.changes.variables(self._targets) if self._targets else {}

    def _close(self, block: Block) -> None:
        end = self._form.close(block)
        self._variables |= self._assigned()  # with the items that have just got a tensor
        if self._watch and self._left:
            self._watch.end_otherwise(self._blocks, self._variables, not self._condition.terms)
        elif self._watch:
            self._watch.end_then(self._variables)
        values = {key: get(cell) for key, (_, cell) in self._variables.items()}
        self._left.append({key: (value, Side.of(end, value)) for key, value in values.items()})
        self._retypings.end_side(end)
