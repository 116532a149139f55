"""Float arithmetic on run-time scalars. Each body runs in PyTorch too, as its own oracle."""

import math

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import PyptoError
from pypto.runtime.jit import JitCallableWrapper

Matrix = Tensor([DYNAMIC, DYNAMIC])


def scales(x: Matrix, eps):
    rows, n = x.shape
    return x / math.sqrt(n), n**-0.5 * x, x * (1.0 / (rows * n)), x + float(n**2) * eps


def serves_as_any_number(x: Matrix, eps):
    limit = math.log(x.shape[0] + eps) / x.shape[1]
    limit -= 2.0 ** -x.shape[0]
    return (
        x.clamp(-limit, limit),
        limit < x,
        limit - x,
        x.abs() ** limit,
        x.masked_fill(x > 0, limit),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("body", [scales, serves_as_any_number])
def test_one_trace_serves_every_size(backend, body, dtype):
    kernel, known = pypto.jit(body), set(JitCallableWrapper._kernel_module_cache)
    close = 8 * torch.finfo(dtype).eps
    for shape, eps in ((3, 7), 0.5), ((40, 50), 0.25):
        x = torch.randn(shape, dtype=dtype)
        torch.testing.assert_close(kernel(x, eps), body(x, eps), rtol=close, atol=close)
    assert len(JitCallableWrapper._kernel_module_cache.keys() - known) == 1


@pytest.mark.parametrize("debugs", [False, True])
def test_of_indices_and_data(backend, monkeypatch, debugs):
    monkeypatch.setenv("PYPTO_DEBUG", str(int(debugs)))

    @pypto.jit
    def weighs(x: Matrix, counts: Tensor(), out: Matrix):
        for i in pypto.loop(x.shape[0]):
            weight = 0.5**i / counts[i]
            out[i] = x[i] * weight

    x, counts, out = torch.randn(3, 5), torch.tensor([3, 1, 7]), torch.empty(3, 5)
    weighs(x, counts, out)
    torch.testing.assert_close(out, x * (0.5 ** torch.arange(3) / counts)[:, None])


def carries(x):
    factor = 1.0 * x.shape[0]
    for _ in pypto.loop(x.shape[0]):
        factor = factor * 2
    return x * factor


def chooses(x):
    factor = 1.0 / x.shape[0] if x.shape[0] > 2 else 1.0
    return x * factor


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda x: x if x.shape[0] * 0.5 == 1 else -x, "declare the axis STATIC"),
        (lambda x: x[: int(x.shape[0] * 0.5)], "declare the axis STATIC"),
        (lambda x: x * math.sqrt(2 / x.shape[0]), r"quotient \(2/x\.shape\[0\]\)"),
        (lambda x: x.int() * (x.shape[0] * 0.5), "cannot combine"),
        (carries, "factor"),
        (chooses, "path"),
    ],
)
def test_misuse(misuse, text):
    @pypto.jit
    def kernel(x: Matrix):
        return misuse(x)

    with pytest.raises(PyptoError, match=text):
        kernel(torch.ones(6, 4))
