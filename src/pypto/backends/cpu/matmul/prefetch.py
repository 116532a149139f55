"""Asks for the part of B that will be wanted next, a few lines at a time."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.nodes import MicroKernel
from pypto.backends.cpu.matmul.scopes import Scopes
from pypto.ir import nests, scalar
from pypto.ir.expr import ONE, ZERO, Expr, expr
from pypto.ir.types import LINE, Type

_ROW = expr(1024)  # A block without gaps is shared out as if its rows had so many bytes.
_LEAST_BYTES = 4096  # The processor finds a smaller block by itself.
_FRACTION = 12  # A stream's progress has so many bits after the point.


def plan(call: MicroKernel, block: nests.Contraction, loops: nests.Axes, scopes: Scopes) -> None:
    """Tells `call` where the weights of the next block lie, so that they arrive while it works."""
    digits = (*block.k, *block.n)
    main = operands.main_access(block.factors[1], digits)
    if not main or main.lookups or main.buffer not in scopes.params:
        return
    here = nests.affine(main.offset, [axis.index for axis in digits])[0]
    # After the last block comes the first one of the user's next iteration.
    users = [x.index for x in scopes.levels if x.index in here.syms and x.original]
    after = {index: index.expr + 1 for index in users[-1:] if index}

    def following(e: Expr) -> Expr:
        found = scalar.substitute(e, after | {axis.index: ZERO for axis in loops})
        for k, axis in enumerate(loops):
            step = {axis.index: axis.index.expr + 1} | {x.index: ZERO for x in loops[k + 1 :]}
            is_last = scalar.less_equal(axis.hi, axis.index.expr + 1)
            found = scalar.select(is_last, found, scalar.substitute(e, step))
        return found

    span, length, stride, rows = main.dtype.size, expr(main.dtype.size), ZERO, ONE
    for axis in sorted(digits, key=lambda x: operands.distance(main, x)):
        extent = scalar.clamp(following(axis.hi), 1, axis.capacity)
        if (distance := operands.distance(main, axis)) <= span:
            span += distance * (axis.capacity - 1)
            length += distance * (extent - 1)
        elif stride is ZERO and axis.capacity > 1:
            stride, rows = main.stride(axis), extent
    if stride is ZERO:
        length, stride, rows = _ROW, _ROW, scalar.divide(length, _ROW)
    if (there := following(here)) is not here and rows.hi * length.hi >= _LEAST_BYTES:
        call.source, call.ahead = main.buffer, (there, stride, rows, length)


def share(frame: Frame, call: MicroKernel) -> list[Value]:
    """The start, stride, count and length of the rows that this call should ask for."""
    if not call.source:
        return [frame.routine.const(0)] * 4
    stride, rows, length = map(frame.integer, call.ahead[1:])
    whole = frame.integer(call.all_rows)
    first, last = (rows * frame.integer(end) / whole for end in (call.m.lo, call.m.hi))
    return [
        frame.address(call.source, call.ahead[0]) + first * stride,
        stride,
        last - first,
        length,
    ]


class Ahead:
    """A cursor that goes through rows in address order, which memory serves fastest."""

    def __init__(self, words: Sequence[Value]) -> None:
        row, at, self.stride, self.length, self.last = words
        self.row, self.at = row.routine.cell(row), row.routine.cell(at)

    def ask(self, lines: int) -> None:
        row, at = self.row, self.at
        for _ in range(-(-lines // 2)):
            for line in 0, LINE:
                row.value.routine.prefetch(row.value + at.value, line)
            more = at.value + 2 * LINE < self.length
            row.value = select(more, row.value, (row.value + self.stride).min(self.last))
            at.value = select(more, at.value + 2 * LINE, 0)

    def ask_bytes(self, count: Value) -> None:
        with count.routine.loop(0, count, 2 * LINE):
            self.ask(2)

    def saved(self, memory: Value) -> Value:
        """Puts the cursor where `resumed` finds it."""
        words = self.row.value, self.at.value, self.stride, self.length, self.last
        for slot, word in enumerate(words):
            memory.routine.store(word, memory, 8 * slot)
        return memory


def over(start: Value, stride: Value, rows: Value, length: Value) -> Ahead:
    """`length` is in bytes. Rows without gaps are one row, and what follows is likely wanted."""
    length = select(stride.eq(length), 2**62, length)
    return Ahead([start, start.routine.const(0), stride, length, start + (rows - 1) * stride])


@contextmanager
def resumed(memory: Value) -> Iterator[Ahead]:
    ahead = Ahead([memory.routine.load(Type.I64, 1, memory, 8 * slot) for slot in range(5)])
    yield ahead
    ahead.saved(memory)


class Lines(NamedTuple):
    """Where the steps of a stream read. All distances are in bytes."""

    start: Value
    step_stride: Value
    line_stride: Value
    length: int


class Prefetcher:
    """Goes through `lines` while a stream works, at a pace of one step in every `period`."""

    def __init__(self, lines: Lines, steps_before: Value, period: Value) -> None:
        r = period.routine
        self.lines, self.bits = lines, 0 if period.constant == 1 else _FRACTION
        self.pace = r.const(1 << self.bits) / period if self.bits else period
        self.progress = r.cell(steps_before * self.pace)

    def ask(self, first: Value, count: int) -> None:
        """Asks for so many lines of the current step."""
        start, step_stride, stride, length = self.lines
        here = start + (self.progress.value >> self.bits) * step_stride + first * stride
        if stride.constant == length:
            count, length = 1, count * length
        for line, offset in itertools.product(range(count), range(0, length, LINE)):
            here.routine.prefetch(here, stride * line + offset)

    def advance(self) -> None:
        self.progress.value += self.pace
