"""Makes the only consumer of a product its epilogue, so that the totals never leave the cache.

contraction m, k, n: t[m, n] = sum(a[m, k] * b[k, n])
nest i, j: out[i, j] = bf16(t[i, j] + bias[j])

contraction m, k, n: t[m, n] = sum(a[m, k] * b[k, n])
    epilogue i, j: out[i, j] = bf16(t[i, j] + bias[j])
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from pypto.analysis import effects
from pypto.ir import nests, rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass

_SMALL = 256  # A batch of products with fewer totals each is better finished all at once.


@compiler_pass
def run(program: nests.Program) -> nests.Program:
    users = Counter(b for node in ir.walk(program.body) for b in set(nests.buffers(node)))

    def fused(block: Sequence[ir.Node]) -> list[ir.Node]:
        out: list[ir.Node] = []
        waiting: dict[ir.Buffer, nests.Contraction] = {}  # These could still move down to here.
        for node in block:
            written = effects.buffers_written([node]) if waiting else set()
            waiting = {
                totals: product
                for totals, product in waiting.items()
                if written.isdisjoint(nests.buffers(product))
            }
            ready = [waiting[b] for b in dict.fromkeys(nests.buffers(node)) if b in waiting]
            if isinstance(node, nests.Contraction):
                if users[node.total.buffer] == 2 and not node.initial:
                    waiting[node.total.buffer] = node
            elif isinstance(node, nests.Nest) and ready:
                product = max(ready, key=out.index)
                if _finishes(node, product):
                    out.remove(product)
                    node = dataclasses.replace(product, epilogue=node)
            out.append(rewriting.with_blocks(node, fused))
        return out

    return dataclasses.replace(program, body=fused(program.body))


def _finishes(nest: nests.Nest, product: nests.Contraction) -> bool:
    """Whether `nest` takes each total at a point of its own, so that it can run block by block."""
    total = product.total
    if product.batch and nests.capacity([product.m, *product.n]) < _SMALL:
        return False
    if nest.along is not None or any(target.lookups for target in nests.targets(nest)):
        return False
    reads = [access for access in nests.fetches(nest) if access.buffer is total.buffer]
    if len({x.offset for x in reads}) != 1 or any(
        x.limits or x.lookups or x.dtype is not total.dtype for x in reads
    ):
        return False
    base, strides = nests.affine(reads[0].offset, [axis.index for axis in nest.axes])
    if base is not ZERO or any(axis.lo is not ZERO for axis in nest.axes):
        return False
    # There are blocks only where the product is valid, so the nest must not reach any further.
    if not all(x.capacity > 1 or any(_fits(y, x) for y in nest.axes) for x in product.batch):
        return False
    theirs = {stride: x for stride, x in zip(strides, nest.axes) if x.capacity > 1}
    outer = {total.stride(x): x for x in (*product.batch, product.m) if x.capacity > 1}
    digits = {total.stride(x): x for x in product.n if x.capacity > 1}
    columns = nests.counting("n", nests.capacity(product.n), nests.length(product.n))
    return len(theirs) == sum(x.capacity > 1 for x in nest.axes) and any(
        theirs.keys() == ours.keys() and all(_fits(theirs[key], ours[key]) for key in ours)
        for ours in (outer | digits, outer | {total.stride(product.n[-1]): columns})
    )


def _fits(axis: nests.Axis, room: nests.Axis) -> bool:
    return axis.capacity <= room.capacity and at_most(axis.hi, room.hi)
