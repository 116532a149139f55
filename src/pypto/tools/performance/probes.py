"""The code that a profiled kernel has around each of its statements, and what that counts.

Work is counted exactly. Reading the clock costs as much as a small loop nest, so a short statement
is timed only now and then, and that time also stands for the executions that were skipped.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from pypto.backends.cpu import context
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.matmul.nodes import MicroKernel
from pypto.backends.cpu.routines.checkpoint import nanoseconds
from pypto.backends.cpu.routines.pool import MAX_THREADS
from pypto.backends.cpu.target import Target
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.types import Array, Type
from pypto.tools.performance.timeline import Timeline

# The words that each thread has for each site. Before them is one that names the current site.
RUNS, NANOSECONDS, BYTES, FLOPS, FASTEST, _SKIP, _WEIGHT, _START = range(_WORDS := 8)

_ROWS = 4 * MAX_THREADS  # Pages that are never touched cost nothing.
_BORROWED, _GIVEN_BACK = 1, 2  # the states of a row that has been used
_BETWEEN_SAMPLES = 8000  # nanoseconds of a statement's own time
_MAX_SKIP = 127
_NO_ARITHMETIC = ("convert", "bitcast", "select")


@dataclass(eq=False)
class Site:
    """A statement, or the whole program."""

    number: int
    node: ir.Node | nests.Program
    children: list["Site"] = field(default_factory=list)


class Probes:
    """For one kernel. Each thread of a launch borrows a row of counters, since launches overlap."""

    def __init__(self, target: Target, timeline: Timeline | None) -> None:
        self.sites: list[Site] = []
        self._target, self._timeline = target, timeline
        self._first_name = len(timeline.names) if timeline else 0
        self._open: list[Site] = []
        self._arguments: set[ir.Buffer] = set()
        self._counts = np.zeros((0, 0, 0), np.int64)
        self._states = np.zeros(_ROWS, np.int64)

    def rows(self) -> Array:
        """The words of each site, in each row that has been used."""
        return self._counts[self._states != 0, 1:]

    def routines(self) -> list[Routine]:
        return [self._borrow(), self._give_back(), self._begin(), self._end()]

    @contextmanager
    def __call__(self, frame: Frame, node: ir.Node | nests.Program) -> Iterator[None]:
        if isinstance(node, ir.If | ir.Check | nests.Let | nests.Allocate):
            yield
            return
        r, site = frame.routine, Site(len(self.sites), node)
        self.sites.append(site)
        if isinstance(node, nests.Program):
            self._allocate_counters(node)
            threads = r.load(Type.I64, 1, frame.context, context.THREADS)
            r.call("probe_borrow", frame.context, threads)
        else:
            self._open[-1].children.append(site)
        own, name = (
            r.load(Type.I64, 1, frame.context, context.PROFILE),
            self._first_name + site.number,
        )
        words = own + 8 * _WORDS * (site.number + 1)
        for word, amount in zip((RUNS, BYTES, FLOPS), (r.const(1), *self._work(frame, node))):
            if amount.constant != 0:
                r.store(_word(words, word) + amount, words, 8 * word)
        r.store(skip := _word(words, _SKIP) - 1, words, 8 * _SKIP)
        is_timed = (skip < 0) | isinstance(node, nests.Program)
        with r.when(is_timed):
            r.call("probe_begin", words)
        if self._timeline:
            r.store(name, own)
        self._open.append(site)
        yield
        self._open.pop()
        with r.when(is_timed):
            r.call("probe_end", words, name, int(isinstance(node, nests.Program)))
        if isinstance(node, nests.Program):
            r.call("probe_give_back", frame.context, threads)

    def _allocate_counters(self, program: nests.Program) -> None:
        self._arguments = {ref.buffer for ref in program.params}
        most = sum(1 for _ in ir.walk(program.body)) + 1
        self._counts = np.zeros((_ROWS, most + 4, _WORDS), np.int64)

    def _borrow(self) -> Routine:
        """The threads that find no row free share the last, and may then miss some counts."""
        r = Routine("probe_borrow", self._target)
        first, threads = r.parameters(2)
        stride, row = r.load(Type.I64, 1, first, context.STRIDE), r.cell(-1)
        with r.loop(0, threads) as thread:
            with r.repeat() as again:
                row.value = (row.value + 1).min(_ROWS - 1)
                state = r.atomic("xchg", row.value * 8 + self._states.ctypes.data, _BORROWED)
                again(state.eq(_BORROWED) & (row.value < _ROWS - 1))
            own = row.value * self._counts.strides[0] + self._counts.ctypes.data
            r.store(own, first + thread * stride, context.PROFILE)
        return r

    def _give_back(self) -> Routine:
        r = Routine("probe_give_back", self._target)
        first, threads = r.parameters(2)
        stride = r.load(Type.I64, 1, first, context.STRIDE)
        with r.loop(0, threads) as thread:
            own = r.load(Type.I64, 1, first + thread * stride, context.PROFILE)
            row = (own - self._counts.ctypes.data) / self._counts.strides[0]
            r.atomic("store", row * 8 + self._states.ctypes.data, _GIVEN_BACK)
        return r

    def _begin(self) -> Routine:
        r = Routine("probe_begin", self._target)
        r.store(nanoseconds(r), r.param(), 8 * _START)
        return r

    def _end(self) -> Routine:
        r = Routine("probe_end", self._target)
        words, name, is_launch = r.parameters(3)
        start, stop = _word(words, _START), nanoseconds(r)
        spent = (stop - start - (nanoseconds(r) - stop)).max(1)  # less what the clock itself takes
        r.store(
            _word(words, NANOSECONDS) + spent * _word(words, _WEIGHT).max(1), words, 8 * NANOSECONDS
        )
        fastest = _word(words, FASTEST)
        r.store(select(fastest.eq(0), spent, fastest.min(spent)), words, 8 * FASTEST)
        # The odd jitter keeps the samples out of step with the loops, and the first runs are exact.
        skip = (_BETWEEN_SAMPLES / spent).min(_MAX_SKIP).min(_word(words, RUNS) / 16)
        skip = (skip - (stop >> 4 & 3)).max(0) * (1 - is_launch)
        r.store(skip, words, 8 * _SKIP)
        r.store(skip + 1, words, 8 * _WEIGHT)
        if self._timeline:
            with r.when(is_launch.ne(0) | (spent >= Timeline.SHORTEST)):
                self._timeline.record(name, start, stop)
        return r

    def _work(self, frame: Frame, node: object) -> tuple[Value, Value]:
        """The bytes of the kernel's arguments that it touches, and its arithmetic."""
        zero = frame.routine.const(0)
        if not isinstance(node, nests.Nest):
            return zero, zero

        def points(axes: Sequence[nests.Axis]) -> Value:
            extents = (frame.integer(axis.hi - axis.lo).max(0) for axis in axes)
            return math.prod(extents, start=zero + 1)

        moved = zero
        for access in (*nests.fetches(node), *nests.targets(node)):
            if access.buffer in self._arguments:
                moving = _indices(access)
                moved += points([x for x in node.axes if x.index in moving]) * access.dtype.size
        if isinstance(node, nests.Contraction):
            group = node.dot.group if isinstance(node, MicroKernel) else 1
            return moved, points(node.axes) * (2 * group)
        count = sum(bool(out.combine) and out.value.dtype.is_float for out in node.outputs) + sum(
            isinstance(x, nests.Apply) and x.dtype.is_float and x.op not in _NO_ARITHMETIC
            for x in nests.values(nests.operands(node))
        )
        return moved, points(node.axes) * count


def _word(words: Value, word: int) -> Value:
    return words.routine.load(Type.I64, 1, words, 8 * word)


def _indices(access: nests.Access) -> set[object]:
    """The symbols that its address depends on."""
    found: set[object] = set()
    for value in nests.values([access]):
        if isinstance(value, nests.Access | nests.Index):
            found |= (value.offset if isinstance(value, nests.Access) else value.expr).syms
    return found
