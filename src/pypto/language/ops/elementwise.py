"""The type rules and the broadcasting that element-wise operations share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from pypto.ir.expr import ONE, Expr
from pypto.ir.types import Type
from pypto.language.dtypes import DataType
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import decoded, encoded
from pypto.language.ops.operands import ANY, FRACTIONAL, NUMBERS, DataTypes, Operand
from pypto.language.ops.value import Value, primitive, splat

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

# The name of a primitive, or a composition of several.
Formula: TypeAlias = str | Callable[..., Value]
Argument: TypeAlias = Value | float | Expr


def arithmetic(
    op: str,
    formula: Formula,
    *operands: Operand,
    dtypes: DataTypes = ANY,
    either: bool = False,
    truncate: bool = False,
) -> Tensor:
    """An operation that keeps the dtype.

    The first operand is a tensor unless `either` may be. A fraction meets integers only to
    `truncate`.
    """
    dtype = common_dtype(op, operands, dtypes, either=either, truncate=truncate)
    return stored(apply(op, formula, [_computable(op, x) for x in operands]), dtype)


def precision(dtype: DataType) -> Type:
    """The type in which floats of this dtype are computed."""
    return Type.F64 if dtype == DataType.DT_DOUBLE else Type.F32


def floating(op: str, formula: Formula, *operands: Operand) -> Tensor:
    """An operation whose result is a float: FP32 for integers."""
    dtype = common_dtype(op, operands, ANY)
    arguments = [_computable(op, x) for x in operands]
    arguments = [x.to(precision(dtype)) if isinstance(x, Value) else x for x in arguments]
    return stored(apply(op, formula, arguments), dtype if dtype in FRACTIONAL else DataType.DT_FP32)


def predicate(op: str, formula: Formula, *operands: Tensor) -> Tensor:
    """A test of rounded values."""
    return check.result(apply(op, formula, [rounded(op, x) for x in operands]), DataType.DT_BOOL)


def rounded(op: str, x: Tensor) -> Value:
    """The numbers that a tensor stands for once it is stored. BOOL counts as 0 and 1."""
    value = decoded(check.read(op, x), x.dtype)
    return value.to(Type.I8) if value.type is Type.BOOL else value


def computed(op: str, x: Tensor, allowed: DataTypes = ANY) -> Value:
    """The numbers that arithmetic and reductions take, in which 16-bit floats are not rounded."""
    return Value(x._wide()) if check.tensor(op, x, allowed).dtype in NUMBERS else rounded(op, x)


def _computable(op: str, x: Operand) -> Argument:
    return computed(op, x) if check.is_tensor(x) else check.number(op, x)


def stored(x: Value, dtype: DataType) -> Tensor:
    """A tensor of computed numbers, where only 16-bit floats may stay unrounded."""
    return check.result(x if dtype in NUMBERS else encoded(x, dtype), dtype)


def common_dtype(
    op: str,
    operands: Sequence[Operand],
    dtypes: DataTypes,
    *,
    either: bool = False,
    truncate: bool = False,
) -> DataType:
    tensors = [x for x in operands if check.is_tensor(x)]
    first = check.tensor(op, tensors[0] if either and tensors else operands[0])
    dtype = check.same_dtype(op, first, *tensors)
    for value in (check.number(op, x, dtype) for x in operands if not check.is_tensor(x)):
        if not (truncate or dtype in FRACTIONAL) and check.is_fraction(value):
            raise check.type_error(f"{op} cannot combine {dtype.name} with the float {value}")
    return check.supported(op, dtype, dtypes)


def unrounded(op: str, x: Operand, dtype: DataType) -> Argument:
    """An operand of arithmetic, where 16-bit floats carry their FP32 value along."""
    return Value(x._wide()) if check.is_tensor(x) else check.number(op, x, dtype)


def apply(op: str, formula: Formula, arguments: Sequence[Argument]) -> Value:
    """Broadcasts the arguments and applies the formula. Scalars take the last value's type."""
    values = check.broadcastable(op, [x for x in arguments if isinstance(x, Value)])
    matched = iter(values)
    arguments = [next(matched) if isinstance(x, Value) else x for x in arguments]
    shape, valid = _broadcast(op, values)
    rank, type = len(shape), values[-1].type
    aligned = [x.ranked(rank) if isinstance(x, Value) else splat(x, type, rank) for x in arguments]
    if isinstance(formula, str):
        inherited = (aligned[0].shape, aligned[0].valid) == (shape, valid)
        return primitive(formula, *aligned, valid=None if inherited else valid)
    # With all operands equally valid, the order in which the formula uses them cannot matter.
    for k, x in enumerate(aligned):
        if isinstance(arguments[k], Value):
            extents = [v if n == m else 1 for n, m, v in zip(x.shape, shape, valid)]
            aligned[k] = x.window(x.shape, extents)
    return formula(*aligned).window(shape, valid)


def _broadcast(op: str, values: Sequence[Value]) -> tuple[tuple[int, ...], tuple[Expr, ...]]:
    """The common shape. An axis is as valid as in the first operand that is not stretched."""
    shape, valid = [], []
    for k in range(-max(x.rank for x in values), 0):
        size, extent = 1, ONE
        for x in reversed(values):
            if -k > x.rank or (x.shape[k] == 1 and size != 1):
                continue
            if size not in (1, x.shape[k]):
                shapes = " and ".join(str(list(y.sizes)) for y in values)
                raise RuntimeError(f"{op}: the shapes {shapes} do not broadcast")
            size, extent = x.shape[k], x.valid[k]
        shape.append(size)
        valid.append(extent)
    return tuple(shape), tuple(valid)
