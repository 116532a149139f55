"""Numbers of twice the precision, as the unrounded sum of two. They must be far from overflow."""

from typing import NamedTuple

from pypto.backends.cpu.loop import Value, fma
from pypto.backends.cpu.maths.floats import fuses


class Pair(NamedTuple):
    high: Value
    low: Value

    def plus(self, other: Value) -> "Pair":
        total = exact_sum(self.high, other)
        return Pair(total.high, total.low + self.low)

    def times(self, high: Value | float, low: Value | float = 0) -> "Pair":
        product = exact_product(self.high, self.high.like(high))
        return Pair(product.high, fma(self.high, low, fma(self.low, high, product.low)))

    def rounded(self) -> Value:
        return self.high + self.low


def exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def halves(x: Value) -> Pair:
    """Each has at most 26 bits, so that their products are exact."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return Pair(high, x - high)


def exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    if fuses(a):
        return Pair(product, a.intrinsic("fma", b, -product))
    x, y = halves(a), halves(b)
    rest = x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low
    return Pair(product, rest)
