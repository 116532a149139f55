"""Circular functions and their inverses."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.floats import bits, clamp, copysign, fabs, in_f64, polynomial, rounder
from pypto.ir.types import Type

# 1 / pi to 83 bits. The head has 29, so its product with an F32 is exact.
_HEAD, _REST = 341782637 / 2**30, 7.340831634506093e-10
_LARGEST_ANGLE = 2.0**52  # beyond it, the half turns cannot be counted

# sin(pi * r) / r in r**2, up to r = 1 / 2
_SINE = 0.0775603868563, -0.598242126348, 2.55006972632, -5.1677096848, 3.1415926369
# atan(t) / t in t**2, up to t = 1
_ARCTANGENT = (
    *(-0.00179361825742, 0.0109145903481, -0.031177817261, 0.0579575650067),
    *(-0.0840344867003, 0.10952185212, -0.142642415737, 0.199985482744, -0.333332990888, 1),
)


def _sine(x: Value, phase: float) -> Value:
    """`sin(x + phase * pi)`, as `(-1)**n * sin(pi * r)` for n + r half turns."""
    angle = clamp(x, -_LARGEST_ANGLE, _LARGEST_ANGLE)
    head, rest = angle * _HEAD, angle * _REST
    turns = head + rest
    rounded = (turns + phase if phase else turns) + rounder(Type.F64)
    r = head - (rounded - rounder(Type.F64) - phase) + rest
    r = (bits(r) ^ bits(rounded) << 63).bitcast(Type.F64)
    # The last term makes NaN of an infinity, and keeps the sign of a zero.
    return fma(r, polynomial(r * r, *_SINE), x * 0)


@in_f64
def sin(x: Value) -> Value:
    return _sine(x, 0)


@in_f64
def cos(x: Value) -> Value:
    return _sine(x, 0.5)


@in_f64
def tan(x: Value) -> Value:
    return _sine(x, 0) / _sine(x, 0.5)


def _angle(y: Value, x: Value) -> Value:
    """Of the point (x, y), which is first mirrored into the lowest octant."""
    height, width = fabs(y), fabs(x)
    steep = height > width
    slope = select(steep, width, height) / select(steep, height, width)
    # Two zeros or two infinities have no quotient.
    t = select(height.eq(width), select(height > 0, x.like(1), 0), slope)
    angle = t * polynomial(t * t, *_ARCTANGENT)
    angle = select(steep, math.pi / 2 - angle, angle)
    return copysign(select(bits(x) < 0, math.pi - angle, angle), y)


def _other_leg(x: Value) -> Value:
    return fma(-x, x, 1).intrinsic("sqrt")


atan2 = in_f64(_angle)


@in_f64
def atan(x: Value) -> Value:
    return _angle(x, x.like(1))


@in_f64
def asin(x: Value) -> Value:
    return _angle(x, _other_leg(x))


@in_f64
def acos(x: Value) -> Value:
    return _angle(_other_leg(x), x)
