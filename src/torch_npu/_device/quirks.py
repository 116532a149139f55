"""Where Ascend differs from torch's CPU kernels in ways that programs depend on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_npu._device.dispatch import Function

aten = torch.ops.aten
_FP16_STEPS = 2**10


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Always sorted, with the lower index first among equal values."""
    if not (-x.dim() <= dim < x.dim() and 0 <= k <= x.shape[dim]):
        return NotImplemented
    return tuple(
        y.narrow(dim, 0, k).contiguous() for y in x.sort(stable=True, dim=dim, descending=largest)
    )


def _topk_into(*args: Any, values: Tensor, indices: Tensor) -> Any:
    found = _topk(*args)
    if found is NotImplemented or (values.dtype, indices.dtype) != (found[0].dtype, torch.int64):
        return NotImplemented
    return tuple(out.resize_(y.shape).copy_(y) for out, y in zip((values, indices), found))


def _uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    """FP16 draws are multiples of 2⁻¹⁰, so that two add up exactly. Integers are truncated."""
    if x.dtype == torch.float16 and (low, high) == (0, 1):
        return x.random_(0, _FP16_STEPS, generator=generator).div_(_FP16_STEPS)
    if x.is_floating_point() or x.is_complex():
        return NotImplemented
    return x.copy_(x.float().uniform_(low, high, generator=generator))


def _with_long_targets(op: Function, position: int) -> Function:
    def kernel(*args: Any) -> Any:
        if args[position].dtype != torch.int32:
            return NotImplemented
        return op(*args[:position], args[position].long(), *args[position + 1 :])

    return kernel


def _cdist(a: Tensor, b: Tensor, *options: Any) -> Any:
    if not (a.dtype == b.dtype and a.dtype in (torch.float16, torch.bfloat16)):
        return NotImplemented
    return aten._cdist_forward(a.float(), b.float(), *options).to(a.dtype)


def _one_hot(x: Tensor, num_classes: int = -1) -> Any:
    return aten.one_hot(x.long() if x.dtype == torch.int32 else x, num_classes)


KERNELS: dict[str, Function] = {
    "_efficientzerotensor": aten.zeros,  # the CPU's has no memory to share
    "topk": _topk,
    "topk.values": _topk_into,
    "uniform_": _uniform_,
    "_cdist_forward": _cdist,
    "one_hot": _one_hot,
    "nll_loss_forward": _with_long_targets(aten.nll_loss_forward, 1),
    "nll_loss_backward": _with_long_targets(aten.nll_loss_backward, 2),
    "nll_loss2d_forward": _with_long_targets(aten.nll_loss2d_forward, 1),
    "nll_loss2d_backward": _with_long_targets(aten.nll_loss2d_backward, 2),
}
