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


@pytest.mark.parametrize("body", [parallel_sum_into_an_output, parallel_loop_carries_state])
def test_nothing_races_under_default_options(body):
    x, out = torch.rand(4, 4), torch.zeros(1, 4)
    with check(raises=False) as report:
        run("jit", body, x, out)
    assert not report.findings
    torch.testing.assert_close(out, x.sum(0, keepdim=True))
