"""Exponentials: `e**x = 2**n * e**r`, for the whole n that leaves `|r| <= log(2) / 2`."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.floats import (
    at_most,
    bits,
    clamp,
    copysign,
    polynomial,
    power_of_two,
    rounder,
)
from pypto.ir.types import Type

# The head of log(2) is short enough that its product with n is exact.
LN2_HEAD, LN2_REST = 0.6931471803691238, 1.9082149292705877e-10

# Each also adds the exponent's bias to n: once for `power_of_two`, twice for `_scaled`.
_BIASED = rounder(Type.F64) + 1023
_TWICE_BIASED = rounder(Type.F64) + 2046

_TAIL = [1 / math.factorial(k) for k in range(13, 1, -1)]


def _reduce(x: Value, offset: float) -> tuple[Value, Value]:
    """`n + offset` and r."""
    rounded = fma(x, 1 / math.log(2), offset)
    n = rounded - offset
    return rounded, fma(n, -LN2_REST, fma(n, -LN2_HEAD, x))


def _expm1_near_zero(r: Value) -> Value:
    return fma(r * r, polynomial(r, *_TAIL), r)


def _scaled(x: Value, rounded: Value) -> Value:
    """`x * 2**n`, in two steps so that subnormal and infinite results come out right."""
    half = bits(rounded) >> 1
    return x * (half << 52).bitcast(Type.F64) * (bits(rounded) - half << 52).bitcast(Type.F64)


def exp(x: Value, rest: Value | None = None, factor: Value | float | None = None) -> Value:
    """`factor * e**(x + rest)`, for a tiny `rest` and a moderate `factor`."""
    rounded, r = _reduce(clamp(x, -800, 800), _TWICE_BIASED)
    grown = _expm1_near_zero(r if rest is None else r + rest)
    return _scaled(grown + 1 if factor is None else fma(grown, factor, factor), rounded)


def exp2(x: Value) -> Value:
    x = clamp(x, -1100, 1100)
    rounded = x + _TWICE_BIASED
    return _scaled(_expm1_near_zero((x - (rounded - _TWICE_BIASED)) * math.log(2)) + 1, rounded)


def expm1(x: Value) -> Value:
    # 2**1024 is no F64, so a large result is worked out at half its size.
    rounded, r = _reduce(clamp(x, -40, 710), _BIASED)
    large = x > 700
    scale = power_of_two(select(large, rounded - 1, rounded))
    result = fma(scale, _expm1_near_zero(r), scale - 1)
    return copysign(select(large, result + result, result), x)


def bounded_expm1(x: Value, limit: float) -> Value:
    """Of `min(x, limit)`, where `x` is not negative and `limit` is at most 700."""
    rounded, r = _reduce(at_most(x, limit), _BIASED)
    scale = power_of_two(rounded)
    return fma(scale, _expm1_near_zero(r), scale - 1)
