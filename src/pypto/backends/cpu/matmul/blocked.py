"""The product of many rows: blocks of B are packed, and a micro-kernel keeps totals in registers.

Packed B is a series of panels, each of them one row of units after another.
"""

from contextlib import nullcontext
from itertools import chain

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import amx, dots, operands, prefetch
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.matmul.operands import ceil
from pypto.backends.cpu.matmul.product import Product
from pypto.backends.cpu.routines import checkpoint
from pypto.backends.cpu.target import Target
from pypto.ir.types import LINE, Type

COLUMNS = 256  # of a block of B, which stays in the second-level cache
_DEPTH = 256  # of a block, in units
_PITCH = 4 * _DEPTH + LINE  # of packed A
_PANEL = _DEPTH + 1  # units; the spare row keeps panels out of each other's cache sets
_ROWS_AHEAD = 16
_BLOCK_CYCLES = 2**17  # about those of 64 rows


def heights(dot: Dot) -> range:
    """The numbers of rows that have a micro-kernel."""
    return range(amx.SIDE, amx.ROWS + 1, amx.SIDE) if dot.tiled else range(2, 7, 2)


def _panel(dot: Dot, target: Target) -> tuple[int, int]:
    """Its columns, and the units that its depth is a multiple of."""
    return (amx.COLUMNS, amx.SIDE) if dot.tiled else (operands.panel(target), 1)


def core_name(dtype: Type) -> str:
    return f"blocked_{dtype}"


def build(module: Module, product: Product, dot: Dot, target: Target) -> Routine:
    """The product on one thread."""
    pack = _pack_columns if product.transposed else _pack_rows
    pack_b = module.add(pack(dot, product.stored, _panel(dot, target)[0], target))
    r = Routine("blocked", target)
    layout = r.address_of(pack_b), product.stored.size, int(product.transposed)
    r.call(core_name(product.dtype), *r.parameters(11), *layout)
    return r


def core(dtype: Type, target: Target) -> Module:
    """All but the packing of B, so that every layout of it shares one compilation."""
    module, dot = Module(), dots.choose(dtype, target)
    width, step = _panel(dot, target)
    pack_a = module.add(operands.pack_a(dot, target))
    micro_kernel = amx.micro_kernel if dot.tiled else _micro_kernel
    kernels = {x: module.add(micro_kernel(dot, x, _PITCH, _PANEL, target)) for x in heights(dot)}
    r = Routine(core_name(dtype), target)
    own, c, c_stride, a, a_stride, b, b_stride, m, n, k, resumes = r.parameters(11)
    pack_b, size, transposed = r.parameters(3)
    depth, tallest = _DEPTH * dot.group, max(kernels)

    def turned(x: Value, y: Value) -> tuple[Value, Value]:
        return select(transposed.ne(0), y, x), select(transposed.ne(0), x, y)

    k_stride, n_stride = turned(b_stride, size)
    packed_a, packed_b = own + context.PACKED_A, own + context.PACKED_B
    with (
        amx.configured(r) if dot.tiled else nullcontext(),
        r.loop(0, n, COLUMNS) as column,
        # An empty sum takes one step, which writes zeros.
        r.loop(0, k.max(1), depth, goes_on=lambda: checkpoint.burn(own, _BLOCK_CYCLES)) as first,
    ):
        columns, length = (n - column).min(COLUMNS), (k - first).min(depth)
        units = ceil(length, step * dot.group) * step
        block = b + first * k_stride + column * n_stride
        r.call(pack_b, packed_b, block, b_stride, columns, length, units)
        # The next block is fetched while this one is multiplied, a share with each panel.
        deeper = first + depth < k
        next_first = select(deeper, first + depth, 0)
        next_column = select(deeper, column, column + COLUMNS)
        lines, across = turned((k - next_first).min(depth), (n - next_column).min(COLUMNS))
        start = b + next_first * k_stride + next_column * n_stride
        cursor = prefetch.over(start, b_stride, lines, across * size).saved(r.stack(LINE))
        share = lines * across * size / (ceil(m, tallest) * ceil(columns, width))
        with r.loop(0, m, tallest) as row:
            rows, source = (m - row).min(tallest), a + row * a_stride + first * dot.dtype.size
            r.call(pack_a, packed_a, _PITCH, source, a_stride, rows, length, step * dot.group)
            kernel = r.address_of(kernels[tallest])
            for height in reversed(heights(dot)[:-1]):
                kernel = select(rows <= height, r.address_of(kernels[height]), kernel)
            corner = c + row * c_stride + 4 * column
            shape = rows, columns, units, first | resumes
            r.call(kernel, corner, c_stride, packed_a, packed_b, *shape, cursor, share)
    module.add(r, export=True)
    return module


def _pack_rows(dot: Dot, stored: Type, width: int, target: Target) -> Routine:
    r = Routine("pack_b", target)
    packed, b, stride, n, k, units = r.parameters(6)
    ahead = prefetch.over(b + _ROWS_AHEAD * stride, stride, k - _ROWS_AHEAD, n * stored.size)
    with r.loop(0, units * dot.group, 4) as first, r.loop(0, n, width) as column:
        ahead.ask(4 * width * stored.size // LINE)
        rows = operands.Rows(dot, stored, b, stride, k, first, 4)
        into = packed + column * (4 * _PANEL) + first * (4 * width // dot.group)
        for number, vector in enumerate(chain(*rows.units(column, width, n))):
            r.store(vector, into, 4 * target.lanes * number)
    return r


def _pack_columns(dot: Dot, stored: Type, width: int, target: Target) -> Routine:
    r = Routine("pack_b", target)
    packed, b, stride, n, k, units = r.parameters(6)
    lanes = target.lanes
    ahead = prefetch.over(b + lanes * stride, stride, n - lanes, k * stored.size)
    with r.loop(0, (n + width - 1) & -width, lanes) as first:
        columns = operands.Columns(dot, stored, b, stride, n, k, first)
        into = packed + (first & -width) * (4 * _PANEL) + (first & width - 1) * 4
        with r.loop(0, units * dot.group, columns.step) as at:
            ahead.ask(lanes * columns.step * stored.size // LINE)
            for number, unit in enumerate(columns.units(at)):
                r.store(unit, into + at * (4 * width // dot.group), 4 * width * number)
    return r


def _micro_kernel(dot: Dot, height: int, pitch: int, depth: int, target: Target) -> Routine:
    """The product of packed A and B, in `height` rows of C or one fewer."""
    r = Routine("micro_kernel", target)
    c, stride, a, b, rows, n, units, resumes, cursor, share = r.parameters(10)
    lanes, width = target.lanes, operands.panel(target)
    # A missing last row repeats the one before.
    numbers = [*map(r.const, range(height - 1)), rows - 1]

    def multiply(column: Value, right: Value, offsets: range) -> None:
        lines = [c + 4 * column + row * stride for row in numbers]
        totals = [[r.cell(r.const(0, dot.total, lanes)) for _ in offsets] for _ in numbers]
        with r.when(resumes.ne(0)):
            for line, cells in zip(lines, totals):
                for offset, total in zip(offsets, cells):
                    total.value = r.load(dot.total, lanes, line, offset)
                    if offset % LINE == 0:
                        r.prefetch(line, offset + 4 * width)
        dot.accumulate(totals, [a + row * pitch for row in numbers], right, width, units)
        for row, line, cells in zip(numbers, lines, totals):
            for offset, total in zip(offsets, cells):
                if dot.biased:
                    total.value += r.load(Type.I32, 1, a, row * pitch + pitch - LINE)
                r.store(total.value, line, offset)

    # A last panel that is at least half empty takes half the work.
    narrow = height == heights(dot)[-1]
    wide = (n + width // 2 - 1) & -width if narrow else n
    with prefetch.resumed(cursor) as ahead, r.loop(0, wide, width) as column:
        ahead.ask_bytes(share)
        multiply(column, b + column * (4 * depth), range(0, 4 * width, 4 * lanes))
    if narrow:
        with r.when(wide < n):
            multiply(wide, b + wide * (4 * depth), range(0, 2 * width, 4 * lanes))
    return r
