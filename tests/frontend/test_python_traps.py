"""Python that would take a run-time value for a compile-time one is right, or refused."""

import forms
import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import FeError


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize("debug", "01")
def test_enumerate_counts_the_iterations_of_a_loop(backend, rows, debug, monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", debug)

    @pypto.jit
    def kernel(x: Tensor([DYNAMIC]), out: Tensor()):
        for n, i in enumerate(pypto.loop(0, x.shape[0], 2), start=1):
            out[n:] = x[i : i + 1]

    x, out = torch.arange(1.0, rows + 1), torch.zeros(5)
    kernel(x, out)
    assert out.tolist() == [0, *x[::2].tolist(), 0, 0, 0, 0][:5]


def test_a_comprehension_cannot_run_a_loop():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = pypto.concat([x[i : i + 1] for i in pypto.loop(4)])

    with pytest.raises(FeError, match="must be run by a `for` statement"):
        kernel(torch.ones(4), torch.ones(4))


@pytest.mark.parametrize("form", forms.FORMS)
@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda x, i: max(x, x + 1), "a tensor cannot be a condition"),
        (lambda x, i: min(0.0, x), "a tensor cannot be a condition"),
        (lambda x, i: x * all([x > 0]), "a tensor cannot be a condition"),
        (lambda x, i: x * (i in {1, 2}), "not concrete"),
        (lambda x, i: x * {0: 10.0}.get(i, 1.0), "not concrete"),
        (lambda x, i: torch.exp(x), "torch's exp cannot take a pypto.Tensor"),
    ],
)
def test_what_python_cannot_decide_is_refused(form, use, text):
    def body(x, out):
        for i in pypto.loop(4):
            out[:] = use(x, i)

    with pytest.raises(Exception, match=text):
        forms.run(form, body, torch.ones(4), torch.ones(4))
