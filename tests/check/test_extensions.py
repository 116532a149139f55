"""With a target, each extension is a finding at its line. A comment there names those expected."""

import inspect
import linecache
import re

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.language.extensions import Extension
from pypto.tools.checker import check
from pypto.tools.checker.ascend import extensions

X = torch.arange(24.0).reshape(3, 8) / 8 - 1
Rows = Tensor([DYNAMIC, 8])
CASES = []


def case(run):
    CASES.append(run)
    return run


@case
def returned():
    @pypto.jit
    def kernel(x: Tensor()):
        return pypto.exp(x), x + 1.0  # finds: return

    torch.testing.assert_close(kernel(X), (X.exp(), X + 1))


@case
def declared_result():
    @pypto.jit
    def kernel(x: Tensor([3, 8])) -> Tensor([3, 8], pypto.DT_FP32):
        pypto.set_vec_tile_shapes(8, 8)
        return x + 1.0

    assert torch.equal(kernel(X), X + 1)


@case
def optional():
    @pypto.jit  # finds: optional-tensor
    def kernel(x: Tensor(), bias: Tensor() = None):
        pypto.set_vec_tile_shapes(8, 8)
        x[:] = x * 2.0 if bias is None else x + bias

    kernel(x := X.clone())
    kernel(x, X)
    assert torch.equal(x, X * 3)


@case
def batch_axes():
    @pypto.jit  # finds: batch-axes
    def kernel(x: Tensor([..., 8])):
        pypto.set_vec_tile_shapes(8, 8)
        x[0:, :] = x[0:3, :] * 2.0

    kernel(x := X.clone())
    assert torch.equal(x, X * 2)


@case
def scalar_float():
    @pypto.jit
    def kernel(x: Rows):
        pypto.set_vec_tile_shapes(8, 8)
        share = 1.0 / x.shape[0]  # finds: scalar-float
        x[0:, :] = x[0:1, :] * share

    kernel(x := X.clone())
    torch.testing.assert_close(x[0], X[0] / 3)


@case
def assertion():
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, 8])):
        pypto.set_vec_tile_shapes(8, 8)
        assert x.shape[1] == 8
        assert x.shape[0] > 1, "too short"  # finds: assertion
        x[0:, :] = x[1:2, :] + 1.0

    kernel(x := X.clone())
    assert torch.equal(x[0], X[1] + 1)


@case
def whole_tensors():
    @pypto.jit
    def kernel(x: Rows, w: Tensor(), out: Rows):
        scores = pypto.softmax(x @ w, 0)  # finds: dynamic-operand
        batch = pypto.reshape(scores, [1, x.shape[0], 8])  # finds: dynamic-operand
        out[:] = batch[0] - pypto.view(x, x.shape, [0, 0])  # finds: dynamic-operand
        return pypto.sum(out, 0)  # finds: dynamic-operand return

    for x in X, X[:0]:
        wanted = (x @ (w := X.T @ X)).softmax(0) - x
        torch.testing.assert_close(kernel(x, w, out := torch.empty_like(x)), wanted.sum(0))
        torch.testing.assert_close(out, wanted)


@case
def strides():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        pypto.set_vec_tile_shapes(8, 8)
        out[:] = x + 1.0

    wide, out = X.repeat(1, 2), torch.empty(8, 3).T
    kernel(X, torch.empty_like(X))
    kernel(wide[:, 8:], torch.empty_like(X))  # finds: strides
    kernel(wide[:, 8:], out)  # finds: strides
    assert torch.equal(out, X + 1)


@case
def doubles():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = pypto.exp(x) + 1e-12  # finds: fp64

    kernel(x := X.double(), out := torch.empty_like(x))
    torch.testing.assert_close(out, x.exp() + 1e-12, rtol=1e-14, atol=0)


@case
def torch_spellings():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        pypto.set_vec_tile_shapes(8, 8)
        gated = pypto.silu(x)  # finds: torch-spelling
        mean = gated.mean(dim=-1, keepdim=True)  # finds: torch-spelling
        flipped = x.T  # finds: torch-spelling
        out[:] = pypto.transpose(flipped, 0, 1) + mean

    kernel(X, out := torch.empty_like(X))
    torch.testing.assert_close(out, X + torch.nn.functional.silu(X).mean(-1, True))


def marked(function):
    lines, first = inspect.getsourcelines(function)
    return {
        (first + k, f"extension-{name}")
        for k, line in enumerate(lines)
        for name in "".join(re.findall("# finds: (.*)", line)).split()
    }


@pytest.mark.parametrize("run", CASES)
def test_a_target_names_each_extension(run):
    with check("ascend910b", raises=False) as report:
        run()
    assert {(x.line, x.name) for x in report.findings} == marked(run)
    assert report.errors == report.findings


@pytest.mark.parametrize("run", CASES)
def test_without_a_target_they_are_no_findings(run):
    with check(strict=True) as report:
        run()
    assert report.launches


@pytest.mark.parametrize("run", CASES)
def test_they_run_under_the_debugger(run, monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    run()


def test_the_other_lines_keep_their_findings_and_a_comment_silences_one():
    @pypto.jit
    def kernel(x: Tensor()):
        y = pypto.exp(x)
        return y + 1.0  # openpto: ignore[extension-return]

    with check("ascend910b", raises=False) as report:
        kernel(X)
    first = kernel.__wrapped__.__code__.co_firstlineno
    assert [(x.line - first, x.name) for x in report.findings] == [(2, "ascend-no-tile")]


def unwritten(x: Rows, out: Rows):
    half = pypto.tensor(x.shape, x.dtype)
    half[:, :4] = x[:, :4] * 2.0
    out[:] = half + x  # read-before-write half[0:3, 4:8]


def undefined(x: Rows, out: Rows):
    logs = pypto.log(x)  # nan [0, 0:8]
    out[:] = logs - pypto.amax(logs, 0, True)


def shifted(x: Rows, out: Rows):
    out[:] = x
    out[1:, :] = x * 2.0  # store-out-of-bounds out[1:4, 0:8]


def astray(x: Rows, out: Rows):
    rows = pypto.arange(x.shape[0]) + 1
    out[:] = pypto.index_select(x * 2.0, 0, rows)  # index-out-of-bounds [3, 8]


def padded(x: Rows, out: Rows):
    part = pypto.view(x, [1, 8], [0, 0], valid_shape=[1, 5])
    out[:] = x + part  # padding-read [0:3, 5:8]


@pytest.mark.parametrize("target", [None, "ascend910b"])
@pytest.mark.parametrize("body", [unwritten, undefined, shifted, astray, padded])
def test_a_mistake_in_whole_tensors_is_found(body, target):
    with check(target, raises=False) as report:
        pypto.jit(body)(X, torch.empty_like(X))
    (found,) = (x for x in report.errors if not x.name.startswith("extension"))
    name, text = linecache.getline(found.file, found.line).split("# ")[1].strip().split(" ", 1)
    assert found.name == name and text in found.message


def test_each_extension_has_advice():
    assert extensions.FINDINGS.keys() == set(Extension)
