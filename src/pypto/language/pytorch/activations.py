"""The activations of `torch.nn.functional`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.language import ops
from pypto.language.ops import operands as check
from pypto.language.ops.elementwise import floating
from pypto.language.ops.operands import Scalar
from pypto.language.ops.value import Value
from pypto.language.pytorch import parts
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


def _gated(x: Value, gate: Value) -> Value:
    """`x * sigmoid(gate)`."""
    return x / (1 + (-gate).map("exp"))


def _softplus(x: Value) -> Value:
    return x.max(0) + (-abs(x)).map("exp").map("log1p")


@operation
def silu(input: Tensor) -> Tensor:
    """`x * sigmoid(x)` for each element."""
    return floating("silu", lambda x: _gated(x, x), input)


@operation
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Each element times the normal distribution function of it, or the "tanh" approximation."""

    def formula(x: Value) -> Value:
        if approximate == "tanh":
            return _gated(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * x * (1 + (x * math.sqrt(0.5)).map("erf"))

    if approximate not in ("none", "tanh"):
        raise check.value_error(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}")
    return floating("gelu", formula, input)


@operation
def softplus(input: Tensor, beta: Scalar = 1.0, threshold: Scalar = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`."""

    def formula(x: Value, slope: Value, limit: Value) -> Value:
        return (x * slope > limit).select(x, _softplus(x * slope) / slope)

    return floating("softplus", formula, input, beta, threshold)


@operation
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))` for each element, without overflow on the way."""
    return floating("logsigmoid", lambda x: -_softplus(-x), input)


@operation
def mish(input: Tensor) -> Tensor:
    """`x * tanh(softplus(x))` for each element."""
    return floating("mish", lambda x: x * _softplus(x).map("tanh"), input)


@operation
def leaky_relu(input: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    """Each element, times `negative_slope` where it is negative."""
    return floating("leaky_relu", lambda x, k: (x > 0).select(x, x * k), input, negative_slope)


@operation
def elu(input: Tensor, alpha: Scalar = 1.0) -> Tensor:
    """Each element, or `alpha * (exp(x) - 1)` where it is negative."""
    return floating("elu", lambda x, k: (x > 0).select(x, k * x.map("expm1")), input, alpha)


@operation
def relu6(input: Tensor) -> Tensor:
    """Each element, limited to `[0, 6]`."""
    return ops.clip(check.tensor("relu6", input), 0, 6)


@operation
def hardsigmoid(input: Tensor) -> Tensor:
    """`relu6(x + 3) / 6` for each element."""
    return floating("hardsigmoid", lambda x: (x + 3).clamp(0, 6) / 6, input)


@operation
def hardswish(input: Tensor) -> Tensor:
    """`x * hardsigmoid(x)` for each element."""
    return floating("hardswish", lambda x: x * (x + 3).clamp(0, 6) / 6, input)


@operation
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    half = parts.length("glu", input, dim) // 2
    return floating("glu", _gated, *parts.split(input, [half, half], dim))
