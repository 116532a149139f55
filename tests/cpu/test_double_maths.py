"""The library functions of F64 stay within a few units in the last place of the C library's."""

import math

import numpy as np
import pytest
from cpu.lanewise import Lanewise, assert_same, variants

from pypto.ir import primitives
from pypto.ir.primitives import PRIMITIVES
from pypto.ir.types import Type

F64 = Type.F64
LIBRARY = [op for op, primitive in PRIMITIVES.items() if primitive.is_library]
ULPS = {"fmod": 0, "erfc": 6}  # the others: 4, of which one is the oracle's
EXACT = {
    "exp2": [np.arange(-1080.0, 1030)],
    "log2": [np.exp2(np.arange(-1074.0, 1024))],
    "log10": [10.0 ** np.arange(23)],
    "pow": [np.full(2110, 2.0), np.arange(-1080.0, 1030)],
}


def signed(*sizes):
    return np.concatenate([sizes, np.negative(sizes)])


def edges():
    """Where a function overflows, underflows, or changes its formula, and the floats beside."""
    tiny = 2.0**-1073, 2.0**-1022, 2.0**-500, 2.0**-53
    limits = 20, 27.2, 28, 40, 700, 708.39, 709.782712893, 710.4758600739, 745.13, 1024, 1074
    huge = 2.0**20, 2.0**53, 2.0**60, 2.0**500, 2.0**1023
    patterns = signed(*tiny, 0.5, math.sqrt(0.5), 1, 2, 3, *limits, *huge).view(np.int64)
    beside = np.concatenate([patterns - 1, patterns, patterns + 1]).view(np.float64)
    return np.concatenate([beside, signed(0, math.inf, math.nan)])


def noise(rng, count):
    moderate = rng.standard_normal(count) * np.exp2(rng.integers(-6, 10, count))
    near_one = 1 + rng.standard_normal(count) * np.exp2(rng.integers(-53, 0, count))
    turns = rng.integers(2**22, size=count) * (math.pi / 2)
    patterns = np.frombuffer(rng.bytes(8 * count), np.float64)
    return rng.permutation(np.concatenate([patterns, moderate, np.rint(moderate), near_one, turns]))


@pytest.mark.parametrize("op", LIBRARY)
def test_error_is_within_its_bound_and_special_results_are_exact(op, exhaustive):
    rng, arity = np.random.default_rng(0), PRIMITIVES[op].arity
    count = 50000 if exhaustive else 1000
    sample = [np.append(x, noise(rng, count)) for x in np.meshgrid(*[edges()] * arity)]
    special = [x.ravel() for x in np.meshgrid(*[signed(0, math.inf, math.nan)] * arity)]
    cases = [(sample, ULPS.get(op, 4)), (special, 0), (EXACT.get(op, special), 0)]
    for variant in variants(op, exhaustive):
        function = Lanewise(op, [F64] * arity, F64, *variant)
        for operands, ulps in cases:
            expected = primitives.evaluate(op, F64, *operands)
            assert_same(function(*operands), expected, operands, ulps=ulps)


def test_the_float_nearest_to_a_multiple_of_a_quarter_turn():
    """The value was worked out with 1200 bits. The C library is further off here."""
    x, expected = np.array([6381956970095103 * 2.0**797]), np.array([-4.6871659242546276e-19])
    assert_same(Lanewise("cos", [F64], F64, "native", 2)(x), expected, [x], ulps=1)
