"""The product of few rows: B is read once, a little at a time, and meets every row of A at once.

Time is then that of reading B, which is prefetched while the dots run. Totals stay in C.
"""

from collections.abc import Callable, Sequence

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.matmul.operands import LINE
from pypto.backends.cpu.matmul.product import Product
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

MAX_ROWS = 32
_PACKED_BYTES = 256 * 1024  # of A, which stays in the second-level cache
_TOTALS_BYTES = 16 * 1024  # of C, which stays in the first
_BYTES_AHEAD = 8 * 1024
_UNITS = 4  # of B, held in registers


def build(module: Module, product: Product, dot: Dot, target: Target) -> Routine:
    """The product on one thread."""
    pack_a = module.add(operands.pack_a(dot, target))
    sweep = module.add((_along_k if product.transposed else _along_n)(dot, product.stored, target))
    r = Routine("streamed", target)
    own, c, c_stride, a, a_stride, b, b_stride, m, n, k, resumes = r.parameters(11)
    lanes, packed = target.lanes, own + context.PACKED_A
    depth = (_PACKED_BYTES // 4 / m & -LINE) * dot.group
    with r.loop(0, k.max(1), depth) as first:
        length = (k - first).min(depth)
        # An odd number of lines spreads the rows over the cache's sets.
        pitch = ((length + LINE - 1) & -LINE) * (4 // dot.group) + LINE | LINE
        r.call(pack_a, packed, pitch, a + first * dot.dtype.size, a_stride, m, length, LINE)
        with r.loop(0, m) as row, r.loop(0, 4 * n, 4 * lanes) as offset:
            old = r.load(dot.total, lanes, c + row * c_stride, offset)
            total = select((first | resumes).eq(0), 0, old)
            if dot.biased:
                total += r.load(Type.I32, 1, packed + row * pitch, pitch - LINE)
            r.store(total, c + row * c_stride, offset)
        rest = b + first * (product.stored.size if product.transposed else b_stride)
        r.call(sweep, c, c_stride, packed, pitch, rest, b_stride, m, n, length)
    return r


def _along_n(dot: Dot, stored: Type, target: Target) -> Routine:
    """A few rows of B wait in registers while the rows of A pass."""
    r = Routine("sweep", target)
    c, c_stride, a, pitch, b, b_stride, m, n, k = r.parameters(9)
    lanes, width, count = target.lanes, operands.panel(target), _UNITS * dot.group
    columns = (_TOTALS_BYTES // 4 / m & -width).max(width)
    ahead = (_BYTES_AHEAD // stored.size / columns.min(n)).max(4 * _UNITS).min(64)
    offsets = range(0, 4 * width, 4 * lanes)
    with r.loop(0, n, columns) as start, r.loop(0, k, count) as first:
        rows = operands.Rows(dot, stored, b, b_stride, k, first, count)
        with r.loop(start, (start + columns).min(n), width) as column:
            units = rows.units(column, width, n, ahead)
            with r.loop(0, m) as row:
                line = c + 4 * column + row * c_stride
                lefts = a + first * (4 // dot.group) + row * pitch
                totals = [r.load(dot.total, lanes, line, offset) for offset in offsets]
                for number, unit in enumerate(units):
                    left = r.load(dot.total, 1, lefts, 4 * number).splat(lanes)
                    totals = [dot.step(total, left, right) for total, right in zip(totals, unit)]
                for offset, total in zip(offsets, totals):
                    r.store(total, line, offset)
    return r


def _along_k(dot: Dot, stored: Type, target: Target) -> Routine:
    """A cache line from each of two vectors of columns is transposed, and then used by all rows."""
    r = Routine("sweep", target)
    c, c_stride, a, pitch, b, b_stride, m, n, k = r.parameters(9)
    lanes, depth = target.lanes, LINE // stored.size
    staged, count = r.stack(8 * lanes * depth // dot.group), depth // dot.group
    tallest = 8 if target.registers == 32 else 6
    ahead = operands.Ahead(b, b_stride, n, k * stored.size)
    with r.loop(0, k, depth):
        ahead.ask(2 * lanes)
    with r.loop(0, n, 2 * lanes) as column, r.loop(0, k, depth) as first:
        with r.loop(0, 2) as side:
            columns = operands.Columns(dot, stored, b, b_stride, n, k, column + side * lanes)
            ahead.ask(lanes)
            with r.loop(0, depth, columns.step) as at:
                into = staged + at * (8 * lanes // dot.group) + side * (4 * lanes)
                for number, unit in enumerate(columns.units(first + at)):
                    r.store(unit, into, 8 * lanes * number)

        def multiply(rows: Sequence[Value]) -> None:
            lines = [c + 4 * column + row * c_stride for row in rows]
            lefts = [a + first * (4 // dot.group) + row * pitch for row in rows]
            totals = [
                [r.cell(r.load(dot.total, lanes, line, at)) for at in (0, 4 * lanes)]
                for line in lines
            ]
            dot.accumulate(totals, lefts, staged, 2 * lanes, count)
            for line, cells in zip(lines, totals):
                for side, total in enumerate(cells):
                    r.store(total.value, line, 4 * lanes * side)

        _in_groups(m, tallest, multiply)
    return r


def _in_groups(m: Value, tallest: int, body: Callable[[Sequence[Value]], None]) -> None:
    """Covers the rows by groups of even height. A missing last row repeats the one before."""
    r, row = m.routine, m.routine.cell(0)

    def choose(left: Value, height: int) -> None:
        def run() -> None:
            first = row.value
            body([*(first + i for i in range(height - 1)), (first + height).min(m) - 1])
            row.value = first + height

        if height == tallest:
            return run()
        # Two rows alone would wait for each dot's result, so the last two groups are made even.
        with r.when((left <= height) | ((left > tallest) & (left <= 2 * height))):
            run()
        with r.otherwise():
            choose(left, height + 2)

    with r.repeat() as again:
        choose(m - row.value, 2)
        again(row.value < m)
