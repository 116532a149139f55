"""Exponentials: `e**x = 2**n * e**r`, for the whole n that leaves `|r| <= log(2) / 2`."""

import math

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.floats import (
    bits,
    clamp,
    copysign,
    fabs,
    polynomial,
    power_of_two,
    rounder,
)
from pypto.ir.types import Type

_LN2 = math.log(2)
_LN2_HEAD = 355 / 512  # short enough that its product with n is exact without FMA

# Each also adds the exponent's bias to n: once for `power_of_two`, twice for `_scaled`.
_BIASED = rounder(Type.F32) + 127
_TWICE_BIASED = rounder(Type.F32) + 254

_EXP = 0.0013819825, 0.008368687, 0.041668277, 0.16666521, 0.49999994, 1, 1
_EXP2 = 0.00015326461, 0.0013390806, 0.009618506, 0.0555036, 0.24022648, 0.6931472, 1
_EXPM1_TAIL = 0.0013870696, 0.008366272, 0.041667435, 0.16666546, 0.49999997


def _scaled(x: Value, rounded: Value) -> Value:
    """`x * 2**n`, in two steps so that subnormal and infinite results come out right."""
    if x.routine.target.has("avx512f") and x.lanes >= 16:
        parts = (shuffles.split(y, 16) for y in (x, rounded - _TWICE_BIASED))
        return shuffles.joined(list(map(scale_natively, *parts)))
    half = bits(rounded) >> 1
    return x * (half << 23).bitcast(Type.F32) * (bits(rounded) - half << 23).bitcast(Type.F32)


def scale_natively(x: Value, n: Value) -> Value:
    every, as_usual = x.routine.const(-1, Type.I16), x.routine.const(4, Type.I32)
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    return x.routine.instruction(name, Type.F32, 16, x, n, x, every, as_usual)


def _reduce(x: Value, offset: float) -> tuple[Value, Value]:
    """`n + offset` and r."""
    rounded = fma(x, 1 / _LN2, offset)
    n = rounded - offset
    return rounded, fma(n, _LN2_HEAD - _LN2, fma(n, -_LN2_HEAD, x))


def _expm1_near_zero(r: Value) -> Value:
    return fma(r * r, polynomial(r, *_EXPM1_TAIL), r)


def exp(x: Value) -> Value:
    r, lanes = x.routine, x.routine.target.lanes
    if x.lanes < 2 * lanes or r.target.has("avx512f"):
        return _any_exp(x)
    # Where every result is a normal number, a third of the work falls away. The bits are the same.
    result, largest = r.cell(x), bits(fabs(x)).fold(Value.max, lanes)
    with r.when((largest > bits(x.like(86).resize(lanes))).mask_bits().eq(0)):
        rounded, rest = _reduce(x, rounder(Type.F32))
        result.value = (bits(polynomial(rest, *_EXP)) + (bits(rounded) << 23)).bitcast(Type.F32)
    with r.otherwise():
        result.value = _any_exp(x)
    return result.value


def _any_exp(x: Value) -> Value:
    rounded, r = _reduce(clamp(x, -150, 89), _TWICE_BIASED)
    return _scaled(polynomial(r, *_EXP), rounded)


def exp2(x: Value) -> Value:
    x = clamp(x, -216, 129)
    rounded = x + _TWICE_BIASED
    return _scaled(polynomial(x - (rounded - _TWICE_BIASED), *_EXP2), rounded)


def expm1(x: Value) -> Value:
    # 2**128 is no F32, so a large result is worked out at half its size.
    rounded, r = _reduce(clamp(x, -20, 89), _BIASED)
    large = x > 80
    scale = power_of_two(select(large, rounded - 1, rounded))
    result = fma(scale, _expm1_near_zero(r), scale - 1)
    return copysign(select(large, result + result, result), x)


def bounded_exp2(x: Value) -> Value:
    """For `|x| <= 126`."""
    rounded = x + _BIASED
    return polynomial(x - (rounded - _BIASED), *_EXP2) * power_of_two(rounded)


def bounded_expm1(x: Value) -> Value:
    """For `|x| <= 87`."""
    rounded, r = _reduce(x, _BIASED)
    scale = power_of_two(rounded)
    return fma(scale, _expm1_near_zero(r), scale - 1)


def wide_exp(x: Value) -> Value:
    """Of an F64, to 31 bits and better near 0. It levels off far outside the range of F32."""
    rounded, r = _reduce(clamp(x, -200, 200), rounder(Type.F64) + 1023)
    taylor = (1 / math.factorial(k) for k in range(8, -1, -1))
    return polynomial(r, *taylor) * power_of_two(rounded)
