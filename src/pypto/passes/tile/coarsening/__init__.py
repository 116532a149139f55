"""Merges the user's tiles, so that a loop over small ones costs what one large product does.

    for i in range(32):                              for i in range(2):
        acc = zeros[16, n]                               x = load a[256*i : +256, 0 : +512]
        for p in range(32):                  ->          store out[256*i, 0] = x @ load b
            x = load a[16*i : +16, 16*p : +16]
            acc = acc + x @ load b[16*p : +16, :]
        store out[16*i, 0] = acc

A loop is coarsened if it only walks m, n, k or a batch axis of the products inside it. Several of
its iterations become one, whose tiles are that many times as long. Capacities stay static, and the
options bound them. Sums along k are reordered, and nothing else changes a value.
"""

import dataclasses
from collections.abc import Sequence, Set

from pypto.analysis import dependence, liveness
from pypto.analysis.effects import Effects, Storage
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Sym
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass
from pypto.passes.tile import dead_code, forwarding
from pypto.passes.tile.coarsening import ends, sums, unrolled
from pypto.passes.tile.coarsening.extents import CannotMerge, require
from pypto.passes.tile.coarsening.growth import Growth, dependents, written
from pypto.passes.tile.coarsening.planning import plan


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    if not any(isinstance(node, ir.Matmul) for node in ir.walk(function.body)):
        return function
    # A loop that is left with one trip disappears, which may let the one around it merge too.
    while (merged := unrolled.merged(function) or _Coarsener().run(function)) is not None:
        function = forwarding.run(merged)
        function = dataclasses.replace(function, body=sums.without_zeros(function.body))
        function = dead_code.run(function)
    return function


class _Coarsener:
    """Tries each loop once. Outer loops come first, and so have the first claim on memory."""

    def __init__(self) -> None:
        self.tried: set[Sym] = set()
        self.mergers = 0

    def run(self, function: ir.Function) -> ir.Function | None:
        known = -1
        while known != (known := self.mergers) and any(map(self.is_new, ir.walk(function.body))):
            self.effects = Effects()
            self.private = liveness.private(function, self.effects)
            function = dataclasses.replace(function, body=self.block(function.body, frozenset()))
        return function if self.mergers else None

    def is_new(self, node: ir.Node) -> bool:
        if not isinstance(node, ir.For) or node.index in self.tried:
            return False
        return any(isinstance(x, ir.Matmul) for x in ir.walk(node.body))

    def block(self, nodes: Sequence[ir.Node], conditions: Set[Expr]) -> list[ir.Node]:
        out: list[ir.Node] = []
        for node in nodes:
            if isinstance(node, ir.If):
                then = self.block(node.then, conditions | {node.condition})
                otherwise = self.block(node.otherwise, conditions)
                out.append(dataclasses.replace(node, then=then, otherwise=otherwise))
                continue
            if isinstance(node, ir.For) and self.is_new(node):
                self.tried.add(node.index)
                try:
                    out = self.merged(out, node, conditions)
                    continue
                except CannotMerge:
                    pass
            out.append(rewriting.with_blocks(node, lambda inner: self.block(inner, conditions)))
        return out

    def merged(self, before: list[ir.Node], old: ir.For, conditions: Set[Expr]) -> list[ir.Node]:
        """`before` and the loop, coarsened."""
        if at_most(old.count, 1):
            self.mergers += 1  # Peeling has left one trip, which forwarding will now inline.
            return [*before, old]
        require(not any(isinstance(x, ir.HostCall) for x in ir.walk(old.body)))
        first, loop = ends.peeled(old)
        before, loop = ends.unpeeled([*before, *first], loop, conditions)
        loop, after = ends.without_epilogue(loop)
        private = self.private[old] - self.effects.of_block(after).exposed
        shared = self.effects.of(loop).writes - private

        require(not at_most(loop.count, 1))
        trial = Growth(loop, shared, ZERO, 2)
        trial.body()
        size, is_whole, _ = merger = plan(trial)
        walked = {x for x in shared - trial.accumulators if isinstance(x, ir.Buffer)}
        require(not (walked and dependence.obstacle(loop, walked)))
        checks = _checks(loop, shared)

        count = scalar.minimum(loop.count, 1) if is_whole else scalar.ceil_divide(loop.count, size)
        index = scalar.counter(loop.index.name, count)
        body = Growth(loop, shared, ZERO if is_whole else index.expr * size, size).body()
        self.tried.add(index)
        self.mergers += 1
        merger.remark(loop)
        coarse = dataclasses.replace(loop, index=index, count=count, body=body)
        return [*before, *checks, coarse, *after]


def _checks(loop: ir.For, shared: Set[Storage]) -> list[ir.Node]:
    """A loop over the old iterations that makes just their checks, and so finds the same faults."""
    nodes = list(ir.walk(loop.body))
    checks = {x for x in nodes if isinstance(x, ir.Check)}
    if not checks:
        return []
    work = (x for x in nodes if isinstance(x, ir.Matmul) or written(x) in shared)
    left_out = dependents(loop.body, {*shared, *work})
    require(left_out.isdisjoint(checks))

    def expand(node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.For):
            return [node]
        # Without a position, the loop is not mistaken for the user's own by the tools.
        rest, epilogue = ends.without_epilogue(dataclasses.replace(node, position=None))
        return [rest, *epilogue]

    def kept(block: Sequence[ir.Node]) -> list[ir.Node]:
        return [rewriting.with_blocks(x, kept) for x in block if x not in left_out]

    return rewriting.expanded(rewriting.Copier({}).block(kept([loop])), expand)
