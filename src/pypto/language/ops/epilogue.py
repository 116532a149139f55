"""What follows a matrix product: bias, relu, scale and the one rounding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pypto.error import suggestion
from pypto.ir.types import Type
from pypto.language.dtypes import DataType
from pypto.language.enums import CastMode, TileOpFormat
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import encoded
from pypto.language.ops.operands import FLOATS, DataTypes
from pypto.language.ops.value import Value

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

Extras: TypeAlias = Mapping[str, Any]

# The bits of an F32 that the matrix unit keeps: 10 of the mantissa.
SHORT_MANTISSA = 0xFFFFE000

_KEYS = ("bias_tensor", "relu_type", "scale", "scale_tensor", "trans_mode")
_BIASES: dict[DataType, DataTypes] = {
    DataType.DT_FP16: (DataType.DT_FP16, DataType.DT_FP32),
    DataType.DT_BF16: (DataType.DT_BF16, DataType.DT_FP32),
    DataType.DT_FP32: (DataType.DT_FP32,),
    DataType.DT_DOUBLE: (DataType.DT_DOUBLE,),
    DataType.DT_INT8: (DataType.DT_INT32,),
}


def given(op: str, extend_params: object) -> Extras:
    """The entries of `extend_params` that hold something."""
    if extend_params is None:
        return {}
    if not isinstance(extend_params, dict):
        raise check.type_error(f"{op}: extend_params is a dict, not {type(extend_params).__name__}")
    if unknown := [key for key in extend_params if key not in _KEYS]:
        advice = f"{suggestion(str(unknown[0]), _KEYS)} Its keys are {', '.join(_KEYS)}"
        raise check.value_error(f"{op}: extend_params has no key {unknown[0]!r}{advice}")
    return {
        key: value
        for key, value in extend_params.items()
        if not (value is None or (check.is_tensor(value) and value.is_empty()))
    }


def choice(op: str, extras: Extras, key: str, count: int) -> int:
    """The number of an enum member, which may be given as that number."""
    value = extras.get(key, 0)
    number: Any = getattr(value, "value", value)
    if number not in range(count):
        raise check.value_error(f"{op}: {value!r} is no {key}")
    return int(number)


def rectified(op: str, x: Value, extras: Extras) -> Value:
    return x.max(0) if choice(op, extras, "relu_type", 2) else x


def finish(
    op: str, product: Value, operands: DataType, dtype: DataType, extras: Extras, scale_rank: int
) -> Tensor:
    """The result of a product of `operands`. A scale tensor has up to `scale_rank` axes."""
    floats = FLOATS if product.type is Type.F64 else FLOATS - {DataType.DT_DOUBLE}
    check.supported(op, dtype, floats | {DataType.DT_INT32, DataType.DT_INT8})
    if (bias := extras.get("bias_tensor")) is not None:
        allowed, rank = _BIASES.get(operands, floats), 3 if product.rank == 3 else 2
        product += _row(f"{op}'s bias_tensor", bias, allowed, product, rank).to(product.type)
    product = rectified(op, product, extras)
    scale = _scale(op, product, extras, scale_rank)
    scaled = dtype == DataType.DT_INT8 or (operands, dtype) == (DataType.DT_INT8, DataType.DT_FP16)
    if scaled != (scale is not None):
        problem = "needs a scale" if scaled else "takes no scale"
        raise RuntimeError(f"{op} from {operands.name} to {dtype.name} {problem}")
    if scale is not None:
        product = product.to(Type.F32) * scale
    if dtype == DataType.DT_INT8:
        return check.result(encoded(product, dtype, CastMode.CAST_RINT, saturate=True), dtype)
    return check.result(encoded(product, dtype), dtype)


def _row(what: str, x: Tensor, allowed: DataTypes, product: Value, rank: int) -> Value:
    """One value for each column, and perhaps for each batch."""
    row = check.like(what, check.read(what, x, allowed), product)
    fits = row.shape[-2:] == (1, product.shape[-1]) and check.stretches(row.shape, product.shape)
    if not fits or row.rank > rank or x.format != TileOpFormat.TILEOP_ND:
        raise RuntimeError(
            f"{what} must be ND and of shape [1, {product.shape[-1]}] for a result of shape "
            f"{list(product.shape)}, but is {x.format.name} and of shape {x.shape}"
        )
    return row.ranked(product.rank)


def _scale(op: str, product: Value, extras: Extras, rank: int) -> Value | float | None:
    if (packed := extras.get("scale_tensor")) is not None:
        allowed = DataType.DT_INT64, DataType.DT_UINT64
        words = _row(f"{op}'s scale_tensor", packed, allowed, product, rank).to(Type.U32)
        return (words & SHORT_MANTISSA).bitcast(Type.F32)
    scale = check.real(f"{op}'s scale", extras.get("scale", 0.0))
    if abs(scale) <= 1e-6:
        return None
    bits = np.float32(Type.F32.fit(scale)).view(np.uint32) & np.uint32(SHORT_MANTISSA)
    return float(bits.view(np.float32))
