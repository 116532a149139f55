"""Hyperbolic functions and their inverses, by formulas in which nothing cancels."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.doubles.exponential import bounded_expm1, exp
from pypto.backends.cpu.maths.doubles.logarithm import log1p
from pypto.backends.cpu.maths.floats import copysign, fabs

_LARGE = 2.0**60  # Beside so large a number, 1 is nothing.


def tanh(x: Value) -> Value:
    grown = bounded_expm1(fabs(x + x), 40)
    return copysign(grown / (grown + 2), x)


def sinh(x: Value) -> Value:
    size = fabs(x)
    grown = bounded_expm1(size, 40)
    moderate = 0.5 * (grown + grown / (grown + 1))
    return copysign(select(size < 40, moderate, exp(size, factor=0.5)), x)


def cosh(x: Value) -> Value:
    half = exp(fabs(x), factor=0.5)
    return half + 0.25 / half


def _area(size: Value, excess: Value) -> Value:
    """`log(1 + excess)`, which for a large `size` is `log(2 * size)`."""
    large = size > _LARGE
    return log1p(select(large, size, excess)) + select(large, size.like(math.log(2)), 0)


def asinh(x: Value) -> Value:
    size = fabs(x)
    return copysign(_area(size, size + x * x / (1 + fma(x, x, 1).intrinsic("sqrt"))), x)


def acosh(x: Value) -> Value:
    t = x - 1
    return select(x < 1, math.nan, _area(x, t + fma(t, t, t + t).intrinsic("sqrt")))


def atanh(x: Value) -> Value:
    size = fabs(x)
    return copysign(0.5 * log1p((size + size) / (1 - size)), x)
