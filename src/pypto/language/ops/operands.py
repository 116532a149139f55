"""Checks the arguments of operations, and passes between tensors and values."""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from pypto import language
from pypto.error import PyptoError
from pypto.ir import scalar, unbounded
from pypto.ir.expr import Expr, expr
from pypto.ir.tile import UNBOUNDED
from pypto.language import dynamic, trace
from pypto.language.dtypes import DataType, is_float
from pypto.language.element import Element
from pypto.language.enums import TileOpFormat
from pypto.language.floats import as_float
from pypto.language.ops.value import Value
from pypto.language.symbolic import SymbolicScalar, Truncated
from pypto.language.symbolic_floats import FloatOperand, SymbolicFloat
from pypto.language.unknown import refuse_unknown

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

Scalar: TypeAlias = "float | Element | SymbolicScalar"
Operand: TypeAlias = "Tensor | Scalar"
DataTypes: TypeAlias = Collection[DataType]


def _named(names: str) -> frozenset[DataType]:
    return frozenset(DataType[f"DT_{name}"] for name in names.split())


FLOATS = _named("FP16 BF16 FP32 DOUBLE")
UNSIGNED = _named("UINT8 UINT16 UINT32 UINT64")
INTEGERS = _named("INT8 INT16 INT32 INT64") | UNSIGNED
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DataType.DT_BOOL}
PLAIN = NUMBERS | BITS
FP8 = _named("FP8 FP8E4M3 FP8E5M2")
FP4 = _named("FP4_E2M1 FP4_E2M1X2 FP4_E1M2 FP4_E1M2X2")
FACTORS = FLOATS | FP8 | FP4 | _named("HF8 INT8")
MINIFLOATS = FP8 | FP4 | _named("HF8 FP8E8M0")
ANY = frozenset(DataType) - _named("HF4 BOTTOM")
FRACTIONAL = frozenset(filter(is_float, ANY))

_UNLESS_BROADCAST = (
    "\nhelp: a size of 1 is broadcast, unless it is that of a named axis, or comes from data"
    " or from a loop's index"
)


def type_error(text: str) -> PyptoError:
    return PyptoError.of(TypeError(text))


def value_error(text: str) -> PyptoError:
    return PyptoError.of(ValueError(text))


def runtime_error(text: str) -> PyptoError:
    return PyptoError.of(RuntimeError(text))


def is_tensor(x: object) -> TypeGuard[Tensor]:
    # `Tensor` inherits its methods from this package, so it can only be looked up late.
    return isinstance(x, language.tensor.Tensor)


def is_scalar(x: object) -> bool:
    return isinstance(
        x, int | float | Element | SymbolicScalar | SymbolicFloat | numbers.Real | np.bool_
    )


def is_sequence(x: object) -> bool:
    return isinstance(x, list | tuple | range | np.ndarray)


def kind(x: object) -> str:
    """The name of a wrong argument's type, which tells torch's `Tensor` from ours."""
    package = type(x).__module__.partition(".")[0]
    return type(x).__name__ if package in ("builtins", "pypto") else f"{package}.{type(x).__name__}"


def supported(op: str, dtype: DataType, allowed: DataTypes = ANY) -> DataType:
    if not isinstance(dtype, DataType):
        raise type_error(f"{op} needs a DataType, but got {dtype!r}")
    if dtype not in allowed:
        names = ", ".join(other.name for other in DataType if other in allowed)
        raise RuntimeError(f"{op} does not support {dtype.name}; it takes {names}")
    return dtype


def tensor(op: str, x: object, allowed: DataTypes = ANY) -> Tensor:
    if not is_tensor(x):
        raise type_error(f"{op} needs a Tensor, but got {kind(x)}")
    supported(op, x.dtype, allowed)
    return x


def read(op: str, x: object, allowed: DataTypes = ANY, *, dynamic: bool = False) -> Value:
    """A tensor's value as it would be stored: rounded, and in its own type."""
    return Value(tensor(op, x, allowed)._tile(dynamic=dynamic))


def held(op: str, x: object, allowed: DataTypes = ANY, *, dynamic: bool = False) -> Value:
    """A tensor's value for an operation that only moves it. What is unrounded stays so."""
    return Value(tensor(op, x, allowed)._held(dynamic=dynamic))


def result(x: Value, dtype: DataType, format: TileOpFormat = TileOpFormat.TILEOP_ND) -> Tensor:
    """A new tensor. An F32 value for a 16-bit float stays unrounded."""
    return language.tensor.Tensor._of(x.tile, dtype, format)


def materialised(x: Value, dtype: DataType) -> Tensor:
    """A new tensor with memory of its own."""
    local = language.tensor.Tensor([*map(SymbolicScalar._of, x.sizes)], dtype)
    trace.builder().store(local._storage(), [0] * x.rank, x.tile)
    return local


def moved(value: Tensor, target: Tensor) -> Tensor:
    target.move(value)
    return target


def same_dtype(op: str, first: Tensor, *others: Tensor) -> DataType:
    for other in others:
        if other.dtype != first.dtype:
            names = f"{first.dtype.name} and {other.dtype.name}"
            raise RuntimeError(f"{op} needs operands of one dtype, but got {names}; cast one")
    return first.dtype


def number(op: str, x: object, dtype: DataType | None = None) -> float | Expr:
    """A scalar operand as an int, a float, or an integer known only at run time.

    `dtype` is that of the tensor which it meets.
    """
    refuse_unknown([x])
    if isinstance(x, Truncated) and dtype in FRACTIONAL:
        text = f"{op}: the quotient {x} of two scalars is a truncated integer, and no fraction"
        advice = "for `t * (a / b)` write `t * a / b`, or write `a // b` if truncation is meant"
        raise type_error(f"{text}\nhelp: {advice}")
    if isinstance(x, Element):
        return int(x.value) if x.dtype in INTEGERS and math.isfinite(x.value) else x._value
    if isinstance(x, SymbolicScalar):
        e = trace.integer(x)
        return e if e.value is None else e.value
    if isinstance(x, int | numbers.Integral | np.bool_):
        return int(x)
    return real(op, x)


def is_fraction(value: float | Expr) -> bool:
    """Whether no integer equals the number. Infinities and NaN count."""
    return isinstance(value, float) and not value.is_integer()


def unsigned_fits(op: str, x: object, dtype: DataType) -> None:
    """Refuses a negative scalar that is meant to be unsigned."""
    value = number(op, x)
    for target in (dtype, x.dtype) if isinstance(x, Element) else (dtype,):
        if target in UNSIGNED and not isinstance(value, Expr) and value < 0:
            raise value_error(f"{op}: {target.name} cannot hold the negative value {value}")


def real(op: str, x: object) -> float:
    """A float, or a `RunTimeFloat` or a `FloatOperand` that passes for one."""
    if isinstance(x, SymbolicFloat):
        return cast(float, FloatOperand(x, trace.current().visible))
    if isinstance(x, Element):
        return as_float(x._value)
    if isinstance(x, SymbolicScalar):
        number(op, x, DataType.DT_FP32)
        return float(integer(op, x))
    if isinstance(x, float | numbers.Real):
        return as_float(x)
    raise type_error(f"{op} needs a number, but got {kind(x)}")


def integer(op: str, x: Any) -> int:
    """An int that is known while compiling."""
    try:
        return operator.index(x)
    except (TypeError, ValueError):
        raise type_error(f"{op} needs a constant int, but got {x!r}") from None


def flag(op: str, name: str, x: object) -> bool:
    if not isinstance(x, bool):
        raise type_error(f"{op}: {name} must be a bool, but got {x!r}")
    return x


def sequence(op: str, items: Any) -> Sequence[Any]:
    if not is_sequence(items):
        raise type_error(f"{op} needs a list or a tuple, but got {kind(items)}")
    return list(items)


def integers(op: str, items: object) -> list[int]:
    return [integer(op, item) for item in sequence(op, items)]


def axis(op: str, dim: object, rank: int) -> int:
    k = integer(op, dim)
    if not -rank <= k < rank:
        raise RuntimeError(f"{op}: dim {k} is out of range for {rank} axes")
    return k % rank


def static_shape(op: str, shape: object) -> list[int]:
    sizes = integers(op, shape)
    if not sizes or min(sizes) < 0:
        raise RuntimeError(f"{op} needs one or more sizes, none negative, but got {sizes}")
    return sizes


def box(op: str, shape: object, valid: object = None) -> tuple[Sequence[int], Sequence[Expr]]:
    """The capacity and the valid extents for a shape, which may have run-time sizes."""
    items = sequence(op, shape)
    is_dynamic = [isinstance(x, SymbolicScalar) and not x.is_concrete() for x in items]
    if any(is_dynamic):
        trace.current().use_dynamic_axis(f"{op} needs constant sizes here, but got {items}")
    constants = static_shape(op, [1 if is_open else x for x, is_open in zip(items, is_dynamic)])
    sizes = [trace.integer(x) if d else expr(n) for x, d, n in zip(items, is_dynamic, constants)]
    extents = valid_extents(op, valid, items) or sizes
    return unbounded.capacity(sizes), [*map(scalar.minimum, extents, sizes)]


def static(op: str, x: Value, *axes: int) -> Value:
    """Refuses a value that is dynamic along one of these axes, or by default along any."""
    if any(x.shape[axis] == UNBOUNDED for axis in axes or range(x.rank)):
        dynamic.refuse(f"of {op}, where one has the shape {list(x.sizes)}")
    return x


def matched(op: str, *meeting: tuple[Value, int], advice: str = "") -> list[Value]:
    """The values, with one capacity along the given axis of each if some of those are dynamic.

    A dynamic axis must be as long as the valid part of the others. Static ones are left to the
    caller, who finds them unequal or stretches them.
    """
    if all(x.shape[axis] != UNBOUNDED for x, axis in meeting):
        return [x for x, _ in meeting]
    capacity, length = min(((x.shape[k], x.valid[k]) for x, k in meeting), key=lambda box: box[0])
    found = []
    for x, axis in meeting:
        if x.shape[axis] == UNBOUNDED:
            trace.current().require_equal(length, x.valid[axis], f"{op} needs them equal{advice}")
            x = x.along(axis, capacity, length)
        found.append(x)
    return found


def broadcastable(op: str, values: Sequence[Value], skipped: int = 0) -> list[Value]:
    """The values `matched` along each axis that is not stretched, but for the last `skipped`."""
    found = list(values)
    for axis in range(-max(x.rank for x in values), -skipped):
        found = narrowed(found, axis)
        long = [k for k, x in enumerate(found) if x.rank >= -axis and x.shape[axis] != 1]
        meeting = [(found[k], found[k].rank + axis) for k in long]
        for k, x in zip(long, matched(op, *meeting, advice=_UNLESS_BROADCAST)):
            found[k] = x
    return found


def narrowed(values: Sequence[Value], axis: int, *lengths: Expr) -> list[Value]:
    """The values, with a static 1 for a dynamic `axis` that this call broadcasts.

    It counts from the end, and meets that of the other values, and the `lengths`.
    """
    found = list(values)
    long = [k for k, x in enumerate(found) if x.rank >= -axis and x.shape[axis] != 1]
    if free := [k for k in long if found[k].shape[axis] == UNBOUNDED]:
        fixed = [*lengths, *(found[k].valid[axis] for k in long if k not in free)]
        is_unit = trace.current().stretched([found[k].valid[axis] for k in free], fixed)
        for k in itertools.compress(free, is_unit):
            found[k] = found[k].along(found[k].rank + axis, 1, 1)
    return found


def like(op: str, x: Value, model: Value) -> Value:
    """`x` with the capacity of `model` on each axis that is dynamic in either and not stretched."""
    for axis in range(-min(x.rank, model.rank), 0):
        (x,) = narrowed([x], axis, model.valid[axis])
        if x.shape[axis] != 1 and UNBOUNDED in (x.shape[axis], model.shape[axis]):
            trace.current().require_equal(
                model.valid[axis], x.valid[axis], f"{op} needs them equal"
            )
            x = x.along(x.rank + axis, model.shape[axis], model.valid[axis])
    return x


def valid_extents(op: str, valid: object, shape: Sequence[int]) -> list[Expr] | None:
    if valid is None or not (extents := sequence(op, valid)):
        return None
    if len(extents) != len(shape):
        raise RuntimeError(f"{op}: valid_shape {extents} does not fit the shape {list(shape)}")
    return [trace.integer(extent) for extent in extents]


def stretches(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target`, as far as is known while compiling."""
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(a in (1, b) or UNBOUNDED in (a, b) for a, b in pairs)


def whole_bytes(op: str, shape: Sequence[int], dtype: DataType) -> None:
    if dtype in FP4 and shape[-1] % 2:
        raise RuntimeError(f"{op}: {dtype.name} needs an even last axis, but got {list(shape)}")


def index_fits(op: str, index: Value, x: Value, axis: int | None) -> None:
    """Refuses an index of another rank, or one that is larger on any axis but `axis`."""
    text = f"{op}: an index of shape {list(index.sizes)} does not fit {list(x.sizes)}"
    pairs = (pair for k, pair in enumerate(zip(index.sizes, x.sizes)) if k != axis)
    fits = scalar.logical_and(index.rank == x.rank, *(scalar.less_equal(*pair) for pair in pairs))
    if fits.value == 0:
        raise RuntimeError(text)
    trace.current().require(fits, text)
