"""Estimates of run time, in cycles, that decide which loops are worth waking threads for."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pypto._tuning import options
from pypto.backends.cpu import schedule
from pypto.backends.cpu.matmul import entry as matmul
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.prover import at_most

_AWAKE = 8  # so much less is worth threads inside a sequential loop, where they never sleep

_USUAL_TRIPS = 8  # of a loop that has no small bound
_USUAL_LENGTH = 4096  # of an axis that has none


def _length(extent: Expr, capacity: int) -> int:
    """Blocks have a power of two as their bound, which only the prover can see."""
    if extent.value is not None:
        return max(extent.value, 0)
    bound = 1 << (min(capacity, _USUAL_LENGTH) - 1).bit_length()
    while bound > 1 and at_most(extent, bound // 2):  # downwards, since failed proofs cost most
        bound //= 2
    return min(bound, capacity)


def points(node: nests.Nest | nests.Sort) -> int:
    return math.prod(_length(x.hi - x.lo, x.capacity) for x in node.axes)


class Shared(NamedTuple):
    cost: int
    tasks: int  # that it falls into, at most


class Costs:
    def __init__(self, program: nests.Program) -> None:
        self._known: dict[ir.Node, int] = {}
        self._repeated = set(self._in_long_loops(program.body, False))
        found = {self.of(x) for x in ir.walk(program.body) if isinstance(x, nests.Nest)}
        self._least_major = min(sorted(found)[-options().major_nests :], default=0)

    def is_minor(self, nest: nests.Nest) -> bool:
        """Whether so many kinds of nest take longer that this one should be quick to compile."""
        return self.of(nest) < self._least_major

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
                return _trips(node) * self.of_block(node.body)
            case ir.If():
                return max(map(self.of_block, ir.blocks(node)))
        return 1

    def inside(self, block: Sequence[ir.Node]) -> Shared:
        """The part of a block that would keep threads busy by itself."""
        parts = [
            self._shared(node) for node in block if self.of(node) >= 2 * options().threaded_cycles
        ]
        cost = sum(part.cost for part in parts)
        return Shared(cost, round(cost / sum(x.cost / x.tasks for x in parts)) if cost else 1)

    def _shared(self, node: ir.Node) -> Shared:
        if isinstance(node, nests.Matmul):
            return Shared(self.of(node), matmul.most_tasks(node))
        if isinstance(node, ir.For) and node.parallel:
            within = self.inside(node.body)
            tasks = within.tasks if 2 * within.cost > self.of_block(node.body) else 1
            return Shared(self.of(node), max(_trips(node), tasks))
        cost, tasks = max(map(self.inside, ir.blocks(node)), default=Shared(0, 1))
        return Shared(cost * (_trips(node) if isinstance(node, ir.For) else 1), tasks)

    def least_iterations(self, loop: ir.For) -> int:
        """That are worth threads."""
        worth = options().threaded_cycles // (_AWAKE if loop in self._repeated else 1)
        return max(-(-worth // max(self.of_block(loop.body), 1)), 2)

    def _in_long_loops(self, block: Sequence[ir.Node], inside: bool) -> Iterator[ir.Node]:
        for node in block:
            if isinstance(node, ir.For) and node.may_be_parallel:
                yield from [node] * inside
                continue
            long = isinstance(node, ir.For) and self.of(node) >= 2 * options().threaded_cycles
            for inner in ir.blocks(node):
                yield from self._in_long_loops(inner, inside or long)


def _trips(loop: ir.For) -> int:
    return max(loop.count.value or (loop.count.hi if loop.count.hi <= 2**16 else _USUAL_TRIPS), 0)


def is_ragged(loop: ir.For) -> bool:
    """Whether the loops inside may be longer in one iteration than in another."""
    nodes = list(ir.walk(loop.body))
    varying = {loop.index, *(node.sym for node in nodes if isinstance(node, nests.Let))}
    loops = (x for x in nodes if isinstance(x, ir.For) and x.index.name != "block")
    return any(x.count.syms & varying for x in loops)
