"""Run-time loops and conditions. How a body is traced is up to the front end."""

from __future__ import annotations

import abc
import difflib
import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from pypto.error import FeError
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block, user_position
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.prover import at_most
from pypto.language import trace
from pypto.language.observing import observed
from pypto.language.options import option
from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr
from pypto.language.symbolic_terms import Leaf, Term
from pypto.language.trace import Trace

__all__ = ["cond", "is_loop_begin", "is_loop_end", "loop", "loop_unroll"]

T = TypeVar("T")

_BOUNDS = "start", "stop", "step"
KEYWORDS = (*_BOUNDS, "name", "idx_name", "unroll_list", "parallel", "submit_before_loop")

_warned: dict[str, dict[Any, Any]] = {}  # for each file, so that a line warns once


class Loop:
    """A run-time loop over `range(count)`, in the current block."""

    def __init__(self, now: Form, count: Expr, name: str, parallel: bool) -> None:
        self.count, self.counter = count, scalar.counter(name, count)
        self.body = Block(now.block, repeats=not at_most(count, 1))
        self.is_last = scalar.equal(self.counter.expr, count - 1)
        self.previous: Loop | None = None  # that of the factor before, in a `loop_unroll`
        self.assigned: Sequence[Any] = ()  # Python's places, as far as the front end knows them
        self._trace, self._parallel, self.position = now, parallel, user_position()

    def open(self) -> None:
        self._trace.builder.home[self.counter] = self._trace.open(self.body)
        self._trace.homes[self.counter] = self._trace.here()
        self._trace.loop_ends[self.is_last] = self.body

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
        self.loop_ends: dict[Expr, Block] = {}  # the body that each `is_loop_end` belongs to

    def note(self, condition: Expr, block: Block) -> None:
        """Learns that `block` runs only where `condition` holds."""
        if condition in self.loop_ends:
            self.last_trips[block] = self.loop_ends[condition]

    def index_of_pass(self, index: Index, loop: Loop) -> Index:
        """The index that the pass through `loop` which has just begun is to see."""
        return index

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

    __slots__ = ("_is_first", "_is_last", "_trips")
    _trips: SymbolicScalar  # that came before this one
    _is_first: SymbolicScalar
    _is_last: SymbolicScalar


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
            return ((self._index(item)._trips + start, item) for item in self._run())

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
        close = difflib.get_close_matches(keyword, KEYWORDS, 1, 0.5)
        text = f"pypto.{op} ignores the unknown keyword {keyword!r}"
        text += f"; did you mean {close[0]!r}?" if close else ""
        file, line = user_position() or ("", 0)
        warnings.warn_explicit(text, UserWarning, file, line, registry=_warned.setdefault(file, {}))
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
    position, left = start, scalar.maximum(scalar.divide(stop - start, step), 0)
    ragged = scalar.maximum(scalar.trip_count(start, stop, step), 0) - left
    previous, trips = None, ZERO
    for factor in factors:
        stride = step * factor
        if factor == 1:
            count, ends = scalar.trip_count(position, stop, step), ONE
        else:
            count, left = scalar.divide(left, factor), scalar.remainder(left, factor)
            ends = scalar.less_equal(left + ragged, 0)
        chunk = Loop(now, count, str(name or "i"), is_trusted)
        counter = chunk.counter.expr
        value = position + stride * counter
        index = Index._spelt(value, Leaf(value, chunk.counter.name))
        assert isinstance(index, Index)
        index._trips = SymbolicScalar._of(trips + counter)
        is_first = scalar.logical_and(scalar.equal(counter, 0), scalar.equal(position, start))
        is_last = scalar.logical_and(chunk.is_last, ends)
        index._is_first = SymbolicScalar._spelt(is_first, Term("==", index._term, Leaf(start)))
        index._is_last = SymbolicScalar._spelt(
            is_last, Term(">=", index._term, Leaf(stop - stride))
        )
        chunk.is_last, chunk.previous = is_last, previous
        length = SymbolicScalar._of(stride) if stride.terms else stride.value
        for _ in now.passes(chunk):
            yield now.index_of_pass(index, chunk), length if now.scales_factors else factor
        previous, position, trips = chunk, position + count * stride, trips + count


def _index(op: str, index: object) -> Index:
    if not isinstance(index, Index):
        raise FeError(ValueError(f"{op} needs the index of a pypto.loop itself, not {index!r}"))
    return index


@observed
def is_loop_begin(scalar: SymInt) -> SymbolicScalar:
    """Whether the loop that this index belongs to is in its first iteration."""
    return _index("is_loop_begin", scalar)._is_first


@observed
def is_loop_end(scalar: SymInt) -> SymbolicScalar:
    """Whether the loop that this index belongs to is in its last iteration."""
    return _index("is_loop_end", scalar)._is_last


def cond(scalar: SymInt) -> Any:
    """Marks an integer as the test of a run-time `if` or `elif`. Not zero is true."""
    test = scalar if isinstance(scalar, SymbolicScalar) else SymbolicScalar._of(to_expr(scalar))
    value = test._literal()
    return Condition._spelt(test._expr, test._term) if value is None else value != 0
