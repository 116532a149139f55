"""Run-time loops and conditions. How a body is traced is up to the front end."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pypto.error import FeError, suggestion, warn
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block, user_position
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.prover import at_most
from pypto.language import trace
from pypto.language.calls import public
from pypto.language.observing import observed
from pypto.language.options import option
from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr
from pypto.language.symbolic_terms import Leaf, Term
from pypto.language.trace import Trace

__all__ = ["cond", "is_loop_begin", "is_loop_end", "loop", "loop_unroll"]

T = TypeVar("T")

_BOUNDS = "start", "stop", "step"
KEYWORDS = (*_BOUNDS, "name", "idx_name", "unroll_list", "parallel", "submit_before_loop")


class Chunk(NamedTuple):
    """The part of a range that one run-time loop covers. Only `loop_unroll` has several."""

    whole: tuple[Expr, Expr]  # the start and the stop of the range
    start: Expr
    factor: int  # the steps of one trip
    stride: Expr
    trips_before: Expr
    steps_after: Expr


class Loop:
    """A run-time loop over `range(count)`, in the current block."""

    def __init__(self, now: Form, count: Expr, name: str, parallel: bool, chunk: Chunk) -> None:
        self.count, self.counter, self.chunk = count, scalar.counter(name, count), chunk
        self.body = Block(now.block, repeats=not at_most(count, 1))
        self.previous: Loop | None = None  # that of the factor before, in a `loop_unroll`
        self.assigned: Sequence[Any] = ()  # Python's places, as far as the front end knows them
        self._trace, self._parallel, self.position = now, parallel, user_position()

    @staticmethod
    def once(now: Form) -> Loop:
        """A loop of one trip, for a body that is to be run again for each path."""
        return Loop(now, ONE, "once", False, Chunk((ZERO, ONE), ZERO, 1, ONE, ZERO, ZERO))

    def is_first(self, trip: Expr) -> Expr:
        """Whether a trip takes the first step of the whole range."""
        begins = scalar.equal(self.chunk.start, self.chunk.whole[0])
        return scalar.logical_and(scalar.equal(trip, 0), begins)

    def is_last(self, trip: Expr) -> Expr:
        ends = scalar.less_equal(self.chunk.steps_after, 0)
        return scalar.logical_and(scalar.equal(trip, self.count - 1), ends)

    @property
    def is_ending(self) -> bool:
        """Whether what is being traced runs only in the last trip."""
        return self._trace.is_in_last_trip(self)

    def open(self) -> None:
        self._trace.builder.home[self.counter] = self._trace.open(self.body)
        self._trace.homes[self.counter] = self._trace.here()
        self._trace.counted[self.counter] = self

    def close(self) -> trace.Point:
        """Emits the loop, and gives the end of its body."""
        end = self._trace.close(self.body)
        node = ir.For(self.counter, self.count, self.body.nodes, self._parallel)
        node.position = self.position
        self._trace.builder.emit(node)
        return end

    def discard(self) -> trace.Point:
        """Drops the body, so that it can be traced again, and gives its end."""
        end = self._trace.close(self.body)
        self._trace.forks.add(self.body)
        self.body = Block(self.body.parent, self.body.repeats)
        return end


class Form(Trace, abc.ABC):
    """A trace that can take control flow."""

    scales_factors = False  # whether `loop_unroll` gives a chunk's length, and not its steps

    def __init__(self) -> None:
        super().__init__()
        self.counted: dict[Sym, Loop] = {}  # each loop, by its counter
        self._conditions: dict[Block, set[Expr]] = {}  # that hold in each block

    def note(self, condition: Expr, block: Block) -> None:
        """Learns that `block` runs only where `condition` holds."""
        self._conditions.setdefault(block, set()).add(condition)
        for loop in (self.counted[sym] for sym in condition.syms if sym in self.counted):
            if condition is loop.is_last(loop.counter.expr):
                self.last_trips[block] = loop.body

    def is_in_last_trip(self, loop: Loop) -> bool:
        """Whether the present block runs in no trip of `loop` but the last."""
        conditions = self._conditions.get(self.block, set())
        # The earlier factors of a `loop_unroll` may be known never to end it.
        return not conditions.isdisjoint([ZERO, loop.is_last(loop.counter.expr)])

    def trip_of_pass(self, loop: Loop) -> Expr:
        """The number of the trip, for the pass through `loop` that has just begun."""
        return loop.counter.expr

    @abc.abstractmethod
    def passes(self, loop: Loop) -> Iterator[None]:
        """Builds `loop`, yielding whenever Python is to run through its body."""

    @abc.abstractmethod
    def decide(self, condition: Expr) -> bool:
        """The outcome of a condition on the path that is being traced."""


def _form(what: str) -> Form:
    if not isinstance(now := trace.active(), Form):
        text = f"{what} works only in a kernel: under @pypto.jit or `with pypto.function(...)`"
        raise FeError(RuntimeError(text))
    return now


class Index(SymbolicScalar):
    """A loop's index, which knows whether it is in the first or in the last iteration."""

    __slots__ = ("_loop", "_trip")
    _loop: Loop
    _trip: Expr

    @classmethod
    def _at(cls, loop: Loop, trip: Expr) -> Index:
        index, value = object.__new__(cls), loop.chunk.start + loop.chunk.stride * trip
        index._expr, index._term = value, Leaf(value, loop.counter.name)
        index._loop, index._trip = loop, trip
        return index

    @property
    def _trips_before(self) -> SymbolicScalar:
        return SymbolicScalar._of(self._loop.chunk.trips_before + self._trip)


class Iterations(Generic[T]):
    """What `loop` and `loop_unroll` give. As with a `range`, each `for` runs it anew."""

    def __init__(self, run: Callable[[], Iterator[T]], index: Callable[[T], Index]) -> None:
        self._run, self._index = run, index

    def __iter__(self) -> Iterator[T]:
        return self._run()

    def through(self, wrapper: Callable[[Iterator[T]], Iterator[T]]) -> Iterations[T]:
        return Iterations(lambda: wrapper(self._run()), self._index)

    def enumerated(self, start: SymInt) -> Iterations[tuple[SymbolicScalar, T]]:
        """Each item with the number of trips before it."""

        def run() -> Iterator[tuple[SymbolicScalar, T]]:
            return ((self._index(item)._trips_before + start, item) for item in self._run())

        return Iterations(run, lambda pair: self._index(pair[1]))


class Condition(SymbolicScalar):
    """A scalar that the recording form may branch on."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return _form("pypto.cond").decide(self._expr)


class LoopRange:
    """The start, stop and step of a loop."""

    def __init__(self, *bounds: SymInt) -> None:
        if not 1 <= len(bounds) <= 3:
            raise FeError(TypeError(f"a loop takes [start,] stop [, step], but got {bounds}"))
        full = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        self._start, self._stop, self._step = (SymbolicScalar._of(to_expr(b)) for b in full)
        if self._step._expr.value == 0:
            raise FeError(ValueError("the step of a loop cannot be 0"))

    def begin(self) -> SymbolicScalar:
        return self._start

    def end(self) -> SymbolicScalar:
        return self._stop

    def step(self) -> SymbolicScalar:
        return self._step

    def __repr__(self) -> str:
        return f"LoopRange({self._start}, {self._stop}, {self._step})"


@observed
def loop(
    *bounds: SymInt, idx_name: str | None = None, parallel: bool = False, **hints: Any
) -> Iterations[Index]:
    """A run-time loop over `range(*bounds)`, whose index is a symbolic scalar.

    `start`, `stop` and `step` may be keywords too. `parallel` promises that the iterations are
    independent, which counts only where the runtime option `device_sched_parallelism` is above 1.
    `name`, `unroll_list` and `submit_before_loop` are hints for Ascend and are ignored.
    """
    now, steps = _form("pypto.loop"), _range("loop", bounds, hints)
    chunks = functools.partial(_chunks, now, steps, [1], idx_name, parallel)
    return Iterations(lambda: map(operator.itemgetter(0), chunks()), lambda index: index)


@observed
def loop_unroll(
    *bounds: SymInt,
    unroll_list: Iterable[int] | None = None,
    idx_name: str | None = None,
    parallel: bool = False,
    **hints: Any,
) -> Iterations[tuple[Index, Any]]:
    """Like `loop`, but gives `(i, k)`: the body handles the `k` steps that begin at `i`.

    There is one run-time loop for each factor `k` of `unroll_list`, largest first, and one for 1.
    """
    factors = sorted({1, *map(operator.index, () if unroll_list is None else unroll_list)})
    if factors[0] < 1:
        raise FeError(ValueError(f"unroll_list must hold positive ints, but is {unroll_list}"))
    now, steps = _form("pypto.loop_unroll"), _range("loop_unroll", bounds, hints)
    chunks = functools.partial(_chunks, now, steps, factors[::-1], idx_name, parallel)
    return Iterations(chunks, operator.itemgetter(0))


def _range(op: str, bounds: Sequence[SymInt], keywords: dict[str, Any]) -> LoopRange:
    """The bounds, of which the positional ones fill the places that no keyword has taken."""
    for keyword in keywords.keys() - KEYWORDS:
        # Real programs misspell these, and run all the same.
        text = f"pypto.{op} ignores the unknown keyword {keyword!r}"
        warn(text + suggestion(keyword, KEYWORDS), user_position())
    named = {name: keywords[name] for name in _BOUNDS if name in keywords}
    if not named:
        return LoopRange(*bounds)
    free = [name for name in _BOUNDS if name not in named]
    if len(bounds) == 1 and "stop" in free:
        free = ["stop"]
    given = {"start": 0, "step": 1} | dict(zip(free, bounds)) | named
    if "stop" not in given or len(bounds) > len(free) or "step" in free[: len(bounds)]:
        text = f"a loop takes [start,] stop [, step], but got {bounds} and {named}"
        raise FeError(TypeError(text))
    return LoopRange(*(given[name] for name in _BOUNDS))


def _chunks(
    now: Form, bounds: LoopRange, factors: list[int], name: str | None, parallel: bool
) -> Iterator[tuple[Index, Any]]:
    # No `with` or `finally` here: they would run whenever an abandoned loop is collected.
    if now is not trace.active():
        raise FeError(RuntimeError("a loop must be run in the kernel that it was made in"))
    start, stop, step = map(trace.integer, (bounds.begin(), bounds.end(), bounds.step()))
    # Ascend, too, runs a marked loop in order unless this option is raised.
    is_trusted = bool(parallel) and option("runtime", "device_sched_parallelism") > 1
    # The whole steps that are left are a remainder, whose small range keeps later proofs short.
    left = ragged = ZERO
    if len(factors) > 1:
        left = scalar.maximum(scalar.divide(stop - start, step), 0)
        ragged = scalar.maximum(scalar.trip_count(start, stop, step), 0) - left
    position, trips, previous = start, ZERO, None
    for factor in factors:
        stride = step * factor
        if factor == 1:
            count, steps_after = scalar.trip_count(position, stop, step), ZERO
        else:
            count, left = scalar.divide(left, factor), scalar.remainder(left, factor)
            steps_after = left + ragged
        chunk = Chunk((start, stop), position, factor, stride, trips, steps_after)
        traced = Loop(now, count, str(name or "i"), is_trusted, chunk)
        traced.previous = previous
        length = SymbolicScalar._of(stride) if stride.terms else stride.value
        for _ in now.passes(traced):
            index = Index._at(traced, now.trip_of_pass(traced))
            yield index, length if now.scales_factors else factor
        position, trips, previous = position + count * stride, trips + count, traced


def _index(op: str, index: object) -> Index:
    if not isinstance(index, Index):
        raise FeError(ValueError(f"{op} needs the index of a pypto.loop itself, not {index!r}"))
    return index


@observed
def is_loop_begin(scalar: SymInt) -> SymbolicScalar:
    """Whether the loop that this index belongs to is in its first iteration."""
    index = _index("is_loop_begin", scalar)
    spelling = Term("==", index._term, Leaf(index._loop.chunk.whole[0]))
    return SymbolicScalar._spelt(index._loop.is_first(index._trip), spelling)


@observed
def is_loop_end(scalar: SymInt) -> SymbolicScalar:
    """Whether the loop that this index belongs to is in its last iteration."""
    index = _index("is_loop_end", scalar)
    chunk = index._loop.chunk
    spelling = Term(">=", index._term, Leaf(chunk.whole[1] - chunk.stride))
    return SymbolicScalar._spelt(index._loop.is_last(index._trip), spelling)


@public
def cond(scalar: SymInt) -> Any:
    """Marks an integer as the test of a run-time `if` or `elif`. Not zero is true."""
    test = scalar if isinstance(scalar, SymbolicScalar) else SymbolicScalar._of(to_expr(scalar))
    value = test._literal()
    return Condition._spelt(test._expr, test._term) if value is None else value != 0
