"""Long sums, and where 16-bit floats are rounded."""

import pytest
import torch

import pypto
from pypto import DT_BF16, Tensor

every_backend = pytest.mark.parametrize("backend", ["interpreter", "cpu", "gpu"], indirect=True)


def apply(op, *inputs, like):
    """`op(*inputs)` as a kernel, whose result has the shape and dtype of `like`."""

    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), c: Tensor(), out: Tensor()):
        out[:] = op(*(a, b, c)[: len(inputs)])

    kernel(*(inputs * 3)[:3], out := torch.empty(like.shape, dtype=like.dtype))
    return out


def assert_near(op, x, exact):
    got = apply(op, x, like=exact.float())
    assert ((got - exact).abs() <= 1e-5 * exact.abs()).all()


@pytest.mark.sampled
@every_backend
@pytest.mark.parametrize("name", ["sum", "cumsum"])
@pytest.mark.parametrize(("shape", "dim"), [((2**18 + 5, 3), 0), ((1, 2**20 + 77), 1)])
def test_the_error_of_a_sum_does_not_grow_with_its_length(backend, name, shape, dim):
    x = torch.full(shape, 0.1)
    assert_near(lambda t: getattr(t, name)(dim), x, getattr(x.double(), name)(dim))


@pytest.mark.parametrize("dim", [0, 1])
def test_long_norms_and_variances_are_accurate(backend, dim):
    x = (30_000 + torch.randn(2**19, 2)).transpose(0, dim).contiguous()
    assert_near(lambda t: pypto.var(t, dim), x, x.double().var(dim))
    x = (x > 30_003) * 0.7
    assert_near(lambda t: pypto.softmax(t, dim), x, x.double().softmax(dim))
    x += 0.3
    assert_near(pypto.rms_norm, x, torch.rms_norm(x.double(), x.shape[-1:], eps=1e-6))


@pytest.mark.parametrize("length", [0, 1, 128, 129, 8192, 8193, 20_001])
def test_a_long_sum_of_run_time_length_takes_each_term_once(backend, length):
    @pypto.jit
    def kernel(x: Tensor([pypto.DYNAMIC, 1]), wide: Tensor([pypto.DYNAMIC, 5]), out: Tensor()):
        out[0:, 0:] = pypto.sum(x[0:32768, :], 0, keepdim=True)
        out[0:, 1:] = pypto.sum(wide[0:32768, :], 0, keepdim=True)

    x = torch.randint(1, 99, (length, 6)).float()
    x[:1, 3] = torch.inf
    kernel(x[:, :1].contiguous(), x[:, 1:].contiguous(), out := torch.empty(1, 6))
    assert torch.equal(out, x.sum(0, keepdim=True))


MAXIMA = {
    "kept": lambda x: x - x.amax(1, True),
    "unsqueezed": lambda x: x - pypto.unsqueeze(x.amax(1), 1),
    "reshaped": lambda x: x - pypto.expand_clone(x.amax(1).reshape([4, 1]), [4, 8]),
    "transposed": lambda x: x - x.transpose(0, 1).amax(0, True).transpose(0, 1),
    "viewed": lambda x: x[0:4, 0:8] - x.amax(1, True),
    "joined": lambda x: pypto.concat([x[:, 0:4], x[:, 4:8]], 1) - x.clone().amax(1, True),
    "padded": lambda x: x - pypto.pad(x, (0, 8), value=-torch.inf).amax(1, True),
    "aliased": lambda x: x - pypto.reshape(x.amax(1), [4, 1], inplace=True),
    "of an alias": lambda x: x - pypto.reshape(x, [4, 1, 8], inplace=True).amax(2),
    "gathered": lambda x: x - pypto.gather(x, 1, pypto.argmax(x, 1, True)),
    "selected": lambda x: x - pypto.index_select(x.amax(1, True), 0, pypto.arange(4)),
    "best": lambda x: x - pypto.topk(x, 1)[0],
}


@pytest.mark.parametrize("name", MAXIMA)
def test_a_16_bit_value_less_its_maximum_is_zero_there(backend, name):
    a, b = torch.randn(2, 4, 8).bfloat16()
    exact = a.float() * b.float()
    got = apply(lambda s, t: MAXIMA[name](s * t), a, b, like=a)
    assert torch.equal(got, (exact - exact.amax(1, True)).bfloat16())


def test_a_maximum_is_zero_in_a_later_loop_too(backend):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
        x = a * b
        top = x.amax(1, True)
        for j in pypto.loop(0, 8, 2):
            out[0:, j:] = x[:, j : j + 2] - top

    kernel(*torch.randn(2, 4, 8).bfloat16(), out := torch.empty(4, 8).bfloat16())
    assert out.amax(1).tolist() == [0] * 4


@pytest.mark.parametrize("side", [0, 1, 2])
def test_a_maximum_leaves_a_branch_unrounded(backend, side):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), side: Tensor(), out: Tensor()):
        x, top = a * b, a[:, 0:1]
        if side[0] > 0:
            top = x.amax(1, True)
        if side[0] > 1:
            top = x.amin(1, True)
        out[:] = x - top[0:4, :]

    a, b = torch.randn(2, 4, 8).bfloat16()
    kernel(a, b, torch.tensor([side]), out := torch.empty_like(a))
    exact = a.float() * b.float()
    top = [a[:, 0:1], exact.amax(1, True), exact.amin(1, True)][side]
    assert torch.equal(out, (exact - top).bfloat16())


@pytest.mark.parametrize("trips", [0, 2])
def test_a_write_to_an_alias_replaces_the_unrounded_value(backend, trips):
    @pypto.jit
    def kernel(a: Tensor(), trips: Tensor(), out: Tensor()):
        x = a * 2.0
        flat = pypto.reshape(x, [4], inplace=True)
        for _ in pypto.loop(trips[0]):
            flat[0:] = flat + 1.0
        out[0:, :] = x + 0.0
        x[0:, :] = a
        out[2:, :] = (flat + 0.0).reshape([2, 2])

    a = torch.arange(4.0).view(2, 2).half()
    kernel(a, torch.tensor([trips]), out := torch.empty(4, 2).half())
    assert torch.equal(out, torch.cat([a * 2 + trips, a]))


@every_backend
def test_a_row_of_finite_fill_has_an_even_softmax(backend):
    def by_hand(t, keep):
        scores = pypto.where(keep, t, pypto.Element(DT_BF16, -1e9))
        weights = pypto.exp(scores - pypto.amax(scores, -1, keepdim=True))
        return weights / pypto.sum(weights, -1, keepdim=True)

    x, keep = torch.randn(4, 8).bfloat16(), torch.arange(32).view(4, 8) > 10
    exact = x.float().masked_fill(~keep, -1e9).softmax(-1)
    torch.testing.assert_close(apply(by_hand, x, keep, like=x), exact.bfloat16())


@pytest.mark.parametrize("name", ["sum", "cumsum"])
def test_a_16_bit_sum_takes_and_gives_unrounded_values(backend, name):
    one, small = torch.ones(1).bfloat16(), torch.full((1,), 2.0**-12).bfloat16()
    assert apply(lambda a, b: getattr(a + b, name)(0) - a, one, small, like=one) == small


@pytest.mark.sampled
@every_backend
@pytest.mark.parametrize("name", ["index_add", "index_add_"])
def test_additions_to_16_bit_floats_do_not_stall(backend, name):
    x, source = torch.zeros(2, 4).bfloat16(), torch.ones(600, 4).bfloat16()
    index = (torch.arange(600) % 2).int()
    got = apply(lambda t, i, s: getattr(pypto, name)(t, 0, i, s), x, index, source, like=x)
    assert torch.equal(got, torch.full_like(x, 300))


@every_backend
@pytest.mark.parametrize("count", [1, 24])
def test_index_add_rounds_once_for_each_call(backend, count):
    @pypto.jit
    def kernel(x: Tensor([2, pypto.DYNAMIC, 3]), index: Tensor([pypto.DYNAMIC]), source: Tensor()):
        for k in pypto.loop(0, index.shape[0], count):
            part = source[:, k : k + count, :]
            pypto.index_add_(x, 1, index[k : k + count], part, alpha=0.3)

    x, source = torch.randn(2, 5, 3).half(), torch.randn(2, 40, 3).half()
    index, wanted = torch.randint(-1, 4, (40,)), x.clone()
    for rows, terms in zip(index.split(count), (source.float() * 0.3).split(count, 1)):
        wanted = wanted.float().index_add(1, rows[rows >= 0], terms[:, rows >= 0]).half()
    kernel(x, index, source)
    assert torch.equal(x, wanted)


@every_backend
def test_index_put_rounds_once_for_each_place(backend):
    @pypto.jit
    def kernel(x: Tensor(), rows: Tensor(), columns: Tensor(), values: Tensor()):
        pypto.index_put_(x, (rows, columns), values, accumulate=True)

    x, values = torch.randn(3, 3).bfloat16(), torch.randn(60).bfloat16()
    rows, columns = torch.randint(3, (60,)), torch.randint(3, (60,)).to(torch.uint8)
    places = rows[1:], columns[1:].long()
    wanted = x.float().index_put(places, values[1:].float(), accumulate=True).bfloat16()
    rows[0] = 1 - 2**32  # its low word is that of row 1
    kernel(x, rows, columns, values)
    assert torch.equal(x, wanted)
