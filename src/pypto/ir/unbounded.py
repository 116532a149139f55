"""A dynamic axis of a tile has the capacity `UNBOUNDED`, and its valid extent is its size."""

from collections.abc import Sequence

from pypto.ir.expr import Expr, expr
from pypto.ir.tile import UNBOUNDED


def capacity(sizes: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(UNBOUNDED if size.terms else size.const for size in sizes)


def sizes(shape: Sequence[int], valid: Sequence[Expr]) -> tuple[Expr, ...]:
    """The shape of the least memory that holds a tile, which is also what the user sees."""
    return tuple(v if n == UNBOUNDED else expr(n) for n, v in zip(shape, valid, strict=True))
