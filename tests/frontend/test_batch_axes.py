"""Shapes that begin with `...`."""

import pytest
import torch

import pypto
from pypto import STATIC, Tensor
from pypto.error import FeError
from pypto.export import tracing


def centring():
    traces = []

    @pypto.jit
    def centred(x: Tensor([..., STATIC])):
        traces.append(x.dim)
        return x - x.mean(-1, keepdim=True)

    return centred, traces


def test_each_rank_and_width_is_traced_once(backend):
    centred, traces = centring()
    for shape in (8,), (3, 8), (0, 8), (1, 8), (2, 3, 8), (5, 1, 8), (4, 8), (4, 6), (2, 8):
        x = torch.randn(shape)
        torch.testing.assert_close(centred(x), x - x.mean(-1, keepdim=True))
    assert traces == [1, 2, 3, 2]


def test_the_given_axes_are_the_last():
    n = pypto.frontend.dynamic("n")

    @pypto.jit
    def added(x: Tensor([..., n, 4]), y: Tensor([n, 4])):
        return x + y

    x = torch.randn(2, 3, 4)
    assert torch.equal(added(x, x[0]), x + x[0])
    with pytest.raises(FeError, match="'n'"):
        added(x, x[0, :2])
    for wrong in torch.ones(4), torch.ones(3, 4, 5):
        with pytest.raises(FeError, match=r"\[\.\.\., n, 4\] of its annotation"):
            added(wrong, x[0])


def test_a_graph_serves_all_lengths():
    centred, graphs = centring()[0], []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    def model(x):
        return centred(x)

    for x in torch.randn(2, 3, 8), torch.randn(5, 7, 8):
        assert torch.equal(model(x), centred(x))
    assert len(graphs) == 1


def test_an_export_needs_the_rank():
    centred, _ = centring()
    traced, _ = tracing.trace(centred, [torch.ones(2, 3, 8)])
    assert traced.interface.parameters[0].shape == (None, None, 8)
    with pytest.raises(TypeError, match="give them"):
        tracing.trace(pypto.jit(_doubled), [None])


def _doubled(x: Tensor([..., 4], pypto.DT_FP32)):
    return x * 2


@pytest.mark.parametrize("shape", [[2, ..., 4], [..., 4, ...]])
def test_it_stands_nowhere_else(shape):
    def kernel(x: Tensor(shape)):
        pass

    with pytest.raises(FeError, match="first or last"):
        pypto.jit(kernel)(torch.ones(2, 4))
