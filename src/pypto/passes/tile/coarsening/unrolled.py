"""Merges the terms of a sum that Python has unrolled, such as `a0 @ b0 + a1 @ b1`."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence, Set

from pypto.analysis.effects import buffers_written
from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import expr
from pypto.passes.tile import rerolling
from pypto.passes.tile.coarsening import sums
from pypto.passes.tile.coarsening.extents import CannotMerge, require
from pypto.passes.tile.coarsening.growth import Growth
from pypto.passes.tile.coarsening.planning import plan


def merged(function: ir.Function) -> ir.Function | None:
    """`function` with fewer terms in its sums, if any could be merged."""
    merger = _Merger(function)
    body = merger.block(function.body)
    if not merger.renewed:
        return None
    return dataclasses.replace(function, body=rewriting.replaced(body, merger.renewed))


class _Merger:
    def __init__(self, function: ir.Function) -> None:
        self.users = collections.defaultdict[ir.Node, list[ir.Node]](list)
        for node in ir.walk(function.body):
            for tile in ir.inputs(node):
                self.users[tile].append(node)
        self.renewed: dict[ir.Tile, ir.Tile] = {}

    def block(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        out: list[ir.Node] = []
        for node in nodes:
            out.append(rewriting.with_blocks(node, self.block))
            if isinstance(node, ir.Tile) and self.is_total(node):
                out[-1:-1] = self.shortened(node, nodes)
        return out

    def is_total(self, tile: ir.Tile) -> bool:
        users = self.users[tile]
        return sums.continues(tile, tile) and not all(sums.continues(x, tile) for x in users)

    def shortened(self, total: ir.Tile, block: Sequence[ir.Node]) -> list[ir.Node]:
        """The nodes that compute `total` from fewer terms, or none."""
        new: list[ir.Node] = []
        terms: list[ir.Tile] = []
        for _, alike in itertools.groupby(sums.terms(total), _kind):
            run = list(alike)
            try:
                nodes, run = self.products(run, total, block)
                new += nodes
            except CannotMerge:
                pass
            terms += run
        if not new:
            return []
        (value, *rest), box = terms, (total.dtype, total.shape, total.valid)
        if not rest:  # A lone term must still get the valid box of the sum.
            new.append(value := ir.Splat(*box, (), total.dtype.fit(0)))
        for term in rest or terms:
            new.append(value := ir.Map(*box, (value, term), "add", position=total.position))
        self.renewed[total] = value
        return new

    def products(
        self, run: Sequence[ir.Tile], total: ir.Tile, block: Sequence[ir.Node]
    ) -> tuple[list[ir.Node], list[ir.Tile]]:
        """Fewer terms with the sum of those in `run`, after the nodes that define them."""
        require(len(run) > 1 and isinstance(run[0], ir.Matmul))
        if (found := rerolling.rerolled(run, {})) is None:
            raise CannotMerge
        loop, originals = found
        loads = [x for x in originals if isinstance(x, ir.Load)]
        writes = buffers_written(block)
        require(set(block).issuperset(loads) and writes.isdisjoint(x.ref.buffer for x in loads))
        require(self.serve_only({x for x in originals if isinstance(x, ir.Matmul)}, total))
        *_, term = (x for x in loop.body if isinstance(x, ir.Tile))
        trial = Growth(loop, set(), expr(0), 2)
        trial.summed(term)
        merger = plan(trial)
        merger.remark(loop)
        groups = range(0, len(run), merger.iterations)
        growths = [Growth(loop, set(), expr(first), merger.iterations) for first in groups]
        terms = [growth.summed(term) for growth in growths]
        invariant = [x for x in loop.body if x not in trial.varying]
        return [*invariant, *(x for growth in growths for x in growth.made())], terms

    def serve_only(self, tiles: Set[ir.Node], total: ir.Tile) -> bool:
        """Whether the old products will be dead, so that their work is not done twice."""
        seen, stack = {total, *tiles}, list(tiles)
        while stack:
            if not isinstance(node := stack.pop(), ir.Tile):
                return False
            stack += (fresh := set(self.users[node]) - seen)
            seen |= fresh
        return True


def _kind(term: ir.Tile) -> object:
    return type(term), term.valid, [x.shape for x in term.operands]
