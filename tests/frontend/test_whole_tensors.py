"""Kernels on whole tensors with dynamic axes. Each body runs in PyTorch too, as its own oracle."""

import itertools

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import PyptoError
from pypto.runtime.jit import JitCallableWrapper

Vector, Rows = Tensor([DYNAMIC]), Tensor([DYNAMIC, STATIC])
Matrix, Batch = Tensor([DYNAMIC, DYNAMIC]), Tensor([DYNAMIC, DYNAMIC, STATIC])


def softmax_of_rows(x: Matrix):
    return x.softmax(-1)


def softmax_of_a_vector(x: Vector):
    return x.softmax(0)


def batch_norm(x: Rows):
    return (x - x.mean(0)) / x.var(0), x.amax(0)


def products(x: Matrix, w: Matrix):
    y = x @ w
    return y - y.mean(0), x.T @ y


def layer(x: Batch, w: Tensor()):
    return x + (x.tanh() @ w).relu() @ w.T


def attention(q: Batch, k: Batch):
    return (q @ k.mT).tril(2).softmax(-1) @ k


def self_attention(x: Rows, w: Tensor()):
    q, k, v = (x @ w).chunk(3, -1)
    return (q @ k.T / 20).softmax(-1) @ v


def differences(x: Matrix):
    return x[1:] - x[:-1], x[:, x.shape[1] // 2 :] * 2, x[-1]


def flattened(x: Batch):
    return x.reshape(-1, x.shape[2]).cumsum(0).reshape(x.shape[0], x.shape[1], 2, -1)


def shifts_of_shifts(x: Vector):
    for k in range(7):
        x = x[2**k :] + x[: -(2**k)]
    return x, (x * 1).fill_(3)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (softmax_of_rows, [[(19, 5000)], [(1, 1)], [(0, 3)]]),
        (softmax_of_a_vector, [[(100_000,)], [(3,)]]),
        (batch_norm, [[(9000, 10)], [(2, 10)]]),
        (products, [[(600, 9), (9, 1100)], [(4200, 3), (3, 2)], [(3, 0), (0, 2)]]),
        (layer, [[(3, 200, 8), (8, 5)], [(7, 1, 8), (8, 5)], [(0, 4, 8), (8, 5)]]),
        (attention, [[(2, 70, 8), (2, 1100, 8)], [(1, 1, 8), (1, 3, 8)]]),
        (self_attention, [[(130, 8), (8, 12)]]),
        (differences, [[(40, 7)], [(1, 1)]]),
        (flattened, [[(3, 5, 4)]]),
        (shifts_of_shifts, [[(300,)], [(5,)]]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_one_trace_serves_every_size(backend, body, shapes):
    kernel, known = pypto.jit(body), set(JitCallableWrapper._kernel_module_cache)
    for sizes in shapes:
        tensors = [torch.randn(shape) for shape in sizes]
        wanted = body(*(x.double() for x in tensors))
        torch.testing.assert_close(
            kernel(*tensors), wanted, check_dtype=False, rtol=1e-4, atol=2e-3
        )
    assert len(JitCallableWrapper._kernel_module_cache.keys() - known) == 1


def test_a_long_sum_does_not_drift(backend):
    @pypto.jit
    def total(x: Vector):
        return x.sum()

    assert total(torch.full([2**22], 0.1)).item() == pytest.approx(2**22 * 0.1, rel=1e-5)


def test_extremes_of_nothing_and_of_infinities(backend):
    @pypto.jit
    def largest(x: Rows):
        return x.amax(0)

    assert largest(torch.full([3, 1], -torch.inf)).item() == -torch.inf
    assert largest(torch.empty(0, 1)).item() == torch.finfo().min


def test_statements_keep_their_order(backend):
    def step(p: Vector, m: Vector, g: Vector):
        old = m * 1
        m[:] = 0.5 * m + g
        p[:] = p - m * old
        g[1:] = g[:-1] + p[1:].sum()

    ours = [torch.randint(-3, 3, [70_000]).float() for _ in range(3)]
    theirs = [x.clone() for x in ours]
    pypto.jit(step)(*ours)
    step(*theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_tensors_name_the_positions_of_a_store(backend):
    def update(x: Rows, cache: Batch, labels: Vector, slots: Vector):
        x[slots, labels] -= 1
        cache[:, slots] = x
        cache[cache > 1] = 0

    labels, slots = torch.tensor([2, -1, 0]), torch.tensor([1, 2, 0])
    ours = [torch.randn(3, 4), torch.randn(2, 5, 4)]
    theirs = [x.clone() for x in ours]
    pypto.jit(update)(*ours, labels, slots)
    update(*theirs, labels, slots)
    torch.testing.assert_close(ours, theirs)


def test_debugging_keeps_the_axes_of_slices_dynamic(monkeypatch):
    def heads(x: Batch):
        return x[:, 2:-2], x[..., :4].view(x.shape[0], x.shape[1], 2, 2)

    monkeypatch.setenv("PYPTO_DEBUG", "1")
    x = torch.randn(2, 3, 8)
    torch.testing.assert_close(pypto.jit(heads)(x), heads(x))


def test_lengths_from_data(backend):
    @pypto.jit
    def means(x: Rows, starts: Vector):
        out = pypto.zeros(starts.shape[0] - 1, x.shape[1])
        for i in pypto.loop(starts.shape[0] - 1):
            out[i] = x[starts[i] : starts[i + 1]].mean(0)
        return out

    x, starts = torch.randn(50, 3), [0, 17, -20, 99]
    wanted = torch.stack([x[a:b].mean(0) for a, b in itertools.pairwise(starts)])
    torch.testing.assert_close(means(x, torch.tensor(starts)), wanted)


def test_a_tail_stays_short_beside_a_dynamic_axis(backend):
    @pypto.jit
    def last_peaks(x: Rows):
        kept, carried = x[:, 64:128] - 10, x[:, 0:64] - 10
        peaks = pypto.zeros(x.shape[0], 1)
        for j in pypto.loop(0, x.shape[1], 64):
            peaks[:] = kept.amax(1, keepdim=True)
            carried = x[:, j : j + 64] - 10
        return peaks, carried.amax(1, keepdim=True)

    x = torch.randn(5, 100)
    wanted = (x[:, 64:] - 10).amax(1, keepdim=True)
    torch.testing.assert_close(last_peaks(x), (wanted, wanted))


def test_a_variable_takes_its_size_from_other_operands(backend):
    @pypto.jit
    def recurrence(x: Batch, w: Tensor(), h: Rows):
        moved = h * 1
        for t in pypto.loop(x.shape[0]):
            h = (x[t] + h @ w).tanh()
            moved[:] = (x[t] + moved @ w).tanh()
        return h, moved

    x, w, h = torch.randn(5, 7, 8), torch.randn(8, 8), torch.randn(7, 8)
    got = recurrence(x, w, h)
    for row in x:
        h = (row + h @ w).tanh()
    torch.testing.assert_close(got, (h, h), rtol=1e-3, atol=1e-4)


def test_a_kernel_returns_from_where_its_python_does(backend):
    @pypto.jit
    def shift(x: Rows, bias: Tensor() = None):
        if bias is None:
            return x * 2
        return x + bias, x

    x = torch.randn(3, 2)
    torch.testing.assert_close(shift(x), x * 2)
    torch.testing.assert_close(shift(x, x[0]), (x + x[0], x))


def adds(x: Rows, y: Rows):
    return x + y


def multiplies(x: Rows, y: Rows):
    return x.T @ y


def reshapes(x: Rows, y: Rows):
    return x.reshape(y.shape[0], 4)


def moves(x: Rows, y: Rows):
    y[:] = x + 1


def moves_one_row(x: Rows, y: Rows):
    y[:] = x.sum(0, keepdim=True)


def stores_columns(x: Rows, y: Rows):
    y[:, :2] = x[:, :2] * 2


@pytest.mark.parametrize("body", [adds, multiplies, reshapes, moves, moves_one_row, stores_columns])
def test_unequal_sizes_are_refused_at_their_line(body):
    y = torch.zeros(6, 4)
    with pytest.raises(PyptoError, match=r"the sizes .* differ") as caught:
        pypto.jit(body)(torch.ones(5, 4), y)
    assert f"{__file__}:{body.__code__.co_firstlineno + 1}" in str(caught.value)
    assert not y.any()


def test_sizes_in_a_branch_matter_only_if_it_is_taken(backend):
    @pypto.jit
    def maybe(x: Rows, y: Rows, flag: Tensor(), out: Rows):
        if flag[0]:
            out[:] = x + y

    x, y, out = torch.ones(5, 4), torch.ones(6, 4), torch.zeros(5, 4)
    maybe(x, y, torch.tensor([0]), out)
    assert not out.any()
    with pytest.raises(PyptoError, match="add needs them equal"):
        maybe(x, y, torch.tensor([1]), out)


def test_a_gradient_of_embeddings_is_rounded_once(backend):
    @pypto.jit
    def accumulate(table: Tensor(), tokens: Vector, grad: Rows):
        table.index_add_(0, tokens, grad)

    table, grad = torch.randint(9, [7, 4]).bfloat16(), torch.randint(9, [900, 4]).bfloat16()
    tokens = torch.randint(5, [900])
    wanted = table.float().index_add(0, tokens, grad.float()).bfloat16()
    accumulate(table, tokens, grad)
    assert torch.equal(table, wanted)
