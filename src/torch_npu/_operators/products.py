"""Quantised and batched matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import pypto
from torch_npu._codes import Code
from torch_npu._device.products import is_transposed
from torch_npu._kernels import products as kernels
from torch_npu._operators import factors
from torch_npu._operators.arguments import FLOATS, INTEGERS
from torch_npu._operators.definition import Invalid, LeftOut, operator
from torch_npu._operators.factors import FP8, NIBBLES, WORDS, Operand

_broadcast_shapes: Any = torch.broadcast_shapes
_MX = [1, 1, kernels.RUN]


@operator()
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    if round_mode not in (None, 0, 1):
        raise Invalid(f"round_mode must be 0 or 1, not {round_mode}")
    if scale.dtype not in FLOATS:
        raise Invalid(f"scale cannot be {scale.dtype}")
    if offset is not None:
        shape = _broadcast(scale.shape, offset.shape)
        scale, offset = scale.expand(shape), offset.expand(shape).reshape(-1)
    words: Tensor = kernels.pack(scale.reshape(-1), offset, bool(round_mode))
    return words.view(scale.shape)


@operator(left_out=["y_scale"])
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
    y_scale: Tensor | None = None,
) -> Tensor:
    a, b = _operands(x1, x2, x1_dtype, x2_dtype)
    x, w, m, k, n = a.data, b.data, a.rows, a.columns, b.columns
    code = torch.int8 if output_dtype is None else output_dtype
    form = a.type, b.type, factors.result_type(code, a.type, bias), b.is_transposed
    has_groups = bool(group_sizes and any(group_sizes))
    if has_groups and group_sizes != _MX:
        raise LeftOut(f"'group_sizes' other than {_MX}")
    offset = factors.per_column("offset", offset, n)
    bias = factors.per_column("bias", bias, n, *INTEGERS)
    x_scale, w_scale, rank = pertoken_scale, None, 1
    if has_groups or factors.is_mx(scale, scale_dtype):
        if code is torch.int32:
            raise Invalid("an int32 result cannot have MX scales")
        x_scale = factors.expect_powers("pertoken_scale", x_scale, m, factors.pairs(k))
        w_scale, rank = factors.expect_powers("scale", scale, factors.pairs(k), n), 3
    elif code is not torch.int32:
        factors.one_row("scale", scale, max(scale.dim() - 2, 0))
        if code is torch.int8 and scale.dtype is torch.float32 and x_scale is None:
            # The matrix unit quantises by itself, and takes only this shortened form.
            scale, offset = npu_trans_quant_param(scale, offset), None
        w_scale = factors.per_column("scale", scale, n, *WORDS)
        if offset is None and scale.dtype in WORDS:
            offset = w_scale

    terms = (offset, 1), (bias, 1), (w_scale, rank)
    is_shared = w.dim() == 2 and all(t is None or math.prod(t.shape[:-r]) == 1 for t, r in terms)
    batch = x.shape[:-2] if w.dim() == 2 else _broadcast(x.shape[:-2], w.shape[:-2])
    count = math.prod(batch)
    if batch:
        x = _stacked("x1", x, batch, 2).flatten(0, 1)
    if x_scale is not None and rank == 3:
        x_scale = _stacked("pertoken_scale", x_scale, batch, 3).flatten(0, 1)
    elif x_scale is not None:
        if batch and x_scale.numel() == m:
            x_scale = x_scale.reshape(m).expand(count, m)
        x_scale = factors.per_row("pertoken_scale", x_scale, count * m)

    out = factors.new_result(x, (count * m, n), code)
    if is_shared:
        if w_scale is not None and w_scale.dim() > rank:
            w_scale = w_scale.flatten(0, -rank)
        kernels.linear(x, w, x_scale, w_scale, offset, bias, out, form)
    else:
        w = _stacked("x2", w, batch, 2)
        w_scale = w_scale if w_scale is None else _stacked("scale", w_scale, batch, max(rank, 2))
        offset = offset if offset is None else _stacked("offset", offset, batch, 2)
        bias = bias if bias is None else _stacked("bias", bias, batch, 2)
        if any(t is not None and t.shape[1] != 1 for t in (offset, bias)):
            raise Invalid("offset and bias must be the same for all rows")
        kernels.grouped(x, w, x_scale, w_scale, offset, bias, None, out, False, form)
    return out.view(*batch, m, n) if batch else out


def _operands(
    x1: Tensor, x2: Tensor, x1_dtype: Code | None, x2_dtype: Code | None
) -> tuple[Operand, Operand]:
    """The data of the first is never transposed."""
    left, right = factors.element_type("x1", x1, x1_dtype), factors.element_type("x2", x2, x2_dtype)
    if left is not right and not (left in FP8 and right in FP8):
        if right in NIBBLES and (left is pypto.DT_INT8 or left in FP8):
            raise LeftOut("8-bit 'x1' against a 4-bit weight")
        raise Invalid(f"cannot multiply {x1_dtype or x1.dtype} by {x2_dtype or x2.dtype}")
    a = factors.operand("x1", x1, left)
    if a.is_transposed and left in NIBBLES:
        x = kernels.unpack(a.data.reshape(-1, 1), left).view(*a.data.shape[:-1], a.rows)
        a = a._replace(data=x.mT, type=factors.element_type("x1", x, None))
    elif a.is_transposed:
        a = a._replace(data=x1)
    return a, factors.operand("x2", x2, right, a.columns)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> torch.Size:
    try:
        return torch.Size(first if first == second else _broadcast_shapes(first, second))
    except RuntimeError:
        raise Invalid(f"the axes {list(first)} and {list(second)} do not broadcast") from None


def _stacked(name: str, x: Tensor, batch: Sequence[int], rank: int) -> Tensor:
    """The last `rank` axes of `x`, after one that runs through `batch`."""
    own = (1,) * (rank - x.dim()) + x.shape[-rank:]
    if _broadcast(x.shape[:-rank], batch) != batch:
        raise Invalid(f"{name} has the batch axes {list(x.shape[:-rank])}, not {list(batch)}")
    return x.expand(*batch, *own).reshape(math.prod(batch), *own)


@operator(left_out=["bias", "scale"])
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: list[int] | None = None,
    perm_x2: list[int] | None = None,
    perm_y: list[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    x_trans = _swaps("perm_x1", perm_x1, [0, 1, 2], [1, 0, 2])
    w_trans = _swaps("perm_x2", perm_x2, [0, 1, 2], [0, 2, 1])
    _swaps("perm_y", perm_y, [1, 0, 2])
    if not (input.dim() == weight.dim() == 3 and input.dtype is weight.dtype in FLOATS):
        raise Invalid("input and weight must have three axes each, and one float type")
    heads, depth = input.shape[1 if x_trans else 0], input.shape[2]
    if (weight.shape[0], weight.shape[2 if w_trans else 1]) != (heads, depth):
        shapes = f"{list(input.shape)} and {list(weight.shape)}"
        raise Invalid(f"the shapes {shapes} do not fit, with these permutations")
    if is_transposed(weight):
        weight, w_trans = weight.mT, not w_trans
    result: Tensor = kernels.by_heads(input, weight, x_trans, w_trans)
    if (parts := batch_split_factor) in (None, 1):
        return result
    rows, width = result.shape[0], heads * result.shape[2]
    if parts < 1 or width % parts:
        raise Invalid(f"batch_split_factor must divide {width}, but is {parts}")
    return result.view(rows, parts, width // parts).transpose(0, 1).contiguous()


def _swaps(name: str, given: list[int] | None, *allowed: list[int]) -> bool:
    """Whether it is not the first, which is the default."""
    if given and given not in allowed:
        raise Invalid(f"{name} must be {' or '.join(map(str, allowed))}, not {given}")
    return bool(given) and given != allowed[0]
