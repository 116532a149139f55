"""A dynamic axis of size 1 is broadcast. Each body runs in PyTorch too, as its own oracle."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import PyptoError
from pypto.runtime.jit import JitCallableWrapper

Rows, Matrix = Tensor([DYNAMIC, STATIC]), Tensor([DYNAMIC, DYNAMIC])
Batch = Tensor([DYNAMIC, DYNAMIC, STATIC])


def adds(x: Matrix, y: Matrix):
    return x + y


def masks(x: Batch, mask: Batch, y: Batch):
    return x.where(mask > 0, y * 2).sum(1)


def multiplies(x: Batch, w: Batch):
    return x @ w.mT


def expands(x: Rows, y: Rows):
    return y.expand_as(x) * 2


def shifts(x: Rows, y: Rows):
    return y[1:] * x


def meets_a_constant(x: Rows, y: Tensor()):
    return x - y


@pytest.mark.parametrize(
    ("body", "traces", "shapes"),
    [
        (
            adds,
            3,
            [[(1, 1)] * 2, [(5, 4), (1, 4)], [(1, 3), (6, 1)], [(7, 2)] * 2, [(0, 3), (1, 3)]],
        ),
        (masks, 2, [[(3, 70, 4), (1, 70, 4), (3, 1, 4)], [(2, 5, 4)] * 3]),
        (multiplies, 2, [[(3, 5, 8), (1, 7, 8)], [(2, 5, 8), (2, 1, 8)]]),
        (expands, 2, [[(5, 4), (1, 4)], [(5, 4), (5, 4)]]),
        (shifts, 2, [[(5, 4), (6, 4)], [(5, 4), (2, 4)]]),
        (meets_a_constant, 2, [[(5, 4), (5, 4)], [(1, 4), (5, 4)]]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_each_pattern_is_traced_once(backend, body, traces, shapes):
    kernel, known = pypto.jit(body), set(JitCallableWrapper._kernel_module_cache)
    for sizes in shapes * 2:
        tensors = [torch.randn(shape) for shape in sizes]
        torch.testing.assert_close(kernel(*tensors), body(*tensors))
    assert len(JitCallableWrapper._kernel_module_cache.keys() - known) == traces


@pytest.mark.parametrize("debugs", [False, True])
def test_in_loops_and_branches(backend, monkeypatch, debugs):
    monkeypatch.setenv("PYPTO_DEBUG", str(int(debugs)))

    @pypto.jit
    def some(x: Batch, y: Rows, flags: Tensor(), out: Batch):
        for i in pypto.loop(x.shape[0]):
            if flags[i]:
                out[i] = x[i] + y

    x, flags = torch.randn(3, 5, 4), torch.tensor([1, 0, 1])
    for rows in 5, 5, 1, 1, 5:
        y, out = torch.randn(rows, 4), torch.zeros(3, 5, 4)
        some(x, y, flags, out)
        torch.testing.assert_close(out, (x + y) * flags[:, None, None])


def test_arguments_that_are_copied(backend):
    kernel, x = pypto.jit(adds), torch.randn(4, 5).T
    for rows in 5, 5, 1, 1, 5:
        y = torch.randn(rows, 4)
        torch.testing.assert_close(kernel(x, y), x + y)


@pytest.mark.parametrize("body", [adds, shifts])
def test_compiled_graphs_know_the_shape_of_the_result(body):
    def use(function):
        return lambda x, y: torch.ones(function(x, y).shape)

    compiled = torch.compile(use(pypto.jit(body)), fullgraph=True, dynamic=True, backend="eager")
    extra = body is shifts
    for rows in (5, 5), (7, 1), (1, 3):
        x, y = torch.ones(rows[0], 4), torch.ones(rows[1] + extra, 4)
        assert compiled(x, y).shape == body(x, y).shape


N, M = pypto.frontend.dynamic("n"), pypto.frontend.dynamic("m")


def named(x: Tensor([N, 4]), y: Tensor([M, 4]), out: Rows):
    out[:] = x + y


def contracts(x: Rows, y: Rows, out: Rows):
    out[0:] = x.T @ y


def stores(x: Rows, y: Rows, out: Rows):
    out[:] = y + y


def stores_a_vector(x: Rows, y: Rows, out: Rows):
    out[:] = x.sum(0)


def stores_columns(x: Rows, y: Rows, out: Rows):
    out[:, :2] = x[:, :2].sum(0, keepdim=True)


@pytest.mark.parametrize("body", [named, contracts, stores, stores_a_vector, stores_columns])
def test_what_is_not_broadcast_is_refused(body):
    out = torch.zeros(5, 4)
    with pytest.raises(PyptoError, match=r"the sizes .* differ"):
        pypto.jit(body)(torch.ones(5, 4), torch.ones(1, 4), out)
    assert not out.any()


def halves(x: Rows, y: Rows):
    return (x[1:] + y)[: y.shape[0] // 2], x[: x.shape[0] % 3]


def flattens(x: Batch, y: Rows):
    return x.flatten(0, 1) + y


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        (adds, [[(3, 4)] * 2, [(6, 2)] * 2], [[(3, 4), (2, 4)], [(3, 4), (3, 5)]]),
        (meets_a_constant, [[(5, 4)] * 2], [[(4, 4), (5, 4)]]),
        (halves, [[(5, 4), (4, 4)], [(9, 4), (8, 4)]], [[(5, 4), (5, 4)]]),
        (flattens, [[(2, 3, 4), (6, 4)], [(5, 2, 4), (10, 4)]], [[(2, 3, 4), (5, 4)]]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_launcher_compares_sizes(monkeypatch, body, good, bad):
    kernel = pypto.jit(body)
    kernel(*map(torch.ones, good[0]))
    with monkeypatch.context() as patch:
        patch.delattr(JitCallableWrapper, "_call")
        for tensors in ([*map(torch.randn, sizes)] for sizes in good):
            torch.testing.assert_close(kernel(*tensors), body(*tensors), check_stride=True)
    for sizes in bad:
        with pytest.raises(PyptoError, match=r"the sizes .* differ"):
            kernel(*map(torch.ones, sizes))
