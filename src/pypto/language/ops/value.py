"""Tiles with operators, so that a composition of IR nodes reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pypto.ir import scalar, unbounded
from pypto.ir.expr import Expr, Int, exprs
from pypto.ir.prover import at_most
from pypto.ir.tile import UNBOUNDED, Combine, Tile
from pypto.ir.types import Type
from pypto.language.trace import builder, current

T = TypeVar("T")


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return primitive(op, other, self) if reflected else primitive(op, self, other)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """Each method emits IR. A number takes the type of the value that it meets."""

    tile: Tile

    @property
    def type(self) -> Type:
        return self.tile.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile.shape

    @property
    def valid(self) -> tuple[Expr, ...]:
        return self.tile.valid

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """The shape that the user sees, which is also the largest valid box."""
        return unbounded.sizes(self.shape, self.valid)

    @property
    def rank(self) -> int:
        return len(self.tile.shape)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __mod__ = _operator("floor_div"), _operator("floor_mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    eq, ne = _operator("eq"), _operator("ne")
    min, max = _operator("min"), _operator("max")

    def __neg__(self) -> Value:
        return self.map("neg")

    def __abs__(self) -> Value:
        return self.map("abs")

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a tile has no truth value while compiling")

    def map(self, op: str, *others: Value | float) -> Value:
        return primitive(op, self, *others)

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        """Chooses by this BOOL value. At least one side is no number."""
        return primitive("select", self, then, otherwise)

    def clamp(self, low: float, high: float) -> Value:
        return self.max(low).min(high)

    def to(self, type: Type) -> Value:
        return Value(builder().convert(self.tile, type))

    def bitcast(self, type: Type) -> Value:
        return Value(builder().bitcast(self.tile, type))

    def widened(self) -> Value:
        """In a type that arithmetic takes."""
        return self.to(Type.F32) if self.type.is_half else self

    def window(
        self,
        shape: Sequence[int],
        valid: Sequence[Int] | None = None,
        offsets: Sequence[Int] | None = None,
    ) -> Value:
        """By default from the origin, and fully valid."""
        box = tuple(shape), unbounded.sizes(shape, self.valid) if valid is None else exprs(valid)
        if offsets is None and box == (self.shape, self.valid):
            return self
        return Value(builder().window(self.tile, offsets or [0] * self.rank, *box))

    def along(self, axis: int, length: int, valid: Int, start: int = 0) -> Value:
        """A window on one axis."""
        offsets = replaced([0] * self.rank, axis, start) if start else None
        extents: Sequence[Int] = self.valid
        return self.window(
            replaced(self.shape, axis, length), replaced(extents, axis, valid), offsets
        )

    def reshape(self, shape: Sequence[int], valid: Sequence[Int] | None = None) -> Value:
        return Value(builder().reshape(self.tile, shape, valid))

    def unsqueeze(self, before: int = 0, after: int = 0) -> Value:
        """With axes of length 1 on either side."""
        if not (before or after):
            return self
        left, right = [1] * before, [1] * after
        return self.reshape([*left, *self.shape, *right], [*left, *self.valid, *right])

    def ranked(self, rank: int) -> Value:
        return self.unsqueeze(before=rank - self.rank)

    def squeeze(self, *axes: int) -> Value:
        """Without these axes of length 1. One axis always stays."""
        kept = [k for k in range(self.rank) if k not in axes] or [0]
        return self.reshape([self.shape[k] for k in kept], [self.valid[k] for k in kept])

    def split(self, axis: int, run: int) -> Value:
        """Cuts an axis into runs, along a new axis after it. The last run is padded with zeros."""
        runs, valid = -(-self.shape[axis] // run), scalar.ceil_divide(self.valid[axis], run)
        extents: Sequence[Int] = self.valid
        return self.along(axis, runs * run, self.valid[axis]).reshape(
            replaced(self.shape, axis, runs, run), replaced(extents, axis, valid, run)
        )

    def merge(self, axis: int) -> Value:
        """Joins an axis with the next one."""
        shape, valid = list(self.shape), list(self.valid)
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        valid[axis : axis + 2] = [valid[axis] * self.shape[axis + 1]]
        return self.reshape(shape, valid)

    def transpose(self, axes: Sequence[int]) -> Value:
        return Value(builder().transpose(self.tile, axes))

    def swap(self, first: int, second: int) -> Value:
        axes = list(range(self.rank))
        axes[first], axes[second] = axes[second], axes[first]
        return self if first == second else self.transpose(axes)

    def broadcast(self, shape: Sequence[int], valid: Sequence[Int] | None = None) -> Value:
        return Value(builder().broadcast(self.tile, shape, valid))

    def reduce(self, op: Combine, axis: int) -> Value:
        return Value(builder().reduce(op, self.tile, axis))

    def scan(self, op: Combine, axis: int) -> Value:
        return Value(builder().scan(op, self.tile, axis))

    def sort(self, count: int) -> Value:
        return Value(builder().sort(self.tile, count))

    def __matmul__(self, other: Value) -> Value:
        return Value(builder().matmul(self.tile, other.tile))

    def gather(self, indices: Sequence[Value], valid: Sequence[Int]) -> Value:
        if packed := current().unpacked.get(self.tile):
            return packed.gather(indices, valid)
        return Value(builder().gather(self.tile, [index.tile for index in indices], valid))

    def take(self, axis: int, index: Value) -> Value:
        """`torch.gather`."""
        return self.gather(coordinates(index, axis, index), index.valid)

    def iota(self, axis: int) -> Value:
        """The position of each element along one axis. Along a dynamic one it is I32."""
        if self.shape[axis] != UNBOUNDED:
            return iota(self.rank, axis, self.shape[axis])
        return positions(self.rank, axis, self.valid[axis])


def replaced(items: Sequence[T], axis: int, *new: T) -> list[T]:
    return [*items[:axis], *new, *items[axis + 1 :]]


def primitive(op: str, *operands: Value | float, valid: Sequence[Int] | None = None) -> Value:
    args = [x.tile if isinstance(x, Value) else x for x in operands]
    return Value(builder().map(op, *args, valid=valid))


def splat(value: float | Expr, type: Type, rank: int) -> Value:
    """A constant that stretches to any shape of this rank."""
    return Value(builder().splat(value, type, [1] * rank))


def iota(rank: int, axis: int, length: int, valid: Expr | None = None) -> Value:
    """Counts along `axis`. A dynamic axis needs its `valid` extent."""
    type = Type.I32 if length < 2**31 else Type.I64
    return Value(builder().iota(rank, axis, length, type, valid if length == UNBOUNDED else None))


def positions(rank: int, axis: int, length: Expr) -> Value:
    """Counts in I32 along a dynamic axis."""
    text = "a dynamic axis is too long for its positions to fit DT_INT32"
    current().require(scalar.less(length, 2**31), text)
    return Value(builder().iota(rank, axis, UNBOUNDED, Type.I32, length))


def coordinates(box: Value, axis: int, index: Value) -> list[Value]:
    """Indices that follow `index` along `axis`, and pass the other axes of `box` through."""
    axes = enumerate(zip(box.shape, box.valid))
    return [index if k == axis else iota(box.rank, k, *extent) for k, extent in axes]


def join(parts: Sequence[Value], axis: int) -> Value:
    return Value(builder().concat([part.tile for part in parts], axis))


def stack(*parts: Value) -> Value:
    """Joins equally shaped values along a new last axis."""
    joined = join([part.unsqueeze(after=1) for part in parts], parts[0].rank)
    return joined.window(joined.shape, [*parts[0].valid, len(parts)])


def alternate(*parts: Value) -> Value:
    """Takes the elements of equally shaped values in turn, along the last axis."""
    return stack(*parts).merge(parts[0].rank - 1)


def strided(x: Value, start: int, step: int) -> Value:
    """`x[..., start::step]`, valid for the runs of `step` elements that are wholly valid."""
    runs = x.split(x.rank - 1, step).along(x.rank, 1, 1, start)
    return runs.reshape(runs.shape[:-1], [*x.valid[:-1], scalar.divide(x.valid[-1], step)])


def filled(x: Value, shape: Sequence[int], valid: Sequence[Int], fill: Value | float) -> Value:
    """A window from the origin, in which `fill` stands for whatever is not valid in `x`."""
    box = padded = x.window(shape, valid)
    for axis, extent in enumerate(x.valid):
        if not at_most(box.valid[axis], extent):
            position = box.iota(axis)
            inside = position < splat(extent, position.type, x.rank)
            padded = primitive("select", inside, padded, fill, valid=box.valid)
    return padded
