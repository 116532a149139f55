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


def _needs_gradient(x: Tensor, updates: Tensor) -> bool:
    """Torch's own indexing then writes, since an operator that does so can have no derivative."""
    return (x.requires_grad or updates.requires_grad) and torch.is_grad_enabled()


@operator(mutates=["data"])
def _scatter_update(
    data: Tensor, updates: Tensor, batches: Tensor | None, starts: Tensor, axis: int
) -> None:
    kernels.scatter_update(_bits(data), _bits(updates), batches, starts, axis)


@composite(mutates=["data"], returns=["data"])
def scatter_update_(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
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
    updates = updates.to(data.dtype)
    if _needs_gradient(data, updates) or data.itemsize not in _INTEGERS:
        batches = torch.arange(count[0], device=starts.device) if batches is None else batches
        places = starts[:, None] + torch.arange(updates.shape[axis], device=starts.device)
        data.movedim(axis, 1).index_put_((batches[:, None], places), updates.movedim(axis, 1))
    else:
        _scatter_update(data, updates, batches, starts, axis)
    return data


@composite()
def scatter_update(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(_copy(data), indices, updates, axis)


@operator(mutates=["x"])
def _npu_scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> None:
    _bits(x).index_put_(indices.unbind(-1), _bits(updates))


@composite(mutates=["x"], returns=["x"])
def npu_scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    indices, updates = expect_indices("indices", indices), updates.to(x.dtype)
    if _needs_gradient(x, updates):
        return x.index_put_(indices.unbind(-1), updates)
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
    return scatter_update_(input, indices, codes, axis)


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
