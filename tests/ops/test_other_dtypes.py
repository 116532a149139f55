"""Operands that Ascend has no instruction for, but whose meaning is clear."""

import pytest
import torch
from ops.harness import assert_same, data, run

import pypto

pytestmark = pytest.mark.usefixtures("backend")


def test_arithmetic_on_bool_is_that_of_torch():
    def body(a, b):
        return a + b, a * b, pypto.minimum(a, b), a < b, a >= 1, pypto.bitwise_xor(a, b), a / 2

    a, b = torch.tensor([False, False, True, True]), torch.tensor([False, True, False, True])
    expected = a + b, a * b, a.minimum(b), a < b, a >= 1, a ^ b, a / 2
    results = run(body, data(a, "BOOL"), data(b, "BOOL"))
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


def test_arithmetic_on_8_bit_floats_rounds_each_result():
    def held(x):
        return x.to(torch.float8_e4m3fn).float()

    a, b = held(torch.randn(40)), held(torch.randn(40))
    results = run(
        lambda a, b: (a * b + 0.3, a.exp(), a > b, a == 0.3), data(a, "FP8E4M3"), data(b, "FP8E4M3")
    )
    expected = held(held(a * b) + 0.3), held(a.exp()), a > b, a == held(torch.tensor(0.3))
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


def test_reductions_of_bool_are_those_of_torch():
    def body(x):
        return x.sum(1), x.amax(1), x.amin(1), x.argmax(1), x.cumsum(1)

    x = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 1, 1]])
    for actual, wanted in zip(run(body, data(x, "BOOL", (4, 5))), body(x), strict=True):
        assert_same(actual, wanted)


def test_roots_and_quotients_of_doubles_keep_their_precision():
    x = torch.rand(20, dtype=torch.float64)
    result = run(lambda x: x.sqrt() / 3 + x.rsqrt() + x.reciprocal(), data(x, "DOUBLE"))
    assert_same(result, x.sqrt() / 3 + x.rsqrt() + x.reciprocal(), rtol=1e-15)


def test_fmod_of_integers_has_the_sign_of_the_dividend():
    a, b = torch.tensor([7, -7, 7, -7, -6, -128]), torch.tensor([3, 3, -3, -3, 3, 127])
    assert_same(run(pypto.fmod, data(a, "INT8"), data(b, "INT8")), a.fmod(b))


def test_quant_mx_takes_any_float_to_any_block_format():
    x = torch.randn(3, 64)
    q, scales = run(lambda x: pypto.quant_mx(x, pypto.DT_FP8E5M2), data(x))
    runs = x.reshape(3, 2, 32)
    expected = (runs.abs().amax(-1, keepdim=True).log2().floor() - 15).exp2()
    assert_same(scales, expected.reshape(3, 1, 2))
    assert_same(q, (runs / expected).clamp(-57344, 57344).to(torch.float8_e5m2).float().flatten(1))


def test_pad_reaches_beyond_the_last_two_axes():
    x, widths = torch.randn(2, 3, 4), (0, 1, 0, 0, 0, 2)
    padded = run(lambda x: pypto.pad(x, widths, value=7), data(x))
    assert_same(padded, torch.nn.functional.pad(x, widths, value=7))


def test_the_first_word_of_a_counter_may_be_anything():
    def body():
        counters = [pypto.SymbolicScalar("offset"), 2], [-1, 2]
        return [pypto.uniform([2], [7], counter, [1], pypto.DT_FP32) for counter in counters]

    for numbers in run(body):
        assert_same(numbers, [0.2800094, 0.6868674], atol=1e-7)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["INT64", "DOUBLE"])
def test_64_bit_values_sort_by_both_their_words(dtype, descending):
    x = torch.randint(-3, 3, (2, 70)) * 2**32 + torch.randint(4, (2, 70)) * 2**30
    if dtype == "DOUBLE":
        x = x.double() * 2**-20 + 2**30 * x.sign()
        x[0, :4] = torch.tensor([torch.nan, -0.0, -torch.inf, 0.0])
    order, (_, best) = (
        run(lambda x: pypto.argsort(x, -1, descending), data(x, dtype)),
        run(lambda x: pypto.topk(x, 9, largest=descending), data(x, dtype)),
    )
    wanted = x.argsort(dim=-1, descending=descending, stable=True)
    assert (order.tolist(), best.tolist()) == (wanted.tolist(), wanted[:, :9].tolist())
