"""Hyperbolic functions and their inverses."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.exponential import bounded_expm1, wide_exp
from pypto.backends.cpu.maths.floats import at_most, copysign, fabs, in_f64
from pypto.backends.cpu.maths.logarithm import wide_log


def _odd(x: Value, of_size: Value) -> Value:
    """An odd function of slope 1. Near 0, where its formula cancels, it rounds to x."""
    return select(fabs(x) < 2.0**-13, x, copysign(of_size, x))


def tanh(x: Value) -> Value:
    grown = bounded_expm1(at_most(fabs(x + x), 20))
    return copysign(grown / (grown + 2), x)


@in_f64
def sinh(x: Value) -> Value:
    grown = wide_exp(fabs(x))
    return _odd(x, 0.5 * grown - 0.5 / grown)


@in_f64
def cosh(x: Value) -> Value:
    grown = wide_exp(x)
    return 0.5 * grown + 0.5 / grown


@in_f64
def asinh(x: Value) -> Value:
    return _odd(x, wide_log(fabs(x) + fma(x, x, 1).intrinsic("sqrt")))


@in_f64
def acosh(x: Value) -> Value:
    return select(x < 1, math.nan, wide_log(x + fma(x, x, -1).intrinsic("sqrt")))


@in_f64
def atanh(x: Value) -> Value:
    return _odd(x, 0.5 * wide_log((1 + x) / (1 - x)))
