"""Reductions and normalisations. They count only valid elements, and round once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pypto.ir import scalar
from pypto.ir.tile import Combine
from pypto.ir.types import Type
from pypto.language import ops
from pypto.language.dtypes import DataType, storage
from pypto.language.ops import operands as check
from pypto.language.ops.elementwise import apply, computed, rounded
from pypto.language.ops.operands import FLOATS, INTEGERS, Scalar
from pypto.language.ops.value import Value, splat
from pypto.language.pytorch.arguments import Dims, axes, listed, same_size
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


def _floats(op: str, input: Tensor, dim: Dims) -> tuple[Value, list[int]]:
    x = computed(op, input, FLOATS)
    return x, axes(op, dim, x.rank)


def _reduced(x: Value, combine: Combine, over: Sequence[int]) -> Value:
    for axis in over:
        x = x.reduce(combine, axis)
    return x


def _count(x: Value, over: Sequence[int]) -> Value:
    return splat(scalar.product([x.valid[axis] for axis in over]), x.type, x.rank)


def _mean(x: Value, over: Sequence[int]) -> Value:
    return _reduced(x, "add", over) / _count(x, over)


def _squared_deviations(x: Value, over: Sequence[int]) -> tuple[Value, Value]:
    """The deviations from the mean, and the sum of their squares."""
    rough = x - _mean(x, over)
    deviation = rough - _mean(rough, over)  # It takes back the rounding of a large mean.
    return deviation, _reduced(deviation * deviation, "add", over)


def _scalar(op: str, value: Scalar, like: Value) -> Value:
    return splat(check.number(op, value, DataType.DT_FP32), like.type, like.rank)


def _result(x: Value, dtype: DataType, over: Sequence[int], keepdim: bool) -> Tensor:
    return check.result(x if keepdim else x.squeeze(*over), dtype)


def _stored(x: Value, dtype: DataType) -> Tensor:
    return check.result(x.to(storage(dtype)), dtype)


@operation
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The mean along `dim`, which may name several axes, or of all elements."""
    x, over = _floats("mean", input, dim)
    return _result(_mean(x, over), input.dtype, over, keepdim)


@operation
def std(input: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    """The standard deviation along `dim`, or of all elements. The divisor is `N - correction`."""
    x, over = _floats("std", input, dim)
    freedom = (_count(x, over) - _scalar("std", correction, x)).max(0)
    spread = (_squared_deviations(x, over)[1] / freedom).map("sqrt")
    return _result(spread, input.dtype, over, keepdim)


def _norm(op: str, x: Value, p: float, over: Sequence[int]) -> Value:
    order = check.real(op, p)
    if order == 2:
        return _reduced(x * x, "add", over).map("sqrt")
    if order == 1 or abs(order) == math.inf:
        return _reduced(abs(x), "add" if order == 1 else "max" if order > 0 else "min", over)
    if order == 0:
        return _reduced(x.ne(0).to(x.type), "add", over)
    return _reduced(abs(x).map("pow", order), "add", over).map("pow", 1 / order)


@operation
def norm(input: Tensor, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The vector norm of order `p` along `dim`, or of all elements."""
    x, over = _floats("norm", input, dim)
    return _result(_norm("norm", x, p, over), input.dtype, over, keepdim)


@operation
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: Scalar = 1e-12) -> Tensor:
    """Divides by the `norm` along `dim`, or by `eps` if that is larger."""
    x, over = _floats("normalize", input, dim)
    size = _norm("normalize", x, p, over).max(_scalar("normalize", eps, x))
    return _stored(x / size, input.dtype)


def _log_of_sum(shifted: Value, over: Sequence[int]) -> Value:
    return _reduced(shifted.map("exp"), "add", over).map("log")


@operation
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `dim`, without overflow on the way."""
    x, over = _floats("logsumexp", input, dim)
    peak = _reduced(x, "max", over)
    shift = (abs(peak) < math.inf).select(peak, 0)
    return _result(_log_of_sum(x - shift, over) + shift, input.dtype, over, keepdim)


@operation
def log_softmax(input: Tensor, dim: int) -> Tensor:
    """The logarithm of the softmax along `dim`."""
    x, over = _floats("log_softmax", input, check.integer("log_softmax", dim))
    shifted = x - _reduced(x, "max", over)
    return _stored(shifted - _log_of_sum(shifted, over), input.dtype)


@operation
def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the `log_softmax` along axis 1, at the classes that the integers in `target` name.

    `reduction` is "mean", "sum" or "none". A target of `ignore_index` does not count.
    """
    op = "cross_entropy"
    if reduction not in ("mean", "sum", "none"):
        raise check.value_error(f"{op}: reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    x, over = _floats(op, input, 1)
    classes = check.tensor(op, target, INTEGERS).long().unsqueeze(1)
    counts = classes != ignore_index
    # Any other negative class is to be out of range, where `gather` would read 0.
    index = ops.where(counts, ops.where(classes < 0, input.shape[1], classes), -1)
    peak, chosen = _reduced(x, "max", over), computed(op, ops.gather(input, 1, index))
    weight = check.read(op, counts)

    def formula(top: Value, log: Value, logit: Value, is_counted: Value) -> Value:
        return is_counted.select(log - (logit - top), 0)

    losses = apply(op, formula, [peak, _log_of_sum(x - peak, over), chosen, weight])
    if reduction == "none":
        return _stored(losses.squeeze(1), input.dtype)
    total = _reduced(losses, "add", everything := axes(op, None, x.rank))
    if reduction == "mean":
        total /= _reduced(weight.window(losses.shape, losses.valid).to(x.type), "add", everything)
    return _stored(total.squeeze(*everything), input.dtype)


def _features(op: str, input: Tensor, shape: int | Sequence[int]) -> tuple[Value, list[int]]:
    """The input, and its last axes, which must have this `shape`."""
    sizes = listed([shape])
    last = check.tensor(op, input).shape[-len(sizes) :]
    if len(last) != len(sizes):
        raise RuntimeError(f"{op}: the shape {input.shape} does not end in {sizes}")
    for given, size in zip(sizes, last):
        same_size(op, given, size)
    return _floats(op, input, range(-len(sizes), 0))


def _affine(op: str, x: Value, rank: int, weight: Tensor | None, bias: Tensor | None) -> Value:
    for combine, tensor in ("mul", weight), ("add", bias):
        if tensor is not None:
            term = computed(op, tensor, FLOATS).to(x.type)
            if term.rank != rank:
                raise RuntimeError(f"{op}: a weight or bias needs {rank} axes, not {tensor.shape}")
            x = apply(op, combine, [x, term])
    return x


@operation
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Scalar = 1e-5,
) -> Tensor:
    """Gives the last axes the mean 0 and the variance 1, and applies `weight` and `bias`.

    Those may have any float dtype.
    """
    op = "layer_norm"
    x, over = _features(op, input, normalized_shape)
    deviation, squares = _squared_deviations(x, over)
    normed = deviation * (1 / (squares / _count(x, over) + _scalar(op, eps, x)).map("sqrt"))
    return _stored(_affine(op, normed, len(over), weight, bias), input.dtype)


def rms_norm_of_torch(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: Scalar | None = None,
) -> Tensor:
    op = "rms_norm"
    x, over = _features(op, input, normalized_shape)
    floor = _scalar(op, float(np.finfo(x.type.numpy).eps) if eps is None else eps, x)
    normed = x * (1 / (_mean(x * x, over) + floor).map("sqrt"))
    return _stored(_affine(op, normed, len(over), weight, None), input.dtype)


def _quantified(op: str, combine: Combine, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    flags = rounded(op, check.tensor(op, input)).ne(0).to(Type.I8)
    over = axes(op, dim, flags.rank)
    return _result(_reduced(flags, combine, over) > 0, DataType.DT_BOOL, over, keepdim)


@operation
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element along `dim`, or of them all, is not zero, as BOOL."""
    return _quantified("any", "max", input, dim, keepdim)


@operation
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element along `dim`, or of them all, is zero, as BOOL."""
    return _quantified("all", "min", input, dim, keepdim)
