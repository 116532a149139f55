"""RMS norms and SwiGLU."""

from __future__ import annotations

from torch import Tensor

from torch_npu._kernels import layers as kernels
from torch_npu._operators.definition import Invalid, operator
from torch_npu._operators.derivatives import Gradients


@operator()
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    if gamma.ndim == 1:
        return kernels.rms_norm(input, gamma, epsilon)
    y, inverse = kernels.rms_norm(*_merged(gamma, input), epsilon)
    return y.view(input.shape), inverse.unflatten(-1, [1] * gamma.ndim)


@operator()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    if gamma.ndim == 1:
        return kernels.add_rms_norm(x1, x2, gamma, epsilon)
    y, inverse, total = kernels.add_rms_norm(*_merged(gamma, x1, x2), epsilon)
    return y.view(x1.shape), inverse.unflatten(-1, [1] * gamma.ndim), total.view(x1.shape)


def _merged(gamma: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The tensors and then `gamma`, with one axis for all of gamma's."""
    shape, axes = tensors[0].shape, gamma.ndim
    if not 0 < axes <= len(shape) or any(
        n not in (m, 1) for n, m in zip(gamma.shape, shape[-axes:])
    ):
        raise Invalid(f"gamma is {list(gamma.shape)}, but the input {list(shape)}")
    return [
        *(x.expand(shape).flatten(-axes) for x in tensors),
        gamma.expand(shape[-axes:]).flatten(),
    ]


@operator()
def _npu_rms_norm_backward(
    gradients: list[Tensor], terms: list[Tensor], gamma: Tensor, inverse: Tensor, trains: bool
) -> list[Tensor]:
    """Takes the gradients of the norm, and of the sum if there are two terms.

    Gives that of the terms, and that of gamma if it `trains`.
    """
    shape, axes = gradients[0].shape, gamma.ndim
    if axes > 1:
        *rows, gamma = _merged(gamma, *gradients, *terms)
        gradients, terms, inverse = rows[: len(terms)], rows[len(terms) :], inverse.flatten(-axes)
    found = kernels.rms_norm_backward(
        inverse, gamma, gradients[0], *terms, *gradients[1:], trains=trains
    )
    found = list(found) if trains else [found]
    return found if axes == 1 else [x.unflatten(-1, shape[-axes:]) for x in found]


@npu_rms_norm.backward
def _(grad0: Tensor, input: Tensor, gamma: Tensor, result1: Tensor, needed: set[str]) -> Gradients:
    found = _npu_rms_norm_backward([grad0], [input], gamma, result1, "gamma" in needed)
    return dict(zip(["input", "gamma"], found))


@npu_add_rms_norm.backward
def _(
    grad0: Tensor,
    grad2: Tensor,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    result1: Tensor,
    needed: set[str],
) -> Gradients:
    found = _npu_rms_norm_backward([grad0, grad2], [x1, x2], gamma, result1, "gamma" in needed)
    return dict(zip(["x1", "gamma"], found), x2=found[0])


@operator()
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    shape = input.shape
    if not -len(shape) <= dim < len(shape) or shape[dim] % 2:
        raise Invalid(f"the input {list(shape)} has no axis {dim} of even length")
    if dim in (-1, input.ndim - 1):
        return kernels.swiglu(input)
    halved = list(shape)
    halved[dim] //= 2
    return kernels.merged_swiglu(input.flatten(dim)).view(halved)


@operator()
def _npu_swiglu_backward(dy: Tensor, input: Tensor, dim: int) -> Tensor:
    if dim in (-1, input.ndim - 1):
        return kernels.swiglu_backward(dy, input)
    return kernels.merged_swiglu_backward(dy.flatten(dim), input.flatten(dim)).view(input.shape)


@npu_swiglu.backward
def _(grad0: Tensor, input: Tensor, dim: int) -> Gradients:
    return {"input": _npu_swiglu_backward(grad0, input, dim)}
