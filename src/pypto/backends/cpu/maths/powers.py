"""Powers and roots."""

import math
from collections.abc import Callable

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.exponential import wide_exp
from pypto.backends.cpu.maths.floats import copysign, fabs, in_f64
from pypto.backends.cpu.maths.logarithm import wide_log
from pypto.backends.cpu.maths.rounding import rint


@in_f64
def _positive_power(x: Value, y: Value) -> Value:
    return wide_exp(y * wide_log(x))


def power(x: Value, y: Value) -> Value:
    return signed_power(x, y, _positive_power)


def signed_power(x: Value, y: Value, of_size: Callable[[Value, Value], Value]) -> Value:
    """With the special cases of C."""
    size = fabs(x)
    result = select(size.eq(1) | y.eq(0), 1, of_size(size, y))
    whole = rint(y).eq(y)
    odd = whole & rint(y * 0.5).ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, copysign(result, x), result))


@in_f64
def cbrt(x: Value) -> Value:
    return copysign(wide_exp(wide_log(fabs(x)) * (1 / 3)), x)


@in_f64
def hypot(x: Value, y: Value) -> Value:
    return unless_infinite(x, y, fma(x, x, y * y).intrinsic("sqrt"))


def unless_infinite(x: Value, y: Value, length: Value) -> Value:
    """An infinity wins even over NaN."""
    return select(fabs(x).eq(math.inf) | fabs(y).eq(math.inf), math.inf, length)
