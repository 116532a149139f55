"""Operations that make tensors from scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pypto.ir import scalar
from pypto.ir.expr import Expr
from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import constant
from pypto.language.ops.operands import INTEGERS, PLAIN, Scalar
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, iota, positions, splat
from pypto.language.symbolic import SymbolicScalar, Truncated
from pypto.language.trace import builder, current, integer

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor


@operation
def full(
    size: Sequence[SymInt],
    fill_value: Scalar,
    dtype: DataType,
    *,
    valid_shape: Sequence[SymInt] | None = None,
) -> Tensor:
    """A tensor of shape `size` with `fill_value` everywhere, which may be a run-time integer."""
    shape, valid = check.box("full", size, valid_shape)
    check.unsigned_fits("full", fill_value, check.supported("full", dtype))
    value = check.number("full", fill_value, dtype)
    if dtype in PLAIN and not isinstance(value, Expr):
        return check.result(Value(builder().splat(value, storage(dtype), shape, valid)), dtype)
    return check.result(constant(value, dtype, len(shape)).broadcast(shape, valid), dtype)


def _uniform(size: Sequence[Any], value: int, dtype: DataType | None) -> Tensor:
    shape = size[0] if len(size) == 1 and check.is_sequence(size[0]) else size
    return full(shape, value, dtype or DataType.DT_FP32)


@operation
def zeros(*size: SymInt | Sequence[SymInt], dtype: DataType | None = None) -> Tensor:
    """A tensor of zeros, by default FP32. The sizes come one by one, or as a list."""
    return _uniform(size, 0, dtype)


@operation
def ones(*size: SymInt | Sequence[SymInt], dtype: DataType | None = None) -> Tensor:
    """A tensor of ones, by default FP32. The sizes come one by one, or as a list."""
    return _uniform(size, 1, dtype)


@operation
def arange(*args: float | SymbolicScalar) -> Tensor:
    """The numbers of `range(end)` or `range(start, end[, step])`: INT32 from ints, else FP32."""
    if not 1 <= len(args) <= 3:
        raise check.value_error(f"arange takes 1 to 3 arguments, but got {len(args)}")
    integral = not any(isinstance(check.number("arange", x), float) for x in args)
    if integral and any(isinstance(check.number("arange", x), Expr) for x in args):
        return _counting(args)
    given = [
        check.real("arange", int(x) if integral and isinstance(x, Truncated) else x) for x in args
    ]
    start, end, step = [0, *given, 1] if len(args) == 1 else [*given, 1][:3]
    low, high = Type.I32.limits
    numbers = (check.number("arange", x) for x in args)
    if any(isinstance(x, int) and not low <= x <= high for x in numbers):
        raise RuntimeError(f"arange: {args} holds an int beyond the range of DT_INT32")
    if abs(step) <= 1e-8 or not 0 < (end - start) / step <= high:
        raise RuntimeError(f"arange cannot count from {start} to {end} in steps of {step}")
    index = iota(1, 0, math.ceil((end - start) / step))
    if integral:
        return check.result(index * step + start, DataType.DT_INT32)
    return check.result((index.to(Type.F64) * step + start).to(Type.F32), DataType.DT_FP32)


def _counting(args: Sequence[Any]) -> Tensor:
    """`arange` of run-time integers. Its length is constant if they differ by a constant."""
    current().use_dynamic_axis(f"arange needs constants here, but got {args}")
    start, end, step = map(integer, [0, *args, 1] if len(args) == 1 else [*args, 1][:3])
    current().require(scalar.not_equal(step, 0), "arange cannot count in steps of 0")
    index = positions(1, 0, scalar.trip_count(start, end, step))
    first, stride = (splat(e if e.terms else e.const, Type.I32, 1) for e in (start, step))
    return check.result(index * stride + first, DataType.DT_INT32)


@operation
def one_hot(input: Tensor, num_classes: int) -> Tensor:
    """Each class as a row of INT64 zeros with a 1 in its place, along a new last axis."""
    check.tensor("one_hot", input)
    count = check.integer("one_hot", num_classes)
    if count < 1:
        raise check.runtime_error(f"one_hot needs at least one class, but got {count}")
    classes = check.read("one_hot", input, INTEGERS).unsqueeze(after=1)
    places = iota(classes.rank, classes.rank - 1, count)
    if classes.type.limits[1] > places.type.limits[1]:
        classes = classes.to(Type.I64).clamp(-1, count)  # so that the narrower lanes can compare
    classes = classes.to(places.type)
    return check.result(classes.eq(places).to(Type.I64), DataType.DT_INT64)
