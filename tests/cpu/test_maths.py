"""The library functions stay near the rounded double-precision result."""

import math
import re

import numpy as np
import pytest
from cpu.lanewise import Lanewise, assert_same, variants

from pypto.backends.cpu import llvm, maths
from pypto.ir import primitives
from pypto.ir.primitives import PRIMITIVES
from pypto.ir.types import Type

F32 = Type.F32
LIBRARY = [op for op, primitive in PRIMITIVES.items() if primitive.is_library]
PERIODIC = "sin", "cos", "tan"
ULPS = {"fmod": 0, "expm1": 2, "log2": 2, "tanh": 3, "erf": 2}  # the others: 1


def floats(*parts):
    with np.errstate(all="ignore"):
        return np.concatenate([np.asarray(part, np.float32) for part in parts])


def signed(*sizes):
    return floats(sizes, np.negative(sizes))


def edges():
    """Where a function overflows, underflows, or changes its formula, and the floats beside."""
    tiny = 0, 2.0**-149, 2.0**-126, 2.0**-24, 2.0**-13
    limits = 4, 10.05, 20, 80, 87.33655, 88.72284, 89.41599, 103.97208, 128, 149, 150, 65504
    huge = 2.0**23, 2.0**24, 2.0**64, 2.0**127, math.inf
    patterns = signed(*tiny, 0.5, math.sqrt(0.5), 1, 2, 3, *limits, *huge).view(np.int32)
    return np.concatenate([patterns - 1, patterns, patterns + 1]).view(np.float32)


def noise(rng, count):
    moderate = rng.standard_normal(count) * np.exp2(rng.integers(-6, 8, count))
    near_one = 1 + rng.standard_normal(count) * np.exp2(rng.integers(-24, 0, count))
    patterns = np.frombuffer(rng.bytes(4 * count), np.float32)
    return rng.permutation(floats(patterns, moderate, np.rint(moderate), near_one))


def check(op, operands, exhaustive, ulps=None):
    """Zeros, infinities and NaN must match in kind and in sign, whatever `ulps` allows."""
    expected = primitives.evaluate(op, F32, *operands)
    for variant in variants(op, exhaustive):
        got = Lanewise(op, [F32] * len(operands), F32, *variant)(*operands)
        assert_same(got, expected, operands, ulps=ULPS.get(op, 1) if ulps is None else ulps)


@pytest.mark.parametrize("op", LIBRARY)
def test_error_is_within_its_bound(op, exhaustive):
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*[edges()] * PRIMITIVES[op].arity)
    operands = [floats(grid.ravel(), noise(rng, 200000 if exhaustive else 10000)) for grid in grids]
    check(op, operands, exhaustive)


@pytest.mark.parametrize("op", LIBRARY)
def test_special_operands_give_exact_results(op, exhaustive):
    grids = np.meshgrid(*[signed(0, math.inf, math.nan)] * PRIMITIVES[op].arity)
    check(op, [grid.ravel() for grid in grids], exhaustive, ulps=0)


@pytest.mark.parametrize("op", PERIODIC)
def test_angles_near_quarter_turns_keep_their_relative_accuracy(op, exhaustive):
    check(op, [floats(np.arange(-42000, 42000) * (math.pi / 2))], exhaustive)


@pytest.mark.parametrize("op", PERIODIC)
def test_huge_angles_are_as_accurate(op, exhaustive):
    # No float is nearer to a multiple of a quarter turn than the last of these.
    x = floats(np.exp2(np.linspace(16, 127.99, 50000)), [16367173 * 2.0**72])
    check(op, [floats(x, -x)], exhaustive)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("exp2", [np.arange(-160, 140)]),
        ("log2", [np.exp2(np.arange(-149, 128))]),
        ("log10", [10.0 ** np.arange(11)]),
        ("cbrt", [np.arange(-255, 256) ** 3]),
        ("pow", np.meshgrid(np.arange(-15, 16), np.arange(7))),
        ("pow", [np.full(300, 2), np.arange(-149, 151)]),
        ("exp", [[-1e30, -1e4, -104, 0, 89, 1e30]]),
        ("tanh", [[-1e30, -10, 10, 1e30]]),
        ("erf", [[-1e30, -4, 4, 1e30]]),
    ],
)
def test_whole_and_saturated_results_are_exact(op, operands, exhaustive):
    check(op, [floats(np.ravel(x)) for x in operands], exhaustive, ulps=0)


def test_remainders_beside_multiples_of_the_divisor_are_exact(exhaustive):
    rng = np.random.default_rng(0)
    divisors = floats(np.exp2(rng.uniform(-149, 100, 4000)))
    multiples = floats(divisors * np.exp2(rng.uniform(0, 22.9, 4000)).round())
    beside = [np.nextafter(multiples, np.float32(end)) for end in (0, math.inf)]
    check("fmod", [floats(multiples, *beside), floats(*[divisors] * 3)], exhaustive)


@pytest.mark.parametrize("dtype", maths.FUNCTIONS, ids=str)
@pytest.mark.parametrize("op", maths.FUNCTIONS[F32])
def test_the_c_library_is_never_called(op, dtype):
    compiled = Lanewise(op, [dtype] * PRIMITIVES[op].arity, dtype, "baseline", 16 // dtype.size)
    assert not re.search(r"^\s*(call|bl\s)", llvm.assembly(compiled.text, compiled.target), re.M)
