"""Attention for inference, under its two sets of names."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu._codes import Code
from torch_npu._kernels import attention as kernels
from torch_npu._operators.attention_plans import ALL, Geometry, describe, plan, read, split
from torch_npu._operators.definition import Composite, Invalid, composite, operator
from torch_npu._operators.schemas import Length

_LEFT_OUT = "quant", "dtype", "pse_shift", "padding_size", "shared_prefix"  # parts of names


def _with_variants(function: Callable[..., tuple[Tensor, Tensor]]) -> Composite[..., Any]:
    """Defines the operator, its overload `out`, and the operator that gives that a workspace."""
    name, signature = function.__name__, inspect.signature(function)
    left_out = [x for x in signature.parameters if any(part in x for part in _LEFT_OUT)]
    main = composite(left_out=left_out)(function)

    def write(*values: Any) -> tuple[Tensor, Tensor]:
        *arguments, _, targets = values
        if len(targets) != 2:
            raise Invalid(f"out must hold two tensors, but has {len(targets)}")
        out, lse = main.run(*arguments)
        for target, result in zip(targets, (out, lse) if lse.dim() > 1 else (out,)):
            if target.numel() != result.numel():
                raise Invalid(f"out needs the shape {list(result.shape)}, not {list(target.shape)}")
            target.copy_(result if target.shape == result.shape else result.view(target.shape))
        return targets[0], targets[1]

    def workspace(query: Tensor, *_: Any) -> Tensor:
        return query.new_zeros(1, dtype=torch.uint8)

    def more(*, workspace: Tensor | None = None, out: list[Tensor]) -> None: ...

    parameters = [*signature.parameters.values(), *inspect.signature(more).parameters.values()]
    vars(write)["__signature__"] = signature.replace(parameters=parameters)
    vars(workspace)["__signature__"] = signature.replace(return_annotation="Tensor")
    composite(name=f"{name}.out", mutates=["out"])(write)
    composite(name=f"_{name}_get_max_workspace", left_out=left_out)(workspace)
    return main


@_with_variants
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: list[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: Length = ALL,
    next_tokens: Length = ALL,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    options = [num_heads, sparse_mode, pre_tokens, next_tokens, 0, num_key_value_heads, block_size]
    first = query, key, value, atten_mask, input_layout, options, query_rope, key_rope, block_table
    lengths = *split(actual_seq_lengths), *split(actual_seq_lengths_kv)
    return _score(*first, softmax_lse_flag, None, scale, *lengths)


@_with_variants
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: Length = ALL,
    next_tokens: Length = ALL,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Code | None = None,
    key_dtype: Code | None = None,
    value_dtype: Code | None = None,
    query_rope_dtype: Code | None = None,
    key_rope_dtype: Code | None = None,
    key_shared_prefix_dtype: Code | None = None,
    value_shared_prefix_dtype: Code | None = None,
    dequant_scale_query_dtype: Code | None = None,
    dequant_scale_key_dtype: Code | None = None,
    dequant_scale_value_dtype: Code | None = None,
    dequant_scale_key_rope_dtype: Code | None = None,
    out_dtype: Code | None = None,
) -> tuple[Tensor, Tensor]:
    options = [
        num_query_heads,
        sparse_mode,
        pre_tokens,
        next_tokens,
        0,
        num_key_value_heads,
        block_size,
    ]
    first = query, key, value, atten_mask, input_layout, options, query_rope, key_rope, block_table
    lengths = *split(actual_seq_qlen), *split(actual_seq_kvlen)
    return _score_v2(*first, return_softmax_lse, learnable_sink, softmax_scale, *lengths)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: str,
    options: list[int],
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    table: Tensor | None,
    gives_lse: bool,
    sink: Tensor | None,
    scale: float,
    query_lengths: list[int] | None,
    held_query_lengths: Tensor | None,
    key_lengths: list[int] | None,
    held_key_lengths: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = describe(False, query, key, value, mask, layout, options, query_rope, key_rope, table)
    planned = plan(
        call, read(query_lengths, held_query_lengths), read(key_lengths, held_key_lengths)
    )
    if sink is not None and sink.shape != (planned.form.heads,):
        raise Invalid(f"learnable_sink must have the shape [{planned.form.heads}]")
    tensors = query, key, value, planned.broadcast(mask), query_rope, key_rope, table, sink
    out, lse = kernels.forward(planned.form)(planned.sequences, *tensors, scale, gives_lse)
    return out, lse


def _imitate(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    geometry, gives_lse = Geometry(describe(False, query, *others[:8])), others[8]
    lse = query.new_empty((*geometry.rows, 1) if gives_lse else (0,), dtype=torch.float32)
    return query.new_empty(geometry.out), lse


# There are two, so that an error names the operator that was called.
_score = operator(name="_npu_fused_infer_attention_score")(_attend)
_score_v2 = operator(name="_npu_fused_infer_attention_score_v2")(_attend)
_score.fake(_imitate)
_score_v2.fake(_imitate)
