"""Lines that mean one thing in PyPTO and another in torch. A kernel in torch's style is refused."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import PyptoError

Rows = Tensor([DYNAMIC, STATIC])


def writes_a_row_of_a_view(x):
    x[0][2:4] = x[1, :2]


def scatters_into_a_view(x):
    x[0:2].scatter_(1, pypto.zeros(2, 1, dtype=pypto.DT_INT32), 5.0)


def broadcasts_a_row(x):
    x[:] = x[1:2]


def broadcasts_a_vector(x):
    x[:] = x[1]


def broadcasts_a_column(x):
    x[0:2, 0:3] = x[0:2, 3:4]


def starts_before_the_axis(x):
    x[0:1] = x[-3:].sum(0, keepdim=True)


def compares_dtypes(x):
    x[0:1] = x[1:2] if x.dtype != torch.float32 else x[0:1]


def looks_for_a_dtype(x):
    x[0:1] = x[0:1] if x.dtype in (torch.float16, torch.float32) else x[1:2]


def compares_a_shape(x):
    x[0:1] = x[0:1] if x.shape == (2, 4) else x[1:2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (writes_a_row_of_a_view, "a subscript is a copy"),
        (scatters_into_a_view, "a subscript is a copy"),
        (broadcasts_a_row, "must fill axis 0 of 'x'"),
        (broadcasts_a_vector, "as many elements as 'x'"),
        (broadcasts_a_column, "must fill axis 1 of 'x'"),
        (starts_before_the_axis, "the start -3 lies before its axis"),
        (compares_dtypes, "compare with pypto.DT_FP32"),
        (compares_a_shape, "a shape is a list here"),
        (looks_for_a_dtype, "compare with pypto.DT_FP32"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_a_later_line_decides_whether_it_is_an_error(backend, line, message):
    @pypto.jit
    def kernel(x: Rows, is_whole):
        line(x)
        if is_whole:
            x[:] = x * 2

    kernel(torch.ones(2, 4), False)
    with pytest.raises(PyptoError, match=message) as caught:
        kernel(torch.ones(2, 4), True)
    assert f"{__file__}:{line.__code__.co_firstlineno + 1}" in str(caught.value)


def test_a_view_that_is_read_again_may_be_written(backend):
    @pypto.jit
    def running(x: Rows):
        state, out = x[0], pypto.zeros_like(x)
        for i in pypto.loop(x.shape[0]):
            out[i] = state
            state[:] = state + 1
        last = x[-2:]
        last[0:1] = x[0:1]
        return out, last

    out, last = running(torch.tensor([[1.0], [5.0], [9.0]]))
    assert out.tolist() == [[1], [2], [3]] and last.tolist() == [[1], [9]]
