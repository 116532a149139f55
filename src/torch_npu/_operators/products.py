"""Matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_npu._codes import Code
from torch_npu._operators.definition import composite
from torch_npu._operators.quantization import npu_dtype_cast, npu_quantize

_SCALE_BITS, _OFFSET_SHIFT, _OFFSET_MASK = 0xFFFFE000, 37, 0x1FF


def decoded(x: Tensor, encoding: Code | None) -> Tensor:
    is_plain = encoding in (None, x.dtype)
    return x if is_plain else npu_dtype_cast(x, torch.float32, encoding)


def saturated(x: Tensor, dtype: Code) -> Tensor:
    return npu_quantize(x, x.new_ones(1), None, dtype)


@composite()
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


@composite()
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Code | None = None,
    x1_dtype: Code | None = None,
    x2_dtype: Code | None = None,
    pertoken_scale_dtype: Code | None = None,
    scale_dtype: Code | None = None,
    group_sizes: list[int] | None = None,
) -> Tensor:
    a, b = decoded(x1, x1_dtype), decoded(x2, x2_dtype)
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
        result = result * decoded(scale, scale_dtype).float()
        if pertoken_scale is not None:
            result = result * decoded(pertoken_scale, pertoken_scale_dtype).float()[..., None]
    for term in offset, bias:
        result = result if term is None else result + term.float()
    if output_dtype in (torch.float16, torch.bfloat16, torch.float32):
        return npu_dtype_cast(result, output_dtype)
    return saturated(result, torch.int8 if output_dtype is None else output_dtype)
