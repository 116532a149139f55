"""Cross entropy."""

from __future__ import annotations

from torch import Tensor

from torch_npu._kernels import loss as kernels
from torch_npu._operators.definition import Invalid, composite, operator
from torch_npu._operators.derivatives import Gradients


@composite(left_out=["lse_square_scale_for_zloss", "return_zloss"])
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if reduction not in ("mean", "sum", "none"):
        raise Invalid(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise Invalid(f"label_smoothing lies between 0 and 1, but is {label_smoothing}")
    options = reduction, ignore_index, label_smoothing
    loss, logs, _, _ = _npu_cross_entropy_loss(input, target, weight, *options)
    return loss, logs, input.new_empty(0), input.new_empty(0)


@operator()
def _npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last two results are for the gradient, since rounded logarithms would spoil it."""
    return kernels.cross_entropy(input, target, weight, reduction, ignored, smoothing)


@operator()
def _npu_cross_entropy_loss_backward(
    dloss: Tensor,
    input: Tensor,
    target: Tensor,
    top: Tensor,
    rest: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
) -> Tensor:
    options = reduction, ignored, smoothing
    return kernels.cross_entropy_backward(dloss, input, target, top, rest, weight, *options)


@_npu_cross_entropy_loss.backward
def _(
    grad0: Tensor,
    input: Tensor,
    target: Tensor,
    result2: Tensor,
    result3: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
) -> Gradients:
    saved = input, target, result2, result3, weight, reduction, ignored, smoothing
    return {"input": _npu_cross_entropy_loss_backward(grad0, *saved)}
