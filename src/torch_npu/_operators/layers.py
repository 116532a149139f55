"""Norms, activations and rotary embedding."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._operators.definition import composite


@composite()
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    if x.shape[dim] % 2:
        raise ValueError(f"npu_swiglu needs an even size along dim {dim}, not {x.shape[dim]}")
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


@composite()
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse = torch.rsqrt((wide * wide).mean(list(range(-gamma.dim(), 0)), True) + epsilon)
    return (wide * inverse * gamma.float()).to(x.dtype), inverse


@composite()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1.float() + x2.float()
    normalised, inverse = npu_rms_norm(total, gamma, epsilon)
    return normalised.to(x1.dtype), inverse, total.to(x1.dtype)


@composite()
def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    wide = x.float()
    if rotary_mode == "half":
        a, b = wide.chunk(2, -1)
        turned = torch.cat([-b, a], -1)
    elif rotary_mode == "interleave":
        turned = torch.stack([-wide[..., 1::2], wide[..., ::2]], -1).flatten(-2)
    else:
        raise ValueError(f"rotary_mode is 'half' or 'interleave', not {rotary_mode!r}")
    return (wide * r1.float() + turned * r2.float()).to(x.dtype)
