"""Rounding to whole numbers, and the remainder that it leaves. All of it is exact."""

import math

from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.maths.floats import FRACTION_BITS, bits, copysign, fabs, fuses, in_f64
from pypto.ir.types import Type

_FRACTION = 2 ** FRACTION_BITS[Type.F64] - 1


def _has_instruction(x: Value) -> bool:
    """Without one, LLVM would call the C library for each lane."""
    return x.routine.target.has("sse4.1") or not x.routine.target.is_x86


def rint(x: Value) -> Value:
    if _has_instruction(x):
        return x.intrinsic("rint")
    size, whole = fabs(x), 2.0 ** FRACTION_BITS[x.dtype]
    return select(size < whole, copysign(size + whole - whole, x), x)


def floor(x: Value) -> Value:
    if _has_instruction(x):
        return x.intrinsic("floor")
    nearest = rint(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return x.intrinsic("ceil") if _has_instruction(x) else -floor(-x)


def trunc(x: Value) -> Value:
    return x.intrinsic("trunc") if _has_instruction(x) else copysign(floor(fabs(x)), x)


def fmod(x: Value, y: Value) -> Value:
    """A small quotient is right or one too high, and a fused product then leaves an exact rest."""
    r, slowly = x.routine, _long_division if x.dtype is Type.F32 else _binary_division
    if not fuses(x):
        return slowly(x, y)
    size, divisor = fabs(x), fabs(y)
    quotient = trunc(size / divisor)
    rest = (-quotient).intrinsic("fma", divisor, size)
    result = r.cell(copysign(select(rest < 0, rest + divisor, rest), x))
    is_easy = (quotient < 2.0 ** FRACTION_BITS[Type.F32]) & (divisor < math.inf)
    with r.when((~is_easy).any(), rare=True):
        result.value = slowly(x, y)
    return result.value


@in_f64
def _long_division(x: Value, y: Value) -> Value:
    """The rest, by quotients of under 28 bits: their products with an F32 fit an F64."""
    defined = (fabs(x) < math.inf) & (fabs(y) > 0)
    divisor = select(defined, fabs(y).min(2.0**128), 1)
    rest = x.routine.cell(select(defined, fabs(x), 0))
    with x.routine.repeat() as again:
        shifted = bits(rest.value * 2.0**-27) & ~_FRACTION | bits(divisor) & _FRACTION
        step = shifted.bitcast(Type.F64).max(divisor)
        rest.value = rest.value - (rest.value / step).to(Type.I32).to(Type.F64) * step
        again((rest.value >= divisor).any())
    return select(defined, copysign(rest.value, x), math.nan)


def _binary_division(x: Value, y: Value) -> Value:
    """The rest of an F64, a bit of the quotient at a time. Each subtraction is exact."""
    r, defined = x.routine, (fabs(x) < math.inf) & (fabs(y) > 0)
    divisor = select(defined, fabs(y), 1)
    rest, step = r.cell(select(defined, fabs(x), 0)), r.cell(divisor)
    with r.repeat() as again:
        fits = 2 * step.value <= rest.value
        step.value = select(fits, 2 * step.value, step.value)
        again(fits.any())
    with r.repeat() as again:
        rest.value = select(step.value <= rest.value, rest.value - step.value, rest.value)
        step.value = (0.5 * step.value).max(divisor)
        again((rest.value >= divisor).any())
    return select(defined, copysign(rest.value, x), math.nan)
