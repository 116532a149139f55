"""Transcendental functions, written once for every vector width."""

import math
from collections.abc import Callable

from pypto.backends.cpu.loop import Value, fma
from pypto.ir.types import Type

# Adding this rounds to a whole number n, and leaves n + 254 in the low bits.
_ROUNDER = 1.5 * 2**23 + 254


def _polynomial(x: Value, *coefficients: float) -> Value:
    """The highest power comes first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _scaled(x: Value, rounded: Value) -> Value:
    """`x * 2**n`, in two steps so that subnormal and infinite results come out right."""
    bits = rounded.bitcast(Type.U32)
    half = bits >> 1
    return x * (half << 23).bitcast(Type.F32) * (bits - half << 23).bitcast(Type.F32)


def exp(x: Value) -> Value:
    x = x.like(89).min(x.like(-150).max(x))
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))
    return _scaled(
        _polynomial(r, 1.3814613e-3, 8.36871e-3, 4.1668389e-2, 0.16666521, 0.49999994, 1, 1),
        rounded,
    )


FUNCTIONS: dict[str, Callable[..., Value]] = {"exp": exp}
