"""The matrix product: packed operands, a register-blocked micro-kernel, and threads.

Each element of the result is one chain of dot steps in the order of K. Blocks only pause that
chain, so the bits depend on neither M, N, the user's tiles nor the number of threads.
"""

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.routines import dots, packing
from pypto.backends.cpu.routines.packing import DEPTH, ROW_BYTES
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

TYPES = (Type.F32, Type.F16, Type.BF16, Type.I8)

_ROWS = 6  # of the micro-kernel
_COLUMNS = 256  # of a block of B, which stays in the second-level cache
_FEW_ROWS = 24  # B is then used so briefly that its blocks should stay in the first level
_FEW_ROWS_DEPTH = 16
WORTH_THREADS = 2**19  # multiplications


def name(dtype: Type, transposed: bool) -> str:
    return f"matmul_{dtype}{'_transposed' * transposed}"


def build(dtype: Type, transposed: bool, target: Target) -> Module:
    """`matmul(context, c, c_stride, a, a_stride, b, b_stride, m, n, k)`, with strides in bytes."""
    module, dot = Module(), dots.choose(dtype, target)
    block = module.add(_block(module, dot, transposed, target))
    task = module.add(_task(block, dtype, transposed, target))
    r = Routine(name(dtype, transposed), target)
    own, *operands = r.parameters(10)
    m, n, k = operands[-3:]
    threads = r.load(Type.I64, 1, own, context.THREADS)
    with r.when((m > 0) & (n > 0)):
        with r.when((threads > 1) & ((m + 4) * n * k >= WORTH_THREADS)):
            # Columns are cut first: each cut of the rows packs B again, which costs more.
            width, wanted = packing.panel(target), 4 * threads
            columns = (_ceil(n, wanted).max(64).min(_COLUMNS) + width - 1) & -width
            rows = _ceil(_ceil(m, _ceil(wanted, _ceil(n, columns))).max(8 * _ROWS), _ROWS) * _ROWS
            job = r.stack(8 * 11)
            for slot, word in enumerate([*operands, rows, columns]):
                r.store(word, job, 8 * slot)
            count = _ceil(m, rows) * _ceil(n, columns)
            r.call("fork_join", own, r.address_of(task), job, count, 1)
        with r.otherwise():
            r.call(block, own, *operands)
    module.add(r, export=True)
    return module


def _ceil(a: Value, b: Value | int) -> Value:
    return (a + b - 1) / b


def _task(block: str, dtype: Type, transposed: bool, target: Target) -> Routine:
    r = Routine("task", target)
    job, own, start, stop = r.parameters(4)
    c, c_stride, a, a_stride, b, b_stride, m, n, k, rows, columns = (
        r.load(Type.I64, 1, job, 8 * slot) for slot in range(11)
    )
    with r.loop(start, stop) as index:
        row, column = index / _ceil(n, columns) * rows, index % _ceil(n, columns) * columns
        r.call(
            block,
            own,
            *(c + row * c_stride + 4 * column, c_stride),
            *(a + row * a_stride, a_stride),
            *(b + column * (b_stride if transposed else dtype.size), b_stride),
            *((m - row).min(rows), (n - column).min(columns), k),
        )
    return r


def _block(module: Module, dot: dots.Dot, transposed: bool, target: Target) -> Routine:
    """The product on one thread."""
    pack_a = module.add(packing.pack_a(dot, target))
    pack_b = module.add((packing.pack_transposed_b if transposed else packing.pack_b)(dot, target))
    kernels = {rows: module.add(_micro_kernel(dot, rows, target)) for rows in range(1, _ROWS + 1)}
    r = Routine("block", target)
    own, c, c_stride, a, a_stride, b, b_stride, m, n, k = r.parameters(10)
    size, slab = dot.dtype.size, DEPTH * dot.group
    k_stride, n_stride = (size, b_stride) if transposed else (b_stride, size)
    # With few rows A is packed whole and once. Otherwise, a few rows at a time as they are needed.
    few = (m <= _FEW_ROWS) & (m * _ceil(k, slab) * ROW_BYTES <= context.PACKED_A_BYTES)
    columns = select(few, r.const(packing.panel(target) if transposed else _COLUMNS), _COLUMNS)
    depth = select(few, r.const(slab if transposed else _FEW_ROWS_DEPTH * dot.group), slab)
    packed_b = own + context.PACKED_B
    # An empty sum takes one step too, which writes the zeros.
    with r.loop(0, n, columns) as column, r.loop(0, k.max(1), depth) as first:
        width, length, within = (n - column).min(columns), (k - first).min(depth), first & slab - 1
        r.call(pack_b, packed_b, b + first * k_stride + column * n_stride, b_stride, width, length)
        with r.loop(0, m, _ROWS) as row:
            rows = (m - row).min(_ROWS)
            packed_a = own + context.PACKED_A + select(few, first / slab * m + row, 0) * ROW_BYTES
            with r.when(~few | (column | within).eq(0)):
                source = a + row * a_stride + first * size
                r.call(pack_a, packed_a, source, a_stride, rows, (k - first).min(slab))
            kernel = r.address_of(kernels[_ROWS])
            for count in range(1, _ROWS):
                kernel = select(rows.eq(count), r.address_of(kernels[count]), kernel)
            r.call(
                kernel,
                *(c + row * c_stride + 4 * column, c_stride),
                *(packed_a, within / dot.group, packed_b),
                *(width, _ceil(length, dot.group), first),
            )
    return r


def _micro_kernel(dot: dots.Dot, rows: int, target: Target) -> Routine:
    """Adds to `rows` rows of C the product of packed A, less `skipped` units, and packed B."""
    r = Routine("micro_kernel", target)
    c, stride, a, skipped, b, n, units, resumes = r.parameters(8)
    lanes, width = target.lanes, packing.panel(target)
    tile = [(row, 4 * column) for row in range(rows) for column in range(0, width, lanes)]
    with r.loop(0, n, width) as column:
        corner, panel = c + 4 * column, b + column * (4 * units)
        totals = {at: r.cell(r.const(0, dot.total, lanes)) for at in tile}
        with r.when(resumes.ne(0)):
            for (row, offset), total in totals.items():
                total.value = r.load(dot.total, lanes, corner + row * stride, offset)
                r.prefetch(corner + row * stride, offset + 4 * width)
        with r.loop(0, units) as unit:
            offsets = range(0, 4 * width, 4 * lanes)
            right = {at: r.load(dot.total, lanes, panel + at, unit * (4 * width)) for at in offsets}
            for row in range(rows):
                left = r.load(dot.total, 1, a + 4 * skipped, 4 * unit + row * ROW_BYTES).splat(
                    lanes
                )
                for offset in offsets:
                    total = totals[row, offset]
                    total.value = dot.step(total.value, left, right[offset])
        for (row, offset), total in totals.items():
            if dot.biased:
                correction = r.load(Type.I32, 1, a, row * ROW_BYTES + 4 * DEPTH)
                total.value += select(skipped.eq(0), correction, 0)
            r.store(total.value, corner + row * stride, offset)
    return r
