"""What the tests of the fused operators share: `from npu.operators import checks`."""

import contextlib
import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu  # noqa: F401
from pypto.runtime import linker

FLOATS = torch.bfloat16, torch.float16, torch.float32
_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-20}

slow = pytest.mark.skipif("not config.getoption('--all')", reason="runs with --all")


def sample(count, cases):
    """For `parametrize`: the first cases, and with `--all` the others."""
    others = (case if type(case) is tuple else (case,) for case in cases[count:])
    return [*cases[:count], *(pytest.param(*case, marks=slow) for case in others)]


def draw(*shape, dtype=torch.float32, strided=False):
    """Normal values on the CPU."""
    x = torch.randn(shape).to(dtype)
    return spread(x) if strided else x


def spread(x, step=1):
    """The same values inside a larger tensor, with NaN or a large number between them.

    The last axis has a stride of `step`, and the others are not those of a dense tensor.
    """
    if x.dim() == 0:
        return x
    filler = torch.nan if x.is_floating_point() else 99
    shape = *(n + 1 for n in x.shape[:-1]), x.shape[-1] * step + 3
    whole = torch.full(shape, filler, device=x.device).to(x.dtype)
    return whole[(*[slice(1, None)] * (x.dim() - 1), slice(3, None, step))].copy_(x)


def to(device, values):
    """Copies of the tensors in any nest of `values`, with their strides and `requires_grad`."""

    @functools.cache  # A tensor that is there twice stays one.
    def copy(x):
        memory = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        view = memory.to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
        return view.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, values)


def call(operator, *args, **kwargs):
    """Runs it on the device, and gives its results, which must be contiguous, on the CPU."""
    args, kwargs = to("npu", (args, kwargs))
    results = operator(*args, **kwargs)
    assert all(x.is_npu and x.is_contiguous() for x in _tensors(results))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def wide(values):
    """Copies on the CPU, the floats in FP64: the arguments of a formula."""

    def copy(x):
        dtype = torch.float64 if x.is_floating_point() else x.dtype
        return x.detach().cpu().to(dtype, copy=True).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, values)


def close(actual, exact, dtype, *, slack=1.0, atol=None):
    """`actual` is `exact` rounded to `dtype`, give or take FP32's error at the largest element."""
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    actual, exact = actual.detach().cpu().double(), exact.detach().double()
    if atol is None:
        largest = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
        atol = slack * (2e-6 * largest + 2**-24 * (dtype is torch.float16))
    assert_close(actual, exact, rtol=slack * _ROUNDING.get(dtype, 0), atol=atol, equal_nan=True)


def gradients(result, arguments):
    """Those of the arguments that require one, for a seeded gradient that BF16 holds exactly."""
    seeded = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    leaves = [x for x in _tensors(arguments) if x.requires_grad]
    return torch.autograd.grad(result, leaves, seeded.to(result))


def opcheck(operator, *args, **kwargs):
    """On CPU tensors, for which alone torch checks gradients."""
    torch.library.opcheck(operator, *to("cpu", (args, kwargs)))


def compiles(function, *args, backend="aot_eager", dynamic=None, device="npu"):
    """One graph gives the results and the writes of the plain call, bit for bit."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=dynamic)
    plain, traced = to(device, args), to(device, args)
    _same((compiled(*traced), traced), (function(*plain), plain))


def replays(function, first, second):
    """A graph captured with the arguments `first`, and then given the values of `second`."""
    static, plain, graph = to("npu", first), to("npu", second), torch.npu.NPUGraph()
    with torch.no_grad():
        with torch.npu.graph(graph):
            results = function(*static)
        for tensor, values in zip(_tensors(static), _tensors(plain), strict=True):
            tensor.copy_(values)
        graph.replay()
        _same((results, static), (function(*plain), plain))


@contextlib.contextmanager
def no_compilation():
    before = linker.statistics.compilations
    yield
    assert linker.statistics.compilations == before


def _same(actual, expected):
    for a, b in zip(_tensors(actual), _tensors(expected), strict=True):
        assert (a.dtype, a.device) == (b.dtype, b.device)
        assert_close(wide(a), wide(b), rtol=0, atol=0, equal_nan=True)


def _tensors(values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x)]
