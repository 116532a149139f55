"""Conversions to narrow types. Those that torch lacks enter and leave in their `CARRIERS`."""

import math
from typing import Any

import pypto
from pypto import DYNAMIC, STATIC, CastMode, DataType
from torch_npu._kernels import Flat, Whole, kernel

Tensor = Any

RUN = 32  # elements that share an MX scale
CARRIERS = {
    pypto.DT_INT4: pypto.DT_INT32,
    **dict.fromkeys([pypto.DT_FP4_E2M1, pypto.DT_FP4_E1M2, pypto.DT_HF8], pypto.DT_UINT8),
}
LARGEST = {
    pypto.DT_INT4: 7.0,
    pypto.DT_INT8: 127.0,
    pypto.DT_FP4_E2M1: 6.0,
    pypto.DT_FP8E4M3: 448.0,
    pypto.DT_FP8E5M2: 57344.0,
    pypto.DT_HF8: 32768.0,
}

_rows = pypto.frontend.dynamic("rows")
Rows = pypto.Tensor([_rows, STATIC])
PerRow = pypto.Tensor([_rows])
Table = pypto.Tensor([STATIC, STATIC])  # a row for each group, or one for all
Matrices = pypto.Tensor([DYNAMIC, _rows, STATIC])
Runs = pypto.Tensor([DYNAMIC, 2, RUN, STATIC])


def _held(x: Tensor) -> Tensor:
    return x.view(dtype=CARRIERS[x.dtype]) if x.dtype in CARRIERS else x


def _quantised(x: Tensor, dtype: DataType) -> Tensor:
    return _held(x.cast(dtype, CastMode.CAST_RINT, pypto.SaturationMode.ON))


def _dynamic(x: Tensor, dtype: DataType, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The codes, and the scale that the elements along `axes` share."""
    scale = x.abs().amax(axes, keepdim=True).maximum(0.0) / LARGEST[dtype]
    return _quantised(x / pypto.where(scale == 0, 1.0, scale), dtype), scale


def _grouped(x: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The rows that are in a group, and the group of each."""
    if ends is None:
        return x, None
    count = ends.amax(0)[0].max(0)
    assert count <= x.shape[0], f"the groups have {count} rows, but there are {x.shape[0]}"
    x = x[:count]
    return x, (pypto.arange(x.shape[0])[:, None] >= ends.int()).sum(1)


def _per_group(table: Tensor, groups: Tensor | None) -> Tensor:
    return table[:1] if groups is None or table.shape[0] == 1 else table[groups]


def _padded(x: Tensor, like: Tensor) -> Tensor:
    """With zeros for the rows that only `like` has."""
    whole = pypto.tensor([like.shape[0], *x.shape[1:]], x.dtype)
    whole[0:] = x
    return whole


@kernel
def convert(x: Rows, source: DataType | None, target: DataType) -> Tensor:
    """`source` is the type of the elements, if `x` only carries them."""
    x = x if source is None else x.view(dtype=source)
    return _quantised(x, target) if target == pypto.DT_INT4 else _held(x.cast(target))


@kernel
def quantize(
    x: Whole, scales: Whole, zero_points: Whole | None, dtype: DataType, divides: bool
) -> Tensor:
    x = x.float() / scales.float() if divides else x.float() * scales.float()
    return _quantised(x if zero_points is None else x + zero_points.float(), dtype)


@kernel
def dynamic_quant(
    x: Rows, smooth: Table | None, ends: Flat | None, dtype: DataType, per_row: bool
) -> tuple[Tensor, Tensor]:
    live, groups = _grouped(x, ends)
    wide = live.float() if smooth is None else live.float() * _per_group(smooth, groups).float()
    codes, scale = _dynamic(wide, dtype, [1] if per_row else [0, 1])
    return _padded(codes, x), _padded(scale[:, 0], x) if per_row else scale[:, 0]


@kernel
def dynamic_quant_of_columns(
    x: Matrices, smooth: PerRow | None, dtype: DataType
) -> tuple[Tensor, Tensor]:
    return _dynamic(
        x.float() if smooth is None else x.float() * smooth[:, None].float(), dtype, [1]
    )


@kernel
def dequant_swiglu_quant(
    x: Rows,
    weight_scale: Table | None,
    activation_scale: PerRow | None,
    bias: Table | None,
    quant_scale: Table | None,
    sizes: Flat | None,
    dtype: DataType,
    mode: int,
    gate_is_left: bool,
    limit: float,
    alpha: float,
    shift: float,
) -> tuple[Tensor, Tensor]:
    if sizes is not None:
        assert sizes.amin(0)[0] >= 0, "a group has a negative size"
    z, groups = _grouped(x, None if sizes is None else sizes.cumsum(0))
    if bias is not None and not bias.is_floating_point():
        z = z + _per_group(bias, groups).int()
    z = z.float()
    if weight_scale is not None:
        z = z * _per_group(weight_scale, groups).float()
    if activation_scale is not None:
        z = z * activation_scale[: z.shape[0], None].float()
    if bias is not None and bias.is_floating_point():
        z = z + _per_group(bias, groups).float()
    if mode == 1:
        a, b = z[:, ::2], z[:, 1::2]
    else:
        a, b = z.chunk(2, 1)[:: 1 if gate_is_left else -1]
    if mode == 0:
        y = a.silu() * b
    else:
        a = a.clamp_max(limit)
        y = a * (alpha * a).sigmoid() * (b.clamp(-limit, limit) + shift)
    if quant_scale is not None:
        y = y * _per_group(quant_scale, groups).float()
    codes, scale = _dynamic(y, dtype, [1])
    return _padded(codes, x), _padded(scale[:, 0], x)


@kernel
def mx_quant(x: Runs, dtype: DataType, rounds_up: bool, ties_away: bool) -> tuple[Tensor, Tensor]:
    """Each column of a run shares a scale. `rounds_up` picks one with which nothing saturates."""
    x, top = x.float(), LARGEST[dtype]
    peak = x.abs().amax(2, keepdim=True).double()  # FP32 would round the smallest quotients.
    if rounds_up:
        power = (peak / top).cast(pypto.DT_FP8E8M0, CastMode.CAST_CEIL)
    else:
        power = (peak / 2 ** math.floor(math.log2(top))).cast(pypto.DT_FP8E8M0, CastMode.CAST_FLOOR)
    byte = power.view(dtype=pypto.DT_UINT8)
    y = x * pypto.exp2(127 - byte.float())
    if ties_away:
        # The last bit is 0 in a tie, so setting it moves nothing else to another code.
        y = (y.view(dtype=pypto.DT_INT32) | 1).view(dtype=pypto.DT_FP32)
    return _quantised(y.flatten(1), dtype), byte.squeeze(2).mT
