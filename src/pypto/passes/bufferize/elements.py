"""Turns a tile into the expression for one of its elements. This is where fusion happens."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from pypto.analysis import ranges
from pypto.ir import nests, reshapes, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Int, Sym, polynomial
from pypto.ir.prover import at_most
from pypto.ir.types import Type
from pypto.passes.bufferize import fields, simplifying

Point = tuple[Expr, ...]

_MAX_PIECES = 4  # of a concatenation whose consumer is compiled once for each
AFFINE: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "convert": lambda e: e,
}
# These are affine too where the second operand is a constant that parts the digits of the first.
DIVISIONS = ("floor_div", "floor_mod", "shr", "and")


@dataclass(frozen=True)
class Place:
    """Element `i` lies `(origin + i) * strides` bytes from `base`, if that is within `sizes`."""

    buffer: ir.Buffer
    strides: Point
    sizes: Point
    origin: Point
    base: Expr = ZERO

    @staticmethod
    def of(ref: ir.Ref, origin: Point | None = None) -> Place:
        strides = tuple(stride * ref.buffer.dtype.size for stride in ref.strides)
        return Place(ref.buffer, strides, ref.shape, origin or (ZERO,) * len(ref.shape))

    def offset(self, point: Sequence[Expr]) -> Expr:
        steps = ((start + i) * stride for start, i, stride in zip(self.origin, point, self.strides))
        return sum(steps, start=self.base)

    def fetch(self, dtype: Type, point: Sequence[Expr]) -> nests.Access:
        limits = unproved([start + i for start, i in zip(self.origin, point)], self.sizes)
        return nests.Access(dtype, self.buffer, self.offset(point), limits)


def unproved(point: Sequence[Expr], sizes: Sequence[Expr]) -> tuple[nests.Limit, ...]:
    return tuple(
        nests.Limit(i, size)
        for i, size in zip(point, sizes, strict=True)
        if not (at_most(0, i) and at_most(i + 1, size))
    )


def limited(value: nests.Value, limits: Sequence[nests.Limit]) -> nests.Value:
    """`value` where the limits hold, and zero elsewhere."""
    if not limits:
        return value
    tests: list[nests.Value] = [nests.Within(Type.BOOL, limit) for limit in limits]
    test = functools.reduce(lambda a, b: nests.Apply(Type.BOOL, "and", (a, b)), tests)
    return nests.Apply(value.dtype, "select", (test, value, _zero(value.dtype)))


class Memory(Protocol):
    places: dict[ir.Tile, Place]

    def materialise(self, tile: ir.Tile) -> Place: ...

    def addressed(self, tile: ir.Tile) -> Place: ...

    def source(self, reshape: ir.Reshape) -> ir.Tile: ...

    def merge_axes(self, reshape: ir.Reshape) -> ir.Tile: ...


class Split(Exception):
    """Asks for one nest for each piece of a concatenation."""

    def __init__(self, index: Sym, cuts: Sequence[int]) -> None:
        self.index, self.cuts = index, cuts


class Elements:
    """The expressions of one nest. It may be split along `divisible`, some of its `indices`."""

    def __init__(
        self,
        memory: Memory,
        indices: Set[Sym],
        divisible: Set[Sym] = frozenset(),
        root: ir.Tile | None = None,
    ) -> None:
        self.memory, self.indices, self.divisible, self.root = memory, indices, divisible, root
        self._known: dict[tuple[ir.Tile, Point], nests.Value] = {}
        self._fields = fields.Finder()
        self.computed: list[ir.Tile] = []  # as opposed to fetched

    def read(self, tile: ir.Tile, point: Point, inside: Sequence[bool] = ()) -> nests.Value:
        """An element, or zero outside the valid box. `inside` excuses axes from the check."""
        value = self.element(tile, point)
        axes = [axis for axis in range(len(point)) if not (inside and inside[axis])]
        sizes = [tile.valid[axis] for axis in axes]
        return limited(value, unproved([point[axis] for axis in axes], sizes))

    def stretched(self, tile: ir.Tile, user: ir.Tile | ir.Scatter, point: Point) -> nests.Value:
        """An operand, for an element inside its user's valid box."""
        same = [a == b for a, b in zip(tile.shape, user.shape)]
        inside = [kept and at_most(a, b) for kept, a, b in zip(same, user.valid, tile.valid)]
        return self.read(tile, tuple(i if kept else ZERO for i, kept in zip(point, same)), inside)

    def element(self, tile: ir.Tile, point: Point) -> nests.Value:
        """Right inside the valid box. Outside it the value is arbitrary, but safe to compute."""
        if (tile, point) not in self._known:
            self._known[tile, point] = self._element(tile, point)
        return self._known[tile, point]

    def _element(self, tile: ir.Tile, point: Point) -> nests.Value:
        if 0 in tile.shape:
            return _zero(tile.dtype)
        if tile in self.memory.places:
            return self.memory.places[tile].fetch(tile.dtype, point)
        self.computed.append(tile)
        match tile:
            case ir.Splat() if isinstance(tile.value, Expr):
                return nests.Index(tile.dtype, tile.value)
            case ir.Splat() if not isinstance(tile.value, Expr):
                return nests.Const(tile.dtype, tile.value)
            case ir.Iota():
                return nests.Index(tile.dtype, point[tile.axis])
            case ir.Map():
                return self._map(tile, tuple(self.stretched(x, tile, point) for x in tile.operands))
            case ir.Window():
                (source,) = tile.operands
                inside = [
                    at_most(0, start) and at_most(start + scalar.if_positive(extent), valid)
                    for start, extent, valid in zip(tile.offsets, tile.valid, source.valid)
                ]
                return self.read(source, tuple(map(operator.add, tile.offsets, point)), inside)
            case ir.Transpose():
                moved = tuple(point[tile.axes.index(axis)] for axis in range(len(point)))
                return self.element(tile.operands[0], moved)
            case ir.Concat():
                return self._concat(tile, point)
            case ir.Reshape():
                return self._reshape(tile, point)
            case ir.Gather():
                return self._gather(tile, point)
        raise AssertionError(f"{type(tile).__name__} should be in memory")

    def _gather(self, tile: ir.Gather, point: Point) -> nests.Value:
        source, *indices = tile.operands
        place, sizes = self.memory.places.get(source), source.valid
        if place and set(place.origin) == {ZERO}:
            # Each index is checked anyway, so a table that may not lie within it needs no copy.
            pairs = zip(sizes, place.sizes)
            sizes = tuple(n if at_most(n, m) else scalar.minimum(n, m) for n, m in pairs)
        else:
            place = self.memory.addressed(source)
        places = [self.stretched(index, tile, point) for index in indices]
        return indexed(place, source.dtype, sizes, places)

    def _map(self, tile: ir.Map, operands: tuple[nests.Value, ...]) -> nests.Value:
        # Index arithmetic stays affine, so that a gather by it is an ordinary strided read.
        parts = [e for e in map(_integer, operands) if e is not None]
        if tile.dtype.is_integer and len(parts) == len(operands):
            e, (low, high) = self._affine(tile.op, parts), tile.dtype.limits
            if e is not None and max(low, -(2**56)) <= e.lo and e.hi <= min(high, 2**56):
                return nests.Index(tile.dtype, e)
        # Codes less their zero points pass through a 16-bit float unchanged.
        unrounded = (
            simplifying.operand_of(operands[0], "convert") if operands[0].dtype.is_half else None
        )
        if unrounded and tile.op == "convert" and ranges.whole_numbers(tile.operands[0]):
            operands = (unrounded,)
        return self._fields.simplified(simplifying.apply(tile.dtype, tile.op, operands))

    def _affine(self, op: str, parts: Sequence[Expr]) -> Expr | None:
        if op in AFFINE:
            is_linear = op != "mul" or any(self.indices.isdisjoint(part.syms) for part in parts)
            return AFFINE[op](*parts) if is_linear else None
        number = parts[-1].value
        if op not in DIVISIONS or number is None or number < 0:
            return None
        divisor = 1 << min(number, 62) if op == "shr" else number + (op == "and")
        if not divisor or (op == "and" and number & divisor):
            return None
        found = self.divided(parts[0], divisor)
        return found[op in ("and", "floor_mod")] if found else None

    def divided(self, e: Expr, divisor: int) -> tuple[Expr, Expr] | None:
        """The quotient, rounded down, and the remainder, if both are affine."""
        quotient, rest = separated(e, divisor)
        return (quotient, rest) if rest.lo >= 0 and rest.hi < divisor else None

    def _concat(self, tile: ir.Concat, point: Point) -> nests.Value:
        axis, i = tile.axis, point[tile.axis]
        cuts = [0, *itertools.accumulate(part.shape[axis] for part in tile.operands)]
        for part, start, stop in zip(tile.operands, cuts, cuts[1:]):
            if start < stop and max(i.lo, 0) >= start and min(i.hi + 1, cuts[-1]) <= stop:
                return self.read(part, (*point[:axis], i - start, *point[axis + 1 :]))
        return self.across_parts(tile, point, cuts)

    def across_parts(self, tile: ir.Concat, point: Point, cuts: Sequence[int]) -> nests.Value:
        """An element that lies in different parts of a concatenation at different points."""
        i = point[tile.axis]
        index = (i - i.const).atom
        few = len(tile.operands) <= _MAX_PIECES or tile is self.root
        if few and isinstance(index, Sym) and index in self.divisible:
            raise Split(index, [cut - i.const for cut in cuts[1:-1]])
        return self.memory.materialise(tile).fetch(tile.dtype, point)

    def _reshape(self, tile: ir.Reshape, point: Point) -> nests.Value:
        found = self._reshaped(self.memory.source(tile), tile, point)
        found = found or self._reshaped(self.memory.merge_axes(tile), tile, point)
        assert found
        return found

    def _reshaped(self, source: ir.Tile, tile: ir.Reshape, point: Point) -> nests.Value | None:
        """The element of `source`, unless finding it takes a division."""
        moved, inside = [ZERO] * len(source.shape), [False] * len(source.shape)
        for (axis, *merged), parts in reshapes.groups(source.shape, tile.shape):
            for part in parts:
                moved[axis] = moved[axis] * tile.shape[part] + point[part]
            for inner in reversed(merged):
                if not (found := self.divided(moved[axis], source.shape[inner])):
                    return None
                moved[axis], moved[inner] = found
            span = tile.valid[parts[0]] * math.prod(tile.shape[part] for part in parts[1:])
            weight = math.prod(source.shape[inner] for inner in merged)
            inside[axis] = at_most(span, source.valid[axis] * weight)
        return self.read(source, tuple(moved), inside)


def separated(e: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `e = q * divisor + r`, where `r` has the terms that are not multiples."""
    terms = {monomial: c // divisor for monomial, c in e.terms if c % divisor == 0}
    quotient = polynomial(terms) + e.const // divisor
    return quotient, e - quotient * divisor


def indexed(
    place: Place, dtype: Type, sizes: Sequence[Expr], indices: Sequence[nests.Value]
) -> nests.Access:
    """The element at computed indices, in a place that is in range wherever they are in `sizes`."""
    point, limits, lookups = [], list[nests.Limit](), []
    for index, size, stride in zip(indices, sizes, place.strides, strict=True):
        if (e := _integer(index)) is None:
            lookups.append(nests.Lookup(index, size, stride))
        else:
            limits += unproved([e], [size])
        point.append(ZERO if e is None else e)
    return nests.Access(dtype, place.buffer, place.offset(point), tuple(limits), tuple(lookups))


def _integer(value: nests.Value) -> Expr | None:
    """The expression for an integer that does not come from memory, if it is of modest size."""
    number: Int | None = None
    if isinstance(value, nests.Index):
        number = value.expr
    elif isinstance(value, nests.Const) and value.dtype.is_integer:
        number = int(value.number)
    e = None if number is None else ZERO + number
    return e if e is not None and max(-e.lo, e.hi) <= 2**56 else None


def _zero(dtype: Type) -> nests.Value:
    return nests.Const(dtype, dtype.fit(0))
