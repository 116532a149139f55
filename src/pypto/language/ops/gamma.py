"""The digamma function. Its polynomials for F32 are minimax fits."""

import functools
import math
from collections.abc import Sequence

from pypto.ir.types import Type
from pypto.language.ops.value import Value

_ROOT = 1.4616321449683623  # the only positive one
_ROOT_HEAD = Type.F32.fit(_ROOT)

# (digamma(y) - log((y + 1) / (root + 1))) * y / (y - root) in 1 / (y + 1), for all positive y
_REST = (
    *(0.00020901686, -0.00042326737, -0.0010916546, 0.004669631),
    *(-0.0021079395, -0.0345868, -0.18332691, 0.9008246),
)
# pi * cot(pi * r) * r / (1 - 4 * r**2) in r**2, up to r = 1 / 2
_COTANGENT = 1.7454824, 0.2321324, 0.7459954, 0.6618631, 0.6761599, 0.7101282, 1
# The Bernoulli numbers B(2 k) / (2 k)
_ASYMPTOTIC = 1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12


def digamma(x: Value) -> Value:
    """A negative `x` is reflected: `digamma(x) = digamma(1 - x) - pi * cot(pi * x)`."""
    is_negative, r = x < 0, x - x.map("rint")
    y, square = is_negative.select(1 - x, x), r * r
    if x.type is Type.F64:
        direct, cotangent = _by_series(y), math.pi / (r * math.pi).map("tan")
    else:
        direct, cotangent = _of_positive(y), (1 - 4 * square) * _polynomial(square, _COTANGENT) / r
    return is_negative.select(r.eq(0).select(math.nan, direct - cotangent), direct)


def _of_positive(y: Value) -> Value:
    """Both terms have the sign of the distance from the root, so nothing cancels near it."""
    distance = y - _ROOT_HEAD - (_ROOT - _ROOT_HEAD)
    rest = distance * _polynomial(1 / (y + 1), _REST) / y
    return y.eq(math.inf).select(y, (distance * (1 / (_ROOT + 1))).map("log1p") + rest)


def _by_series(y: Value) -> Value:
    """The asymptotic series at `y + 10`, and the ten steps back from there."""
    far = y + 10
    square = 1 / (far * far)
    total = far.map("log") - 0.5 / far - square * _polynomial(square, _ASYMPTOTIC)
    return functools.reduce(
        lambda total, k: total - 1 / (y + k if k else y), range(9, -1, -1), total
    )


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule, from the highest power down."""
    first, second, *others = coefficients
    return functools.reduce(lambda total, c: total * x + c, others, x * first + second)
