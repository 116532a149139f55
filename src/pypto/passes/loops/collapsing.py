"""Collapses directly nested independent loops into one, which gives threads more to share.

parallel for i in range(m):                 parallel for t in range(m * n):
    parallel for j in range(n):       =>        i, j = t / n, t % n
        work(i, j)                              work(i, j)
"""

import dataclasses

from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.prover import at_most
from pypto.ir.types import Type
from pypto.passes import compiler_pass


@compiler_pass
def run(program: nests.Program) -> nests.Program:
    return dataclasses.replace(program, body=rewriting.expanded(program.body, _collapsed))


def _collapsed(outer: ir.Node) -> list[ir.Node]:
    if not (isinstance(outer, nests.For) and outer.parallel and outer.body):
        return [outer]
    *reads, inner = outer.body
    lets = [node for node in reads if isinstance(node, nests.Let)]
    checks = [node for node in reads if isinstance(node, ir.Check)]
    if not (isinstance(inner, nests.For) and inner.parallel) or len(lets + checks) < len(reads):
        return [outer]
    # A check must run even if the inner loop does not.
    if checks and not at_most(1, inner.count):
        return [outer]
    # The reads are repeated for each inner iteration, so none may see what another one wrote.
    nodes = list(ir.walk(inner.body))
    written = {access.buffer for node in nodes for access in nests.targets(node)}
    used = {buffer for node in nodes for buffer in nests.buffers(node)}
    if (
        inner.count.syms & {outer.index, *(let.sym for let in lets)}
        or any(buffer in written for let in lets for buffer in nests.buffers(let))
        or not used.isdisjoint(outer.locals)
    ):
        return [outer]
    rows, columns = (scalar.maximum(loop.count, 0) for loop in (outer, inner))
    count = rows * columns
    index = scalar.counter(outer.index.name, count)
    row = scalar.divide(index.expr, columns)
    body = [
        nests.Let(outer.index, nests.Index(Type.I64, row)),
        *reads,
        nests.Let(inner.index, nests.Index(Type.I64, index.expr - row * columns)),
        *inner.body,
    ]
    return [nests.For(index, count, body, True, inner.locals, position=outer.position)]
