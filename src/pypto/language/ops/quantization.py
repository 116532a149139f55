"""Quantization: affine to 8-bit integers, and by blocks to 8- and 4-bit floats."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.ir.types import Type
from pypto.language.dtypes import DataType
from pypto.language.enums import CastMode, DequantScaleRoundingMode
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import encoded, limits
from pypto.language.ops.minifloats import BIAS, INFINITY, MANTISSA, magnitude_bits
from pypto.language.ops.operands import FLOATS, FP8
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, replaced

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_FP32 = (DataType.DT_FP32,)
_BLOCK_FORMATS = FP8 | {DataType.DT_FP4_E2M1, DataType.DT_FP4_E2M1X2}
_RUN = 32


def _axis(op: str, axis: int, rank: int) -> int:
    k = check.axis(op, axis, rank)
    if k < rank - 2:
        raise RuntimeError(f"{op} works along one of the last two axes, but got axis {axis}")
    return k


def _per_slice(op: str, parameter: Tensor, x: Value, axis: int) -> Value:
    """A scale or a zero point, ready to be stretched along `axis`."""
    value, k = check.read(op, parameter, _FP32), _axis(op, axis, x.rank)
    if value.rank == x.rank - 1:
        value = value.reshape(*([*box[:k], 1, *box[k:]] for box in (value.shape, value.valid)))
    value = check.like(op, value, x)
    if list(value.shape) != replaced(x.shape, k, 1):
        shape = replaced(x.sizes, k)
        raise RuntimeError(f"{op} needs parameters of shape {shape}, but got {parameter.shape}")
    return value


@operation
def quantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    """`input * scale + zero_points`, rounded and clamped: UINT8 with zero points, else INT8.

    Both have the shape of `input` without `axis`.
    """
    x = check.read("quantize", input, _FP32)
    scaled = x * _per_slice("quantize", scale, x, axis)
    if zero_points is None:
        check.supported("quantize without zero_points", otype, [DataType.DT_INT8])
    else:
        check.supported("quantize with zero_points", otype, [DataType.DT_UINT8])
        scaled += _per_slice("quantize", zero_points, x, axis)
    return check.result(encoded(scaled, otype, CastMode.CAST_RINT, saturate=True), otype)


@operation
def dequantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    """`(input - zero_points) * scale` in FP32. Both have the shape of `input` without `axis`."""
    x = check.read("dequantize", input, [DataType.DT_INT8, DataType.DT_INT16]).to(Type.F32)
    check.supported("dequantize", otype, _FP32)
    if zero_points is not None:
        x -= _per_slice("dequantize", zero_points, x, axis)
    return check.result(x * _per_slice("dequantize", scale, x, axis), otype)


@operation
def quant_mx(
    input: Tensor,
    quant_dtype: DataType = DataType.DT_FP8E4M3,
    mode: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_DOWN,
    axis: int = -1,
    performance_mode: bool = True,
) -> list[Tensor]:
    """Gives each run of 32 elements along `axis` a power of two as its scale, and divides by it.

    Returns the quotients in `quant_dtype`, and the FP8E8M0 scales as `scaled_mm` takes them.
    """
    op = "quant_mx"
    stored = check.read(op, input, FLOATS - {DataType.DT_DOUBLE})
    check.supported(f"{op}'s quant_dtype", quant_dtype, _BLOCK_FORMATS)
    check.whole_bytes(op, stored.shape, quant_dtype)
    if not isinstance(mode, DequantScaleRoundingMode):
        raise check.type_error(f"{op} needs ROUND_UP or ROUND_DOWN as its mode, but got {mode!r}")
    x, k = stored.widened(), _axis(op, axis, stored.rank)
    if k < x.rank - 1 and x.shape[k] % (2 * _RUN):
        raise RuntimeError(f"{op} along axis -2 needs a multiple of 64 rows, not {input.shape}")

    runs = x.split(k, _RUN)
    scale = _scale_byte(magnitude_bits(runs).reduce("max", k + 1), limits(quant_dtype)[1], mode)
    quotients = (runs * _inverse(scale)).merge(k).window(x.shape, x.valid)
    pairs = scale.to(Type.U8).squeeze(k + 1).split(k, 2)
    return [
        check.result(encoded(quotients, quant_dtype, saturate=True), quant_dtype),
        check.result(pairs.swap(k + 1, x.rank), DataType.DT_FP8E8M0),
    ]


def _scale_byte(peak: Value, top: float, mode: DequantScaleRoundingMode) -> Value:
    """From the bits of the largest magnitude, for a format whose largest value is `top`."""
    fraction, exponent = math.frexp(top)
    if mode == DequantScaleRoundingMode.ROUND_DOWN:
        byte = (peak >> MANTISSA) - (exponent - 1)
    else:
        # The exponent goes up by one just where the mantissa exceeds that of `top`.
        carry = int((1 - fraction) * 2 ** (MANTISSA + 1)) - 1
        byte = peak.eq(INFINITY).select(254, (peak + carry >> MANTISSA) - (exponent - 1))
    return (peak > INFINITY).select(255, byte.max(0))


def _inverse(byte: Value) -> Value:
    """`2 ** (127 - byte)`, which is subnormal for the last two bytes."""
    exponent = 2 * BIAS - byte
    subnormal = (exponent + 2) << MANTISSA - 2
    return (exponent > 0).select(exponent << MANTISSA, subnormal).bitcast(Type.F32)
