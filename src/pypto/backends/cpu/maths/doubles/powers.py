"""Powers and roots."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.doubles.exponential import exp
from pypto.backends.cpu.maths.doubles.logarithm import log, precise_log
from pypto.backends.cpu.maths.floats import copysign, fabs
from pypto.backends.cpu.maths.logarithm import with_edges
from pypto.backends.cpu.maths.powers import signed_power, unless_infinite


def _positive_power(x: Value, y: Value) -> Value:
    logarithm = precise_log(x)
    rough = with_edges(x, logarithm.high) * y
    return exp(rough, select(fabs(rough) < 800, logarithm.times(y).low, 0))


def power(x: Value, y: Value) -> Value:
    return signed_power(x, y, _positive_power)


def cbrt(x: Value) -> Value:
    """One step of Newton's mends what the logarithm has lost."""
    size = fabs(x)
    root = exp(log(size) * (1 / 3))
    mended = root - (root - size / (root * root)) * (1 / 3)
    return select((size > 0) & (size < math.inf), copysign(mended, x), x)


def hypot(x: Value, y: Value) -> Value:
    size = fabs(x).max(fabs(y))
    scale = select(size > 2.0**500, 2.0**-600, select(size < 2.0**-500, 2.0**600, size.like(1)))
    a, b = x * scale, y * scale
    return unless_infinite(x, y, fma(a, a, b * b).intrinsic("sqrt") / scale)
