"""Moves an independent loop out of the sequential loop whose whole work it is.

    for t in range(steps):                      parallel for j in range(4):
        parallel for j in range(4):       =>        for t in range(steps):
            h[j] = h[j] * a + x[t, j]                   h[j] = h[j] * a + x[t, j]

Threads then meet once instead of at every step, and each part of the state stays in one cache.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence, Set

from pypto.analysis import cost, footprint
from pypto.ir import nests, rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import Sym
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass

_PRELUDE = 8  # What comes before the inner loop must be so many times shorter than an iteration.


@compiler_pass
def run(program: nests.Program) -> nests.Program:
    return dataclasses.replace(program, body=rewriting.expanded(program.body, _interchanged))


def _interchanged(outer: ir.Node) -> list[ir.Node]:
    if not isinstance(outer, nests.For) or outer.may_be_parallel or not outer.body:
        return [outer]
    *prelude, inner = outer.body
    if not (isinstance(inner, nests.For) and inner.parallel):
        return [outer]
    nodes = list(ir.walk([outer]))
    if not all(type(x) in (nests.Nest, nests.For, nests.Let, ir.If, ir.Check) for x in nodes):
        return [outer]
    changing = {x.index for x in nodes if isinstance(x, nests.For)}
    changing |= {x.sym for x in nodes if isinstance(x, nests.Let)}
    private = {buffer for x in nodes if isinstance(x, nests.For) for buffer in x.locals}
    if (
        inner.count.syms & changing
        or any(buffer.volatile for x in nodes for buffer in nests.buffers(x))
        or not _may_repeat(prelude, inner, private)
        or not _keeps_apart(inner, changing, private)
    ):
        return [outer]
    own = (*outer.locals, *inner.locals)
    steps = dataclasses.replace(outer, body=[*prelude, *inner.body], locals=own)
    return [dataclasses.replace(inner, body=[steps], locals=())]


def _may_repeat(prelude: Sequence[ir.Node], inner: nests.For, private: Set[ir.Buffer]) -> bool:
    """Whether each iteration of `inner` may run the statements before it for itself.

    A check must run even if there is no iteration.
    """
    nodes, costs = list(ir.walk(prelude)), cost.Costs()
    written = {access.buffer for x in ir.walk(inner.body) for access in nests.targets(x)}
    return (
        (at_most(1, inner.count) or not any(isinstance(x, ir.Check) for x in nodes))
        and all(access.buffer in private for x in nodes for access in nests.targets(x))
        and all(written.isdisjoint(nests.buffers(x)) for x in nodes)
        and _PRELUDE * costs.of_block(prelude) <= costs.of_block(inner.body)
    )


def _keeps_apart(inner: nests.For, changing: Set[Sym], private: Set[ir.Buffer]) -> bool:
    """Whether two iterations of `inner` stay independent when they are at different steps."""
    writes: dict[ir.Buffer, list[footprint.Footprint]] = defaultdict(list)
    reads: dict[ir.Buffer, list[footprint.Footprint]] = defaultdict(list)
    rows = _rows(inner)
    for node in ir.walk(inner.body):
        axes, across = (
            node.axes if isinstance(node, nests.Nest) else (),
            rows.get(node, inner.index),
        )
        for found, accesses in (reads, nests.fetches(node)), (writes, nests.targets(node)):
            for access in accesses:
                if access.buffer not in private:
                    found[access.buffer].append(footprint.of_access(access, axes, across, changing))
    return not any(footprint.may_overlap(x, x + reads[buffer]) for buffer, x in writes.items())


def _rows(loop: nests.For) -> dict[ir.Node, Sym]:
    """If `loop` cuts an axis of each of its nests into the same blocks, the index of each axis.

    The addresses in such nests name that index, and not the loop's.
    """
    found: dict[ir.Node, nests.Axis] = {}
    for node in loop.body:
        axes = node.axes if isinstance(node, nests.Nest) else ()
        if not (cut := [axis for axis in axes if loop.index in axis.lo.syms]):
            return {}
        found[node] = cut[0]
    height = found[loop.body[0]].lo.split(loop.index)[0].value or 0 if found else 0
    first = loop.index.expr * height
    if not all(row.lo is first and at_most(row.hi, first + height) for row in found.values()):
        return {}
    return {node: row.index for node, row in found.items()}
