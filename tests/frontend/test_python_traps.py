"""Python that would take a run-time value for a compile-time one is right, or refused."""

import collections
import contextlib

import forms
import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import FeError


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize("debug", "01")
def test_enumerate_counts_the_iterations_of_a_loop(backend, rows, debug, monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", debug)

    @pypto.jit
    def kernel(x: Tensor([DYNAMIC]), out: Tensor()):
        for n, i in enumerate(pypto.loop(0, x.shape[0], 2), start=1):
            out[n:] = x[i : i + 1]

    x, out = torch.arange(1.0, rows + 1), torch.zeros(5)
    kernel(x, out)
    assert out.tolist() == [0, *x[::2].tolist(), 0, 0, 0, 0][:5]


def test_a_comprehension_cannot_run_a_loop():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = pypto.concat([x[i : i + 1] for i in pypto.loop(4)])

    with pytest.raises(FeError, match="must be run by a `for` statement"):
        kernel(torch.ones(4), torch.ones(4))


@pytest.mark.parametrize("form", forms.FORMS)
@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda x, i: max(x, x + 1), "a tensor cannot be a condition"),
        (lambda x, i: min(0.0, x), "a tensor cannot be a condition"),
        (lambda x, i: x * all([x > 0]), "a tensor cannot be a condition"),
        (lambda x, i: x * (i in {1, 2}), "not concrete"),
        (lambda x, i: x * {0: 10.0}.get(i, 1.0), "not concrete"),
        (lambda x, i: torch.exp(x), "torch's exp cannot take a pypto.Tensor"),
    ],
)
def test_what_python_cannot_decide_is_refused(form, use, text):
    def body(x, out):
        for i in pypto.loop(4):
            out[:] = use(x, i)

    with pytest.raises(Exception, match=text):
        forms.run(form, body, torch.ones(4), torch.ones(4))


def test_enumerate_counts_the_chunks_of_every_factor(backend):
    @pypto.jit
    def kernel(n: Tensor(), out: Tensor()):
        for count, (_, k) in enumerate(pypto.loop_unroll(n[0], unroll_list=[4, 2])):
            out[count] = k

    kernel(torch.tensor([11]), out := torch.zeros(5, dtype=torch.int32))
    assert out.tolist() == [4, 4, 2, 1, 0]


def accumulates(x, out):
    for i in pypto.loop(2):
        out += x[i : i + 1]


def assigns(x, out):
    if out.shape == [1]:
        out = x[0:1] * 2.0


def aliases(x, out):
    out = x  # noqa: F841


def declares_and_moves(x, out):
    out = pypto.tensor([2], pypto.DT_FP32)
    out[:] = x


def declares_and_assembles(x, out):
    out = pypto.zeros(2)
    pypto.assemble(x, [0], out)


@pytest.mark.parametrize(
    "body", [accumulates, assigns, aliases, declares_and_moves, declares_and_assembles]
)
def test_an_output_that_is_only_rebound_is_refused(body):
    with pytest.raises(FeError, match=r"only rebinds the name 'out'"):
        forms.run("jit", body, torch.ones(2), torch.zeros(1))


def test_a_parameter_may_be_rebound_if_the_result_is_read_or_is_an_alias():
    def body(x, unused, out):
        x = x * 2.0
        unused = pypto.reshape(unused, [1, 2], inplace=True)
        out[:] = x

    forms.run("jit", body, torch.ones(2), torch.ones(2), out := torch.zeros(2))
    assert out.tolist() == [2, 2]


def test_a_parameter_may_be_rebound_to_another_that_is_then_written():
    def body(x, unused, out):
        unused = out
        unused[:] = x

    forms.run("jit", body, torch.ones(2), torch.ones(2), out := torch.zeros(2))
    assert out.tolist() == [1, 1]


def counting(compute, step):
    @pypto.jit
    def kernel(n: Tensor(), out: Tensor()):
        state = {"count": 0}
        for i in pypto.loop(n[0]):
            out[i] = compute(state["count"])
            state["count"] += step(n)

    kernel(torch.tensor([3, 1]), out := torch.zeros(3, dtype=torch.int32))
    return out.tolist()


@pytest.mark.parametrize(
    "compute", [lambda c: (c - 1) % 4, lambda c: -(-c // 4), lambda c: c & 2, lambda c: c | 4]
)
def test_a_python_int_does_not_silently_get_the_arithmetic_of_a_scalar(backend, compute):
    with pytest.raises(pypto.error.PyptoRtError, match="depends on the path taken"):
        counting(compute, lambda n: 1)


@pytest.mark.parametrize(
    "compute", [lambda c: (c + 3) % 4, lambda c: -4 * c // 2, lambda c: (c > 0) & (c < 2)]
)
def test_a_python_int_may_have_it_where_the_two_agree(backend, compute):
    assert counting(compute, lambda n: 1) == [compute(c) for c in range(3)]


def test_a_sum_of_scalars_keeps_their_arithmetic(backend):
    assert counting(lambda c: (c - 1) % 4, lambda n: n[1]) == [-1, 0, 1]


def test_a_conflict_cannot_be_caught():
    @pypto.jit
    def kernel(x: Tensor()):
        scale = 1.0
        for _ in pypto.loop(3):
            scale *= 2
        with contextlib.suppress(Exception):
            x[:] = x * scale

    with pytest.raises(FeError, match=r"(?s)Conflicted var scale.*x \* scale"):
        kernel(torch.ones(1))


@pytest.mark.parametrize("compute", [lambda size: size**-0.5, lambda size: size // 2])
def test_a_memo_that_a_loop_has_filled_serves_the_next_call(compute):
    memo = {}

    @pypto.jit
    def kernel(x: Tensor(), trips: Tensor()):
        for _ in pypto.loop(trips[0]):
            if 4 not in memo:
                memo[4] = compute(4)
            x[:] = x * memo[4]

    x = torch.ones(1)
    for trips in 0, 2, 1:
        kernel(x, torch.tensor([trips]))
    assert x.item() == compute(4) ** 3


class Left:
    def __add__(self, other):
        return 1

    def __lt__(self, other):
        return 1

    def __gt__(self, other):
        return 2


class Right(Left):
    def __radd__(self, other):
        return 2


def counted():
    counter = collections.Counter(a=2)
    counter.update(a=3)
    counter.update("aab")
    return counter["a"]


def replaced_forward():
    layers = torch.nn.Sequential(torch.nn.Identity())
    layers.forward = lambda x: 8
    return layers(1)


def echo():
    yield (yield)


def sent(generator):
    next(generator)
    return generator.send(7)


def by_expression():
    _ = yield from echo()


def by_statement():
    yield from echo()


@pytest.mark.parametrize(
    "compute",
    [
        counted,
        replaced_forward,
        lambda: Left() + Right(),
        lambda: Right() + Left(),
        lambda: Left() < Right(),
        lambda: sent(by_expression()),
    ],
)
def test_the_rewrite_keeps_the_meaning_of_compile_time_python(compute):
    @pypto.jit
    def kernel(out: Tensor()):
        out[0] = compute()

    kernel(out := torch.zeros(1, dtype=torch.int32))
    assert out.item() == compute()


def test_a_value_sent_to_a_yield_from_statement_is_not_lost():
    @pypto.jit
    def kernel(out: Tensor()):
        out[0] = sent(by_statement()) or 0

    with pytest.raises(FeError, match="cannot pass on what is sent"):
        kernel(torch.zeros(1, dtype=torch.int32))


def test_a_hook_for_all_modules_applies_from_the_next_call():
    layer = torch.nn.Identity()

    @pypto.jit
    def kernel(out: Tensor()):
        out[0] = layer(3)

    kernel(out := torch.zeros(1, dtype=torch.int32))
    with torch.nn.modules.module.register_module_forward_hook(lambda _, inputs, y: y * 2):
        kernel(out)
    assert out.item() == 6
