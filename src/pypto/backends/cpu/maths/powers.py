"""Powers and roots."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.exponential import wide_exp
from pypto.backends.cpu.maths.floats import copysign, fabs, in_f64
from pypto.backends.cpu.maths.logarithm import wide_log
from pypto.backends.cpu.maths.rounding import rint


@in_f64
def _positive_power(x: Value, y: Value) -> Value:
    return wide_exp(y * wide_log(x))


def power(x: Value, y: Value) -> Value:
    """With the special cases of C."""
    size = fabs(x)
    result = select(size.eq(1) | y.eq(0), 1, _positive_power(size, y))
    whole = rint(y).eq(y)
    odd = whole & rint(y * 0.5).ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, copysign(result, x), result))


@in_f64
def cbrt(x: Value) -> Value:
    return copysign(wide_exp(wide_log(fabs(x)) * (1 / 3)), x)


@in_f64
def hypot(x: Value, y: Value) -> Value:
    """An infinity wins even over NaN."""
    infinite = fabs(x).eq(math.inf) | fabs(y).eq(math.inf)
    return select(infinite, math.inf, fma(x, x, y * y).intrinsic("sqrt"))
