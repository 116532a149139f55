"""The product of few rows: B goes from memory to registers once, and meets every row of A there.

Time is then that of reading B, which is prefetched while the dots run. Totals stay in C.
"""

from collections.abc import Sequence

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
_ROWS_AHEAD = 16
_UNITS = 4


def build(module: Module, product: Product, dot: Dot, target: Target) -> Routine:
    """The product on one thread."""
    pack_a = module.add(operands.pack_a(dot, target))
    sweep = module.add((_along_k if product.transposed else _along_n)(dot, product.stored, target))
    r = Routine("streamed", target)
    own, c, c_stride, a, a_stride, b, b_stride, m, n, k = r.parameters(10)
    lanes, packed = target.lanes, own + context.PACKED_A
    longest_step = 4 * lanes
    depth = (_PACKED_BYTES // 4 / m & -longest_step) * dot.group
    with r.loop(0, k.max(1), depth) as first:
        length = (k - first).min(depth)
        # An odd number of lines spreads the rows over the cache's sets.
        pitch = (
            ((length + longest_step - 1) & -longest_step) * (4 // dot.group) + 2 * LINE & -LINE
        ) | LINE
        r.call(pack_a, packed, pitch, a + first * dot.dtype.size, a_stride, m, length, longest_step)
        with r.loop(0, m) as row, r.loop(0, 4 * n, 4 * lanes) as offset:
            total = select(first.eq(0), 0, r.load(dot.total, lanes, c + row * c_stride, offset))
            if dot.biased:
                total += r.load(Type.I32, 1, packed + row * pitch, pitch - LINE, invariant=False)
            r.store(total, c + row * c_stride, offset)
        rest = b + first * (product.stored.size if product.transposed else b_stride)
        r.call(sweep, c, c_stride, packed, pitch, rest, b_stride, m, n, length)
    return r


def _accumulate(
    dot: Dot, rows: Sequence[tuple[Value, Value]], units: Sequence[Sequence[Value]]
) -> None:
    """For each pair of addresses in C and in packed A, adds the products with B's units."""
    r, lanes = rows[0][0].routine, units[0][0].lanes
    offsets = range(0, 4 * lanes * len(units[0]), 4 * lanes)
    totals = [[r.load(dot.total, lanes, c, offset) for offset in offsets] for c, _ in rows]
    for number, unit in enumerate(units):
        for line, (_, a) in zip(totals, rows):
            left = r.load(dot.total, 1, a, 4 * number).splat(lanes)
            line[:] = [dot.step(total, left, right) for total, right in zip(line, unit)]
    for line, (c, _) in zip(totals, rows):
        for offset, total in zip(offsets, line):
            r.store(total, c, offset)


def _along_n(dot: Dot, stored: Type, target: Target) -> Routine:
    r = Routine("sweep", target)
    c, c_stride, a, pitch, b, b_stride, m, n, k = r.parameters(9)
    width, count = operands.panel(target) * 4 // _UNITS, _UNITS * dot.group
    columns = (_TOTALS_BYTES // 4 / m & -width).max(width)
    with r.loop(0, n, columns) as start, r.loop(0, k, count) as first:
        rows = operands.Rows(dot, stored, b, b_stride, k, first, count)
        with r.loop(start, (start + columns).min(n), width) as column:
            units = rows.units(column, width, n, _ROWS_AHEAD)
            with r.loop(0, m) as row:
                places = c + 4 * column + row * c_stride, a + first * (4 // dot.group) + row * pitch
                _accumulate(dot, [places], units)
    return r


def _along_k(dot: Dot, stored: Type, target: Target) -> Routine:
    r = Routine("sweep", target)
    c, c_stride, a, pitch, b, b_stride, m, n, k = r.parameters(9)
    with r.loop(0, n, target.lanes) as column:
        columns = operands.Columns(dot, stored, b, b_stride, n, k, column)
        with r.loop(0, k, columns.step) as at:
            columns.prefetch(at)
            units = [[unit] for unit in columns.units(at)]

            def group(first: Value | int, count: int) -> None:
                # Rows past the last repeat it, and store the same totals again.
                rows = [(m - 1).min(first + row) for row in range(count)]
                left = a + at * (4 // dot.group)
                _accumulate(
                    dot, [(c + 4 * column + i * c_stride, left + i * pitch) for i in rows], units
                )

            # A chain of dots waits for each result, so that several rows cost no more than one.
            with r.when(m <= 2):
                group(0, 2)
            with r.otherwise():
                with r.when(m <= 4):
                    group(0, 4)
                with r.otherwise(), r.loop(0, m, 8) as first:
                    group(first, 8)
    return r
