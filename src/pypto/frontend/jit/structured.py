"""The trace of a kernel in the jit form, whose control flow is that of the rewritten Python."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from pypto.error import FeError
from pypto.frontend.jit.flow import given
from pypto.frontend.jit.flow.branches import Branch, Decided
from pypto.frontend.jit.flow.integers import PythonIntegers
from pypto.frontend.jit.flow.loops import TracedLoop
from pypto.frontend.jit.flow.phis import alike, is_integer
from pypto.frontend.jit.flow.places import Key, Local, Place
from pypto.frontend.jit.flow.state import State
from pypto.frontend.jit.guards.reads import Reads
from pypto.frontend.jit.rewriting import source
from pypto.frontend.recording.paths import Explorer, user_frame
from pypto.ir.builder import Block
from pypto.ir.expr import Expr, Sym
from pypto.ir.tile import Position
from pypto.language import floats, trace
from pypto.language.control import Index, Loop
from pypto.language.handle import Handle
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor, wrapped_axes


class Driver(NamedTuple):
    """A `for` statement that is asking its iterator for the next item."""

    is_loop: bool  # whether the iterator is that of a `pypto.loop` itself
    is_statement: bool  # whether it is a `for` statement, and no comprehension
    names: Sequence[Local]  # that the statement assigns
    iterator: Iterator[Any]
    frame: FrameType

    @property
    def generator_frame(self) -> FrameType | None:
        return getattr(self.iterator, "gi_frame", None)


class LoopTracer(Protocol):
    def __init__(
        self, form: Structured, loop: Loop, names: Sequence[Local], frames: Sequence[FrameType]
    ) -> None: ...

    def passes(self) -> Iterator[None]: ...


class Structured(Explorer):
    """The trace to which the hooks report. `state` follows assignments, and `reads` the guards."""

    scales_factors = takes_whole_tensors = True
    is_quiet = False  # whether the kernel's prints and breakpoints are skipped
    has_paths = False  # whether it has met what replaying would treat otherwise, such as a branch
    return_line = 0  # of the statement by which the kernel has returned
    # A dialect may set these.
    replayed_loop: type[LoopTracer] | None = None  # runs a body again for each path through it
    on_carry: Callable[[str, Position | None], None] | None = None  # gets a variable and its loop
    supplied: Mapping[str, Callable[..., Any]] = {}  # what the text of a translated kernel calls

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = reads
        self.state, self.integers = State(), PythonIntegers(self)
        self.kernel: CodeType | None = None
        self.sources: dict[object, source.Source] = {}  # the texts to take for some functions
        self.adapted: dict[object, Any] = {}  # the rewritten form of each function that was called
        self.sourceless: list[CodeType] = []  # the user's functions that ran as they are
        # Each driver but the first runs in the generator of the one before.
        self.drivers: list[Driver] = []
        self.loops: list[TracedLoop] = []  # that are open
        self.carried_places: dict[Position | None, dict[Key, Place]] = {}  # for each open nest
        self.rebound: dict[str, tuple[Tensor, Position | None]] = {}  # parameters, never read again
        self.tests_for_none = False  # whether the operand of an `is None` is being evaluated

    def enter(self) -> Callable[[], None]:
        leave_trace, token = super().enter(), floats.watcher.set(self.reads.numbers)

        def leave() -> None:
            floats.watcher.reset(token)
            leave_trace()

        return leave

    def adopt(self, handle: Handle) -> bool:
        if handle.wraps_data:
            text = "the kernel cannot reach the data of this result of from_torch"
            raise FeError(TypeError(f"{text}\nhelp: pass it as an argument, in its own position"))
        return handle.is_result

    def _unbound(self, sym: Sym) -> Expr:
        if sym in wrapped_axes:
            text = f"{sym.name} is an axis of a result of from_torch, which has no size in a kernel"
            raise FeError(ValueError(f"{text}\nhelp: use the shape of the kernel's own parameter"))
        return super()._unbound(sym)

    def passes(self, loop: Loop) -> Iterator[None]:
        if not (self.drivers and self.drivers[-1].is_loop and self.drivers[-1].is_statement):
            return self._unrewritten(loop)
        kind = self.replayed_loop or TracedLoop
        return kind(self, loop, self.driven(), [x.frame for x in self.drivers]).passes()

    @property
    def replays(self) -> bool:
        """Whether it follows the recording form's rules, with `cond` implied."""
        return self.replayed_loop is not None

    def decide(self, condition: Expr) -> bool:
        self.has_paths = True
        return super().decide(condition)

    def branch(self, condition: Expr, names: Sequence[Local], frame: FrameType) -> Decided:
        self.has_paths = True
        frames = [frame, *(driver.frame for driver in self.drivers)]
        return Branch(self, condition, self.driven(names), frames)

    def driven(self, names: Sequence[Local] = ()) -> list[Local]:
        """With `names`, the variables that the `for` statements assign if a generator yields."""
        found = (*names, *(name for driver in self.drivers for name in driver.names))
        return list({name.id: name for name in found}.values())

    def _unrewritten(self, loop: Loop) -> Iterator[None]:
        """Follows the recording form's rules, and refuses what those would get wrong."""
        frame = user_frame()
        if source.is_rewritten(frame.f_code) or frame.f_code.co_flags & inspect.CO_GENERATOR:
            text = "a pypto.loop must be run by a `for` statement: its body is traced only once"
            advice = "loop over it directly, or through enumerate; to build a list, use `range`"
            raise FeError(SyntaxError(f"{text}\nhelp: {advice}"))
        if self.replays:
            yield from super().passes(loop)
            return
        before = dict(frame.f_locals)
        named = given.named_by(frame.f_code, frame.f_globals)
        watches = [given.watch(value) for value in given.objects([*before.values(), *named])]
        for _ in super().passes(loop):
            yield
            changed = [str(place) for changes in watches for place, _ in changes()]
            changed += _carried(before, frame.f_locals, loop.body)
            if changed and loop.body.repeats:
                if self.on_carry:
                    self.on_carry(changed[0], loop.position)
                where = f"{frame.f_code.co_name}, whose source is not available to the compiler"
                text = f"the variable '{changed[0]}' cannot be carried round this loop in {where}"
                advice = "define it in a file and call it directly, or use `[:] =` on a tensor"
                raise FeError(RuntimeError(f"{text}\nhelp: {advice}"))


def _carried(before: dict[str, Any], after: dict[str, Any], body: Block) -> Iterator[str]:
    """The names that a body may have read, and has then rebound."""
    homes = trace.current().builder.home
    for name, new in after.items():
        old = before.get(name, new)
        if alike(old, new, []) or isinstance(new, Index):
            continue
        if isinstance(old, Tensor):
            is_read = body.encloses(old._handle.cell.last_reader)
        elif isinstance(old, SymbolicScalar):
            is_read = all(homes.get(sym, body).encloses(body) for sym in old._expr.syms)
        else:
            is_read = is_integer(old) or isinstance(old, float)
        if is_read:
            yield name


def active() -> Structured | None:
    now = trace.active()
    return now if isinstance(now, Structured) else None
