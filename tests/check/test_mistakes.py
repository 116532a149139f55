"""Each planted mistake is reported at its line, and nothing else is."""

import inspect
import re

import pytest
import torch
from check.mistakes import CORPUS
from forms import run

from pypto.tools.checker import check


def marked(body):
    lines, first = inspect.getsourcelines(body)
    found = (re.search(r"# ([a-z-]+)(\??)$", line.rstrip()) for line in lines)
    return [(m[1], "warning" if m[2] else "error", first + k) for k, m in enumerate(found) if m]


@pytest.mark.parametrize(
    "body, form, arguments", CORPUS, ids=[f"{body.__name__}-{form}" for body, form, _ in CORPUS]
)
def test_a_mistake_is_found_at_its_line(body, form, arguments):
    tensors = [x.clone() if torch.is_tensor(x) else torch.rand(x) + 0.5 for x in arguments]
    with check(raises=False) as report:
        run(form, body, *tensors)
    print(report)
    assert [(f.name, f.severity, f.line) for f in report.findings] == marked(body)
    assert {f.file for f in report.findings} == {body.__code__.co_filename}
