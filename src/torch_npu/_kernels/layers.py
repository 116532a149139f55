"""RMS norms and SwiGLU, with their gradients."""

import pypto
from torch_npu._kernels import Rows, kernel, widened

Vector = pypto.Tensor([pypto.STATIC])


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
def rms_norm_backward(
    inverse: Rows, gamma: Vector, dy: Rows, x: Rows, x2: Rows = None, dtotal: Rows = None, *, trains
):
    """With `x2` it is that of `add_rms_norm`. Gamma gets a gradient if it `trains`."""
    unit = (x.float() if x2 is None else x.float() + x2.float()) * inverse
    scaled = dy.float() * gamma.float()
    dx = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    if x2 is not None:
        dx = dx + dtotal.float()
    if not trains:
        return dx.to(x.dtype)
    dgamma = dy.float() * unit
    if dy.dim > 1:
        dgamma = dgamma.sum(list(range(dy.dim - 1)))
    return dx.to(x.dtype), dgamma.to(gamma.dtype)


def _halves(x):
    half = x.shape[-1] // 2
    return widened(x[..., :half]), widened(x[..., half : 2 * half])


def _swiglu_kernels(Shape):
    @kernel
    def swiglu(x: Shape):
        gate, up = _halves(x)
        return (gate.silu() * up).to(x.dtype)

    @kernel
    def swiglu_backward(dy: Shape, x: Shape):
        gate, up = _halves(x)
        share, dy = gate.sigmoid(), dy.float()
        dx, half = pypto.tensor(x.shape, x.dtype), gate.shape[-1]
        dx[..., :half] = (dy * up * share * (1 + gate * (1 - share))).to(x.dtype)
        dx[..., half : 2 * half] = (dy * gate * share).to(x.dtype)
        return dx

    return swiglu, swiglu_backward


# A static width is faster, but rows that are merged from several axes have lengths in theirs.
swiglu, swiglu_backward = _swiglu_kernels(Rows)
merged_swiglu, merged_swiglu_backward = _swiglu_kernels(pypto.Tensor([..., pypto.DYNAMIC]))
