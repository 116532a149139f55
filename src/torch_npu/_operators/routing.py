"""Sorts tokens by expert, and sums the experts' results. A pair is one choice of one token."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._codes import Code
from torch_npu._kernels import experts as kernels
from torch_npu._operators.arguments import as_rows, expect_indices, expect_shape
from torch_npu._operators.definition import Invalid, LeftOut, operator
from torch_npu._operators.derivatives import Gradients
from torch_npu._operators.quantization import npu_dynamic_mx_quant, npu_dynamic_quant
from torch_npu._operators.schemas import Length

_MX_TYPES = {2: torch.float8_e5m2, 3: torch.float8_e4m3fn}
_LAST = 2**31 - 1  # sorts after every expert


def _gathered(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]` for any dtype, with zeros where an index is out of range."""
    shape = index.shape[0], *x.shape[1:]
    if x.numel() == 0:
        return x.new_empty(shape).view(torch.uint8).zero_().view(x.dtype)
    rows = x if x.dim() == 2 else x.reshape(x.shape[0], -1)
    if rows.stride(1) != 1:
        rows = rows.clone(memory_format=torch.contiguous_format)
    picked: Tensor = kernels.gather(rows.view(torch.uint8), index).view(x.dtype)
    return picked if x.dim() == 2 else picked.view(shape)


def _gathered_scales(scales: Tensor | None, index: Tensor) -> Tensor:
    if scales is None:
        return index.new_zeros(index.shape, dtype=torch.float32)
    return _gathered(scales, index)


@operator(left_out=["offset", "drop_pad_mode"])
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: Length = -1,
    expert_capacity: Length = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: list[int] | None = None,
    row_idx_type: int = 0,
    x_dtype: Code | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if quant_mode not in (-1, 1, *_MX_TYPES):
        raise LeftOut(f"quant_mode={quant_mode}")
    if quant_mode != -1 and x_dtype not in (None, x.dtype):
        raise LeftOut(f"x_dtype={x_dtype} with quant_mode={quant_mode}")
    if expert_tokens_num_type not in (0, 1, 2) or row_idx_type not in (0, 1):
        raise Invalid("expert_tokens_num_type must be 0, 1 or 2, and row_idx_type 0 or 1")
    expect_shape("x", x, None, None)
    expect_shape("expert_idx", expect_indices("expert_idx", expert_idx), x.shape[0], None)
    bounds = active_expert_range or [0, max(expert_num, 0)]
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1]:
        raise Invalid(f"active_expert_range must be a start and an end, not {bounds}")
    start, end = bounds
    experts, order = torch.threshold(expert_idx, start - 1, _LAST).flatten().sort(stable=True)
    # Without a number of experts, every expert is in range and none is counted.
    limit, k = end if active_expert_range or end else _LAST, max(expert_idx.shape[1], 1)
    tokens, places, counts = kernels.places_of_pairs(experts, order, k, start, limit, end - start)
    tokens = tokens[:active_num] if active_num > 0 else tokens
    if quant_mode == 1 and scale is not None and as_rows(scale).shape[0] != 1:
        expect_shape("scale", scale, end - start, x.shape[1])
        ends = counts.cumsum(0).clamp_max_(tokens.shape[0])
        rows, scales = npu_dynamic_quant(
            _gathered(x, tokens), smooth_scales=scale, group_index=ends
        )
    else:
        x, scale = _quantised(x, scale, quant_mode)
        rows, scales = _gathered(x, tokens), _gathered_scales(scale, tokens)
    places = order.int() if row_idx_type else places
    return rows, places, _counts(counts, start, expert_num, expert_tokens_num_type), scales


def _quantised(x: Tensor, scale: Tensor | None, mode: int) -> tuple[Tensor, Tensor | None]:
    """The tokens and their scales, where those do not depend on the expert."""
    if mode in _MX_TYPES:
        x, scale = npu_dynamic_mx_quant(x, dst_type=_MX_TYPES[mode], scale_alg=1)
        return x, scale.flatten(1).view(torch.float8_e8m0fnu)
    if mode == 1:
        expect_shape("scale", None if scale is None else as_rows(scale), 1, x.shape[1])
        return npu_dynamic_quant(x, smooth_scales=scale)
    if scale is None:
        return x, None
    expect_shape("scale", scale, x.shape[0], *[None] * (scale.dim() - 1))
    return x, scale.view(torch.uint8) if scale.itemsize == 1 else scale.float()


def _counts(counts: Tensor, start: int, experts: int, form: int) -> Tensor:
    if form < 2:
        return counts if form else counts.cumsum(0)
    if (spare := experts - counts.shape[0]) < 0:
        raise Invalid(f"expert_num is {experts}, but {counts.shape[0]} experts are in range")
    is_idle, order = (counts == 0).sort(stable=True)
    table = torch.stack([(order + start).masked_fill_(is_idle, 0), counts[order]], 1)
    return F.pad(table, [0, 0, 0, spare])


@operator()
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    if drop_pad_mode not in (None, 0, 1, 2, 3):
        raise Invalid(f"there is no drop_pad_mode {drop_pad_mode}")
    rows, by_choice = as_rows(expanded_permuted_rows), drop_pad_mode not in (2, 3)
    index = _by_token("expanded_src_to_dst_row", expanded_src_to_dst_row, scales, k, by_choice)
    expect_shape("skip1", skip1, index.shape[0], rows.shape[1])
    expect_shape("skip2", skip2, index.shape[0], rows.shape[1])
    experts = None if bias is None else export_for_source_row
    if bias is not None:
        if experts is None:
            raise Invalid("bias needs export_for_source_row")
        expect_shape("bias", bias, None, rows.shape[1])
        expect_indices("export_for_source_row", experts)
        expect_shape("export_for_source_row", experts, *index.shape)
    return kernels.combine(rows, index, scales, bias, experts, skip1, skip2, False)


def _by_token(
    name: str, index: Tensor, weights: Tensor | None, k: int | None = 1, by_choice: bool = False
) -> Tensor:
    """The index of each pair, as a matrix like `weights`, or else of `k` columns."""
    expect_shape("the weights", weights, None, None)
    k, pairs = 1 if k is None else k, expect_indices(name, index).numel()
    count, k = (pairs // max(k, 1), k) if weights is None else weights.shape
    if k < 0 or count * k != pairs:
        raise Invalid(f"{name} has {pairs} elements, but there are {count} tokens of {k} choices")
    return index.reshape(k, count).t() if by_choice else index.reshape(count, k)


@operator(left_out=["padded_mode"])
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: Length | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    expect_shape("tokens", tokens, None, None)
    experts = indices[:, None] if indices.dim() == 1 else indices
    expect_shape("indices", expect_indices("indices", experts), tokens.shape[0], None)
    order = experts.flatten().argsort(stable=True)
    kept = order[:num_out_tokens] if num_out_tokens else order
    places = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return _gathered(tokens, kept // max(experts.shape[1], 1)), places.scatter(0, order, places)


@npu_moe_token_permute.backward
def _(grad0: Tensor, result1: Tensor, indices_shape: torch.Size) -> Gradients:
    count, k, *_ = *indices_shape, 1
    return {"tokens": _npu_moe_token_permute_grad(grad0, result1.view(count, k))}


@operator()
def _npu_moe_token_permute_grad(grad: Tensor, index: Tensor) -> Tensor:
    return kernels.combine(grad, index, None, None, None, None, None, True)


@operator(left_out=["padded_mode"])
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: list[int] | None = None,
) -> Tensor:
    expect_shape("permuted_tokens", permuted_tokens, None, None)
    index = _by_token("sorted_indices", sorted_indices, probs)
    if probs is None:
        return _gathered(permuted_tokens, index.flatten())
    return kernels.combine(permuted_tokens, index, probs, None, None, None, None, True)


@npu_moe_token_unpermute.backward
def _(
    grad0: Tensor,
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    needed: set[str],
) -> Gradients:
    found = _npu_moe_token_unpermute_grad(
        grad0, permuted_tokens, sorted_indices, probs, "probs" in needed
    )
    return dict(zip(["permuted_tokens", "probs"], found))


@operator()
def _npu_moe_token_unpermute_grad(
    grad: Tensor, rows: Tensor, sorted_indices: Tensor, probs: Tensor | None, for_probs: bool
) -> tuple[Tensor, Tensor]:
    index = _by_token("sorted_indices", sorted_indices, probs)
    of_rows, of_probs = kernels.combine_gradients(grad, rows, index, probs, for_probs)
    return of_rows, grad.new_empty(0) if of_probs is None else of_probs


@operator(left_out=["expert_token_num_type", "idx_type"])
def npu_moe_re_routing(
    tokens: Tensor,
    expert_token_num_per_rank: Tensor,
    *,
    per_token_scales: Tensor | None = None,
    expert_token_num_type: int = 1,
    idx_type: int = 0,
    tokens_dtype: Code | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sizes = expect_indices("expert_token_num_per_rank", expert_token_num_per_rank)
    expect_shape("expert_token_num_per_rank", sizes, None, None)
    expect_shape("tokens", tokens, None, None)
    sources = tokens.new_empty(count := tokens.shape[0], dtype=torch.int32)
    kernels.transposed_runs(sizes, sources)
    if per_token_scales is not None:
        trailing = [None] * (per_token_scales.dim() - 1)
        expect_shape("per_token_scales", per_token_scales, count, *trailing)
    scales = _gathered_scales(per_token_scales, sources)
    return _gathered(tokens, sources), scales, sources, sizes.sum(0, dtype=sizes.dtype)
