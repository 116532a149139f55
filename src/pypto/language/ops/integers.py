"""Numbers that meet an integer tensor, and that its dtype may not hold.

Wrapping such a number changes nothing in a sum, a product or a bitwise operation, whose results
wrap too. In a comparison, a bound, a divisor or a shift count it would give a wrong result.
"""

from __future__ import annotations

import math

from pypto.ir import scalar
from pypto.ir.builder import user_position
from pypto.ir.expr import INT_MAX, INT_MIN, ZERO, Expr, expr
from pypto.ir.tile import Site
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import limits
from pypto.language.ops.operands import ANY, FRACTIONAL, Operand
from pypto.language.symbolic import SymbolicScalar
from pypto.language.trace import builder


def side(value: float | Expr, ends: tuple[float, float]) -> Expr:
    """1 for a number above the range, -1 for one below it, and otherwise 0."""
    low, high = int(ends[0]), int(ends[1])
    if not isinstance(value, Expr):
        return expr((value >= high + 1) - (value <= low - 1))  # a float will be truncated
    above = scalar.less(high, value) if high < INT_MAX else ZERO
    return above - (scalar.less(value, low) if low > INT_MIN else ZERO)


def _meets_integers(x: Operand, other: Operand) -> bool:
    return check.is_scalar(x) and check.is_tensor(other) and other.dtype in ANY - FRACTIONAL


def require_fit(op: str, x: Operand, other: Operand) -> None:
    """Refuses `x` if it is a number that the integer tensor `other` cannot hold.

    A scalar that is known only at run time is checked then.
    """
    if not (_meets_integers(x, other) and check.is_tensor(other)):
        return
    value, dtype = check.number(op, x), other.dtype
    beyond = side(value, limits(dtype))
    if isinstance(value, Expr):
        site = Site("number", op, dtype.name, user_position())
        conditions = [scalar.truth(beyond), *check.read(op, other).valid]
        builder().check(site, conditions, value, ZERO)
    elif beyond is not ZERO or math.isnan(value):
        text = f"{op}: {value} is outside the range of {dtype.name}"
        raise RuntimeError(f"{text}\nhelp: cast the tensor to a dtype that holds it")


def bound(op: str, which: str, x: Operand, other: Operand, nan_wins: bool) -> Operand:
    """An operand of "max" or "min". A number that can never win becomes the end of the range."""
    if not (_meets_integers(x, other) and check.is_tensor(other)):
        return x
    value, (low, high) = check.number(op, x), limits(other.dtype)
    if isinstance(value, float) and math.isnan(value) and not nan_wins:
        x = low if which == "max" else high
    elif not isinstance(value, Expr):
        x = max(value, low) if which == "max" else min(value, high)
    elif which == "max":
        x = SymbolicScalar._of(scalar.maximum(value, int(low)))
    else:
        x = SymbolicScalar._of(scalar.minimum(value, min(int(high), INT_MAX)))
    require_fit(op, x, other)
    return x
