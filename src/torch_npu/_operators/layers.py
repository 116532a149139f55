"""RMS norms and SwiGLU."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_npu._kernels import layers as kernels
from torch_npu._operators.definition import Invalid, operator
from torch_npu._operators.derivatives import Gradients


@operator()
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    normalise = kernels.rms_norm if gamma.ndim == 1 else _over_several_axes
    return normalise(input, gamma, epsilon)


@operator()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    if gamma.ndim == 1:
        return kernels.add_rms_norm(x1, x2, gamma, epsilon)
    return _over_several_axes(x1, gamma, epsilon, x2)


def _over_several_axes(
    x: Tensor, gamma: Tensor, epsilon: float, addend: Tensor | None = None
) -> Any:
    rows, gains, axes = *_merged(x, gamma), gamma.ndim
    if addend is None:
        y, inverse, *total = kernels.rms_norm(rows, gains, epsilon)
    else:
        y, inverse, *total = kernels.add_rms_norm(rows, addend.flatten(-axes), gains, epsilon)
    inverse = inverse.view(*x.shape[:-axes], *[1] * axes)
    return y.view(x.shape), inverse, *(t.view(x.shape) for t in total)


def _merged(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """With one axis for those of `gamma`."""
    last = x.shape[-gamma.ndim :]
    if (
        len(last) != gamma.ndim
        or not last
        or any(n not in (m, 1) for n, m in zip(gamma.shape, last))
    ):
        raise Invalid(f"gamma is {list(gamma.shape)}, but the input {list(x.shape)}")
    return x.flatten(-gamma.ndim), gamma.expand(last).flatten()


@operator()
def _npu_rms_norm_backward(
    dy: Tensor, x: Tensor, gamma: Tensor, inverse: Tensor, direct: Tensor | None, trains: bool
) -> list[Tensor]:
    found = kernels.rms_norm_backward(dy, x, gamma, inverse, direct, trains)
    return list(found) if trains else [found]


def _norm_gradients(
    dy: Tensor, x: Tensor, gamma: Tensor, inverse: Tensor, direct: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor | None]:
    if (axes := gamma.ndim) == 1:
        dx, *dgamma = _npu_rms_norm_backward(dy, x, gamma, inverse, direct, trains)
        return dx, dgamma[0] if trains else None
    direct = None if direct is None else direct.flatten(-axes)
    dx, dgains = _norm_gradients(
        dy.flatten(-axes), *_merged(x, gamma), inverse.flatten(-axes), direct, trains
    )
    return dx.view(x.shape), None if dgains is None else dgains.view(x.shape[-axes:])


@npu_rms_norm.backward
def _(grad0: Tensor, input: Tensor, gamma: Tensor, result1: Tensor, needed: set[str]) -> Gradients:
    dx, dgamma = _norm_gradients(grad0, input, gamma, result1, None, "gamma" in needed)
    return {"input": dx, "gamma": dgamma}


@npu_add_rms_norm.backward
def _(
    grad0: Tensor, grad2: Tensor, gamma: Tensor, result1: Tensor, result2: Tensor, needed: set[str]
) -> Gradients:
    dx, dgamma = _norm_gradients(grad0, result2, gamma, result1, grad2, "gamma" in needed)
    return {"x1": dx, "x2": dx, "gamma": dgamma}


@operator()
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    shape = input.shape
    if not -len(shape) <= dim < len(shape) or shape[dim] % 2:
        raise Invalid(f"the input {list(shape)} has no axis {dim} of even length")
    if dim == -1:
        return kernels.swiglu(input)
    halved = list(shape)
    halved[dim] //= 2
    return kernels.swiglu(input.flatten(dim)).view(halved)


@operator()
def _npu_swiglu_backward(dy: Tensor, input: Tensor, dim: int) -> Tensor:
    if dim == -1:
        return kernels.swiglu_backward(dy, input)
    return kernels.swiglu_backward(dy.flatten(dim), input.flatten(dim)).view(input.shape)


@npu_swiglu.backward
def _(grad0: Tensor, input: Tensor, dim: int) -> Gradients:
    return {"input": _npu_swiglu_backward(grad0, input, dim)}
