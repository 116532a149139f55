"""Conversions to narrow types."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_npu import _hifloat8
from torch_npu._codes import Code, hifloat8
from torch_npu._operators.definition import composite

_PLAIN: dict[Code, Code] = {
    torch.qint8: torch.int8,
    torch.quint8: torch.uint8,
    torch.qint32: torch.int32,
}


def decoded(x: Tensor, encoding: Code | None) -> Tensor:
    if isinstance(encoding, torch.dtype):
        return x.view(encoding) if x.dtype == torch.uint8 and encoding.itemsize == 1 else x
    if encoding not in (None, hifloat8):
        raise ValueError(f"{encoding!r} is neither a torch dtype nor torch_npu.hifloat8")
    return x if encoding is None else _hifloat8.decode(x)


@composite()
def npu_dtype_cast(x: Tensor, dtype: Code, input_dtype: Code | None = None) -> Tensor:
    x = decoded(x, input_dtype)
    if isinstance(dtype, torch.dtype):
        return x.to(dtype)
    if dtype != hifloat8:
        raise ValueError(f"{dtype!r} is neither a torch dtype nor torch_npu.hifloat8")
    return _hifloat8.encode(x)


def _largest(dtype: Code) -> float:
    if not isinstance(dtype, torch.dtype):
        return _hifloat8.LARGEST
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def saturated(x: Tensor, dtype: Code) -> Tensor:
    dtype = _PLAIN.get(dtype, dtype)
    if isinstance(dtype, torch.dtype) and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        whole = x.nan_to_num(0).round()
        return (
            (whole.double() if limits.bits > 16 else whole).clamp(limits.min, limits.max).to(dtype)
        )
    return npu_dtype_cast(x.clamp(-_largest(dtype), _largest(dtype)), dtype)


@composite()
def npu_dynamic_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Code | None = None,
) -> tuple[Tensor, Tensor]:
    """`group_index` holds the row at which each row of `smooth_scales` stops applying."""
    wide, dtype = x.float(), torch.int8 if dst_type is None else _PLAIN.get(dst_type, dst_type)
    if smooth_scales is not None:
        if group_index is not None:
            rows = torch.arange(x.numel() // x.shape[-1], device=x.device)
            groups = torch.bucketize(rows, group_index.long(), right=True)
            smooth_scales = smooth_scales[groups].view(x.shape)
        wide = wide * smooth_scales.float()
    scale = wide.abs().amax(-1) / _largest(dtype)
    return saturated(wide / scale.masked_fill(scale == 0, 1)[..., None], dtype), scale


@composite()
def npu_quantize(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: Code,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    def along(parameter: Tensor) -> Tensor:
        if parameter.dim() != 1 or parameter.numel() == 1:
            return parameter.float()
        return parameter.float().view(-1, *[1] * (x.dim() - 1 - range(x.dim())[axis]))

    scaled = x.float() / along(scales) if div_mode else x.float() * along(scales)
    return saturated(scaled if zero_points is None else scaled + along(zero_points), dtype)
