"""Turns a view that a loop takes in each iteration into one gather over all the iterations."""

import functools
from collections.abc import Sequence

from pypto.analysis.effects import syms_defined
from pypto.ir import reshapes, scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.expr import ONE, ZERO, Atom, Call, Expr, Sym, expr, exprs
from pypto.ir.prover import at_most
from pypto.ir.types import Type

_Limit = tuple[Expr, Expr]  # An element exists where `0 <= index < size` for each of these.


class NoGather(Exception):
    """The pages, or their offsets, are more than a gather can express."""


class Gatherer:
    """Lays the first `pages` values of `page` in `loop` end to end along `axis`.

    Each position in the result is named by the loop's index and a counter for each axis of the
    page. An expression of those becomes a tile of integers, with the pages as an axis of their own.
    """

    def __init__(self, loop: ir.For, page: ir.Tile, axis: int, pages: int) -> None:
        self.page, self.axis, self.build = page, axis, Builder()
        self.inside = set(ir.walk(loop.body))
        self.extracts = {x.sym: x.value for x in self.inside if isinstance(x, ir.Extract)}
        counters = [scalar.counter("element", expr(length)) for length in page.shape]
        self.point = tuple(counter.expr for counter in counters)
        self.axes = [*counters[:axis], loop.index, *counters[axis:]]
        self.shape = (*page.shape[:axis], pages, *page.shape[axis:])
        self.valid = list(exprs(self.shape))
        self.valid[axis] = scalar.clamp(loop.count, 0, pages)
        self.varying = syms_defined([loop]) | set(counters)
        self._known: dict[Atom, ir.Tile] = {}

    def nodes(self, condition: Expr) -> list[ir.Node]:
        """The last node is the result. A page is zeros unless `condition` holds for it."""
        source, point, limits = self._traced(self.page, self.point)
        valid, masks = list(self.valid), [(ZERO, condition)]
        for index, size in limits:
            if isinstance(sym := index.atom, Sym) and sym in self.axes and self._is_fixed(size):
                at = self.axes.index(sym)
                valid[at] = scalar.minimum(valid[at], size)
            else:
                masks.append((index, size))
        operands = source, *self._indices(point, masks)
        pages = self.build.emit(ir.Gather(source.dtype, self.shape, tuple(valid), operands))
        k, length = self.axis, self.page.shape[self.axis]
        shape = (*self.shape[:k], self.shape[k] * length, *self.shape[k + 2 :])
        self.build.reshape(pages, shape, (*valid[:k], valid[k] * length, *valid[k + 2 :]))
        return self.build.root.nodes

    def _is_fixed(self, *numbers: Expr) -> bool:
        return all(self.varying.isdisjoint(e.syms) for e in numbers)

    def _traced(
        self, tile: ir.Tile, point: Sequence[Expr]
    ) -> tuple[ir.Tile, Sequence[Expr], list[_Limit]]:
        """Follows an element back through views, to a tile that is the same in each iteration."""
        limits: list[_Limit] = []
        while tile in self.inside:
            limits += zip(point, tile.valid)
            match tile:
                case ir.Load() if self._is_fixed(*tile.ref.shape):
                    # A gather stops at the end of the tensor by itself.
                    sides = zip(point, tile.valid, tile.shape, tile.offsets, tile.ref.shape)
                    for index, valid, length, start, size in sides:
                        if not self._is_fixed(valid) and at_most(
                            scalar.minimum(size - start, length), valid
                        ):
                            limits = [x for x in limits if x != (index, valid)]
                            limits.append((index, expr(length)))
                    moved = [start + i for start, i in zip(tile.offsets, point)]
                    return self._whole(tile.ref), moved, limits
                case ir.Window():
                    point = [start + i for start, i in zip(tile.offsets, point)]
                case ir.Transpose():
                    point = [point[tile.axes.index(k)] for k in range(len(point))]
                case ir.Reshape() if not tile.packs and 0 not in tile.shape:
                    point = _unflattened(tile, point)
                case _:
                    raise NoGather
            (tile,) = tile.operands
        return tile, point, limits

    def _whole(self, ref: ir.Ref) -> ir.Tile:
        shape = tuple(ir.UNBOUNDED if size.value is None else size.value for size in ref.shape)
        origin = (ZERO,) * len(shape)
        return self.build.emit(ir.Load(ref.buffer.dtype, shape, ref.shape, (), ref, origin))

    def _indices(self, point: Sequence[Expr], limits: Sequence[_Limit]) -> list[ir.Tile]:
        """A broken limit makes one index -1. It is one that varies as the limit does, if any."""
        point = list(point)
        for index, size in dict.fromkeys(limits):
            holds = scalar.logical_and(scalar.less_equal(0, index), scalar.less(index, size))
            if holds is not ONE:
                at = max(range(len(point)), key=lambda k: len(point[k].syms & holds.syms))
                point[at] = scalar.select(holds, point[at], -1)
        return list(map(self._lifted, point))

    def _lifted(self, e: Expr) -> ir.Tile:
        """The values of `e` at all positions."""
        if self._is_fixed(e):
            return self.build.splat(e, Type.I64, [1] * len(self.shape))
        rest, parts = e, []
        for atoms, scale in e.terms:
            if not self._is_fixed(term := scalar.product(x.expr for x in atoms) * scale):
                rest -= term
                factors = [*map(self._atom, atoms), *[self._lifted(expr(scale))] * (scale != 1)]
                parts.append(self._folded("mul", factors))
        return self._folded("add", parts if rest is ZERO else [self._lifted(rest), *parts])

    def _folded(self, op: str, tiles: Sequence[ir.Tile]) -> ir.Tile:
        return functools.reduce(functools.partial(self.build.map, op), tiles)

    def _atom(self, atom: Atom) -> ir.Tile:
        if atom not in self._known:
            if self._is_fixed(atom.expr):
                tile = self._lifted(atom.expr)
            else:
                tile = self._call(atom) if isinstance(atom, Call) else self._symbol(atom)
            self._known[atom] = self.build.convert(tile, Type.I64)
        return self._known[atom]

    def _call(self, call: Call) -> ir.Tile:
        args = list(map(self._lifted, call.args))
        if call.op == "select":
            return self.build.map("select", self.build.map("ne", args[0], 0), *args[1:])
        if call.op in ("div", "mod"):
            # Scalars round toward zero and tiles round down, which agree only here.
            if not (at_most(0, call.args[0]) and at_most(1, call.args[1])):
                raise NoGather
            return self.build.map(f"floor_{call.op}", *args)
        return self.build.map(call.op, *args)

    def _symbol(self, sym: Atom) -> ir.Tile:
        rank = len(self.shape)
        if not isinstance(sym, Sym) or sym not in {*self.axes, *self.extracts}:
            raise NoGather
        if sym in self.axes:
            at = self.axes.index(sym)
            return self.build.iota(rank, at, self.shape[at], Type.I64)
        entry = self.extracts[sym]
        table, point, limits = self._traced(entry, [ZERO] * len(entry.shape))
        indices = self._indices(point, limits)
        shape = [max(x.shape[k] for x in indices) for k in range(rank)]
        return self.build.gather(table, indices, shape)


def _unflattened(reshape: ir.Reshape, point: Sequence[Expr]) -> list[Expr]:
    """The same element in the source, provided that this needs no division."""
    source = reshape.operands[0]
    moved = [ZERO] * len(source.shape)
    for (axis, *others), parts in reshapes.groups(source.shape, reshape.shape):
        if others:
            raise NoGather
        for part in parts:
            moved[axis] = moved[axis] * reshape.shape[part] + point[part]
    return moved
