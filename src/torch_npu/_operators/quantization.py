"""Conversions to narrow types."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

import pypto
from pypto import DataType
from torch_npu import _codes
from torch_npu._codes import Code
from torch_npu._kernels import quantization as kernels
from torch_npu._operators.arguments import as_rows, axis_of, expect_indices, expect_shape
from torch_npu._operators.definition import Invalid, LeftOut, composite, operator

# The types that tensors of other dtypes carry.
_CARRIED: dict[Code | None, DataType] = {
    **dict.fromkeys([_codes.int4, torch.quint4x2], pypto.DT_INT4),
    **dict.fromkeys([_codes.float4_e2m1fn_x2, torch.float4_e2m1fn_x2], pypto.DT_FP4_E2M1),
    _codes.float4_e1m2fn_x2: pypto.DT_FP4_E1M2,
    _codes.hifloat8: pypto.DT_HF8,
}
_TYPES: dict[Code | None, DataType] = {
    **_CARRIED,
    **dict.fromkeys([torch.int8, torch.qint8], pypto.DT_INT8),
    **dict.fromkeys([torch.uint8, torch.quint8], pypto.DT_UINT8),
    **dict.fromkeys([torch.int32, torch.qint32], pypto.DT_INT32),
    torch.int16: pypto.DT_INT16,
    torch.float8_e4m3fn: pypto.DT_FP8E4M3,
    torch.float8_e5m2: pypto.DT_FP8E5M2,
}
# How many elements lie in one of their carrier.
_PACKED = {pypto.DT_INT4: 8, pypto.DT_FP4_E2M1: 2, pypto.DT_FP4_E1M2: 2}
_FP8 = pypto.DT_FP8E4M3, pypto.DT_FP8E5M2


def _target(code: Code, x: Tensor, allowed: Collection[DataType] = _TYPES.values()) -> DataType:
    """The type that `code` names, which the last axis of `x` must be able to take."""
    if (dtype := _TYPES.get(code)) is None or dtype not in allowed:
        raise Invalid(f"cannot convert to the type {code}")
    if dtype in _PACKED and (x.dim() == 0 or x.shape[-1] % _PACKED[dtype]):
        raise Invalid(f"the last axis of {list(x.shape)} must be a multiple of {_PACKED[dtype]}")
    return dtype


def _shaped(codes: Tensor, like: Tensor, dtype: DataType) -> Tensor:
    if dtype in _PACKED:
        return codes.view(*like.shape[:-1], like.shape[-1] // _PACKED[dtype])
    return codes if codes.shape == like.shape else codes.view(like.shape)


def _encoded(x: Tensor, dtype: DataType) -> Tensor:
    return _shaped(kernels.convert(x.reshape(-1, _PACKED.get(dtype, 1)), None, dtype), x, dtype)


def _groups(group_index: Tensor | None) -> Tensor | None:
    expect_shape("group_index", group_index, None)
    return group_index if group_index is None else expect_indices("group_index", group_index)


def _table(name: str, table: Tensor | None, groups: Tensor | None, width: int) -> Tensor | None:
    """A row for each group, or one for all."""
    if table is None:
        return None
    rows, count = as_rows(table), 1 if groups is None else groups.numel()
    if rows.shape[1] not in (width, 1) or not (
        rows.shape[0] == 1 or (groups is not None and rows.shape[0] >= count)
    ):
        raise Invalid(f"{name} must have the shape {[count, width]}, not {list(table.shape)}")
    return rows


def _per_row(name: str, values: Tensor | None, rows: int) -> Tensor | None:
    if values is not None and values.numel() != rows:
        raise Invalid(f"{name} must have {rows} elements, but has the shape {list(values.shape)}")
    return values if values is None or values.dim() == 1 else values.reshape(rows)


@composite()
def npu_dtype_cast(x: Tensor, dtype: Code, input_dtype: Code | None = None) -> Tensor:
    for code in dtype, input_dtype:
        if isinstance(code, int) and code not in _CARRIED:
            raise Invalid(f"{code} is no type code")
    if (source := x.dtype if input_dtype is None else input_dtype) in _CARRIED:
        x = _npu_dtype_cast_from(x, source)
    elif isinstance(source, torch.dtype) and x.dtype == torch.uint8 and source.itemsize == 1:
        x = x.view(source)
    if isinstance(dtype, torch.dtype) and dtype not in _CARRIED:
        return x.to(dtype, memory_format=torch.contiguous_format, copy=source not in _CARRIED)
    codes = _npu_dtype_cast_to(x, dtype)
    return codes.view(torch.float4_e2m1fn_x2) if dtype == torch.float4_e2m1fn_x2 else codes


@operator()
def _npu_dtype_cast_from(x: Tensor, dtype: Code) -> Tensor:
    source = _CARRIED[dtype]
    carrier = torch.int32 if source == pypto.DT_INT4 else torch.uint8
    if x.itemsize != carrier.itemsize:
        raise Invalid(f"the type {dtype} is held as {carrier}, not as {x.dtype}")
    values = kernels.convert(x.view(carrier).reshape(-1, 1), source, pypto.DT_FP32)
    shape = (
        [*x.shape[:-1], math.prod(x.shape[-1:]) * _PACKED[source]] if source in _PACKED else None
    )
    return values.view(shape or x.shape)


@operator()
def _npu_dtype_cast_to(x: Tensor, dtype: Code) -> Tensor:
    return _encoded(x, _target(dtype, x))


@operator()
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: Code,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    target, axis = _target(dtype, input), axis if div_mode else min(axis, -1)
    x = input if input.dim() else input[None]
    terms = [p if p is None else _along(p, x, axis) for p in (scales, zero_points)]
    if target in _PACKED:  # Packing needs rows of a known length.
        return _encoded(kernels.quantize(x, *terms, pypto.DT_FP32, div_mode), target)
    return _shaped(kernels.quantize(x, *terms, target, div_mode), input, target)


def _broadcasts(parameter: Tensor, x: Tensor) -> bool:
    pairs = zip(parameter.shape[::-1], x.shape[::-1])
    return parameter.dim() <= x.dim() and all(n in (1, m) for n, m in pairs)


def _along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """It has one element, or one for each place on `axis`, or it has axes of `x`."""
    count, sizes = parameter.numel(), x.shape
    if parameter.dim() == x.dim() and _broadcasts(parameter, x):
        return parameter
    if count != 1 and count != sizes[axis_of(axis, x)]:
        if parameter.dim() > 1 and _broadcasts(parameter, x):
            return parameter
        raise Invalid(f"{list(parameter.shape)} does not fit axis {axis} of {list(sizes)}")
    after = 0 if count == 1 else x.dim() - 1 - axis % x.dim()
    return parameter.reshape(count, *[1] * after) if after or parameter.dim() != 1 else parameter


@operator(left_out=["dst_type_max"])
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Code | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    dtype = _target(torch.int8 if dst_type is None else dst_type, input, kernels.LARGEST)
    if quant_mode == "perchannel":
        if group_index is not None:
            raise Invalid("group_index needs the quant_mode 'pertoken' or 'pertensor'")
        *batch, rows, width = input.shape[: axis_of(-2, input) + 2]
        matrices = input.reshape(math.prod(batch), rows, width)
        smooth = _per_row("smooth_scales", smooth_scales, rows)
        codes, scale = kernels.dynamic_quant_of_columns(matrices, smooth, dtype)
        return _shaped(codes, input, dtype), scale.view(*batch, width)
    if quant_mode not in ("pertoken", "pertensor"):
        raise Invalid(f"there is no quant_mode {quant_mode!r}")
    if smooth_scales is not None and group_index is None and as_rows(smooth_scales).shape[0] != 1:
        if not _broadcasts(smooth_scales, input):
            raise Invalid(f"smooth_scales of shape {list(smooth_scales.shape)} need a group_index")
        input, smooth_scales = input.float() * smooth_scales.float(), None
    x, per_row = as_rows(input), quant_mode == "pertoken"
    ends = None if smooth_scales is None else _groups(group_index)
    smooth = _table("smooth_scales", smooth_scales, ends, x.shape[1])
    codes, scale = kernels.dynamic_quant(x, smooth, ends, dtype, per_row)
    if x is input:
        return codes, scale
    return _shaped(codes, input, dtype), scale.view(input.shape[:-1]) if per_row else scale


@operator(left_out=["quant_offset"])
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: Code | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    dtype = pypto.DT_INT8 if dst_type is None else _TYPES.get(dst_type)
    if quant_mode == 0:
        raise LeftOut("quant_mode=0, the static quantisation")
    if dtype not in (pypto.DT_INT8, *_FP8):
        raise LeftOut(f"dst_type={dst_type}")
    if round_mode:
        raise LeftOut(f"round_mode={round_mode}")
    if activate_dim is not None and axis_of(activate_dim, x) != x.dim() - 1:
        raise LeftOut("an activate_dim other than the last")
    if quant_mode != 1 or swiglu_mode not in (0, 1, 2):
        raise Invalid(f"there is no quant_mode {quant_mode} with swiglu_mode {swiglu_mode}")
    count, width = (rows := as_rows(x)).shape
    if width % 2:
        raise Invalid(f"the last axis of {list(x.shape)} must be even")
    if x.is_floating_point():
        weight_scale = activation_scale = bias = None
    elif x.dtype != torch.int32:
        raise Invalid(f"x must be int32 or a float, not {x.dtype}")
    sizes = _groups(group_index)
    codes, scale = kernels.dequant_swiglu_quant(
        rows,
        _table("weight_scale", weight_scale, sizes, width),
        _per_row("activation_scale", activation_scale, count),
        _table("bias", bias, sizes, width),
        _table("quant_scale", quant_scale, sizes, width // 2),
        sizes,
        dtype,
        swiglu_mode,
        activate_left,
        clamp_limit,
        glu_alpha,
        glu_bias,
    )
    if rows is x:
        return codes, scale
    return codes.view(*x.shape[:-1], width // 2), scale.view(x.shape[:-1])


@operator(left_out=["block_size", "dst_type_max", "max_low_bound"])
def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: Code = _codes.float4_e2m1fn_x2,
    block_size: int = kernels.RUN,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Tensor, Tensor]:
    if _TYPES.get(dst_type) not in (*_FP8, pypto.DT_FP4_E2M1):
        raise LeftOut(f"dst_type={dst_type}")
    is_fp8 = _TYPES[dst_type] in _FP8
    if round_mode != "rint" and (round_mode != "round" or is_fp8):
        raise LeftOut(f"round_mode={round_mode!r} with dst_type={dst_type}")
    if scale_alg and (scale_alg != 1 or not is_fp8):
        raise LeftOut(f"scale_alg={scale_alg} with dst_type={dst_type}")
    axis, dtype, pair = axis_of(axis, input), _target(dst_type, input), 2 * kernels.RUN
    before, length, after = input.shape[:axis], input.shape[axis], input.shape[axis + 1 :]
    pairs = (length + pair - 1) // pair
    x = F.pad(input, [0, 0] * len(after) + [0, pairs * pair - length]) if length % pair else input
    runs = x.reshape(math.prod(before) * pairs, 2, kernels.RUN, math.prod(after))
    codes, scale = kernels.mx_quant(runs, dtype, bool(scale_alg), round_mode == "round")
    codes = _shaped(codes, x, dtype)
    if x is not input:
        kept = length if after else length // _PACKED.get(dtype, 1)
        codes = codes.narrow(axis, 0, kept).contiguous()
    return codes, scale.view(*before, pairs, *after, 2)
