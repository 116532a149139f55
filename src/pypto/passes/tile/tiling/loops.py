"""One loop over the parts of some statements and sums."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from pypto.ir import primitives, scalar, unbounded
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.types import Type
from pypto.passes.tile.tiling import lengths
from pypto.passes.tile.tiling.parts import Cone, Cut, Parts, replaced


class Root(NamedTuple):
    """A store, or a tile that combines along an axis, with the cuts of what it takes."""

    node: ir.Store | ir.Reduce | ir.Matmul
    cuts: Sequence[Cut]

    @property
    def extent(self) -> Expr:
        tile, axis, _ = self.cuts[0]
        return tile.valid[axis]


class Loop:
    """`order` gives the place of each node in its block, which the parts keep."""

    def __init__(
        self, roots: Sequence[Root], movable: Set[ir.Tile], order: Mapping[ir.Node, int]
    ) -> None:
        self.roots = roots
        self.cone = cone = Cone(movable, [cut for root in roots for cut in root.cuts])
        sums_products = any(isinstance(root.node, ir.Matmul) for root in roots)
        self.length = lengths.length(cone, sums_products=sums_products)
        count = scalar.ceil_divide(roots[0].extent, self.length)
        if any(_combination(root.node) in ("min", "max") for root in roots):
            count = scalar.maximum(count, 1)  # An empty part gives the extreme of no elements.
        index = scalar.counter("part", count)
        self._first = index.expr * self.length
        self._parts = Parts(cone, self._first, self.length)
        self.before: list[ir.Node] = []
        self.after: list[ir.Node] = []
        self.totals: dict[ir.Tile, ir.Tile] = {}  # what stands for each sum after the loop

        body: list[ir.Node] = [x for cut in cone.windows for x in self._parts.make(cut)]
        steps: list[tuple[ir.Node, Cut | Root]] = [(cut.tile, cut) for cut in cone.sources]
        steps += [(root.node, root) for root in roots]
        for _, step in sorted(steps, key=lambda pair: order[pair[0]]):
            body += self._parts.make(step) if isinstance(step, Cut) else self._finish(step)
        self.node = ir.For(index, count, body, position=roots[0].node.position)

    def _finish(self, root: Root) -> list[ir.Node]:
        node, operands = root.node, tuple(self._parts[cut] for cut in root.cuts)
        if isinstance(node, ir.Store):
            axis = root.cuts[0].axis
            offsets = replaced(node.offsets, axis, node.offsets[axis] + self._first)
            return [dataclasses.replace(node, offsets=offsets, value=operands[0])]
        return self._accumulate(node, dataclasses.replace(node, operands=operands))

    def _accumulate(self, whole: ir.Tile, part: ir.Tile) -> list[ir.Node]:
        """The error of a reduction must not grow with its length, so its parts add up in F64."""
        op, box = _combination(whole), (whole.shape, whole.valid)
        assert op
        is_widened = isinstance(whole, ir.Reduce) and (op, whole.dtype) == ("add", Type.F32)
        dtype = Type.F64 if is_widened else whole.dtype
        ref, origin = unbounded.local("total", dtype, whole), (ZERO,) * len(whole.shape)
        start = ir.Splat(dtype, *box, (), dtype.fit(primitives.identity(op, dtype)))
        before: list[ir.Node] = [ir.Alloc(ref), start, ir.Store(ref, origin, start)]
        terms, totals = [part], list[ir.Tile]([ir.Load(dtype, *box, (), ref, origin)])
        if is_widened:
            terms.append(ir.Map(dtype, *box, (part,), "convert"))
            totals.append(ir.Map(whole.dtype, *box, (totals[0],), "convert"))
        inside: list[ir.Node] = [*terms, ir.Store(ref, origin, terms[-1], op)]
        for node in (*before, *inside, *totals):
            node.position = whole.position
        self.before += before
        self.after += totals
        self.totals[whole] = totals[-1]
        return inside


def _combination(node: ir.Node) -> ir.Combine | None:
    return (
        node.op if isinstance(node, ir.Reduce) else "add" if isinstance(node, ir.Matmul) else None
    )
