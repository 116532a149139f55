"""A matrix product for each group, such as the experts of a layer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pypto
from pypto import DataType
from pypto.runtime.graphs import has_no_data
from torch_npu._codes import Code
from torch_npu._kernels import products as kernels
from torch_npu._operators import factors
from torch_npu._operators.arguments import FLOATS, INTEGERS, as_rows
from torch_npu._operators.definition import Invalid, LeftOut, composite, operator
from torch_npu._operators.factors import FP8, NIBBLES, WORDS

_LEFT_OUT = (
    *("offset", "act_type"),
    *("activation_input", "activation_quant_scale", "activation_quant_offset"),
)
_SEPARATE, _ROWS, _DEPTH = -1, 0, 2  # What `group_type` cuts into groups.


class _Codes(NamedTuple):
    x: Code | None
    weight: Code | None
    scale: Code | None
    output: Code | None


@operator(left_out=_LEFT_OUT)
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    offset: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None,
    activation_input: list[Tensor] | None = None,
    activation_quant_scale: list[Tensor] | None = None,
    activation_quant_offset: list[Tensor] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: list[int] | None = None,
    output_dtype: Code | None = None,
    x_dtype: Code | None = None,
    weight_dtype: Code | None = None,
    scale_dtype: Code | None = None,
    per_token_scale_dtype: Code | None = None,
) -> list[Tensor]:
    are_sizes, is_joined = _are_sizes(group_list_type), split_item in (2, 3)
    if group_type not in (_SEPARATE, _ROWS, _DEPTH):
        raise Invalid(f"group_type must be -1, 0 or 2, not {group_type}")
    if not (is_joined or split_item in (None, 0, 1)):
        raise Invalid(f"split_item must be 0, 1, 2 or 3, not {split_item}")
    if not (x and weight):
        raise Invalid("x and weight must each hold a tensor")
    codes = _Codes(x_dtype, weight_dtype, scale_dtype, output_dtype)
    own = weight, scale, antiquant_scale, antiquant_offset, bias
    is_stacked = len(weight) == 1 and weight[0].dim() == 3
    count = weight[0].shape[0] if is_stacked else len(weight)
    if group_type == _DEPTH:
        if scale or antiquant_scale or antiquant_offset or per_token_scale:
            raise LeftOut("quantisation with 'group_type' 2")
        return [_along_depth(x, weight, bias, _groups(group_list), are_sizes, codes)]
    if group_type == _SEPARATE or len(x) > 1 or (group_list is None and count == 1):
        return _one_by_one(x, own, per_token_scale, count, is_joined, codes)

    groups, (whole,) = _groups(group_list), x
    if whole.dim() != 2:
        raise Invalid(f"x must be a matrix, not of shape {list(whole.shape)}")
    if groups.shape[0] != count:
        raise Invalid(f"group_list has {groups.shape[0]} groups, but weight has {count}")
    if is_joined and is_stacked and all(len(t) == 1 for t in (*own, per_token_scale) if t):
        stacks = [t[0] if t else None for t in (*own, per_token_scale)]
        return [_product(whole, stacks, codes, groups, are_sizes)]
    is_unknown = has_no_data(groups)
    listed = [0] * count if is_unknown else groups.tolist()
    parts, scales = _cut(whole, per_token_scale, listed, are_sizes)
    results = _one_by_one(parts, own, scales, count, is_joined, codes)
    if is_joined:
        return [torch.nn.functional.pad(y, [0, 0, 0, whole.shape[0] - y.shape[0]]) for y in results]
    if is_unknown:
        rows = torch.library.get_ctx().new_dynamic_size
        return [y.new_empty(rows(), y.shape[1]) for y in results]
    return results


def _with_a_list(*values: Any) -> list[Tensor]:
    options = dict(zip(npu_grouped_matmul.signature.parameters, values))
    x, listed = options["x"], options.pop("group_list")
    if listed is not None and options["group_type"] is None:
        options["group_type"] = _ROWS
    if not listed:
        return npu_grouped_matmul(**options)
    if options["group_type"] == _ROWS and len(x) == 1 and options["split_item"] not in (2, 3):
        # Tracers know the sizes of these results only if they see the cuts.
        are_sizes = _are_sizes(options["group_list_type"])
        parts, scales = _cut(x[0], options["per_token_scale"], listed, are_sizes)
        options.update(x=parts, per_token_scale=scales, group_type=_SEPARATE)
    else:
        options["group_list"] = torch.tensor(listed, device="cpu")
    return npu_grouped_matmul(**options)


vars(_with_a_list)["__signature__"] = npu_grouped_matmul.signature.replace(
    parameters=[
        x.replace(annotation="list[int] | None") if name == "group_list" else x
        for name, x in npu_grouped_matmul.signature.parameters.items()
    ]
)
composite(name="npu_grouped_matmul.List", left_out=_LEFT_OUT)(_with_a_list)


def _are_sizes(group_list_type: int | None) -> bool:
    if group_list_type == 2:
        raise LeftOut("'group_list_type' 2")
    if group_list_type not in (None, 0, 1):
        raise Invalid(f"group_list_type must be 0 or 1, not {group_list_type}")
    return group_list_type == 1


def _groups(group_list: Tensor | None) -> Tensor:
    if group_list is None or group_list.dim() != 1 or group_list.dtype not in INTEGERS:
        raise Invalid("group_list must hold an integer for each group")
    return group_list


def _cut(
    x: Tensor, scales: list[Tensor] | None, groups: list[int], are_sizes: bool
) -> tuple[list[Tensor], list[Tensor] | None]:
    """The runs of rows, and their scales."""
    ends = list(itertools.accumulate(groups)) if are_sizes else groups
    runs, rows = list(itertools.pairwise([0, *ends])), x.shape[0]
    for g, (start, stop) in enumerate(runs):
        if not start <= stop <= rows:
            raise Invalid(f"group {g} runs from {start} to {stop}, of {rows}")
    if scales and len(scales) == 1:
        if scales[0].shape[:1] != (rows,):
            raise Invalid(f"per_token_scale must have {rows} rows")
        scales = [scales[0][start:stop] for start, stop in runs]
    return [x[start:stop] for start, stop in runs], scales


def _one_by_one(
    x: list[Tensor],
    own: tuple[list[Tensor] | None, ...],
    scales: list[Tensor] | None,
    count: int,
    is_joined: bool,
    codes: _Codes,
) -> list[Tensor]:
    if len(x) != count or any(t.dim() == 0 for t in x):
        raise Invalid(f"x must hold {count} tensors with axes, one for each weight")
    rows = [as_rows(t) for t in x]
    if scales and len(scales) == 1 < count:
        sizes = [t.shape[0] for t in rows]
        scales = _cut(scales[0], None, sizes, True)[0]
    each = zip(rows, *(_of_each_group(t, count) for t in (*own, scales)))
    results = [_product(part, others, codes) for part, *others in each]
    if not is_joined:
        return [y.view(*t.shape[:-1], y.shape[1]) for t, y in zip(x, results)]
    if not results or any(y.shape[1] != results[0].shape[1] for y in results):
        raise Invalid("the weights must have equally many columns, to give one result")
    return results if count == 1 else [torch.cat(results)]


def _of_each_group(tensors: list[Tensor] | None, count: int) -> Sequence[Tensor | None]:
    if not tensors:
        return [None] * count
    if len(tensors) == count:
        return tensors
    if len(tensors) == 1 and tensors[0].shape[:1] == (count,):
        return tensors[0].unbind()
    raise Invalid(f"a list must hold {count} tensors, or one with a first axis of {count}")


def _product(
    x: Tensor,
    others: Sequence[Any],
    codes: _Codes,
    groups: Tensor | None = None,
    are_sizes: bool = False,
) -> Tensor:
    """With `groups`, all but `x` and its scale have an axis for those in front."""
    weight, scale, antiquant_scale, antiquant_offset, bias, x_scale = others
    (m, k), (left, right) = x.shape, _element_types(x, weight, codes)
    if groups is None and weight.dim() == 3 and weight.shape[0] == 1:
        weight = weight[0]
    if groups is None and weight.dim() != 2:
        raise Invalid(f"a weight must be a matrix, not of shape {list(weight.shape)}")
    w = factors.operand("weight", weight, right, k)
    lead, n, code = weight.shape[:-2], w.columns, codes.output
    if code is None and left not in FP8:
        code = torch.int8 if left is pypto.DT_INT8 else x.dtype
    form = left, right, factors.result_type(code, left, bias), w.is_transposed
    bias = _per_column("bias", bias, lead, n, *INTEGERS)

    is_widened = left is not right and right is pypto.DT_INT8
    if not is_widened and (antiquant_scale is not None or antiquant_offset is not None):
        raise Invalid("antiquant_scale and antiquant_offset are for a float x and an int8 weight")
    offset = None
    if left in FP8:
        if not factors.is_mx(scale, codes.scale):
            raise LeftOut("FP8 operands with a 'scale' other than e8m0")
        x_scale = factors.expect_powers("per_token_scale", x_scale, m, factors.pairs(k))
        scale = factors.expect_powers("scale", scale, *lead, factors.pairs(k), n)
        x_scale, scale = _ranked(x_scale, 3), _ranked(scale, len(lead) + 3)
    elif code is torch.int32:
        scale = x_scale = None
    elif left is pypto.DT_INT8:
        scale = _per_column("scale", scale, lead, n, *WORDS)
        x_scale = factors.per_row("per_token_scale", x_scale, m)
    elif scale is not None or x_scale is not None:
        raise Invalid("scale and per_token_scale are for a quantised x")
    else:
        scale = _per_column("antiquant_scale", antiquant_scale, lead, n)
        offset = _per_column("antiquant_offset", antiquant_offset, lead, n)

    out = factors.new_result(x, (m, n), code)
    if groups is None:
        kernels.linear(x, w.data, x_scale, scale, offset, bias, out, form)
    else:
        kernels.grouped(x, w.data, x_scale, scale, offset, bias, groups, out, are_sizes, form)
    return out


def _element_types(x: Tensor, weight: Tensor, codes: _Codes) -> tuple[DataType, DataType]:
    left = factors.element_type("x", x, codes.x)
    right = factors.element_type("weight", weight, codes.weight)
    if left in NIBBLES or right in NIBBLES or pypto.DT_HF8 in (left, right):
        raise LeftOut("a 4-bit or HiFloat8 'x' or 'weight'")
    if left in kernels.FLOATS and right in FP8:
        raise LeftOut("an FP8 'weight' for a float 'x'")
    if not (right in FP8 if left in FP8 else right is left or right is pypto.DT_INT8):
        raise Invalid(f"cannot multiply {x.dtype} by {weight.dtype}")
    return left, right


def _per_column(
    name: str, x: Tensor | None, lead: torch.Size, columns: int, *integers: torch.dtype
) -> Tensor | None:
    if x is not None and lead and x.dim() == 1:
        x = x[None] if lead[0] == 1 else x[:, None]
    if x is not None and x.shape[: len(lead)] != lead:
        raise Invalid(f"{name} must have a first axis of {lead[0]}, not the shape {list(x.shape)}")
    factors.one_row(name, x, len(lead))
    return factors.per_column(name, x, columns, *integers)


def _ranked(x: Tensor, rank: int) -> Tensor:
    if math.prod(x.shape[:-rank]) != 1:
        raise Invalid(f"MX scales of shape {list(x.shape)} have too many axes")
    return x if x.dim() == rank else x.reshape(x.shape[-rank:])


def _along_depth(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    groups: Tensor,
    are_sizes: bool,
    codes: _Codes,
) -> Tensor:
    a, b, count = x[0], weight[0], groups.shape[0]
    left, right = _element_types(a, b, codes)
    if left not in kernels.FLOATS or right is not left:
        raise LeftOut("quantisation with 'group_type' 2")
    if not (len(x) == len(weight) == 1 and a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0]):
        raise Invalid("group_type 2 takes one x of shape [M, K], and one weight of shape [K, N]")
    if (dtype := codes.output or a.dtype) not in FLOATS:
        raise Invalid(f"output_dtype cannot be {dtype}")
    out = factors.new_result(a, (count, a.shape[0], b.shape[1]), dtype)
    rows = None if not bias else bias[0] if len(bias) == 1 else torch.stack(bias)
    rows = _per_column("bias", rows, out.shape[:1], b.shape[1])
    kernels.grouped_along_k(a.mT, b, rows, groups, out, are_sizes)
    return out
