"""Tensors that a loop's variables carry from one iteration to the next.

At the top of the body such a variable is a choice: the tensor from before the loop, or whatever
the previous iteration left. It is carried in one of two ways.

- By copy, which is the first guess. The variable has memory of its own, and each iteration ends by
  assigning to it. That is right as long as the loop writes none of these tensors in place.
- By reference. Only a selector is carried, among the tensors from before the loop and one spare
  for each variable. A tensor that an iteration has made moves into a spare when it ends.

Which way is right, and which tensors a variable can be, is known only at the end of the body. If
the guess was wrong, the front end traces the body again with a `Plan`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pypto._locks import cached_property
from pypto.ir import scalar
from pypto.ir.builder import Block
from pypto.ir.expr import Expr, expr
from pypto.language import cells, choices, trace
from pypto.language.cells import Cell, Joined, Kind
from pypto.language.choices import Choice, Source, number
from pypto.language.memory import Register
from pypto.language.tensor import Tensor
from pypto.language.trace import Point
from pypto.language.writes import clock


class Plan(NamedTuple):
    """What a variable that is carried by reference may be given, besides its first tensor."""

    varies: bool = False
    older: Sequence[Tensor] = ()  # from before the loop
    takes_new: bool = False  # whether it may be a tensor that an iteration has made


class BackEdge(NamedTuple):
    """The end of a body. All variables are read at one point, and then assigned at the next."""

    reads: Point
    writes: Point
    counter: Expr
    trips: Expr


class Carries:
    """The tensors that one tracing of a loop's body carries."""

    def __init__(self, before: Point, top: Point, plans: Mapping[Hashable, Plan]) -> None:
        self.before, self.top, self.plans, self.time = before, top, plans, clock()
        self.back_edge: BackEdge | None = None
        self.all: dict[Hashable, Carry] = {}
        self.selected: list[Carry] = []  # in the order in which their selectors are assigned

    @property
    def body(self) -> Block:
        return self.top.block

    def begin(self, key: Hashable, name: str, entry: Source, *, is_vacant: bool) -> Carry:
        """A vacant variable has no tensor before the loop: `entry` is only a stand-in."""
        self.all[key] = carry = Carry(self, name, entry, self.plans.get(key), is_vacant=is_vacant)
        return carry

    def revised_plans(self) -> dict[Hashable, Plan]:
        """The plans that the next tracing needs, or none if this one is right."""
        wrong = {carry for carry in self.all.values() if not carry.is_right}
        pending = [carry for carry in wrong if carry.needs.varies]
        pending += [carry for carry in self.all.values() if carry.plan and carry.plan.varies]
        # Variables that may hold the same tensor must agree that it is not a copy.
        while pending:
            shared = pending.pop().shared
            for other in self.all.values():
                if other.is_copied and other not in wrong and not shared.isdisjoint(other.shared):
                    wrong.add(other)
                    pending.append(other)
        return {key: carry.needs for key, carry in self.all.items() if carry in wrong}

    def close(self, back_edge: BackEdge) -> None:
        """Emits the back edge.

        A variable may be left with the spare of one that comes before it here. So they go in the
        order in which they began, as the body has expected no later one's spare among its options.
        """
        self.back_edge = back_edge
        for carry in self.all.values():
            carry.commit()

    def is_older(self, tensor: Tensor) -> bool:
        if storage := tensor._handle.storage:
            return not (storage.home and self.body.encloses(storage.home.block))
        return not tensor._handle.made_in(self.body)

    def is_spare(self, tensor: Tensor) -> bool:
        """Whether it was made for a variable. No plan may name it, as each tracing has its own."""
        return any(number(x) == number(tensor) for carry in self.all.values() for x in carry.own)


@contextmanager
def connecting() -> Iterator[list[Carry]]:
    """Gives a list for the variables that are first read after their loops have ended.

    Each may lead to others, whose options are not known until all are connected. So their back
    edges are emitted when the outermost of these blocks ends.
    """
    now = trace.current()
    if now.unclosed is not None:
        yield now.unclosed
        return
    now.unclosed = carries = list[Carry]()
    try:
        yield carries
    finally:
        now.unclosed = None
    for carry in carries:
        carry.selector()  # This makes its spare an option of the others.
    for carry in carries:
        carry.commit()


class _Top(Choice):
    """What a carried variable holds at the top of an iteration."""

    def __init__(self, carry: Carry, kind: Kind) -> None:
        super().__init__(kind, carry.loop.before, [carry.entry])
        self.carry = carry

    @property
    def is_costly(self) -> bool:
        return False  # the back edge has made the copy already

    def selector(self) -> Expr:
        return self.carry.selector()

    def options(self) -> list[Tensor]:
        return self.carry.options()

    def assume_private(self) -> bool:
        return self.carry.assume_private()


class Carry:
    """One variable. `tensor` is its value at the top of an iteration."""

    def __init__(
        self, loop: Carries, name: str, entry: Source, plan: Plan | None, *, is_vacant: bool
    ) -> None:
        self.loop, self.entry, self.plan, self.tensor = loop, entry, plan, entry.tensor
        self.kind = kind = entry.handle.type
        self.variable: Cell | None = None  # the memory of one that is carried by copy
        self._trace, self._final, self._is_vacant = trace.current(), entry, is_vacant
        self._register: Register | None = None
        self._top: _Top | None = None
        # The selector at the top of an iteration, at its end, and at the top of the next.
        self._chosen = self._left = self._next = expr(0)
        self._is_late = loop.back_edge is not None  # no iteration reads it, so any plan will do
        self._is_refuted = self._was_private = False
        can_copy = kind.is_static and kind.shape and choices.is_unchanged(entry.tensor, entry.time)
        if self._is_late or (plan.varies if plan else can_copy):
            kind = self._varying_kind() if plan else kind
            self._top = _Top(self, kind)
            self.tensor = choices.holding(kind, self._top, name)
        if self._top and not (plan or self._is_late):
            self.variable = self._top.copy = Joined(
                self._trace, kind, loop.before, [(loop.before, *_value(entry, kind))]
            )
            self.variable.name = name
            self.variable.slot(kind)
            self._top.watch(entry.tensor)

    @property
    def is_copied(self) -> bool:
        return self.variable is not None

    def fits(self, final: Source) -> bool:
        """Whether the next iteration could read `final` with the type that this one has read."""
        kind, storage = final.handle.type, final.handle.storage
        if kind.conflict:
            return False
        if storage and storage is self.entry.handle.storage:
            return True
        if self.kind.is_static:
            return _is_like(kind, self.kind)
        # A tensor from before the loop keeps its own size, but the spare has that of the entry.
        given = self._leaves(final.tensor)
        return kind.resembles(self.kind) and all(
            x._handle.type.matches(self.kind) or (self.loop.is_older(x) and not self._is_late)
            for x in given
        )

    def connect(self, final: Source | None) -> None:
        """Notes what the body leaves for the next iteration. None is the same tensor again."""
        self._final = final or Source.of(self.loop.top, self.tensor)
        if self._top:
            self._top.sources.append(self._final)

    # Judging the guess

    @cached_property
    def _assigned(self) -> list[Tensor]:
        """What the body may assign: tensors from before the loop, new ones, and other tops."""
        return self._leaves(self._final.tensor)

    def _leaves(self, tensor: Tensor) -> list[Tensor]:
        return choices.leaves([tensor], lambda choice: self.loop.body.encloses(choice.home.block))

    @cached_property
    def _reached(self) -> list[Tensor]:
        """The same, along with all that reaches the variable by way of the loop's others."""
        found, pending = {self.tensor.id: self.tensor}, [self]
        while pending:
            for tensor in pending.pop()._assigned:
                if tensor.id not in found and (other := self._carry_of(tensor)):
                    found[other.entry.tensor.id] = other.entry.tensor
                    pending.append(other)
                found[tensor.id] = tensor
        return list(found.values())

    def _carry_of(self, tensor: Tensor) -> Carry | None:
        cell = tensor._handle.cell
        return cell.carry if isinstance(cell, _Top) and cell.carry.loop is self.loop else None

    @cached_property
    def shared(self) -> set[int]:
        return {tensor.id for tensor in self._reached}

    @cached_property
    def needs(self) -> Plan:
        loop, entry = self.loop, self.entry.tensor
        if all(x is self.tensor or number(x) == number(entry) for x in self._assigned):
            return Plan()
        given = [x for x in self._reached if x is not self.tensor and not self._carry_of(x)]
        is_new = [not loop.is_older(x) or loop.is_spare(x) for x in given]
        older = [x for x, new in zip(given, is_new) if not new]
        known = self.plan or Plan()
        return Plan(True, [*known.older, *older], known.takes_new or any(is_new))

    def assume_private(self) -> bool:
        is_private = self._is_guessing and choices.is_private(self.entry.tensor)
        self._was_private |= is_private
        return is_private

    @property
    def is_right(self) -> bool:
        needs, plan = self.needs, self.plan or Plan()
        if self._top and self.is_copied:
            kept = any(self.loop.is_older(x) for x in self._assigned)
            if self._is_refuted or not self._top.copy or (kept and choices.is_large(self.kind)):
                return False
            given = (x for x in self._reached if not self._carry_of(x))
            if self._was_private and not all(map(choices.is_private, given)):
                return False
            older = filter(self.loop.is_older, self._reached)
            return all(choices.is_unchanged(x, self.loop.time) for x in older)
        known = {number(x) for x in (self.entry.tensor, *plan.older)}
        return (
            needs.varies <= plan.varies
            and needs.takes_new <= plan.takes_new
            and known.issuperset(map(number, needs.older))
        )

    def commit(self) -> None:
        """Emits the back edge."""
        now, loop, edge = self._trace, self.loop, self.loop.back_edge
        if not (self._top and edge):
            return
        if self.variable is None:
            self._assign_selector(edge)
            return
        if self._final.tensor is not self.tensor:
            with now.at(edge.reads):
                value = cells.read_as(*_value(self._final, self.kind), self.kind)
            with now.at(edge.writes):
                self.variable.slot(self.kind).assign(value)
        # The variable now moves on, but the tensor may be read after the loop.
        sources = [(loop.before, None, self.kind), (loop.top, self.variable, self.kind)]
        self._top.copy = Joined(now, self.kind, loop.before, sources)
        for tensor in filter(loop.is_older, self._reached):
            if tensor is not self.tensor:
                self._top.watch(tensor)

    # References

    @cached_property
    def spare(self) -> Tensor:
        """Stands for any tensor that an earlier iteration has made."""
        now, loop, kind = self._trace, self.loop, self.kind
        if self.variable is None:
            spare = self.entry.tensor if self._is_vacant else Source.blank(loop.before, kind).tensor
            spare._handle.cell.slot(kind)
            return spare
        sources = [(loop.before, None, kind), (loop.top, self.variable, kind)]
        spare = choices.holding(kind, Joined(now, kind, loop.before, sources))
        assert self._top
        self._top.watch(spare)
        return spare

    @property
    def own(self) -> list[Tensor]:
        """The tensors before the loop that exist only for the sake of this variable."""
        stand_in = [self.entry.tensor] if self._is_vacant else []
        return [*stand_in, self.spare] if "spare" in vars(self) else stand_in

    @property
    def _is_guessing(self) -> bool:
        return self.is_copied and self.loop.back_edge is None

    def selector(self) -> Expr:
        now, loop = self._trace, self.loop
        if self._is_guessing:
            self._is_refuted = True  # so the answer does not matter
            return choices.selector(self.entry.tensor)
        if self._register is None:
            self._register = Register(now, "choice", loop.before, 0)
            with now.at(loop.top):
                self._chosen = self._register.get()
            first = choices.selector(self.entry.tensor)  # an outer back edge may come round to it
            with now.at(loop.before):
                self._register.set(now.visible(first))
            if self.is_copied and loop.back_edge:
                self._assign_selector(loop.back_edge)
        return self._chosen

    def options(self) -> list[Tensor]:
        self.selector()
        plan = Plan() if self._is_guessing else self.plan or self.needs
        found = [x for given in (self.entry.tensor, *plan.older) for x in choices.options(given)]
        if plan.takes_new:
            found += [carry.spare for carry in self._sharers()]
        return choices.distinct(found)

    def _sharers(self) -> list[Carry]:
        """The variables whose spare this one may hold. That includes itself."""
        others = (x for x in self.loop.all.values() if x is not self and x._takes_new)
        return [self, *(x for x in others if _is_like(x.kind, self.kind))]

    @property
    def _takes_new(self) -> bool:
        if self.plan:
            return self.plan.takes_new
        return self._register is not None and self.needs.takes_new

    def _varying_kind(self) -> Kind:
        """The type at the top. The options may differ in the size of a dynamic axis."""
        shape = self.kind.shape
        for option in () if self.kind.is_static else self.options():
            is_chosen = scalar.equal(self.selector(), number(option))
            sizes = zip(option._handle.type.shape, shape)
            shape = tuple(scalar.select(is_chosen, own, size) for own, size in sizes)
        return dataclasses.replace(self.kind, shape=shape)

    def _assign_selector(self, edge: BackEdge) -> None:
        now, loop, final = self._trace, self.loop, self._final.tensor
        self.selector()
        left, found = choices.selector(final), choices.options(final)
        new = [x for x in found if not loop.is_older(x) or loop.is_spare(x)]
        with now.at(edge.reads):
            self._left = self._next = left = now.visible(left)
        if new:
            older = {*map(number, found)} - {*map(number, new)}
            is_new = scalar.logical_and(*(scalar.not_equal(left, x) for x in sorted(older)))
            home = expr(number(self.spare))
            for other in reversed([x for x in self._sharers() if x in loop.selected]):
                # Two variables that hold one tensor must go on doing so.
                home = scalar.select(scalar.equal(left, other._left), other._next, home)
            self._next = scalar.select(is_new, home, left)
        loop.selected.append(self)
        assert self._register
        with now.at(edge.writes):
            self._register.set(self._next)
        for option in () if self.is_copied else new:
            if number(option) != number(self.spare):
                self._move_to_spare(option, left, edge)

    def _move_to_spare(self, option: Tensor, left: Expr, edge: BackEdge) -> None:
        """The last iteration moves nothing, since the code after the loop has the tensor itself."""
        now, kind, spare = self._trace, self.kind, self.spare._handle
        moves = scalar.logical_and(
            scalar.less(edge.counter + 1, edge.trips),
            scalar.equal(left, number(option)),
            scalar.equal(self._next, number(self.spare)),
        )
        cell, own = option._handle.cell, option._handle.type
        if own.conflict or not _is_like(own, kind):
            own = kind  # it has been given another type after the loop
        if cell.home.block is not self.loop.body and not self.loop.is_older(option):
            choices.declare(option._handle, self.loop.body)
        if self.loop.is_spare(option):  # which another variable may be about to overwrite
            staged = Cell(now, own, self.loop.before)
            with now.at(edge.reads), now.when(moves):
                staged.slot(own).assign(cells.read(cell, own))
            cell = staged
        with now.at(edge.writes), now.when(moves):
            spare.cell.slot(kind).assign(cells.read_as(cell, own, kind))


def _is_like(a: Kind, b: Kind) -> bool:
    return a.matches(b) or a.reshapes_to(b)


def _value(source: Source, kind: Kind) -> tuple[Cell | None, Kind]:
    """The cell to read and its type, where no cell stands for an unwritten tensor."""
    handle = source.handle
    is_unwritten = handle.cell.is_blank and not handle.type.matches(kind)
    return None if is_unwritten else handle.cell, handle.type
