"""Logarithms: `log(x) = n * log(2) + 2 * atanh(s)`, where `x = 2**n * (1 + s) / (1 - s)`."""

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.doubles.exponential import LN2_HEAD, LN2_REST
from pypto.backends.cpu.maths.doubles.pairs import Pair, exact_sum
from pypto.backends.cpu.maths.floats import polynomial
from pypto.backends.cpu.maths.logarithm import split, split_any, with_edges

_THIRDS = 2 / 3, 2.0**-53 / 3  # 2 / 3, as a pair
_LOG2_E = 1.4426950408889634, 2.0355273740931033e-17
_LOG10_E = 0.4342944819032518, 1.098319650216765e-17


def _log(n: Value, f: Value, extra: Value | float = 0) -> Value:
    """`log(2**n * (1 + f)) + extra`. The largest terms are exact."""
    s, half_square = f / (f + 2), 0.5 * f * f
    tail = s * s * polynomial(s * s, *(2 / k for k in range(21, 1, -2)))
    small = fma(s, half_square + tail, fma(n, LN2_REST, extra))
    return fma(n, LN2_HEAD, f - (half_square - small))


def log(x: Value) -> Value:
    return with_edges(x, _log(*split_any(x)))


def log1p(x: Value) -> Value:
    total = x + 1
    lost = (x - (total - 1)) / total
    return select(total.eq(1), x, with_edges(total, _log(*split(total), lost)))


def precise_log(x: Value) -> Pair:
    """Of a positive, finite number, to 63 bits."""
    n, f = split_any(x)
    divisor = exact_sum(f, f.like(2))
    quotient = f / divisor.high
    back = divisor.times(quotient)
    s = Pair(quotient, (f - back.high - back.low) / divisor.high)
    square = s.times(*s)
    tail = square.high * polynomial(square.high, *(2 / k for k in range(25, 3, -2)))
    factor = exact_sum(tail, tail.like(_THIRDS[0]))
    cubic = square.times(*s).times(factor.high, factor.low + _THIRDS[1])
    total = exact_sum(n * LN2_HEAD, 2 * s.high).plus(cubic.high)
    return exact_sum(total.high, total.low + fma(n, LN2_REST, fma(s.low, 2, cubic.low)))


def log2(x: Value) -> Value:
    return with_edges(x, precise_log(x).times(*_LOG2_E).rounded())


def log10(x: Value) -> Value:
    return with_edges(x, precise_log(x).times(*_LOG10_E).rounded())
