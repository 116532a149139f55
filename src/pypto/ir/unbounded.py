"""A dynamic axis of a tile has the capacity `UNBOUNDED`, and its valid extent is its size."""

from collections.abc import Sequence

from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.tile import UNBOUNDED
from pypto.ir.types import Type

Box = tuple[tuple[int, ...], tuple[Expr, ...]]  # a capacity, and the valid extents


def capacity(sizes: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(UNBOUNDED if size.terms else size.const for size in sizes)


def sizes(shape: Sequence[int], valid: Sequence[Expr]) -> tuple[Expr, ...]:
    """The shape of the least memory that holds a tile, which is also what the user sees."""
    return tuple(v if n == UNBOUNDED else expr(n) for n, v in zip(shape, valid, strict=True))


def occurs(function: ir.Function) -> bool:
    return any(isinstance(x, ir.Tile) and UNBOUNDED in x.shape for x in ir.walk(function.body))


def local(name: str, dtype: Type, like: ir.Tile) -> ir.Ref:
    """New memory of the shape of a tile."""
    shape = sizes(like.shape, like.valid)
    return ir.Ref(ir.Buffer(name, dtype, scalar.product(shape).value), shape)


def through_memory(tile: ir.Tile, box: Box) -> tuple[ir.Alloc, ir.Store, ir.Load]:
    """Stores a tile in a new local, and loads that in a shape with as many elements."""
    ref, at = local("whole", tile.dtype, tile), tile.position
    layout, origin = ir.Ref(ref.buffer, sizes(*box)), (ZERO,) * len(box[0])
    return (
        ir.Alloc(ref, position=at),
        ir.Store(ref, (ZERO,) * len(tile.shape), tile, position=at),
        ir.Load(tile.dtype, *box, (), layout, origin, position=at),
    )
