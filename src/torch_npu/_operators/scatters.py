"""Writes of slices at given places."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_npu._operators.definition import composite
from torch_npu._operators.quantization import npu_quantize


@composite(mutates=["data"], returns=["data"])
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


@composite()
def scatter_update(data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(data.clone(), indices, updates, axis)


@composite(mutates=["x"], returns=["x"])
def npu_scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return x.index_put_(indices.unbind(-1), updates)


@composite()
def npu_scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(x.clone(), indices, updates)


@composite(mutates=["x"], returns=["x"])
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


@composite()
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
