"""The scatter family runs on our kernels, and equals torch's CPU kernels."""

import random

import pytest
import torch

from pypto.frontend.parser.entry import JitCallableWrapper
from pypto.runtime import hooks, linker
from torch_npu._device import scatters

DTYPES = [torch.float32, torch.float16, torch.int64]
MORE_DTYPES = [torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.int16, torch.int32]


# Each takes data, an axis, an index full of duplicates, and values of at least the index's shape.
CALLS = {
    "scatter": lambda x, d, i, v: x.scatter(d, i, v),
    "scatter_": lambda x, d, i, v: x.scatter_(d, i, v),
    "scatter of a number": lambda x, d, i, v: x.scatter(d, i, 3),
    "scatter out": lambda x, d, i, v: torch.scatter(x, d, i, v, out=x.new_empty(0)),
    "scatter add": lambda x, d, i, v: x.scatter_(d, i, 2, reduce="add"),
    "scatter multiply": lambda x, d, i, v: x.scatter(
        d, i, -1 if x.is_signed() else 3, reduce="multiply"
    ),
    "scatter_add": lambda x, d, i, v: x.scatter_add(d, i, v),
    "gather": lambda x, d, i, v: x.gather(d, i),
    "index_copy_": lambda x, d, i, v: x.index_copy_(d, *rows(x, d, i)),
    "index_put_": lambda x, d, i, v: put(x, d, i, False),
    "index_put_ adding": lambda x, d, i, v: put(x, d, i, True),
}


def rows(x, dim, index):
    index = index.flatten()[:9]
    values = torch.arange(x.numel() // x.shape[dim] * len(index), device=x.device) % 7
    return index, values.to(x.dtype).view(*x.shape[:dim], -1, *x.shape[dim + 1 :])


def put(x, dim, index, accumulate):
    index, values = rows(x, dim, index)
    return torch.ops.aten.index_put_(x, [None] * dim + [index - x.shape[dim]], values, accumulate)


def drawn(rng, dtype):
    shape = [rng.choice([1, 2, 5, 17]) for _ in range(rng.randint(1, 4))]
    shape[rng.randrange(len(shape))] = rng.choice([3, 600, 20_000 if len(shape) < 3 else 31])
    dim = rng.randrange(len(shape))
    sizes = [rng.choice([n, rng.randint(1, n)]) for n in shape]
    sizes[dim] = rng.choice([1, 7, 40])
    x = torch.randint(0, 9, shape[::-1]).to(dtype).permute(*reversed(range(len(shape))))
    values = torch.randint(0, 9, [n + rng.randint(0, 1) for n in sizes]).to(dtype)
    return rng.choice([x, x.contiguous()]), dim, torch.randint(0, shape[dim], sizes), values


def on_npu(arguments):
    return [x.npu() if torch.is_tensor(x) else x for x in arguments]


@pytest.fixture
def launches(monkeypatch):
    seen = []
    monkeypatch.setattr(hooks, "observer", lambda run, written: (seen.append(run), run()))
    return seen


@pytest.fixture(autouse=True)
def one_thread():
    """With more, torch's own order among duplicates is not fixed."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(scatters, "_FEW", 0)
    monkeypatch.setattr(scatters, "_is_put_in_order", lambda *args: False)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("name", CALLS)
def test_results_equal_the_cpus_and_come_from_a_kernel(name, launches, exhaustive):
    rng = random.Random(name)
    for dtype in DTYPES + MORE_DTYPES if exhaustive else [rng.choice(DTYPES)]:
        for _ in range(30 if exhaustive else 5):
            arguments = drawn(rng, dtype)
            launches.clear()
            actual = CALLS[name](*on_npu(arguments))
            assert launches
            assert actual.is_npu and torch.equal(actual.cpu(), CALLS[name](*arguments))


def test_the_last_duplicate_wins_on_any_number_of_threads():
    x, values = torch.zeros(31, 5000), torch.randn(64, 5000)
    index = torch.randint(0, 31, values.shape)
    expected = x.scatter(0, index, values), x.scatter_add(0, index, values)
    torch.set_num_threads(3)
    x, index, values = on_npu([x, index, values])
    assert torch.equal(x.scatter(0, index, values).cpu(), expected[0])
    assert torch.equal(x.scatter_add(0, index, values).cpu(), expected[1])


@pytest.mark.parametrize("count", [1, 46, 48, 511, 513, 3000])
@pytest.mark.parametrize("name", ["index_copy_", "index_add_", "index_put_"])
def test_duplicate_rows_keep_their_order_where_torch_takes_the_small_calls(name, count, launches):
    def update(x, index, values):
        return (
            x.index_put_([index], values)
            if name == "index_put_"
            else getattr(x, name)(0, index, values)
        )

    arguments = torch.zeros(3, 64), torch.randint(3, [count]), torch.randn(count, 64)
    expected = update(arguments[0].clone(), *arguments[1:])
    torch.set_num_threads(3)
    assert torch.equal(update(*on_npu(arguments)).cpu(), expected)
    assert bool(launches) == (count > {"index_put_": 46, "index_copy_": 511}.get(name, count))


def test_a_new_size_compiles_nothing():
    def scatter(n):
        x = torch.ones(n, n + 1).npu()
        x.scatter(0, torch.zeros_like(x, dtype=torch.long), x * 2)

    scatter(5)
    before = linker.statistics.seconds, len(JitCallableWrapper._kernel_module_cache)
    scatter(9)
    scatter(300)
    assert before == (linker.statistics.seconds, len(JitCallableWrapper._kernel_module_cache))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("bad", [4, -9, 2**32 + 1])
@pytest.mark.parametrize("name", CALLS)
def test_a_bad_index_raises_as_on_the_cpu(name, bad):
    bad += 4 * name.startswith("index_put_")
    arguments = torch.ones(4, 3), 0, torch.tensor([[0, bad, 1]]), torch.ones(1, 3)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        CALLS[name](*arguments)
    with pytest.raises(expected.type) as actual:
        CALLS[name](*on_npu(arguments))
    assert str(actual.value) == str(expected.value)
