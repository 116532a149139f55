"""FP32, FP16 and BF16 matrix products, with the bits of `pypto.matmul`.

Other types, and calls that are empty or wrong, are left to torch. A small product takes a few
microseconds, so the usual calls make no tensor but the result and the view of a transposed operand.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torch_npu._device.dispatch import Function, with_out

_TYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_LEAST_DEPTH = 4096
_FEW = 4  # So few columns would leave vectors empty, and are better taken as rows.


@functools.cache
def _kernel(rank: int) -> Function:
    """Importing `pypto` installs the device, so its kernels come later."""
    from torch_npu._kernels import matmul

    return matmul.mm if rank == 2 else matmul.bmm


def _product(
    rank: int,
    a: Tensor,
    b: Tensor,
    widens: bool = False,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Any:
    left, right, given = a.shape, b.shape, a.dtype
    if not (
        given is b.dtype
        and given in _TYPES
        and len(left) == len(right) == rank
        and (k := left[-1]) == right[-2]
        and (rank == 2 or left[0] == right[0] > 0)
        and k * (m := left[-2]) * (n := right[-1])
    ):
        return NotImplemented
    row = None
    if addend is not None:
        if addend.shape == (n,):
            row, addend = addend, None
        else:
            addend = addend.expand(*left[:-1], n)
        if not beta:
            row = addend = None
    elif n <= _FEW and m > _FEW * n:
        return _product(rank, b.mT, a.mT, widens).mT.contiguous()
    depth = _LEAST_DEPTH
    while depth < k:
        depth *= 8
    if a_trans := is_transposed(a):
        a = a.mT
    if b_trans := is_transposed(b):
        b = b.mT
    return _kernel(rank)(a, b, row, addend, (depth, a_trans, b_trans, widens), alpha, beta)


def is_transposed(x: Tensor) -> bool:
    """Whether a kernel can read `x.mT` in place, and should prefer it to `x`."""
    strides = x.stride()
    return strides[-2] == 1 and (strides[-1] != 1 or x.shape[-1] == 1)


def _widening(rank: int, a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
    """The form with an `out_dtype`, which torch's CPU kernels lack."""
    if dtype not in (a.dtype, torch.float32) or a.dtype != b.dtype:
        raise RuntimeError(f"a product of {a.dtype} and {b.dtype} cannot give {dtype}")
    if (result := _product(rank, a, b, dtype != a.dtype)) is not NotImplemented:
        return result
    return (torch.mm if rank == 2 else torch.bmm)(a.to(dtype), b.to(dtype))


def _adding(
    rank: int, addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1.0, alpha: Any = 1.0
) -> Any:
    """The addend comes before the one rounding, as a `bias_tensor` does. As in BLAS, a factor of 0
    hides any NaN in its term."""
    if addend.dtype is not a.dtype or not alpha or complex in (type(alpha), type(beta)):
        return NotImplemented
    return _product(rank, a, b, False, addend, float(alpha), float(beta))


def _mv(a: Tensor, b: Tensor) -> Any:
    result = _product(2, b[None], a.T) if (a.dim(), b.dim()) == (2, 1) else NotImplemented
    return result if result is NotImplemented else result.squeeze_(0)


def _dot(a: Tensor, b: Tensor) -> Any:
    """One chain of sums would make FP32 far slower than torch's, and less exact."""
    is_ours = a.dim() == b.dim() == 1 and a.dtype is not torch.float32
    result = _product(2, a[None], b[:, None]) if is_ours else NotImplemented
    return result if result is NotImplemented else result.squeeze_()


_PRODUCTS: dict[str, Function] = {
    "mm": functools.partial(_product, 2),
    "bmm": functools.partial(_product, 3),
    "addmm": functools.partial(_adding, 2),
    "baddbmm": functools.partial(_adding, 3),
    "mv": _mv,
    "dot": _dot,
}
KERNELS = _PRODUCTS | {f"{name}.out": with_out(f) for name, f in _PRODUCTS.items()}
KERNELS |= {
    "mm.dtype": functools.partial(_widening, 2),
    "bmm.dtype": functools.partial(_widening, 3),
}
