"""Element-wise arithmetic, tests and choices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.language import ops
from pypto.language.dtypes import DataType
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import constant, limits
from pypto.language.ops.elementwise import apply, arithmetic, common_dtype, floating, predicate
from pypto.language.ops.operands import ANY, FRACTIONAL, PLAIN, Operand, Scalar
from pypto.language.ops.value import Value
from pypto.language.pytorch.arguments import AnyType, data_type
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


@operation
def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    return arithmetic("square", lambda x: x * x, input)


@operation
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits each element to `[min, max]`. A bound may be None; where they cross, `max` wins."""
    if min is None and max is None:
        raise check.value_error("clamp needs a min or a max")
    common_dtype("clamp", [input, *(x for x in (min, max) if x is not None)], ANY)
    raised = input if min is None else ops.maximum(input, min)
    return raised if max is None else ops.minimum(raised, max)


@operation
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min=min)


@operation
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above."""
    return clamp(input, max=max)


@operation
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, which is exact for the weights 0 and 1."""

    def formula(a: Value, b: Value, w: Value) -> Value:
        is_near = abs(w) < 0.5
        return is_near.select(a, b) + is_near.select(w, w - 1) * (b - a)

    return floating("lerp", formula, input, end, weight)


@operation
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Scalar = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return arithmetic("addcmul", lambda x, a, b, k: x + k * a * b, input, tensor1, tensor2, value)


@operation
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Scalar = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return floating("addcdiv", lambda x, a, b, k: x + k * a / b, input, tensor1, tensor2, value)


@operation
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow on the way."""

    def formula(a: Value, b: Value) -> Value:
        # Two equal infinities have no difference.
        return a.max(b) + a.eq(b).select(0, -abs(a - b)).map("exp").map("log1p")

    return floating("logaddexp", formula, input, other)


@operation
def nan_to_num(
    input: Tensor, nan: Scalar = 0.0, posinf: Scalar | None = None, neginf: Scalar | None = None
) -> Tensor:
    """Replaces NaN and the infinities, those by default by the highest and the lowest value."""
    if check.tensor("nan_to_num", input, PLAIN).dtype not in FRACTIONAL:
        return input.clone()
    low, high = limits(input.dtype)
    result = masked_fill(input, ops.isnan(input), nan)
    result = masked_fill(result, ops.eq(input, math.inf), high if posinf is None else posinf)
    return masked_fill(result, ops.eq(input, -math.inf), low if neginf is None else neginf)


@operation
def masked_fill(input: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    """`value` where the BOOL `mask` holds, and `input` elsewhere."""
    op = "masked_fill"
    x, flags = check.held(op, input), check.read(op, mask, [DataType.DT_BOOL])
    fill = _element(op, value, input.dtype, x.rank).to(x.type)
    return check.result(apply(op, lambda a, m, v: m.select(v, a), [x, flags, fill]), input.dtype)


def _element(op: str, value: Scalar, dtype: DataType, rank: int) -> Value:
    check.unsigned_fits(op, value, dtype)
    return constant(check.number(op, value, dtype), dtype, rank)


@operation
def isinf(input: Tensor) -> Tensor:
    """Where an element is infinite, as BOOL."""
    return predicate("isinf", lambda x: abs(x).eq(math.inf) if x.type.is_float else x.ne(x), input)


@operation
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Where either element is not zero, as BOOL. The dtypes may differ."""
    return predicate("logical_or", lambda a, b: a.ne(0) | b.ne(0), input, other)


@operation
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Where just one element is not zero, as BOOL. The dtypes may differ."""
    return predicate("logical_xor", lambda a, b: a.ne(0) ^ b.ne(0), input, other)


@operation
def full_like(input: Tensor, fill_value: Scalar, *, dtype: AnyType | None = None) -> Tensor:
    """`fill_value` in the shape and the valid shape of `input`, and by default in its dtype."""
    x = check.held("full_like", input)
    target = input.dtype if dtype is None else data_type("full_like", dtype)
    fill = _element("full_like", fill_value, target, x.rank)
    return check.result(fill.broadcast(x.shape, x.valid), target)


@operation
def zeros_like(input: Tensor, *, dtype: AnyType | None = None) -> Tensor:
    """`full_like` with 0."""
    return full_like(input, 0, dtype=dtype)


@operation
def ones_like(input: Tensor, *, dtype: AnyType | None = None) -> Tensor:
    """`full_like` with 1."""
    return full_like(input, 1, dtype=dtype)
