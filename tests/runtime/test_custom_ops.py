"""Kernels as `torch.library` operators."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import FeError

Rows = Tensor([DYNAMIC, ...])


@pypto.jit
def norm_kernel(x: Rows, weight: Tensor(), out: Rows, inverse: Rows, eps: float):
    for i in pypto.loop(0, x.shape[0], 8):
        tile = x[i : i + 8, :]
        scale = pypto.rsqrt(pypto.sum(tile * tile, -1, keepdim=True) / x.shape[1] + eps)
        inverse[i:, :] = scale
        out[i:, :] = tile * scale * weight


@pypto.jit
def norm_backward(
    x: Rows, weight: Tensor(), inverse: Rows, grad_out: Rows, grad_x: Rows, grad_weight: Tensor()
):
    for i in pypto.loop(0, x.shape[0], 8):
        scale, incoming = inverse[i : i + 8, :], grad_out[i : i + 8, :]
        unit, scaled = x[i : i + 8, :] * scale, incoming * weight
        mean = pypto.sum(scaled * unit, -1, keepdim=True) / x.shape[1]
        grad_x[i:, :] = (scaled - unit * mean) * scale
        grad_weight[:] = grad_weight + pypto.sum(incoming * unit, 0, keepdim=True)


@pypto.custom_op("test::norm", norm_kernel, backward=norm_backward)
def norm(
    x: torch.Tensor, weight: torch.Tensor, *, eps: float = 0.01
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), x.new_empty(x.shape[0], 1)


def eager_norm(x, weight, eps=0.01):
    return (nn.functional.rms_norm(x, x.shape[1:], weight[0], eps),)


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(4, 16), nn.Linear(16, 1), norm
        self.weight = nn.Parameter(torch.rand(1, 16) + 0.5)

    def forward(self, x):
        return self.last(self.norm(self.first(x), self.weight, eps=0.5)[0].relu())


def twins():
    model = copy.deepcopy(twin := Model(eager_norm))
    model.norm = norm
    return model, twin


def gradients(model, x):
    return [g.cpu() for g in torch.autograd.grad(model(x).square().sum(), [*model.parameters()])]


def test_opcheck_passes_on_a_strided_argument():
    @pypto.jit
    def scale(x: Rows, out: Rows, by: float):
        for i in pypto.loop(0, x.shape[0], 8):
            out[i:, :] = x[i : i + 8, :] * by

    def backward(grad_out, grad_x, by):
        scale(grad_out, grad_x, by)

    @pypto.custom_op("test::scale", scale, backward=backward)
    def scaled(x: torch.Tensor, *, by: float) -> torch.Tensor:
        return torch.empty_like(x)

    x = torch.randn(16, 11).T.requires_grad_()
    assert set(torch.library.opcheck(scaled, (x,), {"by": 0.1}).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_gradients_are_those_of_the_eager_twin(device):
    (model, twin), x = twins(), torch.randn(21, 4)
    assert_close(gradients(model.to(device), x.to(device)), gradients(twin, x))


def test_a_model_trains():
    model, x = Model(norm), torch.randn(64, 4)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(loss := (model(x) - x[:, :1].abs()).square().mean())
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_model_compiles_as_one_graph(compiler, exhaustive):
    if compiler == "inductor" and not (exhaustive and shutil.which("g++")):
        pytest.skip("slow, and needs a C++ compiler")
    model, twin = twins()
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
    for x in torch.randn(21, 4), torch.randn(9, 4):
        assert_close(gradients(compiled, x), gradients(twin, x))


@pypto.jit
def increase(total: Tensor(), x: Tensor()):
    total[:] = total + x


def test_a_mutated_argument_must_be_declared():
    def signature(total: torch.Tensor, x: torch.Tensor) -> None: ...

    total, x = torch.zeros(4, 2), torch.ones(4)
    declared = pypto.custom_op("test::increase", increase, mutates_args=["total"])(signature)
    declared(total[:, 1], x)
    assert total.tolist() == [[0, 1]] * 4
    with pytest.raises(FeError, match="writes to 'total', which is not in mutates_args"):
        pypto.custom_op("test::undeclared", increase)(signature)(torch.zeros(4), x)


def test_kernels_that_do_not_fit_the_operator_are_refused():
    def one_output(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return torch.empty_like(x)

    x, weight = torch.ones(2, 16), torch.ones(1, 16, requires_grad=True)
    with pytest.raises(FeError, match=r"allocates 1 outputs.*\['out', 'inverse'\]"):
        pypto.custom_op("test::short", norm_kernel)(one_output)(x, weight, 0.1)
    with pytest.raises(FeError, match="backward kernel of test::odd"):
        pypto.custom_op("test::odd", norm_kernel, backward=increase)(one_output)
    partial = pypto.custom_op("test::partial", lambda x, out: 0, backward=lambda grad_x: 0)
    with pytest.raises(FeError, match="no parameter 'grad_weight'"):
        partial(one_output)(x, weight, 0.1).sum().backward()
