"""Element-wise operations on one tensor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.ir.types import Type
from pypto.language.enums import PrecisionType
from pypto.language.ops import gamma
from pypto.language.ops import operands as check
from pypto.language.ops.elementwise import arithmetic, floating
from pypto.language.ops.operands import FLOATS, Scalar
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


@operation
def abs(a: Tensor) -> Tensor:
    """The absolute value of each element."""
    return arithmetic("abs", "abs", a)


@operation
def neg(a: Tensor) -> Tensor:
    """The negation of each element."""
    return arithmetic("neg", "neg", a)


@operation
def relu(a: Tensor) -> Tensor:
    """Each element, or 0 where it is negative."""
    return arithmetic("relu", "max", a, 0)


@operation
def lrelu(other: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    """Each element, times `negative_slope` where it is negative."""
    slope = check.real("lrelu", negative_slope)
    if not 0 <= slope < math.inf:
        raise check.value_error(f"lrelu needs a finite, non-negative slope, but got {slope}")
    return arithmetic("lrelu", lambda x: (x > 0).select(x, x * slope), other, dtypes=FLOATS)


@operation
def sign(a: Tensor) -> Tensor:
    """1 for each positive element, -1 for each negative one, and otherwise 0."""
    return arithmetic("sign", lambda x: (x > 0).to(x.type) - (x < 0).to(x.type), a)


def _whole(op: str, input: Tensor) -> Tensor:
    return arithmetic(op, lambda x: x.map(op) if x.type.is_float else x, input)


@operation
def ceil(input: Tensor) -> Tensor:
    """Rounds each element up to a whole number."""
    return _whole("ceil", input)


@operation
def floor(input: Tensor) -> Tensor:
    """Rounds each element down to a whole number."""
    return _whole("floor", input)


@operation
def trunc(input: Tensor) -> Tensor:
    """Rounds each element toward zero, to a whole number."""
    return _whole("trunc", input)


@operation
def round(input: Tensor, decimals: int = 0) -> Tensor:
    """Rounds each element to `decimals` places, ties to even. `decimals` may be negative."""
    places = check.integer("round", decimals)

    def formula(x: Value) -> Value:
        if places < 0:
            wide, unit = x if x.type.is_float else x.to(Type.F64), float(f"1e{-places}")
            return ((wide / unit).map("rint") * unit).to(x.type)
        if not x.type.is_float:
            return x
        scale = float(f"1e{places}")
        return (x * scale).map("rint") / scale if places else x.map("rint")

    return arithmetic("round", formula, input)


@operation
def rsqrt(input: Tensor, precision_type: PrecisionType = PrecisionType.INTRINSIC) -> Tensor:
    """One over the square root of each element."""
    return floating("rsqrt", lambda x: 1 / x.map("sqrt"), input)


@operation
def reciprocal(a: Tensor, precision_type: PrecisionType = PrecisionType.HIGH_PRECISION) -> Tensor:
    """One over each element."""
    return floating("reciprocal", lambda x: 1 / x, a)


@operation
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))` for each element."""
    return floating("sigmoid", lambda x: 1 / (1 + (-x).map("exp")), input)


@operation
def sqrt(input: Tensor, precision_type: PrecisionType = PrecisionType.INTRINSIC) -> Tensor:
    """The square root of each element, correctly rounded."""
    return floating("sqrt", "sqrt", input)


@operation
def cbrt(self: Tensor) -> Tensor:
    """The real cube root of each element."""
    return floating("cbrt", "cbrt", self)


@operation
def exp(input: Tensor, precision_type: PrecisionType = PrecisionType.INTRINSIC) -> Tensor:
    """`e ** x` for each element."""
    return floating("exp", "exp", input)


@operation
def exp2(input: Tensor) -> Tensor:
    """`2 ** x` for each element. Integers give FP32."""
    return floating("exp2", "exp2", input)


@operation
def expm1(input: Tensor) -> Tensor:
    """`e ** x - 1` for each element, accurate near 0. Integers give FP32."""
    return floating("expm1", "expm1", input)


@operation
def log(input: Tensor, precision_type: PrecisionType = PrecisionType.INTRINSIC) -> Tensor:
    """The natural logarithm of each element."""
    return floating("log", "log", input)


@operation
def log2(input: Tensor, precision_type: PrecisionType = PrecisionType.INTRINSIC) -> Tensor:
    """The logarithm to base 2 of each element."""
    return floating("log2", "log2", input)


@operation
def log10(input: Tensor, precision_type: PrecisionType = PrecisionType.INTRINSIC) -> Tensor:
    """The logarithm to base 10 of each element."""
    return floating("log10", "log10", input)


@operation
def log1p(input: Tensor) -> Tensor:
    """`log(1 + x)` for each element, accurate near 0."""
    return floating("log1p", "log1p", input)


@operation
def sin(self: Tensor) -> Tensor:
    """The sine of each element."""
    return floating("sin", "sin", self)


@operation
def cos(self: Tensor) -> Tensor:
    """The cosine of each element."""
    return floating("cos", "cos", self)


@operation
def tan(x: Tensor) -> Tensor:
    """The tangent of each element."""
    return floating("tan", "tan", x)


@operation
def asin(self: Tensor) -> Tensor:
    """The inverse sine of each element."""
    return floating("asin", "asin", self)


@operation
def acos(self: Tensor) -> Tensor:
    """The inverse cosine of each element."""
    return floating("acos", "acos", self)


@operation
def atan(self: Tensor) -> Tensor:
    """The inverse tangent of each element."""
    return floating("atan", "atan", self)


@operation
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine of each element."""
    return floating("sinh", "sinh", input)


@operation
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine of each element."""
    return floating("cosh", "cosh", input)


@operation
def tanh(a: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return floating("tanh", "tanh", a)


@operation
def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine of each element."""
    return floating("asinh", "asinh", input)


@operation
def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine of each element."""
    return floating("acosh", "acosh", input)


@operation
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent of each element."""
    return floating("atanh", "atanh", input)


@operation
def erf(self: Tensor) -> Tensor:
    """The error function of each element."""
    return floating("erf", "erf", self)


@operation
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)` for each element, accurate for large `x`."""
    return floating("erfc", "erfc", input)


@operation
def digamma(input: Tensor) -> Tensor:
    """The derivative of `log(gamma(x))` for each element.

    It is NaN at the negative integers, -inf at 0.0 and inf at -0.0.
    """
    return floating("digamma", gamma.digamma, input)
