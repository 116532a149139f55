"""Cross entropy, and its gradient."""

import pypto
from torch_npu._kernels import kernel, widened

Table = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])
Column = pypto.Tensor([pypto.DYNAMIC])
Weights = pypto.Tensor([pypto.STATIC])


def _shares(target, weight, ignored):
    """Which rows count, their classes, and their weights, each as a column."""
    target = target[:, None]
    counts = target != ignored
    classes = pypto.where(counts, target, 0)
    shares = counts.float() if weight is None else pypto.where(counts, weight.float()[classes], 0.0)
    return counts, classes, shares


@kernel
def cross_entropy(x: Table, target: Column, weight: Weights | None, reduction, ignored, smoothing):
    """The loss, the log-probabilities, and the two terms that those subtract from `x`."""
    assert (x.dim, target.dim) == (2, 1), "the input must have two axes, and the target one"
    assert not target.is_floating_point(), "the targets are class indices, not floats"
    assert target.shape[0] == x.shape[0], f"{x.shape[0]} rows have {target.shape[0]} targets"
    assert weight is None or weight.shape == x.shape[1:], "each class must have one weight"
    for i in pypto.loop(target.shape[0]):
        label = target[i]
        assert label == ignored or 0 <= label < x.shape[1], f"there is no class {label}"
    counts, classes, shares = _shares(target, weight, ignored)
    top = widened(x).amax(-1, keepdim=True)
    shifted = x.float() - top
    rest = shifted.exp().sum(-1, keepdim=True).log()
    logs = shifted - rest
    loss = (rest - (x.gather(1, classes).float() - top)) * shares
    if smoothing > 0:
        spread = (logs if weight is None else logs * weight.float()).mean(-1, keepdim=True)
        loss = loss * (1 - smoothing) - spread * smoothing
    loss = pypto.where(counts, loss, 0.0)[:, 0]
    if reduction != "none":
        loss = loss.sum(0) / shares.sum() if reduction == "mean" else loss.sum(0)
    return loss.to(x.dtype), logs.to(x.dtype), top, rest


@kernel
def cross_entropy_backward(
    dloss: Column,
    x: Table,
    target: Column,
    top: Table,
    rest: Table,
    weight: Weights | None,
    reduction,
    ignored,
    smoothing,
):
    counts, classes, shares = _shares(target, weight, ignored)
    factor = dloss.float()[:, None] if reduction == "none" else dloss[:1].float()
    if reduction == "mean":
        factor = factor / shares.sum()
    p = (x.float() - top - rest).exp()
    is_target = pypto.arange(x.shape[1]) == classes.int()
    dx = pypto.where(is_target, p - 1, p) * shares
    if smoothing > 0:
        weights = pypto.ones(x.shape[1]) if weight is None else weight.float()
        dx = dx * (1 - smoothing) + (p * weights.sum() - weights) * (smoothing / x.shape[1])
    return pypto.where(counts, dx * factor, 0.0).to(x.dtype)
