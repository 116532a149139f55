"""Attention for training."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_npu._kernels import attention as kernels
from torch_npu._operators.attention_plans import ALL, Geometry, describe, plan, read, split
from torch_npu._operators.definition import Invalid, composite, operator
from torch_npu._operators.schemas import Length

_LEFT_OUT = "pse", "padding_mask", "keep_prob", "prefix", "sink"


@composite(left_out=[*_LEFT_OUT, "dropout_mask"])
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: Length = ALL,
    next_tockens: Length = ALL,
    inner_precise: int = 0,
    prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    options = [head_num, sparse_mode, pre_tockens, next_tockens, int(softmax_layout != "TND")]
    lengths = *split(actual_seq_qlen), *split(actual_seq_kvlen)
    results = _npu_fusion_attention(
        query, key, value, atten_mask, input_layout, options, scale, *lengths
    )
    return *results, query.new_empty(0), 0, 0, 0


@composite(left_out=_LEFT_OUT)
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: Length = ALL,
    next_tockens: Length = ALL,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if attention_in is None or softmax_max is None or softmax_sum is None:
        raise Invalid("it needs attention_in, softmax_max and softmax_sum")
    options = [head_num, sparse_mode, pre_tockens, next_tockens, int(softmax_layout != "TND")]
    lengths = *split(actual_seq_qlen), *split(actual_seq_kvlen)
    arguments = query, key, value, atten_mask, input_layout, options, scale_value, *lengths
    results = _npu_fusion_attention_grad(*arguments, dy, attention_in, softmax_max, softmax_sum)
    return *results, query.new_empty(0), query.new_empty(0)


@operator()
def _npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: str,
    options: list[int],
    scale: float,
    query_lengths: list[int] | None,
    held_query_lengths: Tensor | None,
    key_lengths: list[int] | None,
    held_key_lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    call = describe(True, query, key, value, mask, layout, options)
    planned = plan(
        call, read(query_lengths, held_query_lengths), read(key_lengths, held_key_lengths)
    )
    tensors = query, key, value, planned.broadcast(mask)
    out, peaks, masses = kernels.forward(planned.form)(planned.sequences, *tensors, scale=scale)
    return out, peaks, masses


@_npu_fusion_attention.fake
def _(query: Tensor, *others: Any) -> tuple[Tensor, ...]:
    geometry = Geometry(describe(True, query, *others[:5]))
    statistics = (
        query.new_empty(*geometry.rows, kernels.COPIES, dtype=torch.float32) for _ in range(2)
    )
    return query.new_empty(geometry.out), *statistics


@_npu_fusion_attention.backward
def _(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: str,
    options: list[int],
    scale: float,
    query_lengths: list[int] | None,
    held_query_lengths: Tensor | None,
    key_lengths: list[int] | None,
    held_key_lengths: Tensor | None,
    grad0: Tensor,
    result0: Tensor,
    result1: Tensor,
    result2: Tensor,
) -> dict[str, Tensor]:
    lengths = query_lengths, held_query_lengths, key_lengths, held_key_lengths
    arguments = query, key, value, mask, layout, options, scale, *lengths
    gradients = _npu_fusion_attention_grad(*arguments, grad0, result0, result1, result2)
    return dict(zip(("query", "key", "value"), gradients))


@operator()
def _npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: str,
    options: list[int],
    scale: float,
    query_lengths: list[int] | None,
    held_query_lengths: Tensor | None,
    key_lengths: list[int] | None,
    held_key_lengths: Tensor | None,
    dy: Tensor,
    out: Tensor,
    peaks: Tensor,
    masses: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    call = describe(True, query, key, value, mask, layout, options)
    planned = plan(
        call, read(query_lengths, held_query_lengths), read(key_lengths, held_key_lengths)
    )
    if not dy.shape == out.shape == planned.out or not dy.is_floating_point():
        raise Invalid(f"dy and attention_in must be floats of the shape {list(planned.out)}")
    if not peaks.shape == masses.shape == (*planned.rows, kernels.COPIES):
        raise Invalid(f"the statistics must have the shape {[*planned.rows, kernels.COPIES]}")
    statistics = (x.reshape(-1, kernels.COPIES).float() for x in (peaks, masses))
    tensors = query, key, value, planned.broadcast(mask), dy, out, *statistics
    dq, dk, dv = kernels.backward(planned.form)(planned.sequences, *tensors, scale)
    return dq, dk, dv


@_npu_fusion_attention_grad.fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])
