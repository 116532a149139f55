"""Converts values between any two dtypes."""

from __future__ import annotations

from pypto.ir.expr import Expr
from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.enums import CastMode
from pypto.language.ops.minifloats import FORMATS
from pypto.language.ops.operands import FP4, PLAIN
from pypto.language.ops.rounding import narrowed, single, whole
from pypto.language.ops.value import Value, splat


def limits(dtype: DataType) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if dtype in FORMATS:
        return -FORMATS[dtype].largest, FORMATS[dtype].largest
    return (-8, 7) if dtype == DataType.DT_INT4 else storage(dtype).limits


def decoded(x: Value, dtype: DataType) -> Value:
    """The exact numbers that stored elements stand for, in a type that arithmetic takes."""
    if dtype in FORMATS:
        return FORMATS[dtype].decode(x)
    return (x << 4).bitcast(Type.I8) >> 4 if dtype == DataType.DT_INT4 else x.widened()


def factor(x: Value, dtype: DataType) -> Value:
    """Stored elements in a type that the matrix product takes. BF16 holds every 8-bit float."""
    if dtype not in FORMATS:
        return x
    # Nothing needs rounding, so the upper half of the F32 is the BF16.
    return (decoded(x, dtype).bitcast(Type.U32) >> 16).to(Type.U16).bitcast(Type.BF16)


def encoded(
    x: Value, dtype: DataType, mode: CastMode = CastMode.CAST_NONE, saturate: bool = False
) -> Value:
    """Numbers as stored elements of `dtype`, rounded once."""
    if dtype == DataType.DT_BOOL:
        return x.ne(0)
    if x.type is Type.BOOL:
        x = x.to(Type.U8)
    if dtype in FORMATS or storage(dtype).is_float:
        return _to_float(x, dtype, mode, saturate)
    if dtype == DataType.DT_INT4:
        return _to_integer(x, Type.I8, limits(dtype), mode, saturate).bitcast(Type.U8) & 15
    return _to_integer(x, storage(dtype), limits(dtype), mode, saturate)


def constant(value: float | Expr, dtype: DataType, rank: int) -> Value:
    """A scalar as a stored element of `dtype`. Integers truncate and wrap."""
    if isinstance(value, Expr):
        return encoded(splat(value, Type.I64, rank), dtype)
    if dtype in PLAIN:
        return splat(value, storage(dtype), rank)
    return encoded(splat(value, Type.F32, rank), dtype)


def _to_integer(
    x: Value, target: Type, bounds: tuple[float, float], mode: CastMode, saturate: bool
) -> Value:
    low, high = bounds
    if x.type.is_integer:
        if saturate and x.type.limits[0] < low:
            x = x.max(low)
        if saturate and x.type.limits[1] > high:
            x = x.min(high)
        return x.to(target)
    if mode not in (CastMode.CAST_NONE, CastMode.CAST_TRUNC, CastMode.CAST_ODD):
        x = whole(x, mode)
    clamped = x.to(target) if bounds == target.limits else x.to(target).clamp(low, high)
    carrier = Type.I32 if target.size < 4 or target is Type.I32 else Type.I64
    if saturate or target is carrier:
        return clamped
    reach = -carrier.limits[0]
    # The carrier's lowest number wraps too.
    beyond = x.eq(-reach).select(-reach, clamped)
    return x.map("inside", reach).select(x.to(carrier).to(target), beyond)


def _to_float(x: Value, dtype: DataType, mode: CastMode, saturate: bool) -> Value:
    target, (low, high) = storage(dtype), limits(dtype)
    if not _applies(mode, x.type, dtype):
        mode = CastMode.CAST_RINT
    if target is Type.F64:
        return x.to(target)
    if target is Type.F32:
        return single(x.clamp(low, high) if saturate and x.type is Type.F64 else x, mode)
    # An integer that F32 cannot hold is beyond the range of most targets, however it is rounded.
    overflows = x.type.is_integer and high < 2**24
    x = single(x, CastMode.CAST_RINT if overflows else CastMode.CAST_ODD)
    if saturate:
        x = x.clamp(low, high)
    if dtype in FORMATS:
        return FORMATS[dtype].encode(x, mode).to(Type.U8)
    return narrowed(x, target, mode)


def _applies(mode: CastMode, source: Type, target: DataType) -> bool:
    if mode == CastMode.CAST_ODD:
        return source is Type.F32 and target == DataType.DT_FP16
    always_nearest = target in FP4 or (source is Type.I32 and target == DataType.DT_FP16)
    return mode != CastMode.CAST_NONE and not always_nearest
