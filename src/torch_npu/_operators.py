"""The `npu_*` operators, as compositions of torch's: computed in float32 and rounded once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu import _hifloat8
from torch_npu._hifloat8 import hifloat8

__all__ = [
    "hifloat8",
    "npu_add_rms_norm",
    "npu_dtype_cast",
    "npu_dynamic_quant",
    "npu_fusion_attention",
    "npu_quant_matmul",
    "npu_quant_scatter",
    "npu_quant_scatter_",
    "npu_quantize",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    "npu_swiglu",
    "npu_trans_quant_param",
    "scatter_update",
    "scatter_update_",
]

DType = torch.dtype | int  # an int is `hifloat8`

_PLAIN: dict[DType, DType] = {
    torch.qint8: torch.int8,
    torch.quint8: torch.uint8,
    torch.qint32: torch.int32,
}
_SCALE_BITS, _OFFSET_SHIFT, _OFFSET_MASK = 0xFFFFE000, 37, 0x1FF


def _decoded(x: Tensor, encoding: DType | None) -> Tensor:
    if isinstance(encoding, torch.dtype):
        return x.view(encoding) if x.dtype == torch.uint8 and encoding.itemsize == 1 else x
    if encoding not in (None, hifloat8):
        raise ValueError(f"{encoding!r} is neither a torch dtype nor torch_npu.hifloat8")
    return x if encoding is None else _hifloat8.decode(x)


def npu_dtype_cast(x: Tensor, dtype: DType, input_dtype: DType | None = None) -> Tensor:
    x = _decoded(x, input_dtype)
    if isinstance(dtype, torch.dtype):
        return x.to(dtype)
    if dtype != hifloat8:
        raise ValueError(f"{dtype!r} is neither a torch dtype nor torch_npu.hifloat8")
    return _hifloat8.encode(x)


def _largest(dtype: DType) -> float:
    if not isinstance(dtype, torch.dtype):
        return _hifloat8.LARGEST
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    dtype = _PLAIN.get(dtype, dtype)
    if isinstance(dtype, torch.dtype) and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        whole = x.nan_to_num(0).round()
        return (
            (whole.double() if limits.bits > 16 else whole).clamp(limits.min, limits.max).to(dtype)
        )
    return npu_dtype_cast(x.clamp(-_largest(dtype), _largest(dtype)), dtype)


def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    if x.shape[dim] % 2:
        raise ValueError(f"npu_swiglu needs an even size along dim {dim}, not {x.shape[dim]}")
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse = torch.rsqrt((wide * wide).mean(list(range(-gamma.dim(), 0)), True) + epsilon)
    return (wide * inverse * gamma.float()).to(x.dtype), inverse


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1.float() + x2.float()
    normalised, inverse = npu_rms_norm(total, gamma, epsilon)
    return normalised.to(x1.dtype), inverse, total.to(x1.dtype)


def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    wide = x.float()
    if rotary_mode == "half":
        a, b = wide.chunk(2, -1)
        turned = torch.cat([-b, a], -1)
    elif rotary_mode == "interleave":
        turned = torch.stack([-wide[..., 1::2], wide[..., ::2]], -1).flatten(-2)
    else:
        raise ValueError(f"rotary_mode is 'half' or 'interleave', not {rotary_mode!r}")
    return (wide * r1.float() + turned * r2.float()).to(x.dtype)


def npu_dynamic_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: DType | None = None,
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
    return _saturated(wide / scale.masked_fill(scale == 0, 1)[..., None], dtype), scale


def npu_quantize(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: DType,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    def along(parameter: Tensor) -> Tensor:
        if parameter.dim() != 1 or parameter.numel() == 1:
            return parameter.float()
        return parameter.float().view(-1, *[1] * (x.dim() - 1 - range(x.dim())[axis]))

    scaled = x.float() / along(scales) if div_mode else x.float() * along(scales)
    return _saturated(scaled if zero_points is None else scaled + along(zero_points), dtype)


def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int = 0
) -> Tensor:
    bits = scale.float().contiguous().view(torch.int32).long()
    if round_mode:  # to nearest even, instead of toward zero
        bits = bits + 0xFFF + (bits >> 13 & 1)
    packed = bits & _SCALE_BITS | 1 << 46
    if offset is None:
        return packed
    return packed | (offset.round().clamp(-256, 255).long() & _OFFSET_MASK) << _OFFSET_SHIFT


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: DType | None = None,
    x1_dtype: DType | None = None,
    x2_dtype: DType | None = None,
    pertoken_scale_dtype: DType | None = None,
    scale_dtype: DType | None = None,
    group_sizes: list[int] | None = None,
) -> Tensor:
    a, b = _decoded(x1, x1_dtype), _decoded(x2, x2_dtype)
    if group_sizes is not None and any(group_sizes):
        if list(group_sizes) != [1, 1, 32] or pertoken_scale is None:
            raise NotImplementedError("group_sizes must be [1, 1, 32], with a pertoken_scale")
        depth, e8m0 = a.shape[-1], torch.float8_e8m0fnu
        rows = pertoken_scale.view(e8m0).float().flatten(-2).repeat_interleave(32, -1)
        columns = scale.view(e8m0).float().transpose(1, 2).flatten(0, 1).repeat_interleave(32, 0)
        result = (a.float() * rows[..., :depth]) @ (b.float() * columns[:depth])
    else:
        # Sums of INT8 products are exact in float64, which has a far faster matmul than INT32.
        wide = torch.float32 if a.is_floating_point() else torch.float64
        result = a.to(wide) @ b.to(wide)
        if bias is not None and not bias.is_floating_point():
            result, bias = result + bias, None
        if output_dtype == torch.int32:
            return result.to(torch.int32)
        result = result.float()
        if scale.dtype in (torch.int64, torch.uint64):
            packed = scale.view(torch.int64)
            shift = ((packed >> _OFFSET_SHIFT & _OFFSET_MASK) ^ 0x100) - 0x100
            offset = shift if offset is None else offset
            scale = packed.to(torch.int32).view(torch.float32)
        result = result * _decoded(scale, scale_dtype).float()
        if pertoken_scale is not None:
            result = result * _decoded(pertoken_scale, pertoken_scale_dtype).float()[..., None]
    for term in offset, bias:
        result = result if term is None else result + term.float()
    if output_dtype in (torch.float16, torch.bfloat16, torch.float32):
        return npu_dtype_cast(result, output_dtype)
    return _saturated(result, torch.int8 if output_dtype is None else output_dtype)


def npu_fusion_attention(*args: object, **kwargs: object) -> None:
    """Not provided. The name is here because transformers imports it wherever it finds the npu."""
    raise NotImplementedError(
        "OpenPTO's torch_npu does not provide npu_fusion_attention; "
        "use torch.nn.functional.scaled_dot_product_attention"
    )


def scatter_update_(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Batch `b` of `updates` overwrites batch `b` of `data` along `axis`, from `indices[b]` on."""
    axis = range(data.dim())[axis]
    others = [k for k in range(1, data.dim()) if k != axis]
    fits = updates.dim() == data.dim() and all(data.shape[k] == updates.shape[k] for k in others)
    if axis == 0 or not fits or indices.numel() != len(updates) or len(updates) > len(data):
        raise ValueError(
            f"scatter_update: updates of shape {list(updates.shape)} and indices of shape "
            f"{list(indices.shape)} do not fit {list(data.shape)} along axis {axis}"
        )
    # Indexing every axis up to `axis` leaves whole rows to be copied.
    places = [
        torch.arange(size, device=data.device).view(-1, *[1] * (axis - k))
        for k, size in enumerate(updates.shape[: axis + 1])
    ]
    places[axis] = places[axis] + indices.reshape(-1, *[1] * axis)
    return data.index_put_(tuple(places), updates)


def scatter_update(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(data.clone(), indices, updates, axis)


def npu_scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return x.index_put_(indices.unbind(-1), updates)


def npu_scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(x.clone(), indices, updates)


def npu_quant_scatter_(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
) -> Tensor:
    if reduce != "update":
        raise ValueError(f"npu_quant_scatter: reduce must be 'update', not {reduce!r}")
    codes = npu_quantize(updates, quant_scales, quant_zero_points, x.dtype, quant_axis)
    return scatter_update_(x, indices, codes, axis)


def npu_quant_scatter(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
) -> Tensor:
    parameters = quant_scales, quant_zero_points, axis, quant_axis, reduce
    return npu_quant_scatter_(x.clone(), indices, updates, *parameters)
