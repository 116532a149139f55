"""The recording form, and launching what it records."""

import collections

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DT_INT32, cond, loop
from pypto._controller import Controller
from pypto.error import FeError, PyptoRtError

pytestmark = pytest.mark.usefixtures("backend")


def launch(*tensors):
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))


def test_each_combination_of_outcomes_is_traced_false_first():
    flags, seen = pypto.tensor([4], DT_INT32), []
    with pypto.function("k", flags):
        for i in loop(4):
            a, b = bool(cond(i < 2)), bool(cond(flags[i] > 0))
            seen.append((a, b, bool(cond(flags[i] > 0)), bool(cond(~(i < 2))), bool(cond(1))))
    assert seen == [(a, b, b, not a, True) for a in (False, True) for b in (False, True)]


def test_paths_share_the_code_before_their_condition():
    x = pypto.tensor([8], DT_FP32)
    with pypto.function("k", x):
        for i in loop(4):
            t = pypto.tanh(x)
            if cond(i == 1):
                t = t + 1.0
            if cond(i == 2):
                x[:] = t
    assert pypto.get_last_function().dump().count("tanh") == 1


def test_plain_assignment_carries_nothing_to_the_next_iteration():
    x, out = pypto.tensor([1], DT_FP32), pypto.tensor([4], DT_FP32)
    with pypto.function("k", x, out):
        acc = x * 1.0
        for i in loop(4):
            acc = acc + x
            if cond(i % 2):
                acc = acc * 10.0
            out[i:] = acc
    launch(torch.ones(1), result := torch.zeros(4))
    assert result.tolist() == [2, 20, 2, 20]


def test_paths_may_differ_before_a_condition_on_the_index():
    out, runs = pypto.tensor([2], DT_INT32), 0
    with pypto.function("k", out):
        for i in loop(2):
            runs += 1
            out[i] = runs
            if cond(i == 0):
                pass
    launch(result := torch.zeros(2, dtype=torch.int32))
    assert result.tolist() == [2, 1]


def test_paths_that_differ_before_reading_their_condition_are_refused():
    out, runs = pypto.tensor([2], DT_INT32), 0
    with pytest.raises(FeError, match="once for each path"), pypto.function("k", out):
        for i in loop(2):
            runs += 1
            out[i] = runs
            if cond(out[0] == 1):
                pass


def test_an_unnamed_tensor_from_one_of_several_paths_is_refused_after_the_loop():
    x, kept = pypto.tensor([2], DT_FP32), collections.deque()
    with pypto.function("k", x):
        for i in loop(2):
            kept.append(x + 1.0 if cond(i == 0) else x)
        x[:] = kept.pop()
    with pytest.raises(FeError, match="used after that loop"):
        launch(torch.zeros(2))


@pytest.mark.sampled(cases=1)
def test_the_number_of_paths_is_limited():
    with pytest.raises(FeError, match="1024 paths"), pypto.function("k"):
        for i in loop(100):
            for k in range(11):
                bool(cond(i == k))


def test_a_bare_condition_is_refused():
    x = pypto.tensor([-1], DT_FP32)
    with pypto.function("k", x):
        for i in loop(2):
            with pytest.raises(ValueError, match="cond"):
                bool(i == 0)


def test_an_exception_discards_the_recording():
    with pypto.function("good") as good:
        assert Controller.in_function and pypto.get_current_function() is good
    with pytest.raises(FeError, match="KeyError: 'oops'"), pypto.function("bad"):
        for _ in loop(2):
            raise KeyError("oops")
    with pytest.raises(FeError, match="inside another"), pypto.function("a"), pypto.function("b"):
        pass
    assert pypto.get_last_function().raw_name == "good"
    assert not Controller.in_function and pypto.get_current_function() is None
    pypto._controller.reset()
    assert pypto.get_last_function() is None and pypto._controller.dump() == ""


def test_the_function_itself_is_a_one_trip_loop_and_needs_no_source():
    x = pypto.tensor([2], DT_INT32)
    program = """
with pypto.function("k", x, [x], 3) as f:
    for _ in f:
        if pypto.cond(x[0] > 0):
            x[1] = 5
"""
    exec(program, {"pypto": pypto, "x": x})
    launch(result := torch.tensor([1, 0], dtype=torch.int32))
    assert result.tolist() == [1, 5]


def test_declarations_serve_several_recordings_and_others_are_locals():
    x, scratch = pypto.tensor([-1, 2], DT_FP32), pypto.tensor([1, 2], DT_FP32)
    rows, data = x.shape[0], np.ones((3, 2), np.float32)
    for _ in range(2):
        with pypto.function("k", x):
            for i in loop(rows):
                scratch[:] = scratch + x[i : i + 1]
                x[i:, :] = scratch
        launch(torch.from_numpy(data))
    assert data[:, 0].tolist() == [1, 3, 6]


def test_an_empty_holder_can_be_a_parameter():
    x, out = pypto.tensor([2], DT_FP32), pypto.tensor()
    with pypto.function("k", x, out):
        out.move(x + 1.0)
    launch(torch.ones(2), result := torch.zeros(2))
    assert out.shape == [2] and result.tolist() == [2, 2]


def test_arguments_are_raw_memory():
    x, out = pypto.tensor([1, 2, 4], DT_FP32), pypto.tensor([-1, 4], DT_FP32)
    with pypto.function("k", x, out):
        out[:] = x + 1.0
    data, result = torch.randn(8), torch.zeros(8)
    launch(data.view(torch.int32), result)
    assert_close(result, data + 1)


def test_repeated_launches_follow_their_arguments():
    x, out = (pypto.tensor([-1, 4], DT_FP32) for _ in range(2))
    with pypto.function("double", x, out):
        for row in loop(x.shape[0]):
            out[row:, :] = x[row : row + 1, :] * 2
    for shape, aliased in [((3, 4), False), ((5, 4), False), ((5, 4), True), ((8,), False)] * 2:
        data = torch.randn(shape)
        wanted, result = data * 2, data if aliased else torch.empty(shape)
        launch(data, result)
        assert torch.equal(result, wanted)


def test_a_buffer_that_is_too_small_is_never_overrun():
    x, out = pypto.tensor([8], DT_FP32), pypto.tensor([8], DT_FP32)
    with pypto.function("k", x, out):
        out[:] = x + 1.0
    memory = torch.full((16,), 5.0)
    with pytest.raises(PyptoRtError, match="index 7 is out of range"):
        launch(memory[:2], memory[8:12])
    assert memory.tolist() == [5] * 8 + [6, 6, 1, 1] + [5] * 4


def test_bad_launches_are_refused():
    x = pypto.tensor([2], DT_FP32)
    with pypto.function("k", x):
        pass
    for arguments in [[], [torch.zeros(2)], [x], [pypto.from_torch(torch.zeros(2))] * 2]:
        with pytest.raises(PyptoRtError):
            pypto.runtime._device_run_once_data_from_host(*arguments)


def test_a_move_that_cannot_fit_is_recorded_but_not_run():
    x, out = pypto.tensor([2, 3], DT_FP32), pypto.tensor([4], DT_FP32)
    with pypto.function("k", x, out):
        out[:] = x
    with pytest.raises(PyptoRtError, match="does not fit"):
        launch(torch.zeros(2, 3), torch.zeros(4))


def test_an_early_compile_stage_does_not_run():
    x = pypto.tensor([1], DT_FP32)
    stage = {"compile_stage": pypto.CompStage.TILE_GRAPH}
    with pypto.options(host_options=stage), pypto.function("k", x):
        x[:] = x + 1.0
    launch(result := torch.zeros(1))
    assert result.item() == 0
