"""The comparisons of `torch_npu.testing` pass and fail where they should."""

import math

import numpy as np
import pytest
import torch

import torch_npu
from torch_npu.testing import common_utils, testcase

ONES = torch.ones(20_000)


def off(count, by=1.0):
    return ONES + by * (torch.arange(len(ONES)) < count)


def passes(method, *args, **kwargs):
    try:
        getattr(testcase.TestCase(), method)(*args, **kwargs)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    "x, y, expected",
    [
        (ONES, off(2).npu(), True),  # the fraction `prec` may be off
        (ONES, off(3), False),
        (ONES * 1e6, ONES * 1e6 + 1, True),
        (ONES * 1e-6, ONES * 2e-6, True),
        (ONES.half(), off(20).half(), True),
        (ONES.bfloat16(), off(1).bfloat16(), False),
        (ONES, ONES.double(), False),
        (ONES, ONES[None], False),
        (ONES, ONES.where(off(1) == 1, math.nan), False),
        (ONES * math.nan, ONES * math.nan, True),
        (ONES > 0, off(1) < 2, False),
        ([1, 2], torch.tensor([1.0, 2.0]), True),
        ([ONES, ONES], [ONES.numpy(), off(9)], False),
    ],
)
def test_assert_rtol_equal(x, y, expected):
    assert passes("assertRtolEqual", x, y) == expected


@pytest.mark.parametrize(
    "x, y, options, expected",
    [
        (ONES, off(1, 1e-6).npu().double(), {}, True),
        (ONES, off(1, 1e-4), {}, False),
        (ONES, off(1, 1e-4), {"prec": 1e-3}, True),
        (ONES, ONES.double(), {"exact_dtype": True}, False),
        (ONES * math.inf, ONES * math.inf, {}, False),
        (ONES * math.inf, ONES * math.inf, {"allow_inf": True}, True),
        ({"a": [1, 2.0]}, {"a": (1.000001, torch.tensor(2))}, {}, True),
        ([1, 2], [1, 2, 3], {}, False),
        ("ab", "ac", {"prec": "a message"}, False),
    ],
)
def test_assert_equal(x, y, options, expected):
    assert passes("assertEqual", x, y, **options) == expected


def test_common_tensors_are_two_copies():
    on_cpu, on_npu = common_utils.create_common_tensor([np.float16, 29, [4, 8]], 2, 3)
    assert on_npu.dtype == torch.float16 and torch_npu.get_npu_format(on_npu) == 29
    assert torch.equal(on_npu.cpu(), on_cpu) and on_cpu.min() >= 2 and on_cpu.max() <= 3


def test_tests_are_skipped_by_the_chips_family():
    def is_skipped(family):
        return hasattr(common_utils.SupportedDevices([family])(lambda: 0), "__unittest_skip__")

    assert is_skipped("Ascend950") and not is_skipped("Ascend910B")
