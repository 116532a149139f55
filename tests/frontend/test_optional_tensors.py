"""Tensor parameters that take None too."""

from typing import Optional

import pytest
import torch

import pypto
from pypto import DT_FP32, STATIC, Tensor
from pypto.error import FeError
from pypto.export import tracing
from pypto.language.extensions import Extension
from pypto.runtime.jit import JitCallableWrapper

ANNOTATIONS = {
    "plain": Tensor([STATIC]),
    "union": Tensor([STATIC]) | None,
    "reflected": None | Tensor([STATIC]),
    "Optional": Optional[Tensor([STATIC])],  # noqa: UP045
    "class": Tensor | None,
    "string": "Tensor([STATIC]) | None",
}


def affine(annotation):
    traces = []

    @pypto.jit
    def kernel(x: Tensor(), out: Tensor(), scale=2.0, bias: annotation = None):
        traces.append(bias is None)
        out[:] = x * scale if bias is None else x * scale + bias

    return kernel, traces


@pytest.mark.parametrize("annotation", ANNOTATIONS.values(), ids=ANNOTATIONS)
def test_calls_alternate_on_their_launchers(annotation, monkeypatch):
    (kernel, traces), x, bias = affine(annotation), torch.rand(4), torch.rand(4)
    calls = [
        ((), {}, x * 2),
        ((), {"bias": bias}, x * 2 + bias),
        ((), {"bias": None}, x * 2),
        ((2.0, None), {}, x * 2),
        ((2.0, bias), {}, x * 2 + bias),
    ]
    for _ in range(2):
        for args, kwargs, expected in calls:
            kernel(x, out := torch.empty(4), *args, **kwargs)
            assert torch.equal(out, expected)
        monkeypatch.setattr(JitCallableWrapper, "_call", None)
    assert traces == [True, False]


def test_an_optional_tensor_may_come_before_others_and_be_written(backend):
    @pypto.jit
    def kernel(x: Tensor(), copy: Tensor() | None, out: Tensor()):
        out[:] = x + 1.0
        if copy is not None:
            copy[:] = x

    x, copy, out = torch.rand(3, 4)
    kernel(x, None, out)
    assert torch.equal(out, x + 1)
    kernel(x, copy, out)
    assert torch.equal(copy, x)


def test_arguments_are_checked_after_a_call_without_them():
    @pypto.jit
    def kernel(x: Tensor(), unread: Tensor([4]) = None):
        x[:] = x + 1.0

    kernel(x := torch.zeros(4), None)
    for args, text in [
        ((x, torch.zeros(5)), "does not match the shape"),
        ((x, 0.0), "'unread' must be a torch tensor"),
        ((None, x), "'x' must be a torch tensor"),
    ]:
        with pytest.raises(FeError, match=text):
            kernel(*args)


def test_an_inlined_kernel_takes_none():
    inner, _ = affine(Tensor([4]) | None)

    @pypto.jit
    def outer(x: Tensor(), out: Tensor(), bias: Tensor() = None):
        inner(x, out, bias=bias)

    x, bias, out = torch.rand(3, 4)
    outer(x, out)
    assert torch.equal(out, x * 2)
    outer(x, out, bias)
    assert torch.equal(out, x * 2 + bias)
    with pytest.raises(FeError, match="argument 'bias' does not match"):
        outer(x, out, torch.rand(1))


def test_an_exported_kernel_has_the_tensors_that_it_is_given():
    (kernel, _), row = affine(Tensor()), Tensor([4], DT_FP32)
    assert tracing.trace(kernel, [row, row])[1] == ["x", "out"]
    assert tracing.trace(kernel, [row, row, 3.0])[1] == ["x", "out"]
    assert tracing.trace(kernel, {"x": row, "out": row, "bias": row})[1] == ["x", "out", "bias"]


def test_only_what_pypto_would_refuse_is_an_extension():
    @pypto.jit
    def kernel(x: Tensor(), first: Tensor() = None, second: Tensor | None = None):
        x[:] = x + 1.0

    def extended(*given):
        uses = tracing.trace(kernel, given)[0].extensions
        return [use.name for use in uses if use.extension is Extension.OPTIONAL_TENSOR]

    row = Tensor([4], DT_FP32)
    assert extended(row, row) == []
    assert extended(row, None, row) == ["first", "second"]
