"""Where each tile lives while a function is lowered, and the nests that put it there."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pypto.ir import nests, remarks, reshapes, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Int, Sym, expr, exprs
from pypto.ir.prover import at_most
from pypto.passes.bufferize import fusion
from pypto.passes.bufferize.elements import Elements, Place, Point, Split

Range = tuple[Expr, Expr]
Compute = Callable[[Elements, Point], nests.Output]

_MAX_SPLITS = 2  # nested ones, for concatenations along different axes


class Storage:
    def __init__(self) -> None:
        self.places: dict[ir.Tile, Place] = {}
        self.out: list[ir.Node] = []
        self.locals: list[ir.Buffer] = []  # of the innermost loop
        self.position: ir.Position | None = None
        self._sources: dict[ir.Tile, ir.Tile] = {}
        self._moves: list[tuple[ir.Tile, Place | None]] = []
        self._axes: dict[tuple[int, int, Expr, Expr], nests.Axis] = {}

    # Blocks

    def emit(self, *nodes: ir.Node) -> None:
        for node in nodes:
            node.position = node.position or self.position
        self.out += nodes

    def settle(self, tile: ir.Tile, place: Place) -> Place:
        self._moves.append((tile, self.places.get(tile)))
        self.places[tile] = place
        return place

    @contextmanager
    def block(self) -> Iterator[list[ir.Node]]:
        """Collects statements. Tiles that are put into memory there are not so afterwards."""
        outer, self.out, moves = self.out, [], len(self._moves)
        yield self.out
        self.out = outer
        while len(self._moves) > moves:
            tile, place = self._moves.pop()
            if place is None:
                del self.places[tile]
            else:
                self.places[tile] = place

    @contextmanager
    def loop(self, index: Sym, count: Expr, parallel: bool, apart: Expr = ZERO) -> Iterator[None]:
        outer, self.locals, position = self.locals, [], self.position
        with self.block() as body:
            yield
        own, self.locals = tuple(self.locals), outer
        self.emit(nests.For(index, count, body, parallel, own, apart=apart, position=position))

    # Nests

    def axis(self, number: int, capacity: int, lo: Expr, hi: Expr) -> nests.Axis:
        """Equal ranges share their index, so that equal accesses have equal offsets."""
        key = number, capacity, lo, hi
        if key not in self._axes:
            upper = dict.fromkeys([hi - 1, scalar.if_positive(hi) - 1])
            index = Sym(f"x{number}", max(lo.lo, 0), capacity - 1, upper=upper)
            self._axes[key] = nests.Axis(index, lo, hi)
        return self._axes[key]

    def box(
        self, shape: Sequence[int], ranges: Sequence[Range], keep: int | None = None
    ) -> tuple[dict[int, nests.Axis], Point]:
        """The axes that vary, by position, and a point of the box."""
        axes, point = {}, []
        for k, (lo, hi) in enumerate(ranges):
            # The last axis counts from 0, so that equally long pieces of a row can be merged.
            start = (lo.value or 0) * (k == len(shape) - 1)
            if k == keep or lo.value is None or hi - lo is not ONE:
                capacity = max(min(shape[k], hi.hi) - start, 1) if start else shape[k]
                axes[k] = self.axis(len(shape) - k, capacity, lo - start, hi - start)
            point.append(axes[k].index.expr + start if k in axes else lo)
        return axes, tuple(point)

    def covering(
        self,
        shape: Sequence[int],
        ranges: Sequence[Range],
        compute: Compute,
        *,
        root: ir.Tile | None = None,
        along: int | None = None,
        splits: int = _MAX_SPLITS,
    ) -> list[nests.Nest]:
        """The nests that compute an output over a box: one, or one for each piece."""
        if any(at_most(hi, lo) for k, (lo, hi) in enumerate(ranges) if k != along):
            return []
        axes, point = self.box(shape, ranges, along)
        indices = {axis.index: k for k, axis in axes.items()}
        divisible = {index for index, k in indices.items() if splits and k != along}
        try:
            output = compute(elements := Elements(self, indices.keys(), divisible, root), point)
        except Split as split:
            k = indices[split.index]
            (lo, hi), found = ranges[k], []
            for start, stop in itertools.pairwise([0, *split.cuts, shape[k]]):
                piece = [*ranges]
                piece[k] = scalar.maximum(lo, start), scalar.minimum(hi, stop)
                found += self.covering(
                    shape, piece, compute, root=root, along=along, splits=splits - 1
                )
            return found
        remarks.note("nest", self.position, elements.computed)
        position = None if along is None else list(axes).index(along)
        return [nests.Nest(tuple(axes.values()), (output,), position)]

    def writes(
        self, tile: ir.Tile, place: Place, combine: ir.Combine | None = None
    ) -> list[nests.Nest]:
        """Nests that write the valid box of `tile`, as far as it lies within `place`."""
        ranges = [
            (scalar.maximum(-start, 0), scalar.minimum(valid, size - start))
            for start, valid, size in zip(place.origin, tile.valid, place.sizes, strict=True)
        ]

        def compute(elements: Elements, point: Point) -> nests.Output:
            target = nests.Access(tile.dtype, place.buffer, place.offset(point))
            return nests.Output(target, elements.element(tile, point), combine)

        return self.covering(tile.shape, ranges, compute, root=tile)

    # Temporaries

    def temporary(self, tile: ir.Tile, shape: Sequence[int] | None = None) -> ir.Ref:
        shape = shape or tile.shape
        sizes = exprs(v if n >= ir.UNBOUNDED else n for n, v in zip(shape, tile.valid))
        ref = ir.Ref(ir.Buffer("temporary", tile.dtype, scalar.product(sizes).value), sizes)
        if ref.buffer.size is None:
            self.emit(nests.Allocate(ref))
        else:
            self.locals.append(ref.buffer)
        return ref

    def copy(self, tile: ir.Tile) -> ir.Ref:
        ref = self.temporary(tile)
        self.emit(*self.writes(tile, Place.of(ref)))
        return ref

    def materialise(self, tile: ir.Tile) -> Place:
        return self.settle(tile, Place.of(self.copy(tile)))

    def addressed(self, tile: ir.Tile, *, rows: bool = False) -> Place:
        """A place that holds all of the valid box, with contiguous `rows` if asked."""
        place = self.in_place(tile)
        if place and (not rows or place.strides[-1].value == tile.dtype.size):
            return place
        return self.materialise(tile)

    def in_place(self, tile: ir.Tile) -> Place | None:
        """The place that holds all of the valid box, if there is one."""
        axes, point = self.box(tile.shape, whole(tile.valid))
        value = Elements(self, {axis.index for axis in axes.values()}).element(tile, point)
        if not isinstance(value, nests.Access) or value.limits or value.lookups:
            return None
        base, found = nests.affine(value.offset, [axis.index for axis in axes.values()])
        size, by_axis = expr(tile.dtype.size), dict(zip(axes, found))
        strides = tuple(by_axis.get(k, size) for k in range(len(point)))
        known = self.places.get(tile)
        sizes = known.sizes if known and set(known.origin) == {ZERO} else tile.valid
        return Place(value.buffer, strides, sizes, (ZERO,) * len(point), base)

    def source(self, reshape: ir.Reshape) -> ir.Tile:
        """A tile with the reshape's elements: its operand, or what `merge_axes` has made of it."""
        merged = self._sources.get(reshape)
        return merged if merged in self.places and merged else reshape.operands[0]

    def is_view(self, tile: ir.Tile) -> bool:
        """Whether it only picks elements from memory, at affine addresses."""
        if tile in self.places:
            return True
        if isinstance(tile, ir.Reshape) and fusion.merges_axes(tile):
            return self.source(tile) in self._sources.values()
        return isinstance(tile, fusion.VIEWS) and self.is_view(tile.operands[0])

    def merge_axes(self, node: ir.Reshape, *, copies: bool = True) -> ir.Tile:
        """Gives a reshape a source in memory in which each group of axes is a single one.

        Without `copies` it does so only if the operand lies like that already.
        """
        x = node.operands[0]
        groups = [axes for axes, _ in reshapes.groups(x.shape, node.shape)]
        inner = {axis for axes in groups for axis in axes[1:]}
        inner |= {axis for axis, size in enumerate(x.shape) if size == 1}
        if not reshapes.is_full(x, list(inner)):
            x = resized(x, [x.shape[k] if k in inner else v for k, v in enumerate(x.valid)])
        place = self.in_place(x) if copies or self.is_view(x) else None
        pairs = (pair for axes in groups for pair in itertools.pairwise(axes))
        if not place or any(
            place.strides[a] is not place.strides[b] * x.shape[b] for a, b in pairs
        ):
            if not copies:
                return node.operands[0]
            place = Place.of(self.copy(x)) if place else self.materialise(x)
        runs = [math.prod(x.shape[axis] for axis in axes[1:]) for axes in groups]
        shape = tuple(x.shape[axes[0]] * run for axes, run in zip(groups, runs))
        valid = tuple(x.valid[axes[0]] * run for axes, run in zip(groups, runs))
        sizes = tuple(place.sizes[axes[0]] * run for axes, run in zip(groups, runs))
        strides = tuple(place.strides[axes[-1]] for axes in groups)
        self._sources[node] = merged = ir.Tile(x.dtype, shape, valid, ())
        origin = (ZERO,) * len(groups)
        self.settle(merged, dataclasses.replace(place, strides=strides, sizes=sizes, origin=origin))
        return merged

    def reads(self, tile: ir.Tile, buffers: set[ir.Buffer], memo: dict[ir.Tile, bool]) -> bool:
        """Whether evaluating `tile` now would read one of `buffers`."""
        if tile in self.places:
            return self.places[tile].buffer in buffers
        if tile not in memo:
            operands = [self.source(tile)] if isinstance(tile, ir.Reshape) else tile.operands
            memo[tile] = any(self.reads(x, buffers, memo) for x in operands)
        return memo[tile]


def whole(valid: Sequence[Expr]) -> list[Range]:
    return [(ZERO, extent) for extent in valid]


def resized(tile: ir.Tile, valid: Sequence[Int]) -> ir.Tile:
    """`tile` with another valid box."""
    return ir.Window(tile.dtype, tile.shape, exprs(valid), (tile,), (ZERO,) * len(tile.shape))
