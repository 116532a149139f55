"""What Ascend can record but has no meaning: the recording succeeds, and each launch fails."""

import collections
import inspect

import pytest
import torch
from forms import run

import pypto
from pypto import DT_FP32, DT_INT32, cond, loop, view
from pypto.error import FeError


def shrinks_round_a_loop(x, rows, n, out):
    held = x + 1.0
    for i in loop(2):  # here
        held[:] = view(held, [2, 4], [i, 0])
        out[i * 2 :, :] = held


def changes_dtype_round_a_loop(x, rows, n, out):
    held = x + 1.0
    for _ in loop(2):  # here
        held[:] = pypto.cast(held, DT_INT32)
    out[:] = held


def is_moved_into_on_one_path(x, rows, n, out):
    held = x + 1.0
    for _ in loop(1):
        if cond(n[0] > 0):
            held[:] = x[0:2]
    out[0:, :] = held * 2.0  # here


def is_rebound_on_each_path(x, rows, n, out):
    for _ in loop(1):
        t = x + 1.0
        if cond(n[0] > 0):
            t = x[0:2]
    out[0:, :] = t * 2.0  # here


def is_given_a_dynamic_shape_in_a_loop(x, rows, n, out):
    held = x + 1.0
    for i in loop(2):
        held[:] = pypto.tensor([n[i], 4], DT_FP32)  # here
        out[0:, :] = view(held, [2, 4], [0, 0])
    out[0:, :] = view(held, [2, 4], [0, 0])


def refers_to_a_parameter_and_is_replaced(x, rows, n, out):
    held = view(rows, rows.shape, [0, 0])
    for _ in loop(2):
        held[:] = x[0]  # here
    out[0, :] = held


def outlives_the_loop_of_its_size(x, rows, n, out):
    for i in loop(2):
        held = pypto.tensor([n[i], 4], DT_FP32)
    out[0:, :] = view(held, [2, 4], [0, 0])  # here


def changes_a_valid_shape_that_is_a_constant(x, rows, n, out):
    held = x + 1.0
    for _ in loop(2):
        out[0:, :] = x[0 : held.valid_shape[0].concrete()]  # here
        held[:] = view(x, [4, 4], [0, 0], valid_shape=[2, 4])


def is_kept_from_one_path(x, rows, n, out):
    kept = collections.deque()
    for i in loop(2):
        kept.append((x + 1.0, n[i]) if cond(i == 0) else (x, 0))
    out[kept[-1][1] :, :] = kept.pop()[0]  # here


IN_BOTH_FORMS = [
    (shrinks_round_a_loop, "for the next iteration"),
    (changes_dtype_round_a_loop, "for the next iteration"),
    (is_moved_into_on_one_path, "Conflicted var"),
    (is_rebound_on_each_path, "Conflicted var t"),
    (is_given_a_dynamic_shape_in_a_loop, "its shape is dynamic"),
    (refers_to_a_parameter_and_is_replaced, "refers to other memory"),
    (outlives_the_loop_of_its_size, "that its size comes from"),
    (changes_a_valid_shape_that_is_a_constant, "needed as a constant"),
]


def arguments():
    return torch.ones(4, 4), torch.ones(3, 4), torch.ones(2, dtype=torch.int32), torch.zeros(4, 4)


def marked_line(body):
    lines, first = inspect.getsourcelines(body)
    return first + next(k for k, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize(
    ("body", "text"), [*IN_BOTH_FORMS, (is_kept_from_one_path, "used after that loop")]
)
def test_a_recording_fails_at_its_launch(body, text):
    tensors = arguments()
    wrapped = [
        pypto.from_torch(t, dynamic_axis=[0] if k == 1 else None) for k, t in enumerate(tensors)
    ]
    with pypto.function(body.__name__, *wrapped) as function:
        body(*wrapped)
    assert pypto.get_last_function() is function and function.dump().startswith(body.__name__)
    for _ in range(2):
        with pytest.raises(FeError, match=text) as caught:
            pypto.runtime._device_run_once_data_from_host(*wrapped)
        assert caught.value.span[:2] == (__file__, marked_line(body))
    assert not tensors[-1].any()


@pytest.mark.parametrize(("body", "text"), IN_BOTH_FORMS)
def test_a_jit_kernel_fails_at_its_call(body, text):
    with pytest.raises(FeError, match=text):
        run("jit", body, *arguments(), dynamic=[1])
