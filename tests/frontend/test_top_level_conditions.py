"""A run-time condition outside every loop of a `with pypto.function` block."""

import contextlib
import sys

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DT_INT32, cond, from_torch, loop
from pypto.error import FeError, PyptoError

X = torch.arange(8.0).view(2, 4)


@pytest.fixture
def tensors():
    return pypto.tensor([2], DT_INT32), pypto.tensor([2, 4], DT_FP32), pypto.tensor([2, 4], DT_FP32)


def launch(*flags):
    arguments = torch.tensor(flags, dtype=torch.int32), X.clone(), torch.zeros(2, 4)
    pypto.runtime._device_run_once_data_from_host(*map(from_torch, arguments))
    return arguments[-1]


def test_each_path_is_taken(backend, tensors):
    flags, x, out = tensors
    scale, earlier = 1.0, sys.gettrace()
    with pypto.function("paths", *tensors):
        scale *= 2
        out[:] = out + 1
        if cond(flags[0] > 0):
            y = x * scale
        elif cond(flags[1] > 0):
            y = x + 10
        else:
            y = -x
        for i in loop(2):
            if cond(flags[i] > 0):
                out[i:, :] = out[i : i + 1, :] + y[i : i + 1, :]
        out[:] = out + y
    assert sys.gettrace() is earlier
    for a, b, y in (1, 1, X * 2), (1, 0, X * 2), (0, 1, X + 10), (0, 0, -X):
        assert_close(launch(a, b), 1 + y * (1 + torch.tensor([[a], [b]])))


def test_the_condition_may_be_in_a_helper_and_under_further_scopes(tensors):
    def helper(flags, x, out):
        total[:] = total + 1
        if cond(flags[0] > 0):
            total[:] = total + x * pypto.get_vec_tile_shapes()[0]
            pypto.set_vec_tile_shapes(9, 9)
        out[:] = total * pypto.get_vec_tile_shapes()[1]

    total = pypto.tensor([2, 4], DT_FP32)
    with (
        pypto.function("helped", *tensors),
        pypto.options(vec_tile_shapes=[2, 3]),
    ):
        helper(*tensors)
    assert_close(launch(1, 0), (1 + X * 2) * 9)
    assert_close(launch(0, 0), torch.full([2, 4], 3.0))


def test_the_block_may_be_at_the_top_of_a_module(tensors):
    text = """
with pypto.function("module", flags, x, out):
    out[:] = x + 1 if cond(flags[0] > 0) else x - 1
"""
    exec(text, globals() | dict(zip(["flags", "x", "out"], tensors)))
    assert_close([launch(1, 0), launch(0, 0)], [X + 1, X - 1])


def test_a_mistake_on_a_later_path_is_raised_and_leaves_nothing_open(tensors):
    flags, x, out = tensors
    with pytest.raises(PyptoError, match="broadcast"):  # noqa: SIM117
        with pypto.function("mistaken", *tensors):
            out[:] = x if cond(flags[0] > 0) else x + pypto.ones(3, 3)
    with pypto.function("next", *tensors):
        out[:] = x
    assert_close(launch(0, 0), X)


def test_a_block_that_cannot_run_again_is_refused(tensors):
    @contextlib.contextmanager
    def recording():
        with pypto.function("wrapped", *tensors):
            yield

    with pytest.raises(FeError, match=r"loop\(1\)"), recording():
        bool(cond(tensors[0][0] > 0))
