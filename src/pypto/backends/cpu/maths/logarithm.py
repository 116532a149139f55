"""Logarithms: `log(x) = n * log(2) + log(m)`, for the whole n that leaves m nearest to 1."""

import math

import numpy as np

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.floats import FRACTION_BITS, bits, in_f64, polynomial
from pypto.ir.types import Type

_LN2 = math.log(2)

# (log(1 + f) - f) / f**2
_TAIL = (
    *(0.087394305, -0.1430936, 0.14916925, -0.16570109),
    *(0.19962151, -0.25001782, 0.33333948, -0.4999999),
)


def split(x: Value) -> tuple[Value, Value]:
    """n and `m - 1`, of a positive normal number."""
    shift, whole = FRACTION_BITS[x.dtype], bits(x)
    least = int(np.array(math.sqrt(0.5), x.dtype.numpy).view(whole.dtype.numpy))
    n = whole - least >> shift
    return n.to(Type.I32).to(x.dtype), (whole - (n << shift)).bitcast(x.dtype) - 1


def split_any(x: Value) -> tuple[Value, Value]:
    """`split` of a number that may be subnormal."""
    subnormal, shift = x < float(np.finfo(x.dtype.numpy).tiny), FRACTION_BITS[x.dtype]
    n, f = split(select(subnormal, x * 2.0**shift, x))
    return n - select(subnormal, x.like(shift), 0), f


def with_edges(x: Value, result: Value) -> Value:
    """Puts in the logarithms of what is not positive and finite."""
    edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, edge)


def log(x: Value) -> Value:
    n, f = split_any(x)
    return with_edges(x, fma(n, _LN2, fma(f * f, polynomial(f, *_TAIL), f)))


def log2(x: Value) -> Value:
    n, f = split_any(x)
    # 1 / log(2) is taken as 1 plus the rest, so that the largest term is exact.
    rest = f * polynomial(f, *(c / _LN2 for c in _TAIL), 1 / _LN2 - 1)
    return with_edges(x, n + (f + rest))


def log1p(x: Value) -> Value:
    total = x + 1
    n, f = split(total)
    lost = (x - (total - 1)) / total
    result = fma(n, _LN2, f + fma(f * f, polynomial(f, *_TAIL), lost))
    return select(total.eq(1), x, with_edges(total, result))


@in_f64
def log10(x: Value) -> Value:
    return wide_log(x) * (1 / math.log(10))


def wide_log(x: Value) -> Value:
    """Of an F64 that is not subnormal, to 39 bits: `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    n, f = split(x)
    s = f / (f + 2)
    taylor = (2 / k for k in range(13, 0, -2))
    return with_edges(x, fma(n, _LN2, s * polynomial(s * s, *taylor)))
