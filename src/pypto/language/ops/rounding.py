"""Rounding in each mode: to whole numbers, and to the floats that the IR has."""

from __future__ import annotations

from pypto.ir.types import Type
from pypto.language.enums import CastMode
from pypto.language.ops.value import Value

_UNSIGNED = {2: Type.U16, 4: Type.U32, 8: Type.U64}
_PRIMITIVES = {
    CastMode.CAST_RINT: "rint",
    CastMode.CAST_FLOOR: "floor",
    CastMode.CAST_CEIL: "ceil",
    CastMode.CAST_TRUNC: "trunc",
}


def _bits(x: Value) -> Value:
    return x.bitcast(_UNSIGNED[x.type.size])


def sign_bit(x: Value) -> Value:
    """The top bit of a float, in its place."""
    return _bits(x) & 1 << 8 * x.type.size - 1


def with_sign(magnitude: Value, x: Value) -> Value:
    return (_bits(magnitude) | sign_bit(x)).bitcast(x.type)


def whole(x: Value, mode: CastMode) -> Value:
    """Rounds a float to a whole number."""
    if mode != CastMode.CAST_ROUND:
        return x.map(_PRIMITIVES[mode])
    # Adding a full half would carry the largest float below 0.5 up to 1.
    almost_half = 0.5 - 2.0 ** (-25 if x.type is Type.F32 else -54)
    return with_sign((abs(x) + almost_half).map("trunc"), x)


def narrowed(x: Value, target: Type, mode: CastMode) -> Value:
    """Rounds to the next narrower float, by stepping from the nearest one to its neighbour.

    Consecutive magnitudes have consecutive bit patterns, up to and including infinity.
    """
    nearest = x.to(target)
    if mode == CastMode.CAST_RINT:
        return nearest
    bits, exact, got = _bits(nearest), abs(x), abs(nearest.to(x.type))
    if mode == CastMode.CAST_ROUND:
        following = abs((bits + 1).bitcast(target).to(x.type))
        return (bits + (exact - got).eq(following - exact).to(bits.type)).bitcast(target)
    grew = got > exact
    truncated, inexact = bits - grew.to(bits.type), grew | (got < exact)
    if mode == CastMode.CAST_ODD:
        truncated |= inexact.to(bits.type)
    elif mode != CastMode.CAST_TRUNC:
        outward = x < 0 if mode == CastMode.CAST_FLOOR else x > 0
        truncated += (inexact & outward).to(bits.type)
    return truncated.bitcast(target)


def _sticky(x: Value, count: int) -> Value:
    """Clears the lowest `count` bits of an integer, and sets the next if any of them was set."""
    low = (1 << count) - 1
    return ((x & low) + low | x) & ~low


def single(x: Value, mode: CastMode) -> Value:
    """Rounds any number to F32.

    `CAST_ODD` keeps a trace of the lost bits, so that rounding further is as good as rounding once.
    """
    if x.type is Type.F32 or x.type.size < 4 or mode == CastMode.CAST_RINT:
        return x.to(Type.F32)
    if x.type is Type.I32 and mode == CastMode.CAST_ODD:
        return x.map("inside", 2**24).select(x, _sticky(x, 8)).to(Type.F32)
    if x.type.is_float or x.type.size < 8:
        return narrowed(x.to(Type.F64), Type.F32, mode)
    fits = x < 2**53 if x.type.kind == "u" else (x < 2**53) & (x > -(2**53))
    rounded = narrowed(fits.select(x, _sticky(x, 11)).to(Type.F64), Type.F32, mode)
    if x.type is Type.U64:
        return rounded
    return x.map("inside", 2**24).select(x.to(Type.I32).to(Type.F32), rounded)
