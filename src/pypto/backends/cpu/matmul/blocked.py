"""The product of many rows: blocks of B are packed, and a micro-kernel keeps totals in registers.

Packed B is a series of panels, each of them one row of units after another.
"""

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.matmul.operands import LINE, ceil
from pypto.backends.cpu.matmul.product import Product
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

ROWS = 6  # of the micro-kernel
COLUMNS = 256  # of a block of B, which stays in the second-level cache
_DEPTH = 256  # of a block, in units
_PITCH = 4 * _DEPTH + LINE  # of packed A
_PANEL_UNITS = _DEPTH + 1  # the spare row keeps panels out of each other's cache sets
_ROWS_AHEAD = 16


def build(module: Module, product: Product, dot: Dot, target: Target) -> Routine:
    """The product on one thread."""
    pack_a = module.add(operands.pack_a(dot, target))
    pack_b = module.add(
        (_pack_columns if product.transposed else _pack_rows)(dot, product.stored, target)
    )
    kernels = {rows: module.add(_micro_kernel(dot, rows, target)) for rows in range(2, ROWS + 1, 2)}
    r = Routine("blocked", target)
    own, c, c_stride, a, a_stride, b, b_stride, m, n, k, resumes = r.parameters(11)
    size, depth = product.stored.size, _DEPTH * dot.group
    k_stride, n_stride = (size, b_stride) if product.transposed else (b_stride, size)
    packed_a, packed_b = own + context.PACKED_A, own + context.PACKED_B
    # An empty sum takes one step too, which writes the zeros.
    with r.loop(0, n, COLUMNS) as column, r.loop(0, k.max(1), depth) as first:
        width, length = (n - column).min(COLUMNS), (k - first).min(depth)
        r.call(pack_b, packed_b, b + first * k_stride + column * n_stride, b_stride, width, length)
        with r.loop(0, m, ROWS) as row:
            rows, source = (m - row).min(ROWS), a + row * a_stride + first * dot.dtype.size
            r.call(pack_a, packed_a, _PITCH, source, a_stride, rows, length, dot.group)
            kernel = r.address_of(kernels[ROWS])
            for count in range(ROWS - 2, 0, -2):
                kernel = select(rows <= count, r.address_of(kernels[count]), kernel)
            corner, units = c + row * c_stride + 4 * column, ceil(length, dot.group)
            r.call(kernel, corner, c_stride, packed_a, packed_b, rows, width, units, first | resumes)
    return r


def _panel(packed: Value, column: Value) -> Value:
    return packed + column * (4 * _PANEL_UNITS)


def _pack_rows(dot: Dot, stored: Type, target: Target) -> Routine:
    r = Routine("pack_b", target)
    packed, b, stride, n, k = r.parameters(5)
    width, count = operands.panel(target), 4
    with r.loop(0, k, count) as first, r.loop(0, n, width) as column:
        rows = operands.Rows(dot, stored, b, stride, k, first, count)
        into = _panel(packed, column) + first * (4 * width // dot.group)
        for number, vector in enumerate(
            x for unit in rows.units(column, width, n, _ROWS_AHEAD) for x in unit
        ):
            r.store(vector, into, 4 * target.lanes * number)
    return r


def _pack_columns(dot: Dot, stored: Type, target: Target) -> Routine:
    r = Routine("pack_b", target)
    packed, b, stride, n, k = r.parameters(5)
    width = operands.panel(target)
    ahead = operands.Ahead(b + target.lanes * stride, stride, n - target.lanes, k * stored.size)
    with r.loop(0, (n + width - 1) & -width, target.lanes) as first:
        columns = operands.Columns(dot, stored, b, stride, n, k, first)
        into = _panel(packed, first & -width) + (first & width - 1) * 4
        with r.loop(0, k, columns.step) as at:
            ahead.ask(target.lanes * columns.step * stored.size // LINE)
            for number, unit in enumerate(columns.units(at)):
                r.store(unit, into + at * (4 * width // dot.group), 4 * width * number)
    return r


def _micro_kernel(dot: Dot, height: int, target: Target) -> Routine:
    """The product of packed A and B, in `height` rows of C or one fewer."""
    r = Routine("micro_kernel", target)
    c, stride, a, b, rows, n, units, resumes = r.parameters(8)
    lanes, width = target.lanes, operands.panel(target)
    offsets = range(0, 4 * width, 4 * lanes)
    # A missing last row repeats the one before.
    numbers = [*map(r.const, range(height - 1)), rows - 1]
    with r.loop(0, n, width) as column:
        lines, panel = [c + 4 * column + row * stride for row in numbers], _panel(b, column)
        totals = [[r.cell(r.const(0, dot.total, lanes)) for _ in offsets] for _ in numbers]
        with r.when(resumes.ne(0)):
            for line, cells in zip(lines, totals):
                for offset, total in zip(offsets, cells):
                    total.value = r.load(dot.total, lanes, line, offset)
                    r.prefetch(line, offset + 4 * width)
        dot.accumulate(totals, [a + row * _PITCH for row in numbers], panel, units)
        for row, line, cells in zip(numbers, lines, totals):
            for offset, total in zip(offsets, cells):
                if dot.biased:
                    total.value += r.load(Type.I32, 1, a, row * _PITCH + _PITCH - LINE)
                r.store(total.value, line, offset)
    return r
