"""Element-wise arithmetic on several operands, which broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from pypto.ir.builder import Computed
from pypto.language.dtypes import DataType
from pypto.language.enums import PrecisionType
from pypto.language.ops import integers
from pypto.language.ops import operands as check
from pypto.language.ops.elementwise import apply, arithmetic, floating, precision, unrounded
from pypto.language.ops.operands import FLOATS, INTEGERS, Operand
from pypto.language.ops.registry import operation
from pypto.language.ops.rounding import with_sign
from pypto.language.ops.value import Value

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


@operation
def add(input_tensor: Tensor, other: Operand) -> Tensor:
    """The element-wise sum."""
    return arithmetic("add", "add", input_tensor, other)


@operation
def sub(input_tensor: Tensor, other: Operand) -> Tensor:
    """The element-wise difference."""
    return arithmetic("sub", "sub", input_tensor, other)


@operation
def mul(input_tensor: Tensor, other: Operand) -> Tensor:
    """The element-wise product."""
    return arithmetic("mul", "mul", input_tensor, other)


@operation
def div(
    input: Tensor, other: Operand, precision_type: PrecisionType = PrecisionType.HIGH_PRECISION
) -> Tensor:
    """The element-wise quotient, correctly rounded. Integers give FP32."""
    return floating("div", "div", input, other)


@operation
def floor_div(input: Tensor, other: Operand) -> Tensor:
    """The quotient rounded down, in the operands' dtype. An integer divided by 0 gives 0."""

    def formula(a: Value, b: Value) -> Value:
        return (a / b).map("floor") if a.type.is_float else a // b

    integers.require_fit("floor_div", other, input)
    return arithmetic("floor_div", formula, input, other)


@operation
def ceil_div(self: Tensor, other: Operand) -> Tensor:
    """The quotient rounded up, in the operands' dtype. An integer divided by 0 gives 0."""

    def formula(a: Value, b: Value) -> Value:
        return (a / b).map("ceil") if a.type.is_float else a // b + (a % b).ne(0).to(a.type)

    integers.require_fit("ceil_div", other, self)
    return arithmetic("ceil_div", formula, self, other)


@operation
def fmod(
    input: Tensor, other: Operand, precision_type: PrecisionType = PrecisionType.HIGH_PRECISION
) -> Tensor:
    """The remainder that has the sign of `input`."""
    divisor = None if check.is_tensor(other) else check.number("fmod", other)
    if isinstance(divisor, float) and not abs(divisor) < math.inf:
        raise check.value_error(f"fmod needs a finite divisor, but got {divisor}")

    def formula(a: Value, b: Value) -> Value:
        if a.type.is_float:
            return a.map("fmod", b)
        rest = a % b
        return (rest.ne(0) & (a < 0).ne(b < 0)).select(rest - b, rest)

    integers.require_fit("fmod", other, input)
    return arithmetic("fmod", formula, input, other, dtypes=FLOATS | INTEGERS)


@operation
def remainder(
    input: Operand, other: Operand, precision_type: PrecisionType = PrecisionType.HIGH_PRECISION
) -> Tensor:
    """The remainder that has the sign of `other`. Either operand may be a scalar."""

    def formula(a: Value, b: Value) -> Value:
        if a.type.is_integer:
            return a % b
        rest = a.map("fmod", b)
        return (rest.ne(0) & (rest < 0).ne(b < 0)).select(rest + b, rest)

    integers.require_fit("remainder", input, other)
    integers.require_fit("remainder", other, input)
    return arithmetic("remainder", formula, input, other, dtypes=FLOATS | INTEGERS, either=True)


@operation
def pow(
    base: Tensor, other: Operand, precision_type: PrecisionType = PrecisionType.HIGH_PRECISION
) -> Tensor:
    """Each element of `base` to the power `other`.

    INT32 yields to a float, and two different floats give FP32, or DOUBLE if one is.
    """
    dtype = check.tensor("pow", base, FLOATS | INTEGERS).dtype
    x, exponent = Value(base._wide()), unrounded("pow", other, dtype)
    if check.is_tensor(other):
        dtype = _power_dtype(dtype, check.supported("pow", other.dtype, FLOATS | INTEGERS))
    elif isinstance(exponent, float) and dtype not in FLOATS:
        if dtype == DataType.DT_INT32 or check.is_fraction(exponent):
            dtype = _power_dtype(dtype, DataType.DT_FP32)
        else:
            exponent = int(exponent)
    if dtype not in FLOATS:
        if isinstance(exponent, int) and exponent >= 0:
            return check.result(_repeated_product(x, exponent), dtype)
        integers.require_fit("pow", other, base)
        return check.result(apply("pow", _integer_power, [x, exponent]), dtype)
    if isinstance(exponent, Value):
        exponent = exponent.to(precision(dtype))
    # Unlike a hash, comparisons leave a float open.
    elif not isinstance(exponent, Computed) and exponent in [*_SIMPLE_POWERS]:
        return check.result(_SIMPLE_POWERS[exponent](x.to(precision(dtype))), dtype)
    return check.result(apply("pow", "pow", [x.to(precision(dtype)), exponent]), dtype)


# The exponents for which torch, too, does without the library function.
_SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: x.map("sqrt"),
    -0.5: lambda x: 1 / x.map("sqrt"),
}


def _power_dtype(base: DataType, exponent: DataType) -> DataType:
    rest = {base, exponent} - {DataType.DT_INT32}
    if base == exponent:
        return base
    if not rest <= FLOATS:
        raise RuntimeError(f"pow cannot raise {base.name} to a power in {exponent.name}")
    if DataType.DT_DOUBLE in rest:
        return DataType.DT_DOUBLE
    return rest.pop() if len(rest) == 1 else DataType.DT_FP32


def _repeated_product(x: Value, count: int) -> Value:
    if count < 2:
        return x if count else x * 0 + 1
    even = _repeated_product(x * x, count // 2)
    return even * x if count % 2 else even


def _integer_power(x: Value, exponent: Value) -> Value:
    power, square = (exponent & 1).ne(0).select(x, 1), x
    reciprocal = abs(x).eq(1).select(power, 0)
    for bit in range(1, 8 * x.type.size - (x.type.kind == "i")):
        square = square * square
        power = (exponent & 1 << bit).ne(0).select(power * square, power)
    return (exponent < 0).select(reciprocal, power)


def _extreme(op: str, which: str, a: Operand, b: Operand, propagate_nan: bool = True) -> Tensor:
    def of_numbers(x: Value, y: Value) -> Value:
        return ((x > y if which == "max" else x < y) | y.ne(y)).select(x, y)

    check.flag(op, "propagate_nan", propagate_nan)
    operands = (integers.bound(op, which, *pair, propagate_nan) for pair in ((a, b), (b, a)))
    formula = which if propagate_nan else of_numbers
    return arithmetic(op, formula, *operands, either=True, truncate=True)


@operation
def maximum(input: Operand, other: Operand, propagate_nan: bool = True) -> Tensor:
    """The larger of each pair. Either operand may be a scalar.

    A NaN wins, unless `propagate_nan` is False.
    """
    return _extreme("maximum", "max", input, other, propagate_nan)


@operation
def minimum(input: Operand, other: Operand, propagate_nan: bool = True) -> Tensor:
    """The smaller of each pair. Either operand may be a scalar.

    A NaN wins, unless `propagate_nan` is False.
    """
    return _extreme("minimum", "min", input, other, propagate_nan)


@operation
def clip(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits each element to `[min, max]`. A bound may be None; where they cross, `max` wins."""
    shape, clipped = check.read("clip", input).shape, input
    for which, bound in (("max", min), ("min", max)):
        if check.is_tensor(bound) and not check.stretches(bound._tile().shape, shape):
            raise RuntimeError(f"clip: a bound of shape {bound.shape} does not fit {list(shape)}")
        if bound is not None:
            clipped = _extreme("clip", which, clipped, bound)
    return clipped


@operation
def hypot(self: Tensor, other: Tensor) -> Tensor:
    """`sqrt(self ** 2 + other ** 2)`, without overflow on the way."""
    return floating("hypot", "hypot", self, other)


@operation
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of each point `(x, y)`."""
    return floating("atan2", "atan2", y, x)


@operation
def copysign(input: Tensor, other: Tensor) -> Tensor:
    """The magnitudes of `input` with the signs of `other`. Integers give FP32."""
    return floating("copysign", lambda a, b: with_sign(abs(a), b), input, other)


@operation
def expand_exp_dif(input: Tensor, other: Tensor) -> Tensor:
    """`exp(input - other)`."""
    return floating("expand_exp_dif", lambda a, b: (a - b).map("exp"), input, other)


@operation
def gcd(input: Tensor, other: Operand) -> Tensor:
    """The greatest common divisor of each pair."""
    integers.require_fit("gcd", other, check.tensor("gcd", input, INTEGERS))
    return arithmetic("gcd", "gcd", input, other)


@operation
def prelu(self: Tensor, weight: Tensor) -> Tensor:
    """Each element, times its channel's `weight` where it is negative. Channels are axis 1."""
    dtype = check.same_dtype("prelu", *(check.tensor("prelu", x, FLOATS) for x in (self, weight)))
    x, slope = Value(self._wide()), Value(weight._wide())
    channels = x.shape[1] if x.rank > 1 else 1
    if slope.shape != (channels,):
        raise RuntimeError(f"prelu needs a weight of shape [{channels}], but got {weight.shape}")
    slope = slope.unsqueeze(after=x.rank - 2) if x.rank > 2 else slope
    return check.result(apply("prelu", lambda a, w: (a >= 0).select(a, a * w), [x, slope]), dtype)


@operation
def axpy_(y: Tensor, x: Tensor, alpha: float = 1.0) -> Tensor:
    """Moves `y + alpha * x` into `y` and returns `y`."""
    total, term = (Value(check.tensor("axpy_", t, FLOATS)._wide()) for t in (y, x))
    if y.dtype != DataType.DT_FP32 or x.dtype == DataType.DT_DOUBLE:
        check.same_dtype("axpy_", y, x)
    if not check.stretches(term.shape, total.shape):
        raise RuntimeError(f"axpy_: x of shape {x.shape} does not broadcast to y of {y.shape}")
    arguments = [total, term, check.number("axpy_", alpha, y.dtype)]
    return check.moved(
        check.result(apply("axpy_", lambda a, b, c: a + b * c, arguments), y.dtype), y
    )
