"""Picks the route of a product, and shares it among threads."""

from pypto.backends.cpu import context
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import blocked, dots, streamed
from pypto.backends.cpu.matmul.operands import ceil
from pypto.backends.cpu.matmul.product import Product
from pypto.backends.cpu.target import Target
from pypto.ir import nests, scalar
from pypto.ir.expr import ZERO
from pypto.ir.types import Type

WORTH_THREADS = 2**19  # multiplications
_SMALL = 128 * 128  # elements of B
_STRIP, _BAND = 64, 24  # the fewest columns and rows that a thread takes


def most_tasks(node: nests.Matmul) -> int:
    return max(-(-node.n.hi // _STRIP) * -(-node.m.hi // _BAND), 1)


def call(frame: Frame, node: nests.Matmul) -> None:
    r, arguments = frame.routine, [frame.context]
    for matrix in node.c, node.a, node.b:
        arguments += [frame.address(matrix.buffer, matrix.offset), frame.integer(matrix.stride)]
    arguments += [*map(frame.integer, (node.m, node.n, node.k)), r.const(int(node.resumes))]
    many, few = (Product(node.dtype, node.stored, node.transposed, x).name for x in (False, True))
    streams = scalar.less_equal(node.m, streamed.MAX_ROWS)
    small = streams.value is None and node.n.hi * node.k.hi <= _SMALL
    # A second routine must be worth compiling, and beside the matrix unit packing is all the work.
    if small or dots.choose(node.dtype, r.target).tiled:
        streams = ZERO
    if streams.value is not None:
        r.call(few if streams.value else many, *arguments)
        return
    with r.when(frame.integer(streams).ne(0)):
        r.call(few, *arguments)
    with r.otherwise():
        r.call(many, *arguments)


def build(product: Product, target: Target) -> Module:
    """`matmul(context, c, c_stride, a, a_stride, b, b_stride, m, n, k, resumes)`."""
    module, route = Module(), streamed if product.streamed else blocked
    dot = dots.choose(product.dtype, target)
    alone, height = module.add(route.build(module, product, dot, target)), blocked.heights(dot)[-1]
    task = module.add(_task(alone, product, target))
    r = Routine(product.name, target)
    own, *arguments = r.parameters(11)
    m, n, k, resumes = arguments[-4:]
    threads = r.load(Type.I64, 1, own, context.THREADS)
    with r.when((m > 0) & (n > 0) & ((k > 0) | resumes.eq(0))):
        with r.when((threads > 1) & ((m + 4) * n * k >= WORTH_THREADS)):
            # Columns are cut first: each cut of the rows reads B again, which costs more.
            wanted = (1 if product.streamed and not product.transposed else 4) * threads
            columns = (ceil(n, wanted) + _STRIP - 1) & -_STRIP
            columns = columns.min(4 * blocked.COLUMNS if product.streamed else blocked.COLUMNS)
            rows = ceil(m, ceil(wanted, ceil(n, columns))).max(_BAND)
            rows = ceil(rows, height) * height
            job = r.stack(8 * 12)
            for slot, word in enumerate([*arguments, rows, columns]):
                r.store(word, job, 8 * slot)
            count = ceil(m, rows) * ceil(n, columns)
            r.call("fork_join", own, r.address_of(task), job, count, 1, 1)
        with r.otherwise():
            r.call(alone, own, *arguments)
    module.add(r, export=True)
    return module


def _task(alone: str, product: Product, target: Target) -> Routine:
    r = Routine("task", target)
    job, own, start, stop = r.parameters(4)
    c, c_stride, a, a_stride, b, b_stride, m, n, k, resumes, rows, columns = (
        r.load(Type.I64, 1, job, 8 * slot) for slot in range(12)
    )
    with r.loop(start, stop) as index:
        row, column = index / ceil(n, columns) * rows, index % ceil(n, columns) * columns
        r.call(
            alone,
            own,
            *(c + row * c_stride + 4 * column, c_stride),
            *(a + row * a_stride, a_stride),
            *(b + column * (b_stride if product.transposed else product.stored.size), b_stride),
            *((m - row).min(rows), (n - column).min(columns), k, resumes),
        )
    return r
