"""RMS norms and SwiGLU, with their gradients."""

import pypto
from torch_npu._kernels import Rows, kernel, widened

Vector = pypto.Tensor([pypto.STATIC])
AnyWidth = pypto.Tensor([..., pypto.DYNAMIC])


def _normalised(wide, gamma, epsilon, dtype):
    assert gamma.shape[0] == wide.shape[-1], (
        f"gamma has {gamma.shape[0]} elements, but a row has {wide.shape[-1]}"
    )
    inverse = pypto.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (wide * inverse * gamma.float()).to(dtype), inverse


@kernel
def rms_norm(x: Rows, gamma: Vector, epsilon):
    return _normalised(widened(x), gamma, epsilon, x.dtype)


@kernel
def add_rms_norm(x1: Rows, x2: Rows, gamma: Vector, epsilon):
    total = widened(x1) + widened(x2)
    return *_normalised(total, gamma, epsilon, x1.dtype), total.to(x1.dtype)


@kernel
def rms_norm_backward(dy: Rows, x: Rows, gamma: Vector, inverse: Rows, direct: Rows | None, trains):
    """`direct` is the gradient that `x` has from elsewhere. Gamma gets one if it `trains`."""
    unit = x.float() * inverse
    scaled = dy.float() * gamma.float()
    dx = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    if direct is not None:
        dx = dx + direct.float()
    if not trains:
        return dx.to(x.dtype)
    dgamma = dy.float() * unit
    if x.dim > 1:
        dgamma = dgamma.sum(list(range(x.dim - 1)))
    return dx.to(x.dtype), dgamma.to(gamma.dtype)


def _halves(x):
    half = x.shape[-1] // 2
    return widened(x[..., :half]), widened(x[..., half : 2 * half])


@kernel
def swiglu(x: AnyWidth):
    gate, up = _halves(x)
    return (gate.silu() * up).to(x.dtype)


@kernel
def swiglu_backward(dy: AnyWidth, x: AnyWidth):
    gate, up = _halves(x)
    share, dy = gate.sigmoid(), dy.float()
    dx, half = pypto.tensor(x.shape, x.dtype), gate.shape[-1]
    dx[..., :half] = (dy * up * share * (1 + gate * (1 - share))).to(x.dtype)
    dx[..., half : 2 * half] = (dy * gate * share).to(x.dtype)
    return dx
