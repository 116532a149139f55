"""Circular functions and their inverses."""

import math
from collections.abc import Callable

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.floats import bits, copysign, fabs, in_f64, polynomial, rounder
from pypto.backends.cpu.maths.rounding import rint
from pypto.ir.types import Type

# 1 / pi to 83 bits. The head has 29, so its product with an F32 is exact.
_HEAD, _REST = 341782637 / 2**30, 7.340831634506093e-10
_LARGEST_ANGLE = 2.0**28  # for which that is enough
# 1 / pi to 196 bits, in pieces that are short enough too.
_BITS = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F
_PIECES = [(_BITS >> shift & 2**28 - 1) * 2.0 ** (shift - 196) for shift in range(0, 196, 28)]

# sin(pi * r) / r in r**2, up to r = 1 / 2
_SINE = 0.0775603868563, -0.598242126348, 2.55006972632, -5.1677096848, 3.1415926369
# asin(s) / s in s**2, up to s = 1 / 2
_ARCSINE = (
    *(0.0375659236512, 0.0144021150882, 0.0318177348854, 0.0445157062995, 0.0750051098622),
    *(0.166666598708, 1),
)
# atan(t) / t in t**2, up to t = 1
_ARCTANGENT = (
    *(-0.00179361825742, 0.0109145903481, -0.031177817261, 0.0579575650067),
    *(-0.0840344867003, 0.10952185212, -0.142642415737, 0.199985482744, -0.333332990888, 1),
)


def _half_turns(x: Value) -> tuple[Value, Value]:
    """`x / pi`, but for some whole turns, as the sum of an exact part and a rest.

    Large angles take Payne and Hanek's reduction, which drops the whole turns piece by piece.
    """
    r, is_large = x.routine, fabs(x) > _LARGEST_ANGLE
    head, rest = r.cell(x * _HEAD), r.cell(x * _REST)
    with r.when(is_large.any(), rare=True):
        exact = small = x.like(0)
        for piece in _PIECES:
            part = x * piece
            part -= 2 * rint(part * 0.5)
            coarse = part + 2.0**12 - 2.0**12  # multiples of 2^-41 add up exactly
            exact, small = exact + coarse, small + (part - coarse)
        head.value = select(is_large, exact, head.value)
        rest.value = select(is_large, small, rest.value)
    return head.value, rest.value


def _sine(x: Value, head: Value, rest: Value, phase: float) -> Value:
    """`sin(x + phase * pi)`, as `(-1)**n * sin(pi * r)` for n + r half turns."""
    turns = head + rest
    rounded = (turns + phase if phase else turns) + rounder(Type.F64)
    r = head - (rounded - rounder(Type.F64) - phase) + rest
    r = (bits(r) ^ bits(rounded) << 63).bitcast(Type.F64)
    # The last term makes NaN of an infinity, and keeps the sign of a zero.
    return fma(r, polynomial(r * r, *_SINE), x * 0)


@in_f64
def sin(x: Value) -> Value:
    return _sine(x, *_half_turns(x), 0)


@in_f64
def cos(x: Value) -> Value:
    return _sine(x, *_half_turns(x), 0.5)


@in_f64
def tan(x: Value) -> Value:
    turns = _half_turns(x)
    return _sine(x, *turns, 0) / _sine(x, *turns, 0.5)


def angle(y: Value, x: Value, arctangent: Callable[[Value], Value]) -> Value:
    """Of the point (x, y), which is first mirrored into the lowest octant."""
    height, width = fabs(y), fabs(x)
    steep = height > width
    slope = select(steep, width, height) / select(steep, height, width)
    # Two zeros or two infinities have no quotient.
    t = select(height.eq(width), select(height > 0, x.like(1), 0), slope)
    acute = arctangent(t)
    acute = select(steep, math.pi / 2 - acute, acute)
    return copysign(select(bits(x) < 0, math.pi - acute, acute), y)


def _arctangent(t: Value) -> Value:
    return t * polynomial(t * t, *_ARCTANGENT)


@in_f64
def atan2(y: Value, x: Value) -> Value:
    return angle(y, x, _arctangent)


@in_f64
def atan(x: Value) -> Value:
    return angle(x, x.like(1), _arctangent)


def _reduced_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether `x` is steep, with `acos(|x|) / 2` if it is and `asin(|x|)` otherwise."""
    size = fabs(x)
    steep = size > 0.5
    square = select(steep, fma(size, -0.5, 0.5), size * size)
    sine = select(steep, square.intrinsic("sqrt"), size)
    return steep, sine * polynomial(square, *_ARCSINE)


@in_f64
def asin(x: Value) -> Value:
    steep, arc = _reduced_arcsine(x)
    return copysign(select(steep, fma(arc, -2, math.pi / 2), arc), x)


@in_f64
def acos(x: Value) -> Value:
    steep, arc = _reduced_arcsine(x)
    arc = select(steep, arc + arc, math.pi / 2 - arc)
    return select(x < 0, math.pi - arc, arc)
