"""Cuts the columns of a few wide products into strips, so that many threads can share them.

Blocking cannot help a loop whose iterations each multiply a few rows by a large weight: there are
no rows to cut. A strip's columns are the same sums in the same order.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass
from pypto.passes.tile.staging import MAX_ROWS

TASKS = 32
# Each strip packs A again, so it has to be wide, and long enough to stream.
MIN_COLUMNS, MIN_BYTES = 128, 256 * 1024
_TOTAL = 4  # bytes of an element of C


@compiler_pass
def run(program: nests.Program) -> nests.Program:
    return dataclasses.replace(program, body=rewriting.expanded(program.body, _in_strips))


def _in_strips(loop: ir.Node) -> list[ir.Node]:
    if not (isinstance(loop, nests.For) and loop.parallel and loop.count.value):
        return [loop]
    work = [node for node in loop.body if not isinstance(node, nests.Let | ir.Check)]
    lets = loop.body[: len(loop.body) - len(work)]
    first = loop.body[len(lets)] if work else None
    if not isinstance(first, nests.Matmul) or not (columns := first.n.value):
        return [loop]
    count, column_bytes = 1, (first.k.value or 0) * first.stored.size
    while count * loop.count.value < TASKS and columns % (2 * count * MIN_COLUMNS) == 0:
        if columns // (2 * count) * column_bytes < MIN_BYTES:
            break
        count *= 2
    if count == 1 or work != loop.body[len(lets) :] or not _column_wise(work, first.n, loop.locals):
        return [loop]
    index, width = scalar.counter("strip", expr(count)), columns // count
    body = [_strip(node, index.expr * width, width) for node in work]
    inner = nests.For(index, expr(count), body, True, loop.locals, position=first.position)
    return [dataclasses.replace(loop, body=[*lets, inner], locals=())]


def _column_wise(work: Sequence[ir.Node], n: Expr, private: Sequence[ir.Buffer]) -> bool:
    """Whether `work` is products, and nests in which a column needs only that column of them."""
    strides: dict[ir.Buffer, Expr] = {}
    read: set[ir.Buffer] = set()
    written: Counter[ir.Buffer] = Counter()
    for node in work:
        if isinstance(node, nests.Matmul):
            c, plain = node.c, node.transposed and node.n is n and not node.resumes
            if not (plain and at_most(node.m, MAX_ROWS) and c.buffer in private):
                return False
            if c.offset is not ZERO or strides.setdefault(c.buffer, c.stride) is not c.stride:
                return False
            read |= {node.a.buffer, node.b.buffer}
        elif isinstance(node, nests.Nest) and node.along is None and node.axes:
            column = node.axes[-1]
            if column.lo is not ZERO or column.hi is not n:
                return False
            for access in nests.fetches(node):
                if access.buffer not in strides:
                    read.add(access.buffer)
                elif not _in_own_column(access, node, strides[access.buffer]):
                    return False
            if any(target.lookups for target in nests.targets(node)):
                return False
            written.update(target.buffer for target in nests.targets(node))
        else:
            return False
    alone = max(written.values(), default=0) == 1 and written.keys().isdisjoint(private)
    return alone and read.isdisjoint([*written, *private])


def _in_own_column(access: nests.Access, nest: nests.Nest, stride: Expr) -> bool:
    base, (*steps, across) = nests.affine(access.offset, [axis.index for axis in nest.axes])
    down = all(step is ZERO or step is stride for step in steps)
    return base is ZERO and down and across.value == _TOTAL and not access.lookups


def _strip(node: ir.Node, first: Expr, width: int) -> ir.Node:
    if isinstance(node, nests.Matmul):
        c = node.c._replace(offset=first * _TOTAL)
        b = node.b._replace(offset=node.b.offset + first * node.b.stride)
        return dataclasses.replace(node, c=c, b=b, n=expr(width))
    assert isinstance(node, nests.Nest)
    *rows, column = node.axes
    return dataclasses.replace(node, axes=(*rows, nests.Axis(column.index, first, first + width)))
