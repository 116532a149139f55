"""The product of few rows: B is read once, a little at a time, and meets every row of A at once.

Time is then that of reading B, which is prefetched while the dots run. Totals stay in C.
"""

from collections.abc import Iterator
from contextlib import ExitStack

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import operands, prefetch
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.matmul.product import Product
from pypto.backends.cpu.target import Target
from pypto.ir.types import LINE, Type

MAX_ROWS = 16
_PACKED_BYTES = 256 * 1024  # of A, which stays in the second-level cache
_TOTALS_BYTES = 32 * 1024  # of C, which stays close
_BYTES_AHEAD = 8 * 1024
_STRIP_BYTES = 2048  # of a row of B
_UNITS = 16  # along K, in a staged block

_Rows = tuple[Value, Value]  # the address of the first, and the stride


def build(module: Module, product: Product, dot: Dot, target: Target) -> Routine:
    """The product on one thread."""
    pack_a = module.add(operands.pack_a(dot, target))
    sweep = module.add((_along_k if product.transposed else _along_n)(dot, product.stored, target))
    r = Routine("streamed", target)
    own, c, c_stride, a, a_stride, b, b_stride, m, n, k, resumes = r.parameters(11)
    lanes, packed = target.lanes, own + context.PACKED_A
    written = (n + operands.spill(target) - 1) & -operands.spill(target)
    depth = (_PACKED_BYTES // 4 / m & -LINE) * dot.group
    with r.loop(0, k.max(1), depth) as first:
        length = (k - first).min(depth)
        # An odd number of lines spreads the rows over the cache's sets.
        pitch = ((length + LINE - 1) & -LINE) * (4 // dot.group) + LINE | LINE
        r.call(pack_a, packed, pitch, a + first * dot.dtype.size, a_stride, m, length, LINE)
        with r.loop(0, m) as row, r.loop(0, 4 * written, 4 * lanes) as offset:
            old = r.load(dot.total, lanes, c + row * c_stride, offset)
            total = select((first | resumes).eq(0), 0, old)
            if dot.biased:
                total += r.load(Type.I32, 1, packed + row * pitch, pitch - LINE)
            r.store(total, c + row * c_stride, offset)
        rest = b + first * (product.stored.size if product.transposed else b_stride)
        r.call(sweep, c, c_stride, packed, pitch, rest, b_stride, m, n, length)
    return r


def _along_n(dot: Dot, stored: Type, target: Target) -> Routine:
    """Goes down strips of B, whose totals fit the first cache. A single row stages nothing."""
    r = Routine("sweep", target)
    c, c_stride, a, pitch, b, b_stride, m, n, k = r.parameters(9)
    lanes, depth, size = target.lanes, _UNITS * dot.group, stored.size
    widest = 4 * lanes
    staged = r.stack(4 * widest * _UNITS)

    def block(ahead: prefetch.Ahead, first: Value, column: Value, width: int) -> None:
        def units() -> Iterator[tuple[Value, list[Value]]]:
            """The rows of the block, from inside a loop."""
            count = max(4, 2 * LINE // (width * size))  # as many bytes as one request fetches
            with r.loop(0, _UNITS, count // dot.group) as unit:
                ahead.ask(count * width * size // LINE)
                rows = operands.Rows(dot, stored, b, b_stride, k, first + unit * dot.group, count)
                for number, vectors in enumerate(rows.units(column, width, n)):
                    yield unit + number, vectors

        line, left = c + 4 * column, a + first * (4 // dot.group)
        offsets = range(0, 4 * width, 4 * lanes)
        with r.when(m.eq(1)):
            totals = [r.cell(r.load(dot.total, lanes, line, at)) for at in offsets]
            for unit, vectors in units():
                factor = r.load(dot.total, 1, left, 4 * unit).splat(lanes)
                for total, vector in zip(totals, vectors):
                    total.value = dot.step(total.value, factor, vector)
            for at, total in zip(offsets, totals):
                r.store(total.value, line, at)
        with r.otherwise():
            for unit, vectors in units():
                for at, vector in zip(offsets, vectors):
                    r.store(vector, staged + unit * (4 * width), at)
            _multiply(dot, (line, c_stride), (left, pitch), staged, m, width, _UNITS)

    strip = (_TOTALS_BYTES // 4 / m & -widest).max(widest).min(_STRIP_BYTES // size)
    with r.loop(0, n, strip) as start:
        stop = (start + strip).min(n)
        ahead = prefetch.over(b + start * size, b_stride, k, (stop - start) * size)
        ahead.ask_bytes((depth * size * (stop - start)).max(_BYTES_AHEAD))
        wide = (stop + widest // 2 - 1) & -widest
        with r.loop(0, k, depth) as first:
            with r.loop(start, wide, widest) as column:
                block(ahead, first, column, widest)
            with r.when(wide < stop):
                block(ahead, first, wide, widest // 2)
    return r


def _along_k(dot: Dot, stored: Type, target: Target) -> Routine:
    """Transposes a cache line of each of a few columns at a time."""
    r = Routine("sweep", target)
    c, c_stride, a, pitch, b, b_stride, m, n, k = r.parameters(9)
    width, depth = min(4 * target.lanes, 32), LINE // stored.size
    staged, count = r.stack(4 * width * depth // dot.group), depth // dot.group
    ahead = prefetch.over(b, b_stride, n, k * stored.size)
    ahead.ask_bytes(k * (width * stored.size))
    with r.loop(0, n, width) as column, r.loop(0, k, depth) as first:
        with r.loop(0, width, target.lanes) as side:
            columns = operands.Columns(dot, stored, b, b_stride, n, k, column + side)
            ahead.ask(target.lanes)
            with r.loop(0, depth, columns.step) as at:
                into = staged + at * (4 * width // dot.group) + 4 * side
                for number, unit in enumerate(columns.units(first + at)):
                    r.store(unit, into, 4 * width * number)
        left = a + first * (4 // dot.group)
        _multiply(dot, (c + 4 * column, c_stride), (left, pitch), staged, m, width, count)
    return r


def _multiply(dot: Dot, c: _Rows, a: _Rows, b: Value, m: Value, width: int, units: int) -> None:
    """Adds the product with a staged block, by groups of an even number of rows."""
    r, lanes, registers = m.routine, m.routine.target.lanes, m.routine.target.registers
    tallest, row = 8 if (registers, width) == (32, 2 * lanes) else 6, r.cell(0)

    def group(height: int) -> None:
        # A missing last row repeats the one before.
        rows = [*(row.value + i for i in range(height - 1)), (row.value + height).min(m) - 1]
        span = width if (height + 1) * width // lanes < registers else width // 2
        offsets = range(0, 4 * span, 4 * lanes)
        with r.loop(0, 4 * width, 4 * span) as part:
            lines = [c[0] + part + i * c[1] for i in rows]
            totals = [[r.cell(r.load(dot.total, lanes, x, at)) for at in offsets] for x in lines]
            dot.accumulate(totals, [a[0] + i * a[1] for i in rows], b + part, width, units)
            for line, cells in zip(lines, totals):
                for at, total in zip(offsets, cells):
                    r.store(total.value, line, at)
        row.value += height

    with r.repeat() as again:
        with ExitStack() as branches:
            left = m - row.value
            for height in range(2, tallest, 2):
                # Short groups wait for each dot's result, so the last two are made even.
                with r.when((left <= height) | ((left > tallest) & (left <= 2 * height))):
                    group(height)
                branches.enter_context(r.otherwise())
            group(tallest)
        again(row.value < m)
