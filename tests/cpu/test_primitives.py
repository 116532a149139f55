"""The exact primitives and the conversions give the bits that NumPy gives."""

import itertools
import math

import numpy as np
import pytest
from cpu.lanewise import Lanewise, assert_same, variants

from pypto.ir import primitives
from pypto.ir.primitives import PRIMITIVES
from pypto.ir.types import Type

EXACT = [
    (op, dtype)
    for op, primitive in PRIMITIVES.items()
    for dtype in Type
    if dtype in primitive.types and not primitive.is_library
]
PAIRS = list(itertools.product(Type, Type))


def edges(dtype):
    """Values around everything that saturates, wraps, ties or shifts out."""
    if dtype is Type.BOOL:
        return np.array([False, True])
    powers = [2**k for k in (0, 1, 3, 4, 5, 6, 7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64)]
    if dtype.is_integer:
        near = {sign * power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)}
        return np.array(sorted({dtype.fit(n) for n in near}), dtype.numpy)
    with np.errstate(over="ignore"):
        sizes = np.array([0, 0.5, 1.5, 2.5, 65520, math.inf, math.nan, *map(float, powers)])
        patterns = sizes.astype(dtype.numpy).view(f"i{dtype.size}")
    sizes = np.concatenate([patterns - 1, patterns, patterns + 1]).view(dtype.numpy)
    return np.concatenate([sizes, -sizes])


def noise(rng, dtype, count=4000):
    """Random bits, and numbers of every moderate size."""
    if dtype is Type.BOOL:
        return rng.random(2 * count) < 0.5
    moderate = rng.standard_normal(count) * np.exp2(rng.integers(0, 8 * dtype.size - 4, count))
    moderate = moderate.astype(np.int64) if dtype.is_integer else moderate
    patterns = np.frombuffer(rng.bytes(count * dtype.size), dtype.numpy)
    return np.concatenate([patterns, moderate.astype(dtype.numpy)])


def operands_of(*types):
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*map(edges, types))
    return [np.concatenate([grid.ravel(), noise(rng, t)]) for grid, t in zip(grids, types)]


def check(op, types, result, operands, exhaustive):
    expected = primitives.evaluate(op, result, *operands)
    arrays = [x for x, t in zip(operands, types) if isinstance(t, Type)]
    for variant in variants((op, types, result), exhaustive):
        got = Lanewise(op, types, result, *variant)(*arrays)
        assert_same(got, expected, operands, zero_sign=op not in ("min", "max"))


def result_of(op, dtype):
    return Type.BOOL if PRIMITIVES[op].compares else dtype


@pytest.mark.parametrize(("op", "dtype"), EXACT, ids=str)
def test_primitive(op, dtype, exhaustive):
    types = [dtype] * PRIMITIVES[op].arity
    check(op, types, result_of(op, dtype), operands_of(*types), exhaustive)


@pytest.mark.parametrize("op", dict.fromkeys(op for op, _ in EXACT if PRIMITIVES[op].arity == 2))
def test_a_constant_operand_folds_to_the_same_result(op, exhaustive):
    rng = np.random.default_rng(list(op.encode()))
    cases = [
        (dtype, dtype.fit(number), side)
        for dtype in Type
        if dtype in PRIMITIVES[op].types
        for number in (0, 1, -1, 7, math.nan if dtype.is_float else dtype.limits[0])
        for side in (1, -1)
    ]
    for k in rng.permutation(len(cases))[: None if exhaustive else 4]:
        dtype, number, side = cases[k]
        [x] = operands_of(dtype)
        types, operands = [dtype, (dtype, number)], [x, np.full_like(x, number)]
        check(op, types[::side], result_of(op, dtype), operands[::side], exhaustive=False)


@pytest.mark.parametrize("dtype", Type, ids=str)
def test_select(dtype, exhaustive):
    types = [Type.BOOL, dtype, dtype]
    check("select", types, dtype, operands_of(*types), exhaustive)


@pytest.mark.parametrize(
    ("source", "result"), [p for p in PAIRS if primitives.converts(*p)], ids=str
)
def test_convert(source, result, exhaustive):
    every = [np.arange(2**16, dtype=np.uint16).view(source.numpy)] if source.size == 2 else None
    check("convert", [source], result, every or operands_of(source), exhaustive)


@pytest.mark.parametrize("half", [Type.F16, Type.BF16], ids=str)
def test_narrowing_rounds_to_even_at_every_16_bit_float(half, exhaustive):
    with np.errstate(invalid="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(half.numpy).astype(np.float32)
        ties = exact[:-1] + (exact[1:] - exact[:-1]) / 2
    # Setting the first dropped bit also reaches the tie between the largest float and infinity.
    above = exact.view(np.int32) | 1 << (12 if half is Type.F16 else 15)
    centres = np.concatenate([exact.view(np.int32), ties.view(np.int32), above])
    x = np.concatenate([centres - 1, centres, centres + 1]).view(np.float32)
    check("convert", [Type.F32], half, [x], exhaustive)


@pytest.mark.parametrize(
    ("source", "result"),
    [(a, b) for a, b in PAIRS if a.size == b.size and a is not b and Type.BOOL not in (a, b)],
    ids=str,
)
def test_bitcast(source, result, exhaustive):
    check("bitcast", [source], result, operands_of(source), exhaustive)
