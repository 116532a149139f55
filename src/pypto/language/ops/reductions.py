"""Reductions, scans and normalisations. Only valid elements take part."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pypto.ir import primitives, scalar
from pypto.ir.expr import ZERO, Expr
from pypto.ir.tile import UNBOUNDED, Combine
from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import limits
from pypto.language.ops.elementwise import computed, stored
from pypto.language.ops.operands import FLOATS
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, primitive, splat

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


def _if_empty(reduced: Value, length: Expr, value: float) -> Value:
    """`value` instead of the reduction, if that was over no elements."""
    empty = scalar.equal(length, 0)
    if empty is ZERO:
        return reduced
    flag = splat(empty, Type.I64, reduced.rank).ne(0)
    return primitive("select", flag, value, reduced, valid=reduced.valid)


def _number(count: Expr, type: Type, rank: int) -> Value:
    return splat(count if count.terms else count.const, type, rank)


def _skips_nan(op: str, x: Value, propagate_nan: bool) -> bool:
    return not check.flag(op, "propagate_nan", propagate_nan) and x.type.is_float


def _of_numbers(x: Value, combine: Combine, axis: int) -> Value:
    """The reduction in which a NaN changes nothing."""
    return x.eq(x).select(x, primitives.identity(combine, x.type)).reduce(combine, axis)


def _reduce(
    op: str, combine: Combine, input: Tensor, dim: int, keepdim: bool, propagate_nan: bool = True
) -> Tensor:
    x, dtype = computed(op, input), input.dtype
    axis = check.axis(op, dim, x.rank)
    if dtype == DataType.DT_BOOL and combine == "add":
        x, dtype = x.to(Type.I64), DataType.DT_INT64
    if _skips_nan(op, x, propagate_nan):
        # The maximum of no flags is not 0, so an empty reduction keeps its finite value.
        only_nans = x.eq(x).to(Type.I32).reduce("max", axis).eq(0)
        reduced = only_nans.select(math.nan, _of_numbers(x, combine, axis))
    else:
        reduced = x.reduce(combine, axis)
    if combine in ("min", "max") and limits(dtype) != x.type.limits:
        # The extreme of the wider type would round to an infinity.
        low, high = limits(dtype)
        reduced = _if_empty(reduced, x.valid[axis], low if combine == "max" else high)
    return stored(reduced if keepdim else reduced.squeeze(axis), dtype)


@operation
def sum(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The sum along `dim`, in the input's dtype. Floats accumulate in FP32 or more, in any order.

    BOOL is counted, in INT64.
    """
    return _reduce("sum", "add", input, dim, keepdim)


@operation
def prod(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The product along `dim`, in the input's dtype."""
    return _reduce("prod", "mul", self, dim, keepdim)


@operation
def amax(input: Tensor, dim: int, keepdim: bool = False, propagate_nan: bool = True) -> Tensor:
    """The largest element along `dim`. Of no elements, it is the lowest finite value.

    A NaN wins, unless `propagate_nan` is False. Only NaNs then give NaN.
    """
    return _reduce("amax", "max", input, dim, keepdim, propagate_nan)


@operation
def amin(input: Tensor, dim: int, keepdim: bool = False, propagate_nan: bool = True) -> Tensor:
    """The smallest element along `dim`. Of no elements, it is the highest finite value.

    A NaN wins, unless `propagate_nan` is False. Only NaNs then give NaN.
    """
    return _reduce("amin", "min", input, dim, keepdim, propagate_nan)


def _locate(
    op: str, combine: Combine, input: Tensor, dim: int, keepdim: bool, propagate_nan: bool
) -> Tensor:
    x = computed(op, input)
    axis = check.axis(op, dim, x.rank)

    nowhere = x.shape[axis] if x.shape[axis] != UNBOUNDED else 2**31 - 1

    def first(hit: Value) -> Value:
        return hit.select(x.iota(axis), nowhere).reduce("min", axis)

    if _skips_nan(op, x, propagate_nan):
        place = first(x.eq(_of_numbers(x, combine, axis)))
        place = (place < nowhere).select(place, 0)
    else:
        hit = x.eq(x.reduce(combine, axis))
        place = _if_empty(first(hit | x.ne(x) if x.type.is_float else hit), x.valid[axis], 0)
    place = place.to(Type.I32)
    return check.result(place if keepdim else place.squeeze(axis), DataType.DT_INT32)


@operation
def argmax(
    input: Tensor, dim: int = -1, keepdim: bool = False, propagate_nan: bool = True
) -> Tensor:
    """The INT32 position of the first largest element along `dim`.

    A NaN wins, unless `propagate_nan` is False. Only NaNs then give 0.
    """
    return _locate("argmax", "max", input, dim, keepdim, propagate_nan)


@operation
def argmin(
    input: Tensor, dim: int = -1, keepdim: bool = False, propagate_nan: bool = True
) -> Tensor:
    """The INT32 position of the first smallest element along `dim`.

    A NaN wins, unless `propagate_nan` is False. Only NaNs then give 0.
    """
    return _locate("argmin", "min", input, dim, keepdim, propagate_nan)


@operation
def var(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    correction: float = 1,
    keepdim: bool = False,
) -> Tensor:
    """The variance along `dim`, or over all axes. The divisor is `N - correction`.

    `N` counts the static shape.
    """
    x = computed("var", input, FLOATS)
    dims = [] if dim is None else check.sequence("var", dim) if check.is_sequence(dim) else [dim]
    axes = [check.axis("var", k, x.rank) for k in dims] or range(x.rank)
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"var: dim {dim} names an axis twice")

    def total(terms: Value) -> Value:
        for axis in sorted(axes, reverse=True):
            terms = terms.reduce("add", axis)
        return terms

    count = scalar.product(x.sizes[axis] for axis in axes)
    # An error in the mean would add its square to the variance, so the mean takes two F32s.
    mean = total(x.to(Type.F64)) / _number(count, Type.F64, x.rank)
    nearest = mean.to(x.type)
    deviation = x - nearest - (mean - nearest.to(Type.F64)).to(x.type)
    freedom = (_number(count, Type.F64, x.rank) - check.real("var", correction)).max(0)
    variance = total(deviation * deviation) / freedom.to(x.type)
    return check.result(variance if keepdim else variance.squeeze(*axes), input.dtype)


def _scan(op: str, combine: Combine, input: Tensor, dim: int) -> Tensor:
    x = computed(op, input)
    axis = check.axis(op, dim, x.rank)
    if x.type.is_integer:
        return check.result(x.to(Type.I64).scan(combine, axis), DataType.DT_INT64)
    return stored(x.scan(combine, axis), input.dtype)


@operation
def cumsum(input: Tensor, dim: int) -> Tensor:
    """The inclusive running sum along `dim`. Integers give INT64."""
    return _scan("cumsum", "add", input, dim)


@operation
def cumprod(input: Tensor, dim: int) -> Tensor:
    """The inclusive running product along `dim`. Integers give INT64."""
    return _scan("cumprod", "mul", input, dim)


@operation
def softmax(input: Tensor, dim: int) -> Tensor:
    """The softmax along `dim`, computed in FP32 or more and rounded once."""
    x = computed("softmax", input, FLOATS)
    axis = check.axis("softmax", dim, x.rank)
    weights = (x - x.reduce("max", axis)).map("exp")
    shares = weights / weights.reduce("add", axis)
    return check.result(shares.to(storage(input.dtype)), input.dtype)


@operation
def rms_norm(input: Tensor, gamma: Tensor | None = None, epsilon: float = 1e-6) -> Tensor:
    """Divides each row by its root mean square and scales it by `gamma`, rounding once.

    The mean is over the static length of the last axis.
    """
    floor = check.real("rms_norm", epsilon)
    return normalised(input, gamma, lambda mean: (mean + floor).map("sqrt"))


def normalised(input: Tensor, gamma: Tensor | None, divisor: Callable[[Value], Value]) -> Tensor:
    """`rms_norm`, given how the divisor of a row follows from its mean square."""
    x = computed("rms_norm", input, FLOATS)
    normed = x / divisor((x * x).reduce("add", x.rank - 1) / _number(x.sizes[-1], x.type, x.rank))
    if gamma is not None:
        normed, gain = check.broadcastable(
            "rms_norm", [normed, computed("rms_norm", gamma, FLOATS)]
        )
        if gain.shape[-1] != normed.shape[-1] or not check.stretches(gain.shape, normed.shape):
            raise RuntimeError(f"rms_norm needs gamma of shape [{x.sizes[-1]}], not {gamma.shape}")
        normed *= gain.ranked(x.rank).to(x.type)
    return check.result(normed.to(storage(input.dtype)), input.dtype)
