"""What the families of functions share. Everything here takes F32 or F64."""

import functools
from collections.abc import Callable

from pypto.backends.cpu.loop import Value, fma
from pypto.ir.types import Type

FRACTION_BITS = {Type.F32: 23, Type.F64: 52}


def bits(x: Value) -> Value:
    """Signed, so negative where the sign bit is set."""
    return x.bitcast(Type.I32 if x.dtype is Type.F32 else Type.I64)


def fabs(x: Value) -> Value:
    return x.intrinsic("fabs")


def copysign(size: Value, sign: Value) -> Value:
    return size.intrinsic("copysign", sign)


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN."""
    return x.like(limit).min(x)


def clamp(x: Value, low: float, high: float) -> Value:
    """Keeps NaN."""
    return at_most(x.like(low).max(x), high)


def rounder(dtype: Type) -> float:
    """Adding this rounds a small number to a whole one, which it leaves in the low bits."""
    return 1.5 * 2.0 ** FRACTION_BITS[dtype]


def power_of_two(rounded: Value) -> Value:
    """The number whose biased exponent is in the low bits of `rounded`."""
    return (bits(rounded) << FRACTION_BITS[rounded.dtype]).bitcast(rounded.dtype)


def fuses(x: Value) -> bool:
    """Whether the target can multiply and add with one rounding."""
    return x.routine.target.has("fma") or not x.routine.target.is_x86


def polynomial(x: Value, *coefficients: float) -> Value:
    """The highest power comes first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def in_f64(function: Callable[..., Value]) -> Callable[..., Value]:
    """Makes an F32 function of an F64 one, for which no operand is subnormal or near overflow."""

    @functools.wraps(function)
    def narrow(*operands: Value) -> Value:
        return function(*(x.to(Type.F64) for x in operands)).to(Type.F32)

    return narrow
