"""Each planted mistake is reported at its line, and nothing else is."""

import inspect
import re

import pytest
import torch
from check.mistakes import CORPUS, parallel_loop_carries_state, parallel_sum_into_an_output
from forms import run

import pypto
from pypto.tools.checker import check

TRUSTED = {"device_sched_parallelism": 2}


def marked(body):
    lines, first = inspect.getsourcelines(body)
    found = (re.search(r"# ([a-z-]+)(\??)$", line.rstrip()) for line in lines)
    return [(m[1], "warning" if m[2] else "error", first + k) for k, m in enumerate(found) if m]


@pytest.mark.parametrize(
    "body, form, arguments", CORPUS, ids=[f"{body.__name__}-{form}" for body, form, _ in CORPUS]
)
def test_a_mistake_is_found_at_its_line(body, form, arguments):
    tensors = [x.clone() if torch.is_tensor(x) else torch.rand(x) + 0.5 for x in arguments]
    with check(raises=False) as report, pypto.options(runtime_options=TRUSTED):
        run(form, body, *tensors)
    print(report)
    assert [(f.name, f.severity, f.line) for f in report.findings] == marked(body)
    assert {f.file for f in report.findings} == {body.__code__.co_filename}


@pytest.mark.parametrize(
    "count, rows, capacity, severity",
    [
        (lambda x, out: x.shape[0] // 4, 10, 10, "error"),
        (lambda x, out: out.shape[0] // 4, 12, 10, "error"),
        (lambda x, out: (x.shape[0] // 4).min(100), 9, 11, "error"),
        (lambda x, out: x.shape[0] // 4, 8, 10, "warning"),
        (lambda x, out: pypto.ceildiv(x.shape[0], 4), 8, 10, "warning"),
        (lambda x, out: pypto.ceildiv(x.shape[0], 4), 8, 11, "warning"),
        (lambda x, out: (x.shape[0] - 1) // 4 + 1, 8, 11, "warning"),
    ],
)
def test_holes_are_blamed_on_rounding_only_if_a_length_was_cut(count, rows, capacity, severity):
    @pypto.jit
    def copy(x: pypto.Tensor([pypto.DYNAMIC, 4]), out: pypto.Tensor([pypto.DYNAMIC, 4])):
        for i in pypto.loop(count(x, out)):
            out[i * 4 :, :] = x[i * 4 : i * 4 + 4, :]

    with check(raises=False) as report:
        copy(torch.ones(rows, 4), torch.zeros(capacity, 4))
    assert [(x.name, x.severity) for x in report.findings] == [("output-partly-written", severity)]


IGNORING = {
    "maximum": lambda x: pypto.maximum(x, 0.5, False),
    "minimum": lambda x: pypto.minimum(pypto.ones(2, 4), x, False),
    "amax": lambda x: pypto.ones(2, 4) * pypto.amax(x, -1, True, False),
    "argmin": lambda x: (
        pypto.ones(2, 4) * pypto.cast(pypto.argmin(x, -1, True, False), pypto.DT_FP32)
    ),
}


@pytest.mark.parametrize("name", IGNORING)
def test_a_nan_that_is_ignored_is_no_mistake(name):
    def body(x, out):
        out[:] = IGNORING[name](pypto.sqrt(x))

    with check(strict=True):
        run("jit", body, torch.tensor([[4.0, -1, 9, 1]] * 2), out := torch.empty(2, 4))
    assert out.isfinite().all()


def test_the_zeros_round_a_convolution_are_no_padding():
    def body(x, weight, dx, dw):
        settings = pypto.DT_FP32, [2, 2], [1, 1, 1, 1], [1, 1]
        y = pypto.digamma(pypto.conv(x, weight, *settings))
        dx[:] = pypto.conv_backward_input(y, x.shape, weight, *settings)
        dw[:] = pypto.conv_backward_filter(y, x, weight.shape, *settings)

    inputs = torch.rand(2, 2, 6, 6), torch.rand(4, 2, 3, 3)
    with check(strict=True) as report:
        run("jit", body, *inputs, *map(torch.empty_like, inputs))
    assert report.launches == 1


@pytest.mark.parametrize("body", [parallel_sum_into_an_output, parallel_loop_carries_state])
def test_nothing_races_under_default_options(body):
    x, out = torch.rand(4, 4), torch.zeros(1, 4)
    with check(raises=False) as report:
        run("jit", body, x, out)
    assert not report.findings
    torch.testing.assert_close(out, x.sum(0, keepdim=True))
