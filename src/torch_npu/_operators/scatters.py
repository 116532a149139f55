"""Writes of slices at given places. Each operator has a form in place, and one on a copy."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_npu._codes import Code
from torch_npu._kernels import updates as kernels
from torch_npu._operators.arguments import axis_of, expect_indices
from torch_npu._operators.definition import Invalid, composite, operator
from torch_npu._operators.quantization import npu_quantize

_LEFT_OUT = "dst_type", "round_mode"
_INTEGERS = {x.itemsize: x for x in (torch.uint8, torch.int16, torch.int32, torch.int64)}


def _bits(x: Tensor) -> Tensor:
    """Neither torch nor a kernel copies every dtype."""
    return x.view(_INTEGERS.get(x.itemsize, x.dtype))


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


@operator(mutates=["data"])
def _scatter_update(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> None:
    """`indices` has a start for each batch of `updates`, or a batch of `data` and a start."""
    axis, count = axis_of(axis, data), updates.shape[:1]
    others = (k for k in range(1, data.dim()) if k != axis)
    fits = updates.dim() == data.dim() and all(data.shape[k] == updates.shape[k] for k in others)
    has_batches = expect_indices("indices", indices).shape == (*count, 2)
    if axis == 0 or not fits or not (has_batches or indices.numel() == count[0]):
        raise Invalid(
            f"updates of shape {list(updates.shape)} and indices of shape "
            f"{list(indices.shape)} do not fit {list(data.shape)} along axis {axis}"
        )
    batches, starts = indices.unbind(1) if has_batches else (None, indices.flatten())
    kernels.scatter_update(_bits(data), _bits(updates.to(data.dtype)), batches, starts, axis)


@composite(mutates=["data"], returns=["data"])
def scatter_update_(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    _scatter_update(data, indices, updates, axis)
    return data


@composite()
def scatter_update(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(_copy(data), indices, updates, axis)


@operator(mutates=["x"])
def _npu_scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> None:
    _bits(x).index_put_(expect_indices("indices", indices).unbind(-1), _bits(updates.to(x.dtype)))


@composite(mutates=["x"], returns=["x"])
def npu_scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    _npu_scatter_nd_update(x, indices, updates)
    return x


@composite()
def npu_scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(_copy(x), indices, updates)


@composite(mutates=["input"], returns=["input"], left_out=_LEFT_OUT)
def npu_quant_scatter_(
    input: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: Code | None = None,
    round_mode: str = "rint",
) -> Tensor:
    if reduce != "update":
        raise Invalid(f"reduce must be 'update', not {reduce!r}")
    codes = npu_quantize(updates, quant_scales, quant_zero_points, input.dtype, quant_axis)
    _scatter_update(input, indices, codes, axis)
    return input


@composite(left_out=_LEFT_OUT)
def npu_quant_scatter(
    input: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: Code | None = None,
    round_mode: str = "rint",
) -> Tensor:
    options = quant_scales, quant_zero_points, axis, quant_axis, reduce
    return npu_quant_scatter_(_copy(input), indices, updates, *options)
