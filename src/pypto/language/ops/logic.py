"""Comparisons, tests, selection and bitwise operations."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

from pypto.ir.expr import ZERO
from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.element import Element
from pypto.language.ops import integers
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import constant, decoded
from pypto.language.ops.elementwise import (
    Formula,
    apply,
    arithmetic,
    common_dtype,
    predicate,
    rounded,
    unrounded,
)
from pypto.language.ops.operands import ANY, BITS, FRACTIONAL, Operand
from pypto.language.ops.registry import operation
from pypto.language.ops.rounding import sign_bit
from pypto.language.ops.value import Value, primitive, splat

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


def _compare(op: str, formula: Formula, input: Tensor, other: Operand) -> Tensor:
    dtype = common_dtype(op, [input, other], ANY, truncate=True)
    if check.is_tensor(other):
        return predicate(op, formula, input, other)
    x, value = rounded(op, input), check.number(op, other)
    if dtype in FRACTIONAL:
        result = apply(op, formula, [x, decoded(constant(value, dtype, x.rank), dtype)])
    elif check.is_fraction(value):
        result = apply(op, formula, [x.to(Type.F64), value])  # or `2 >= 2.5` would be true
    else:
        result = apply(op, formula, [x, value])
        if (side := integers.side(value, x.type.limits)) is not ZERO:
            # Beyond the range of its type, a number compares with every element as `side` with 0.
            sign = splat(side, Type.I64, x.rank)
            beyond = apply(op, formula, [0, sign])
            result = primitive("select", sign.eq(0), result, beyond, valid=result.valid)
    return check.result(result, DataType.DT_BOOL)


@operation
def eq(input: Tensor, other: Operand) -> Tensor:
    """Where `input == other`, as BOOL."""
    return _compare("eq", "eq", input, other)


@operation
def ne(input: Tensor, other: Operand) -> Tensor:
    """Where `input != other`, as BOOL."""
    return _compare("ne", "ne", input, other)


@operation
def lt(input: Tensor, other: Operand) -> Tensor:
    """Where `input < other`, as BOOL."""
    return _compare("lt", "lt", input, other)


@operation
def le(input: Tensor, other: Operand) -> Tensor:
    """Where `input <= other`, as BOOL."""
    return _compare("le", "le", input, other)


@operation
def gt(input: Tensor, other: Operand) -> Tensor:
    """Where `input > other`, as BOOL."""
    return _compare("gt", operator.gt, input, other)


@operation
def ge(input: Tensor, other: Operand) -> Tensor:
    """Where `input >= other`, as BOOL."""
    return _compare("ge", operator.ge, input, other)


@operation
def greater(input: Tensor, other: Operand) -> Tensor:
    """The same as `gt`."""
    return gt(input, other)


@operation
def isnan(self: Tensor) -> Tensor:
    """Where an element is NaN, as BOOL."""
    return predicate("isnan", lambda x: x.ne(x), self)


@operation
def isfinite(self: Tensor) -> Tensor:
    """Where an element is neither infinite nor NaN, as BOOL."""

    def formula(x: Value) -> Value:
        return abs(x) < math.inf if x.type.is_float else x.eq(x)

    return predicate("isfinite", formula, self)


@operation
def signbit(a: Tensor) -> Tensor:
    """Where an element is negative or -0.0, as BOOL. NaN gives false."""

    def formula(x: Value) -> Value:
        return sign_bit(x).ne(0) & x.eq(x) if x.type.is_float else x < 0

    return predicate("signbit", formula, a)


@operation
def logical_not(input: Tensor) -> Tensor:
    """Where an element is zero, as BOOL."""
    return predicate("logical_not", lambda x: x.eq(0), input)


@operation
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Where neither element is zero, as BOOL. The dtypes may differ."""
    return predicate("logical_and", lambda a, b: a.ne(0) & b.ne(0), input, other)


@operation
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where the BOOL `condition` holds, and `other` elsewhere.

    The result has the dtype of a tensor branch, or else of `input`; a bare number counts as FP32.
    Beside an integer tensor, a whole float counts as that integer.
    """
    check.tensor("where", condition)
    dtype = _branch_dtype(input, other)
    if condition.dtype == DataType.DT_UINT8:
        advice = "give a BOOL tensor with one flag in each element, as a comparison does"
        raise check.type_error(f"where needs a BOOL condition, but got DT_UINT8\nhelp: {advice}")
    mask = check.read("where", condition, [DataType.DT_BOOL])
    branches = [unrounded("where", x, dtype) for x in (input, other)]
    carrier = DataType.DT_FP32 if storage(dtype).is_half else dtype
    sides = [x if isinstance(x, Value) else constant(x, carrier, mask.rank) for x in branches]
    return check.result(apply("where", "select", [mask, *sides]), dtype)


def _branch_dtype(*branches: Operand) -> DataType:
    tensor = next((x for x in branches if check.is_tensor(x)), None)
    meets_integers = tensor is not None and tensor.dtype not in FRACTIONAL

    def declared(x: Operand) -> DataType | None:
        """None for a number that suits the other branch."""
        if check.is_tensor(x):
            return x.dtype
        value = check.number("where", x)
        if meets_integers and isinstance(value, float) and value.is_integer():
            return None
        if isinstance(x, Element):
            return x.dtype
        is_double = tensor is not None and tensor.dtype == DataType.DT_DOUBLE
        return DataType.DT_FP32 if isinstance(value, float) and not is_double else None

    first, second = map(declared, branches)
    if first and second and first != second:
        text = f"where: data type inconsistent, {first.name} and {second.name}"
        for x, wanted in zip(branches, (second, first)):
            if wanted in FRACTIONAL and not (check.is_tensor(x) or isinstance(x, Element)):
                typed = f"pypto.Element(pypto.{wanted.name}, ...)"
                text += f"\nhelp: a bare float counts as DT_FP32; write {typed}"
        raise check.type_error(text)
    dtype = (first or DataType.DT_FP32) if tensor is None else tensor.dtype
    for x in branches:
        if not check.is_tensor(x):
            check.unsigned_fits("where", x, dtype)
    return check.supported("where", dtype)


def _bitwise(op: str, formula: Formula, *operands: Operand, either: bool = False) -> Tensor:
    has_floats = any(check.is_tensor(x) and x.dtype in FRACTIONAL for x in operands)
    for x in operands:
        if has_floats and not check.is_tensor(x) and isinstance(check.number(op, x), float):
            raise check.type_error(f"{op} needs an int as its scalar, but got {x}")
    return arithmetic(op, formula, *operands, dtypes=BITS, either=either)


@operation
def bitwise_not(self: Tensor) -> Tensor:
    """Flips each bit. On BOOL it is `logical_not`."""
    if check.tensor("bitwise_not", self).dtype == DataType.DT_BOOL:
        return logical_not(self)
    return _bitwise("bitwise_not", operator.invert, self)


@operation
def bitwise_and(self: Tensor, other: Operand) -> Tensor:
    """The bits that are set in both operands."""
    return _bitwise("bitwise_and", "and", self, other)


@operation
def bitwise_or(input1: Tensor, input2: Operand) -> Tensor:
    """The bits that are set in either operand."""
    return _bitwise("bitwise_or", "or", input1, input2)


@operation
def bitwise_xor(first: Tensor, second: Operand) -> Tensor:
    """The bits that are set in just one operand."""
    return _bitwise("bitwise_xor", "xor", first, second)


@operation
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`. Either operand may be a scalar."""
    integers.require_fit("bitwise_left_shift", other, input)
    return _bitwise("bitwise_left_shift", "shl", input, other, either=True)


@operation
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, arithmetic for signed dtypes. Either operand may be a scalar."""
    integers.require_fit("bitwise_right_shift", input, other)
    integers.require_fit("bitwise_right_shift", other, input)
    return _bitwise("bitwise_right_shift", "shr", input, other, either=True)
