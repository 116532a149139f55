"""Library functions, written once for every vector width, with no calls.

Of those for F32, the ones that models lean on work in F32. The others work in F64, where a plain
formula is accurate enough. Literal coefficients are minimax fits, weighted by their share of the
result's relative error. `doubles` has those for F64. See docs/accuracy.md for the errors.
"""

from collections.abc import Callable

from pypto.backends.cpu.loop import Value
from pypto.backends.cpu.maths import (
    doubles,
    error_function,
    exponential,
    hyperbolic,
    logarithm,
    powers,
    rounding,
    trigonometric,
)
from pypto.ir.types import Type

_ROUNDING: dict[str, Callable[..., Value]] = {
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.trunc,
    "rint": rounding.rint,
    "fmod": rounding.fmod,
}
_SINGLES: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
}
FUNCTIONS = {Type.F32: _ROUNDING | _SINGLES, Type.F64: _ROUNDING | doubles.FUNCTIONS}
