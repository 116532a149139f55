"""Checks the operands of matrix products and their scales, and says how those lie in memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

import pypto
from pypto import DataType
from torch_npu import _codes
from torch_npu._codes import Code
from torch_npu._device.products import is_transposed
from torch_npu._kernels import products as kernels
from torch_npu._operators.arguments import FLOATS
from torch_npu._operators.definition import Invalid, LeftOut

_TYPES: dict[Code, DataType] = {
    torch.float32: pypto.DT_FP32,
    torch.float16: pypto.DT_FP16,
    torch.bfloat16: pypto.DT_BF16,
    torch.int8: pypto.DT_INT8,
    torch.float8_e4m3fn: pypto.DT_FP8E4M3,
    torch.float8_e5m2: pypto.DT_FP8E5M2,
    _codes.hifloat8: pypto.DT_HF8,
}
_RESULTS = _TYPES | {torch.int32: pypto.DT_INT32}
_OPERANDS = _TYPES | {
    **dict.fromkeys([torch.int32, torch.quint4x2, _codes.int4], pypto.DT_INT4),
    **dict.fromkeys([torch.float4_e2m1fn_x2, _codes.float4_e2m1fn_x2], pypto.DT_FP4_E2M1),
    _codes.float4_e1m2fn_x2: pypto.DT_FP4_E1M2,
}
FP8 = frozenset({pypto.DT_FP8E4M3, pypto.DT_FP8E5M2})
NIBBLES = frozenset({pypto.DT_INT4, pypto.DT_FP4_E2M1, pypto.DT_FP4_E1M2})
_POWERS = torch.float8_e8m0fnu, torch.uint8
WORDS = torch.int64, torch.uint64


class Operand(NamedTuple):
    """Matrices as they lie in memory, and the type and the numbers of their elements."""

    data: Tensor
    type: DataType
    is_transposed: bool
    rows: int
    columns: int


def element_type(name: str, x: Tensor, code: Code | None) -> DataType:
    """`code` says what the bytes of `x` encode."""
    dtype = x.dtype
    if (found := _OPERANDS.get(dtype if code is None else code)) is None:
        raise Invalid(f"{name} cannot be of type {dtype if code is None else code}")
    if _OPERANDS.get(dtype) is not found and (dtype.itemsize > 1 or found in kernels.FLOATS):
        raise Invalid(f"{name} is {dtype}, which cannot hold elements of type {code}")
    return found


def operand(name: str, x: Tensor, element: DataType, depth: int | None = None) -> Operand:
    """`depth` is the number of rows that it must have."""
    if x.dim() < 2:
        raise Invalid(f"{name} must have at least two axes, not the shape {list(x.shape)}")
    rows, columns, flipped = x.shape[-2], x.shape[-1], is_transposed(x)
    if element in NIBBLES:
        count = 2 * x.itemsize
        if x.stride(-2) == x.stride(-1):  # Either axis may be the packed one.
            flipped = rows == 1 < columns if depth is None else depth != rows
        rows, columns = (rows * count, columns) if flipped else (rows, columns * count)
        x = x if x.itemsize > 1 else x.view(torch.uint8)
    if depth not in (None, rows):
        raise Invalid(f"{name} has {rows} rows, but must have one for each of {depth} columns")
    return Operand(x.mT if flipped else x, element, flipped, rows, columns)


def result_type(code: Code | None, x: DataType, bias: Tensor | None) -> DataType:
    if code is None or (found := _RESULTS.get(code)) is None:
        raise Invalid(f"output_dtype cannot be {code}")
    is_exact = x in (pypto.DT_INT8, pypto.DT_INT4) and (
        bias is None or not bias.is_floating_point()
    )
    if code is torch.int32 and not is_exact:
        raise Invalid("an int32 result needs integer operands, and no float bias")
    return found


def new_result(like: Tensor, shape: tuple[int, ...], code: Code | None) -> Tensor:
    return like.new_empty(shape, dtype=code if isinstance(code, torch.dtype) else torch.uint8)


def is_mx(scale: Tensor | None, code: Code | None) -> bool:
    return scale is not None and (scale.dtype in _POWERS or code is torch.float8_e8m0fnu)


def expect_powers(name: str, scale: Tensor | None, *shape: int) -> Tensor:
    """MX scales, with these last axes before that of the pairs."""
    if scale is None or scale.itemsize != 1:
        raise Invalid(f"{name} must hold e8m0 scales")
    if scale.shape[-len(shape) - 1 :] != (*shape, 2):
        raise Invalid(f"{name} must have the shape {[*shape, 2]}, not {list(scale.shape)}")
    return scale


def pairs(depth: int) -> int:
    """How many pairs of MX scales a row has."""
    return -(-depth // (2 * kernels.RUN))


def per_column(name: str, x: Tensor | None, columns: int, *integers: torch.dtype) -> Tensor | None:
    """A value for each column, or one for all, along the last axis: floats, or those `integers`."""
    if x is None:
        return None
    if x.dtype not in FLOATS and x.dtype not in integers:
        raise Invalid(f"{name} cannot be {x.dtype}")
    shape = x.shape
    if not shape:
        return x[None]
    if shape[-1] != columns and shape[-1] != 1:
        raise Invalid(f"{name} must have {columns} columns, not the shape {list(shape)}")
    return x


def one_row(name: str, x: Tensor | None, lead: int = 0) -> None:
    """`x` has no more than a row after its `lead` axes."""
    if x is not None and x.dim() > lead + 1 and math.prod(x.shape[lead:-1]) != 1:
        raise LeftOut(f"'{name}' varying along K, as the shape {list(x.shape)} asks")


def per_row(name: str, x: Tensor | None, rows: int) -> Tensor | None:
    if x is None:
        return None
    if x.dtype not in FLOATS or x.numel() not in (rows, 1):
        raise Invalid(f"{name} must be {rows} floats, not {x.dtype} of shape {list(x.shape)}")
    return x if x.shape == (rows,) else x.reshape(-1).expand(rows)
