"""FP16 and BF16 matrix products, with the bits of `pypto.matmul`. They take CPU aliases.

Other types, and calls that are empty or wrong, are left to torch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_npu._device.dispatch import Function, with_out

_LEAST_DEPTH = 1024


def _applies(a: Tensor, b: Tensor, rank: int) -> bool:
    return (
        a.dtype == b.dtype
        and a.dtype in (torch.float16, torch.bfloat16)
        and a.dim() == b.dim() == rank
        and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        and a.numel() * b.numel() > 0
    )


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    from torch_npu._kernels.matmul import matmul

    out = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype)
    flips = [not x.is_contiguous() and x.mT.is_contiguous() for x in (a, b)]
    stored = [x.mT if flip else x.resolve_neg().contiguous() for x, flip in zip((a, b), flips)]
    depth = _LEAST_DEPTH
    while depth < a.shape[-1]:
        depth *= 8
    matmul(*(x.view(-1, *x.shape[-2:]) for x in (*stored, out)), depth, *flips)
    return out


def _mm(a: Tensor, b: Tensor) -> Any:
    return _product(a, b, a.dtype) if _applies(a, b, 2) else NotImplemented


def _bmm(a: Tensor, b: Tensor) -> Any:
    return _product(a, b, a.dtype) if _applies(a, b, 3) else NotImplemented


def _widening(rank: int) -> Function:
    """The form with an `out_dtype`, which torch's CPU kernels lack."""

    def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
        if dtype not in (a.dtype, torch.float32) or a.dtype != b.dtype:
            raise RuntimeError(f"a product of {a.dtype} and {b.dtype} cannot give {dtype}")
        if _applies(a, b, rank):
            return _product(a, b, dtype)
        return (torch.mm if rank == 2 else torch.bmm)(a.to(dtype), b.to(dtype))

    return product


def _mv(a: Tensor, b: Tensor) -> Any:
    is_ours = b.dim() == 1 and _applies(a, b[:, None], 2)
    return _product(a, b[:, None], a.dtype).squeeze(1) if is_ours else NotImplemented


def _dot(a: Tensor, b: Tensor) -> Any:
    is_ours = a.dim() == b.dim() == 1 and _applies(a[None], b[:, None], 2)
    return _product(a[None], b[:, None], a.dtype).squeeze() if is_ours else NotImplemented


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """The bias is added before the one rounding, as a `bias_tensor` is."""
    if not (beta == alpha == 1 and bias.dtype == a.dtype and _applies(a, b, 2)):
        return NotImplemented
    return _product(a, b, torch.float32).add_(bias).to(a.dtype)


_PRODUCTS: dict[str, Function] = {"mm": _mm, "bmm": _bmm, "mv": _mv, "dot": _dot, "addmm": _addmm}
KERNELS = _PRODUCTS | {f"{name}.out": with_out(f) for name, f in _PRODUCTS.items()}
KERNELS |= {"mm.dtype": _widening(2), "bmm.dtype": _widening(3)}
