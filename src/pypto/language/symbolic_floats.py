"""Floats that stem from run-time scalars, such as `x.shape[-1] ** -0.5`.

Each is only a formula, which an operation computes in FP64 where it makes a tile of the number.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from pypto.ir.builder import Builder, Computed
from pypto.ir.expr import Expr
from pypto.ir.tile import Tile
from pypto.ir.types import Type
from pypto.language.floats import as_float
from pypto.language.symbolic import NotConcrete, SymbolicScalar, Truncated, to_expr
from pypto.language.unknown import refuse_unknown

_REALS = int, float, np.integer, np.floating, SymbolicScalar


def is_real(x: object) -> bool:
    return isinstance(x, (*_REALS, SymbolicFloat))


def _operators(primitive: str) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Any:
        return SymbolicFloat(primitive, a, b) if is_real(a) and is_real(b) else NotImplemented

    return apply, lambda a, b: apply(b, a)


def _refuse(*_: object) -> NoReturn:
    text = "this float stems from a run-time scalar, so its value is not known while compiling"
    advice = "use it only as an operand of arithmetic on tensors, or declare the axis STATIC"
    raise NotConcrete(f"{text}\nhelp: {advice}")


def _comparison(self: object, other: object) -> Any:
    return _refuse() if is_real(other) else NotImplemented


def _operand(x: Any) -> SymbolicFloat | Expr | float:
    refuse_unknown([x])
    if isinstance(x, Truncated):
        text = f"the quotient {x} of two scalars is a truncated integer, and no fraction"
        advice = "write `float(a) / b`, or `a // b` if truncation is meant"
        raise TypeError(f"{text}\nhelp: {advice}")
    if isinstance(x, SymbolicFloat):
        return x
    return to_expr(x) if isinstance(x, SymbolicScalar) else as_float(x)


class SymbolicFloat:
    """A primitive applied to numbers. An empty `primitive` only converts its operand."""

    __slots__ = ("_operands", "_primitive")
    __array_ufunc__ = None  # makes a NumPy number on the left defer to our operators

    def __init__(self, primitive: str, *operands: object) -> None:
        self._primitive, self._operands = primitive, tuple(map(_operand, operands))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __pow__, __rpow__ = _operators("pow")
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _comparison
    __bool__ = __int__ = __float__ = __round__ = __trunc__ = __hash__ = _refuse

    def __neg__(self) -> SymbolicFloat:
        return SymbolicFloat("neg", self)

    def __abs__(self) -> SymbolicFloat:
        return SymbolicFloat("abs", self)

    def __repr__(self) -> str:
        return f"{self._primitive or 'float'}({', '.join(map(repr, self._operands))})"


class FloatOperand(SymbolicFloat, Computed):
    """What an operation gets for one. It passes for a float, as a `RunTimeFloat` does."""

    __slots__ = ("_visible",)
    __class__ = property(lambda self: float)

    def __init__(self, number: SymbolicFloat, visible: Callable[[Expr], Expr]) -> None:
        super().__init__("", number)
        self._visible = visible

    def is_integer(self) -> bool:
        return False

    def tile(self, builder: Builder) -> Tile:
        made: dict[int, Tile] = {}

        def compute(x: SymbolicFloat | Expr | float) -> Tile:
            if not isinstance(x, SymbolicFloat):
                return builder.splat(self._visible(x) if isinstance(x, Expr) else x, Type.F64, [1])
            if id(x) not in made:
                tiles = [*map(compute, x._operands)]
                made[id(x)] = builder.map(x._primitive, *tiles) if x._primitive else tiles[0]
            return made[id(x)]

        return compute(self)
