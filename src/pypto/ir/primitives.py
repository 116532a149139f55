"""The element-wise functions that back ends implement. The NumPy body of each is its meaning."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pypto.ir.types import Array, Type

INTEGERS = frozenset(t for t in Type if t.is_integer)
FLOATS = frozenset({Type.F32, Type.F64})
NUMBERS = INTEGERS | FLOATS
SIGNED = frozenset(t for t in NUMBERS if t.kind != "u")
BITS = INTEGERS | {Type.BOOL}


@dataclass(frozen=True)
class Primitive:
    """Its operands have one of `types`, all the same, and so has the result unless it `compares`.

    `cost` is roughly the number of vector instructions, and guides fusion and threading.
    """

    arity: int
    types: frozenset[Type]
    evaluate: Callable[..., Array]
    cost: int = 1
    compares: bool = False
    is_library: bool = False  # Back ends may be off by a few units in the last place.


def _shift_left(a: Array, count: Array) -> Array:
    """Counts outside `[0, bits)` shift everything out, as in torch."""
    fits = (count >= 0) & (count < 8 * a.itemsize)
    return np.where(fits, a << np.where(fits, count, 0), 0).astype(a.dtype)


def _shift_right(a: Array, count: Array) -> Array:
    fits = (count >= 0) & (count < 8 * a.itemsize)
    return np.where(fits, a >> np.where(fits, count, 0), np.where(a < 0, -1, 0).astype(a.dtype))


def _library(function: Callable[..., Array], arity: int = 1, cost: int = 70) -> Primitive:
    """Its meaning is the double-precision result, rounded to the operands' type."""

    def evaluate(*operands: Array) -> Array:
        return function(*(x.astype(np.float64) for x in operands)).astype(operands[0].dtype)

    return Primitive(arity, FLOATS, evaluate, cost, is_library=True)


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(2, NUMBERS, np.add),
    "sub": Primitive(2, NUMBERS, np.subtract),
    "mul": Primitive(2, NUMBERS, np.multiply),
    "div": Primitive(2, FLOATS, np.divide, cost=8),
    "neg": Primitive(1, NUMBERS, np.negative),
    "abs": Primitive(1, NUMBERS, np.abs),
    # NaN propagates; which of two zeros wins is left open.
    "min": Primitive(2, NUMBERS, np.minimum),
    "max": Primitive(2, NUMBERS, np.maximum),
    "floor": Primitive(1, FLOATS, np.floor),
    "ceil": Primitive(1, FLOATS, np.ceil),
    "trunc": Primitive(1, FLOATS, np.trunc),
    "rint": Primitive(1, FLOATS, np.rint),
    "sqrt": Primitive(1, FLOATS, np.sqrt, cost=10),
    # Both round toward -inf, and give 0 for a divisor of 0.
    "floor_div": Primitive(2, INTEGERS, np.floor_divide, cost=40),
    "floor_mod": Primitive(2, INTEGERS, np.remainder, cost=40),
    "gcd": Primitive(2, INTEGERS, np.gcd, cost=200),
    "and": Primitive(2, BITS, np.bitwise_and),
    "or": Primitive(2, BITS, np.bitwise_or),
    "xor": Primitive(2, BITS, np.bitwise_xor),
    "shl": Primitive(2, INTEGERS, _shift_left),
    "shr": Primitive(2, INTEGERS, _shift_right),
    "eq": Primitive(2, NUMBERS | BITS, np.equal, compares=True),
    "ne": Primitive(2, NUMBERS | BITS, np.not_equal, compares=True),
    "lt": Primitive(2, NUMBERS, np.less, compares=True),
    "le": Primitive(2, NUMBERS, np.less_equal, compares=True),
    # `-b < a < b`. It also says that this is usual, so a `select` by it may branch round the rest.
    "inside": Primitive(2, SIGNED, lambda a, b: (-b < a) & (a < b), cost=2, compares=True),
    "exp": _library(np.exp, cost=15),
    "exp2": _library(np.exp2, cost=15),
    "expm1": _library(np.expm1),
    "log": _library(np.log, cost=25),
    "log2": _library(np.log2),
    "log10": _library(np.log10),
    "log1p": _library(np.log1p),
    "cbrt": _library(np.cbrt),
    "sin": _library(np.sin),
    "cos": _library(np.cos),
    "tan": _library(np.tan),
    "asin": _library(np.arcsin),
    "acos": _library(np.arccos),
    "atan": _library(np.arctan),
    "sinh": _library(np.sinh),
    "cosh": _library(np.cosh),
    "tanh": _library(np.tanh, cost=25),
    "asinh": _library(np.arcsinh),
    "acosh": _library(np.arccosh),
    "atanh": _library(np.arctanh),
    "erf": _library(np.vectorize(math.erf, otypes=[np.float64]), cost=30),
    "erfc": _library(np.vectorize(math.erfc, otypes=[np.float64])),
    "pow": _library(np.power, 2, cost=170),
    "atan2": _library(np.arctan2, 2),
    "hypot": _library(np.hypot, 2),
    "fmod": _library(np.fmod, 2, cost=40),
}

# Three more change or mix types: `select(BOOL, a, b)`, `convert` and `bitcast` (equal sizes).


def cost(op: str) -> int:
    return PRIMITIVES[op].cost if op in PRIMITIVES else 1


def converts(source: Type, target: Type) -> bool:
    """Whether `convert` takes this pair: a 16-bit float goes only to and from F32."""
    return (
        source is target or not (source.is_half or target.is_half) or Type.F32 in (source, target)
    )


def convert(x: Array, target: Type) -> Array:
    """To a float, rounds to nearest even. Between integers, keeps the low bits.

    From a float to an integer it truncates and saturates, and NaN gives 0.
    """
    if not (target.is_integer and x.dtype.kind == "f"):
        return x.astype(target.numpy)
    low, high = (target.numpy.type(limit) for limit in target.limits)
    wide = x.astype(np.float64)
    inside = np.where((wide > float(low)) & (wide < float(high)), wide, 0).astype(target.numpy)
    return np.where(wide <= float(low), low, np.where(wide >= float(high), high, inside))


def evaluate(op: str, dtype: Type, *operands: Array) -> Array:
    """`op` on arrays, giving elements of `dtype`."""
    with np.errstate(all="ignore"):
        if op == "select":
            return np.where(*operands)
        if op == "convert":
            return convert(operands[0], dtype)
        if op == "bitcast":
            return operands[0].view(dtype.numpy)
        return PRIMITIVES[op].evaluate(*operands)


def identity(op: str, dtype: Type, *, empty: bool = False) -> float:
    """Where a reduction starts. The extreme of no elements is finite, so that `a - b` is no NaN."""
    if op in ("add", "mul"):
        return int(op == "mul")
    low, high = (-math.inf, math.inf) if dtype.is_float and not empty else dtype.limits
    return low if op == "max" else high
