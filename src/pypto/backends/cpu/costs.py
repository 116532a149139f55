"""Estimates of run time, in cycles, that decide which loops are worth waking threads for."""

import math
from collections.abc import Sequence

from pypto.backends.cpu import schedule
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.prover import at_most

WORTH_THREADS = 40_000
WORTH_A_CHUNK = 4_000

_USUAL_TRIPS = 8  # of a loop that has no small bound
_USUAL_LENGTH = 4096  # of an axis that has none


def _length(extent: Expr, capacity: int) -> int:
    """Blocks have a power of two as their bound, which only the prover can see."""
    if extent.value is not None:
        return max(extent.value, 0)
    bound = 1 << (min(capacity, _USUAL_LENGTH) - 1).bit_length()
    if at_most(extent, bound // 2):
        bound = next(2**k for k in range(bound.bit_length()) if at_most(extent, 2**k))
    return min(bound, capacity)


def points(node: nests.Nest | nests.Sort) -> int:
    return math.prod(_length(x.hi - x.lo, x.capacity) for x in node.axes)


class Costs:
    def __init__(self) -> None:
        self._known: dict[ir.Node, int] = {}

    def of_block(self, block: Sequence[ir.Node]) -> int:
        return sum(map(self.of, block))

    def of(self, node: ir.Node) -> int:
        if node not in self._known:
            self._known[node] = self._estimate(node)
        return self._known[node]

    def _estimate(self, node: ir.Node) -> int:
        match node:
            case nests.Nest() | nests.Sort():
                if isinstance(node, nests.Sort):
                    return 4 * points(node) * _length(node.length.hi, node.length.capacity)
                work = schedule.cost([*nests.operands(node), *nests.targets(node)])
                return 20 + points(node) * (work + 4) // 16
            case nests.Matmul():
                m, n, k = (min(max(e.hi, 0), 2**20) for e in (node.m, node.n, node.k))
                return (m + 4) * n * k // 16
            case ir.For():
                trips = node.count.hi if node.count.hi <= 2**16 else _USUAL_TRIPS
                return max(node.count.value or trips, 0) * self.of_block(node.body)
            case ir.If():
                return max(map(self.of_block, ir.blocks(node)))
        return 1

    def shares_work(self, block: Sequence[ir.Node]) -> bool:
        """Whether something in `block` would keep many threads busy by itself."""
        return any(
            self.of(node) >= 8 * WORTH_THREADS
            for node in ir.walk(block)
            if isinstance(node, nests.Matmul) or (isinstance(node, ir.For) and node.parallel)
        )
