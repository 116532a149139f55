import math
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from ops import formats
from ops.harness import assert_same, data, dt, run

import pypto
from pypto import CastMode, SaturationMode

MODES = ["RINT", "ROUND", "FLOOR", "CEIL", "TRUNC"]
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]


def cast(values, source, target, mode="NONE", saturate=False):
    settings = CastMode[f"CAST_{mode}"], SaturationMode["ON" if saturate else "OFF"]
    return run(lambda x: pypto.cast(x, dt(target), *settings), data(values, source))


def every(dtype):
    """All the values of a dtype of up to 16 bits."""
    if dtype in formats.TABLES:
        return torch.from_numpy(formats.TABLES[dtype])
    patterns = torch.arange(256 ** formats.TORCH[dtype].itemsize)
    return formats.from_bytes(
        formats.to_bytes(patterns, f"UINT{dtype[-2:].strip('T')}"), dtype, [-1]
    )


def finite(dtype):
    values = every(dtype)
    return values[values.isfinite()].unique()


def near_ties(grid):
    """The grid, the midpoints, and the FP32 numbers next to those."""
    centres = torch.cat([grid, (grid[1:] + grid[:-1]) / 2]).float()
    values = torch.cat([centres, *(centres.nextafter(centres * k) for k in (0, 2))]).double()
    values = values[values.abs() <= grid.max()]
    return values[: len(values) // 2 * 2]


def on_grid(values, grid, mode):
    """Rounds to a sorted grid of symmetric values, whose codes count up from zero."""
    positive, size = grid[grid >= 0], values.abs()
    below = torch.searchsorted(positive, size, right=True) - 1
    low, high = positive[below], positive[(below + 1).clamp(max=len(positive) - 1)]
    up = {
        "RINT": (size - low > high - size) | ((size - low == high - size) & (below % 2 == 1)),
        "ROUND": size - low >= high - size,
        "FLOOR": values < 0,
        "CEIL": values > 0,
        "TRUNC": False,
        "ODD": below % 2 == 0,
    }[mode]
    return high.where((size > low) & up, low).copysign(values)


@pytest.mark.parametrize(
    "source", [*formats.TABLES, "FP16", "BF16", "INT8", "UINT8", "INT16", "UINT16"]
)
def test_every_small_value_widens_exactly(backend, source):
    values = every(source)
    if source in formats.TABLES:
        assert_same(cast(values, source, "BF16"), values)
    result = cast(values, source, "FP32")
    assert_same(result, values)
    assert torch.equal(result.signbit()[values == 0], values.signbit()[values == 0])


@pytest.mark.sampled
@pytest.mark.parametrize("source", ["FP16", "BF16", "INT8", "UINT8", "INT16", "UINT16"])
def test_every_small_value_rounds_as_in_ml_dtypes(backend, exhaustive, source):
    targets = {
        "FP16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "FP8E4M3": ml_dtypes.float8_e4m3fn,
        "FP8E5M2": ml_dtypes.float8_e5m2,
        "FP4_E2M1": ml_dtypes.float4_e2m1fn,
    }
    for target in targets if exhaustive else random.Random(source).sample(list(targets), 2):
        values = every(source).nan_to_num() if target == "FP4_E2M1" else every(source)
        values = formats.held(values, source)
        with np.errstate(all="ignore"):
            expected = values.float().numpy().astype(targets[target]).astype(np.float64)
        assert_same(cast(values, source, target), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("source", ["FP16", "BF16", "FP8E5M2", "HF8", "INT16", "UINT16", "INT4"])
@pytest.mark.parametrize("saturate", [False, True])
def test_every_small_value_converts_to_integers(backend, exhaustive, source, saturate):
    values, targets = every(source), [*INTEGERS, "INT4"]
    for target in targets if exhaustive else random.Random(source).sample(targets, 1):
        bits = int(target.partition("INT")[2])
        low = 0 if target[0] == "U" else -(2 ** (bits - 1))
        reach = 2**31 if bits < 32 or target == "INT32" else 2**63

        def convert(x, low=low, count=2**bits, reach=reach):
            if saturate or not -reach <= x < reach:
                return 0 if math.isnan(x) else int(min(max(x, low), low + count - 1))
            return (int(x) - low) % count + low

        expected = [(convert(x) + 2**63) % 2**64 - 2**63 for x in values.tolist()]
        assert_same(cast(values, source, target, saturate=saturate), expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("NONE", [2, -2, 3, 0, 0, 8388609]),
        ("RINT", [2, -2, 4, 0, 0, 8388609]),
        ("ROUND", [3, -3, 4, 0, -1, 8388609]),
        ("FLOOR", [2, -3, 3, 0, -1, 8388609]),
        ("CEIL", [3, -2, 4, 1, 0, 8388609]),
        ("TRUNC", [2, -2, 3, 0, 0, 8388609]),
        ("ODD", [2, -2, 3, 0, 0, 8388609]),
    ],
)
def test_modes_round_to_whole_numbers(backend, mode, expected):
    values = [2.5, -2.5, 3.5, 0.5 - 2**-25, -0.5, 8388609]
    assert_same(cast(values, "FP32", "INT32", mode), expected)
    unchanged = mode in ("NONE", "RINT", "ODD")
    assert_same(cast(values, "FP32", "FP32", mode), values if unchanged else expected)


@pytest.mark.sampled(cases=24)
@pytest.mark.parametrize("mode", [*MODES, "ODD"])
@pytest.mark.parametrize("target", ["FP16", "BF16", "FP8E4M3", "FP8E5M2", "HF8", "FP4_E1M2"])
def test_modes_choose_between_neighbouring_floats(backend, mode, target):
    grid = finite(target)
    values, applied = near_ties(grid), "RINT" if mode == "ODD" and target != "FP16" else mode
    applied = {"HF8": "ROUND", "FP4_E1M2": "RINT"}.get(target, applied)
    assert_same(cast(values, "FP32", target, mode), on_grid(values, grid, applied))


def test_powers_of_two_round_as_in_torch(backend):
    values = torch.cat([near_ties(finite("FP8E8M0")), torch.tensor([0, -3, math.inf, math.nan])])
    expected = values.float().to(torch.float8_e8m0fnu).double()
    assert_same(cast(values, "FP32", "FP8E8M0"), expected)


def exactly(value, digits, mode):
    """Rounds a number of any size to so many binary digits."""
    unit = Fraction(2) ** (int(abs(value)).bit_length() - digits)
    steps = Fraction(value) / unit
    away = math.floor(abs(steps) + Fraction(1, 2)) * (1 if value > 0 else -1)
    whole = {"RINT": round, "FLOOR": math.floor, "CEIL": math.ceil, "TRUNC": math.trunc}
    return float(unit * (away if mode == "ROUND" else whole[mode](steps)))


@pytest.mark.sampled(cases=24)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("source", "top", "target", "digits"),
    [
        ("INT32", 30, "FP32", 24),
        ("INT32", 30, "BF16", 8),
        ("INT64", 62, "FP32", 24),
        ("INT64", 62, "BF16", 8),
        ("DOUBLE", 50, "FP32", 24),
        ("DOUBLE", 50, "BF16", 8),
        ("DOUBLE", 14, "FP16", 11),
    ],
)
def test_wide_sources_round_once(backend, mode, source, top, target, digits):
    tiny = 2.0 ** (top - 50) if source == "DOUBLE" else 1
    values = [
        sign * (2**top + halves * 2 ** (top - digits) + nudge * tiny)
        for sign in (1, -1)
        for halves in range(4)
        for nudge in (-1, 0, 1)
    ]
    expected = [exactly(value, digits, mode) for value in values]
    assert_same(cast(values, source, target, mode), expected)


@pytest.mark.parametrize("cpu", ["native", "avx2"])
def test_a_rare_large_number_among_small_ones_converts_like_them(backend, monkeypatch, cpu):
    monkeypatch.setenv("PYPTO_CPU", cpu)
    rare = {2.0**31: 127, -(2.0**31): 0, -(2.0**31) - 256: -128, 2.0**31 - 128: -128, math.nan: 0}
    values = [float(x) for x in range(-600, 600)]
    expected = [(int(x) + 128) % 256 - 128 for x in values]
    for place, (value, result) in zip(range(0, 1200, 201), rare.items()):
        values[place], expected[place] = value, result
    assert_same(cast(values, "FP32", "INT8"), expected)
    whole = [0 if math.isnan(x) else int(x) for x in values]
    assert_same(cast(values, "FP32", "INT64"), whole)
    assert_same(cast(values, "FP32", "INT32"), [min(max(x, -(2**31)), 2**31 - 1) for x in whole])
    halves = torch.tensor(values) / 2
    for target, bounds in ("INT8", (-128, 127)), ("UINT8", (0, 255)):
        for mode, rounded in ("RINT", halves.round()), ("TRUNC", halves.trunc()):
            result = cast(halves, "FP32", target, mode, saturate=True)
            assert_same(result, rounded.nan_to_num().clamp(*bounds))

    ties = [
        (k << shift) + nudge
        for shift in range(1, 22)
        for k in (256, 257, 259, 511)
        for nudge in (-1, 0, 1)
    ]
    values = [*ties, *(-x for x in ties), -(2**31), 2**31 - 1, *range(-600, 600)]
    for source in "INT32", "INT64":
        assert_same(cast(values, source, "BF16"), [exactly(x, 8, "RINT") for x in values])
    assert_same(cast(every("INT8"), "INT8", "BF16"), every("INT8").double())


@pytest.mark.parametrize("source", ["FP8E4M3", "FP8E5M2", "HF8"])
def test_a_matmul_decodes_every_code_exactly(backend, source):
    values = every(source).reshape(1, -1)
    one = data([[1.0]], source)
    result = run(lambda a, b: pypto.matmul(a, b, pypto.DT_FP32), one, data(values, source))
    assert_same(result, values)


@pytest.mark.parametrize(
    ("target", "overflow", "largest"),
    [
        ("FP16", math.inf, 65504),
        ("FP8E4M3", math.nan, 448),
        ("FP8E5M2", math.inf, 57344),
        ("HF8", math.inf, 32768),
        ("FP4_E2M1", 6, 6),
    ],
)
def test_floats_overflow_or_saturate(backend, target, overflow, largest):
    values, nan = [1e9, -1e9, math.inf, math.nan], 6 if target == "FP4_E2M1" else math.nan
    assert_same(cast(values, "FP32", target), [overflow, -overflow, overflow, nan])
    assert_same(cast(values, "FP32", target, saturate=True), [largest, -largest, largest, nan])


def test_hifloat8_overflows_from_its_last_tie_on(backend):
    assert_same(cast([40959.99, 40960], "FP32", "HF8"), [32768, math.inf])


def test_saturation_leaves_infinity_alone_when_widening(backend):
    assert_same(cast([math.inf], "FP16", "FP32", saturate=True), [math.inf])


def test_the_quantising_chain_rounds_and_clamps(backend):
    def chain(x):
        whole = pypto.cast(x, pypto.DT_INT32, CastMode.CAST_RINT)
        half = pypto.cast(whole, pypto.DT_FP16, CastMode.CAST_ROUND)
        return pypto.cast(half, pypto.DT_INT8, CastMode.CAST_TRUNC, SaturationMode.ON)

    values = torch.cat([torch.arange(-600, 600) / 4, torch.tensor([1e5, -1e5, 1e20])])
    assert_same(run(chain, data(values)), values.round().clamp(-128, 127))
