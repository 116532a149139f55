"""The places where implementations of these operations usually go wrong."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from ops import formats
from ops.harness import assert_same, bare, data, dt, launch, run, run_all

import pypto
from pypto import experimental

INF, NAN = math.inf, math.nan
EXACT = "abs neg relu sign ceil floor trunc round isnan isfinite logical_not "
INEXACT = "exp expm1 log log1p sqrt rsqrt reciprocal sigmoid tanh erf erfc atan"

pytestmark = pytest.mark.usefixtures("backend")


def test_padding_wins_no_extreme():
    values = -1 - torch.rand(3, 5)
    x = data(values, shape=(8, 32))
    top, where, low = run(lambda x: [x.amax(1), x.argmax(1), (-x).amin(0)], x)
    assert_same(top, values.amax(1))
    assert_same(where, values.argmax(1))
    assert_same(low, (-values).amin(0))


@pytest.mark.parametrize("dtype", ["FP32", "FP16", "BF16"])
@pytest.mark.parametrize("propagate_nan", [True, False])
def test_reductions_over_nothing_are_finite(dtype, propagate_nan):
    def reductions(x):
        extremes = (op(1, propagate_nan=propagate_nan) for op in (x.argmax, x.amax, x.amin))
        return [x.sum(1), pypto.prod(x, 1), *extremes]

    results = run(reductions, data(torch.zeros(2, 0), dtype, (2, 8)))
    limit = torch.finfo(formats.TORCH[dtype]).max
    assert [result.tolist() for result in results] == [[v, v] for v in (0, 1, 0, -limit, limit)]


def test_a_fully_masked_row_is_minus_infinity_and_its_softmax_nan():
    x = data([[-INF, -INF], [-INF, 3]])
    top, shares = run(lambda x: [x.amax(1), x.softmax(1)], x)
    assert_same(top, [-INF, 3])
    assert_same(shares, [[NAN, NAN], [0, 1]])


def test_nan_propagates_through_extremes():
    def extremes(a, b):
        return [a.maximum(b), pypto.minimum(a, b), a.amax(0), pypto.clip(b, NAN, 9)]

    results = run(extremes, data([NAN, 1, INF]), data([2, NAN, -INF]))
    for result, expected in zip(results, [[NAN, NAN, INF], [NAN, NAN, -INF], [NAN], [NAN] * 3]):
        assert_same(result, expected)


SPECIAL = [NAN, -INF, -2, 3, INF]


@pytest.mark.parametrize("dtype", ["FP32", "BF16", "DOUBLE", "FP8E5M2"])
def test_extremes_of_pairs_can_ignore_nan(dtype):
    def extremes(a, b):
        pairs = (a, b), (a, NAN), (3, b)
        return [op(*pair, False) for op in (pypto.maximum, pypto.minimum) for pair in pairs]

    a, b = torch.tensor(list(itertools.product(SPECIAL, repeat=2))).T
    results = run(extremes, data(a, dtype, (40,)), data(b, dtype, (40,)))
    pairs = (a, b), (a, torch.tensor(NAN)), (torch.tensor(3.0), b)
    for result, (op, pair) in zip(results, itertools.product((torch.fmax, torch.fmin), pairs)):
        assert_same(result, op(*pair))


def test_integers_ignore_a_nan_bound():
    def bounded(x):
        return [x.maximum(NAN, propagate_nan=False), pypto.minimum(NAN, x, False)]

    for result in run(bounded, data([-128, 5, 127], "INT8")):
        assert_same(result, [-128, 5, 127])


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["FP32", "FP16", "DOUBLE", "FP8E5M2"])
@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_can_ignore_nan(dtype, dim):
    def extremes(x):
        return [op(dim, propagate_nan=False) for op in (x.amax, x.argmax, x.amin, x.argmin)]

    # Each three values lie far apart, with NaNs in between.
    rows = torch.full([len(SPECIAL) ** 3, 70], NAN)
    rows[:, [0, 21, 69]] = torch.tensor(list(itertools.product(SPECIAL, repeat=3)))
    results = run(extremes, data(rows.movedim(1, dim), dtype, (128, 128)))
    for pick, values, places in (torch.fmax, *results[:2]), (torch.fmin, *results[2:]):
        expected = functools.reduce(pick, rows.T)
        assert_same(values, expected)
        assert_same(places, (rows == expected[:, None]).int().argmax(1))


def test_digamma_has_the_poles_of_torch():
    poles = [0.0, -0.0, -1, -2, -1000, -(2.0**23), -3e38, -INF]
    x = torch.tensor([*poles, INF, NAN, 1e-40, -1e-40, 3.2e-39, -3.2e-39, 3e38, 0.5 - 2**23])
    assert_same(run(pypto.digamma, data(x)), x.digamma(), rtol=1e-6)


def test_digamma_keeps_its_relative_accuracy_at_the_root_and_beside_the_poles():
    def neighbours(x):
        steps = torch.tensor([*range(-40, 0), *range(1, 40)], dtype=torch.int32)
        return (torch.tensor(x).view(torch.int32) + steps).view(torch.float32)

    sizes = torch.logspace(-38, 38, 500)
    x = torch.cat([sizes, -sizes[:240], *map(neighbours, (1.4616325, -1.0, -7.0, -300.0))])
    assert_same(run(pypto.digamma, data(x)), x.double().digamma(), rtol=5e-7)


def test_where_does_not_leak_the_other_branch():
    operands = data([1, 0], "BOOL"), data([1, NAN]), data([INF, 2])
    assert_same(run(pypto.where, *operands), [1, 2])


@pytest.mark.parametrize("name", (EXACT + INEXACT).split())
def test_special_values_are_those_of_torch(name):
    values = torch.tensor([0.0, -0.0, INF, -INF, NAN, 1e-40, -1e-40, 3e38, -3e38, -1, 200, -200])
    expected = getattr(torch, name)(values)
    assert_same(run(getattr(pypto, name), data(values)), expected, rtol=1e-6, atol=2e-45)


def test_signbit_sees_minus_zero_and_no_nan():
    assert_same(run(pypto.signbit, data([-0.0, 0.0, -NAN, NAN, -INF])), [1, 0, 0, 0, 1])


def test_a_chain_of_16_bit_arithmetic_rounds_once():
    a, b, c = (torch.randn(256).half().float() for _ in range(3))
    result = run(lambda a, b, c: (a + b) * c + 0.1, *(data(x, "FP16") for x in (a, b, c)))
    assert_same(result, ((a + b) * c + 0.1).half())


def test_casts_comparisons_and_products_see_rounded_values():
    def uses(x):
        nudged = x + 2.0**-12
        product = pypto.matmul(nudged, x, pypto.DT_FP32)
        same = pypto.cast(nudged, pypto.DT_FP16) - x
        return [pypto.cast(nudged, pypto.DT_FP32), nudged == x, x == 1.0001, product, same + 1]

    assert [result.item() for result in run(uses, data([[1.0]], "FP16"))] == [1] * 5


def test_integer_division_rounds_each_way_and_never_traps():
    def divisions(a, b):
        return [pypto.floor_div(a, b), pypto.ceil_div(a, b), a % b]

    a, b = [7, -7, 7, -7, 5, -(2**31), -(2**31)], [2, 2, -2, -2, 0, -1, 3]
    down, up, rest = run(divisions, data(a, "INT32"), data(b, "INT32"))
    assert_same(down, [3, -4, -4, 3, 0, -(2**31), -715827883])
    assert_same(up, [4, -3, -3, 4, 0, -(2**31), -715827882])
    assert_same(rest, [1, 1, -1, -1, 0, 0, 1])


def test_powers_of_negative_bases_and_to_negative_exponents():
    bases, exponents = [-2, -2, 0, -1, -1, 1, 3, 3], [3, -1, 0, -3, -2, -5, 41, 2**30 + 1]
    result = run(pypto.pow, data(bases, "INT32"), data(exponents, "INT32"))
    assert_same(result, torch.tensor(bases).int() ** torch.tensor(exponents).int())
    assert_same(run(pypto.pow, data([-2, NAN, -2]), data([3, 0, 0.5])), [-8, 1, NAN])


def test_scalars_truncate_or_wrap_to_an_integer_dtype():
    def with_scalars(x):
        return [x.maximum(2.9), pypto.clip(x, -1.5, INF), x + 257, x >= 2.5, x == 2.0]

    results = run(with_scalars, data([-3, 2, 127], "INT8"))
    expected = [[2, 2, 127], [-1, 2, 127], [-2, 3, -128], [0, 0, 1], [0, 1, 0]]
    assert [result.tolist() for result in results] == expected


def test_the_first_operand_decides_the_valid_shape():
    full, part = data([7, 7, 7, 7]), data([4, -4], shape=(4,))
    results = run(lambda a, b: [a + b, b + a, a.maximum(b), pypto.copysign(a, b)], full, part)
    assert [x.tolist() for x in results] == [[11, 3, 7, 7], [11, 3], [7] * 4, [7, -7, 7, 7]]


def test_run_time_integers_serve_as_scalars():
    def uses(x, n):
        k = n[0]
        return [pypto.full([1], k, pypto.DT_BF16), pypto.triu(x, k), x * k, x + k > k]

    results = run(uses, data(torch.ones(2, 3)), data([2], "INT32"))
    expected = [[2], [[0, 0, 1], [0, 0, 0]], [[2] * 3] * 2, [[1] * 3] * 2]
    assert [result.tolist() for result in results] == expected


def test_topk_orders_zeros_infinities_and_nan():
    x = data([[-0.0, 0.0, -INF, NAN, INF, -0.0, 1e-45]])
    _, high, _, low = run(lambda x: [*x.topk(7), *x.topk(7, largest=False)], x)
    assert high.tolist() == [[3, 4, 6, 0, 1, 5, 2]]
    assert low.tolist() == [[2, 0, 1, 5, 6, 4, 3]]


def test_topk_fills_up_when_too_few_are_valid():
    values, positions = run(lambda x: x.topk(4), data([[-5, -3]], shape=(1, 131072)))
    assert values.tolist() == [[-3, -5, -INF, -INF]]
    assert positions.tolist() == [[1, 0, 0, 0]]


def test_topk_orders_unsigned_values_with_the_top_bit_set():
    assert run(lambda x: x.topk(3)[1], data([1, 2**32 - 1, 2**31], "UINT32")).tolist() == [1, 2, 0]


def test_negative_indices_read_zero_and_write_nothing():
    def accesses(x, index):
        reads = x.gather(0, index), pypto.index_select(x, 0, index), pypto.one_hot(index, 2)
        return [*reads, x.scatter(0, index, 9), x.index_add(0, index, pypto.ones(5))]

    results = run(accesses, data([1, 2]), data([-1, -2, -(2**32), -(2**63), 1], "INT64"))
    hot = [[0, 0]] * 4 + [[0, 1]]
    assert [x.tolist() for x in results] == [[0, 0, 0, 0, 2]] * 2 + [hot, [1, 9], [1, 3]]


def test_a_16_bit_scatter_accumulates_in_fp32():
    operands = data([256], "BF16"), data([0] * 8, "INT32")
    assert run(lambda x, i: x.scatter(0, i, 1, reduce="add"), *operands).tolist() == [264]


def test_empty_operands_give_empty_results():
    def uses(x):
        return [x.exp(), x.sum(1), x.softmax(1), x.cumsum(0), *x.topk(2), x @ pypto.ones(4, 3)]

    for x in (data(torch.zeros(0, 4)), data(torch.zeros(0, 4), shape=(8, 4))):
        assert [len(result) for result in run(uses, x)] == [0] * 7


@pytest.mark.parametrize(("k_a", "k_b"), [(3, 16), (16, 3), (0, 16)])
def test_matmul_sums_over_the_shorter_valid_k(k_a, k_b):
    a, b, k = torch.ones(2, k_a), torch.ones(k_b, 2), min(k_a, k_b)
    a[:, k:], b[k:] = NAN, NAN
    result = run(lambda a, b: a @ b, data(a, shape=(2, 16)), data(b, shape=(16, 2)))
    assert_same(result, [[k, k], [k, k]])


def test_matmul_truncates_its_scales():
    scales = torch.tensor([[1 + 2**-10 + 2**-11, 0.3]])
    packed = scales.view(torch.int32).long() + (77 << 40)

    def products(a, b, scale):
        options = {"scale": 1 + 2**-10 + 2**-11}, {"scale": 9.0, "scale_tensor": scale}
        return [pypto.matmul(a, b, pypto.DT_FP16, extend_params=extras) for extras in options]

    results = run(products, data([[1]], "INT8"), data([[1, 1]], "INT8"), data(packed, "INT64"))
    assert [x.tolist() for x in results] == [[[1 + 2**-10] * 2], [[1 + 2**-10, 1228 / 4096]]]


@pytest.mark.parametrize(("mode", "steps"), [("NONE", 0.5), ("RINT", 0), ("ROUND", 1)])
def test_trans_mode_rounds_the_operands(mode, steps):
    def product(a, b):
        extras = {"trans_mode": pypto.TransMode[f"CAST_{mode}"]}
        return pypto.matmul(a, b, pypto.DT_FP32, extend_params=extras)

    result = run(product, data([[1 + 2**-11], [NAN]]), data([[1]]))
    assert_same(result, [[1 + steps * 2**-10], [NAN]])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(pypto.ROUND_DOWN, [0, 127, 127, 0, 247, 255]), (pypto.ROUND_UP, [0, 127, 128, 0, 254, 255])],
)
def test_block_scales_at_the_extremes(mode, expected):
    peaks = torch.tensor([0, 448, 448.0001, 1e-40, INF, NAN]).repeat_interleave(32)
    scale = run(lambda x: x.quant_mx(mode=mode)[1], data(peaks))
    assert formats.to_bytes(scale, "FP8E8M0").tolist() == expected


def test_random_numbers_match_their_check_values():
    def draws():
        return [
            draw([5], [7], [0, 2], [1], pypto.DT_FP32) for draw in (pypto.uniform, pypto.normal)
        ]

    uniform, normal = run(draws)
    words = [0xF123D759, 0xD9D7EB45, 0x65538892, 0x39F796F5]
    assert uniform[:4].tolist() == [word % 2**23 / 2**23 for word in words]
    assert_same(uniform[4], 0.1015798, atol=1e-7)
    assert_same(normal[:4], [-1.471682, -0.616455, -0.370675, 0.846266], atol=2e-6)


def test_operators_mean_their_operations():
    def formulas(x):
        return [2 + x, np.float32(2) * x, 2 - x, 2 / x, x - 1, x / 4, x // 2, x % 2, x**2, -x, +x]

    x = torch.tensor([-3.0, 0.5, 4])
    for result, expected in zip(run(formulas, data(x)), formulas(x), strict=True):
        assert_same(result, expected, rtol=2e-7)


def test_floor_division_by_operator_gives_fp32():
    (result,) = run_all(lambda x: x // 2, data([-3, 3], "INT32"))
    assert (result.dtype, result.values.tolist()) == ("FP32", [-2, 1])


def test_in_place_methods_change_and_return_the_tensor():
    def changed(x):
        upper, lower, filled = x.clone(), x.clone(), x.clone()
        assert upper.triu_() is upper and lower.tril_(-1) is lower and filled.fill_(5) is filled
        return [upper, lower, filled]

    expected = [[[1, 2], [0, 4]], [[0, 0], [3, 0]], [[5, 5], [5, 5]]]
    assert [x.tolist() for x in run(changed, data([[1, 2], [3, 4]]))] == expected


def test_updates_of_a_dynamic_argument_persist_across_iterations():
    sums, puts, cache, out = (bare([-1, 4]) for _ in range(4))
    index, rows = bare([3, 2], "INT32"), bare([6, 4])
    with pypto.function("updates", sums, puts, cache, out, index, rows):
        for i in pypto.loop(3):
            slots, new = index[i : i + 1, :], rows[i * 2 : i * 2 + 2, :]
            pypto.index_add_(sums, 0, pypto.reshape(slots, [2]), new)
            pypto.index_put_(puts, [pypto.reshape(slots, [2])], new)
            out.move(pypto.scatter_update(cache, -2, slots, new))
    memory = torch.ones(4, 5, 4)
    values = torch.arange(6.0)[:, None].repeat(1, 4)
    launch(*memory, torch.tensor([[4, 0], [-1, 4], [2, -5]]).int(), values)
    assert memory[..., 0].tolist() == [[2, 1, 5, 1, 4], *[[1, 1, 4, 1, 3]] * 3]


def test_scatter_update_leaves_a_dynamic_local_alone():
    source, before, after = (bare([-1, 2]) for _ in range(3))
    with pypto.function("private", source, before, after):
        local = pypto.tensor(source.shape, pypto.DT_FP32)
        local[0:, :] = pypto.ones(3, 2)
        slot = pypto.ones(1, 1, dtype=pypto.DT_INT32)
        after[0:, :] = pypto.scatter_update(local, -2, slot, pypto.zeros(1, 2))[0:3, :]
        before[0:, :] = local[0:3, :]
    memory = torch.full([3, 3, 2], 9.0)
    launch(*memory)
    assert memory[1:, :, 0].tolist() == [[1, 1, 1], [1, 0, 1]]


def test_index_put_addresses_several_axes():
    def put(x, rows, columns, values):
        assert pypto.index_put_(x, (rows, columns), values) is None
        return x

    operands = data(torch.zeros(2, 2)), data([1, 0], "INT8"), data([0, 1], "INT64"), data([5, 6])
    assert run(put, *operands).tolist() == [[0, 6], [5, 0]]


@pytest.mark.parametrize("index_size", [-1, 3])
def test_dynamic_tensors_can_be_permuted_and_selected_from(index_size):
    x, index, swapped, picked = (
        bare([-1, -1]),
        bare([index_size], "INT32"),
        *map(bare, [[-1, -1]] * 2),
    )
    with pypto.function("dynamic", x, index, swapped, picked):
        assert not pypto.permute(x, [1, 0]).shape[0].is_concrete()
        swapped.move(pypto.permute(x, [1, 0]))
        picked.move(pypto.index_select(x, 1, index))
    values, columns = torch.randn(5, 7), torch.tensor([6, 0, 2]).int()
    outputs = torch.zeros(7, 5), torch.zeros(5, 3)
    launch(values, columns, *outputs)
    assert torch.equal(outputs[0], values.T)
    assert torch.equal(outputs[1], values[:, columns])


def test_a_paged_gather_reads_past_its_view():
    def gather(table, tokens, pages):
        view = pypto.view(table, [2, 8], [1, 2], valid_shape=[1, 2])
        return experimental.gather_in_ub(view, tokens, pages, 2, -2)

    table = torch.arange(40.0).reshape(10, 4)
    (result,) = run_all(
        gather, data(table), data([[3, 0]], "INT32", (1, 4)), data([[1, 3]], "INT32")
    )
    assert result.shape == (4, 8)
    assert_same(result.values, table[[8, 3], 2:])


def test_a_paged_gather_reads_zero_for_tokens_without_a_page():
    operands = data(torch.ones(4, 1)), data([[-1, 0, 2, 3]], "INT32"), data([[1, -1]], "INT32")
    rows = run(lambda *x: experimental.gather_in_ub(*x, 2, -2), *operands)
    assert rows.tolist() == [[0], [1], [0], [0]]


def test_numpy_integers_and_tuples_serve_as_sizes():
    def made():
        filled = pypto.full(
            torch.Size([2, 1]), np.float32(2), dt("FP32"), valid_shape=(np.int8(1), 1)
        )
        return filled.expand_clone((np.int64(2), 3)).sum(np.int32(-1)) + pypto.zeros(np.int64(2))

    assert run(made).tolist() == [6, 0]


def test_subnormals_survive():
    def body(x):
        column = pypto.transpose(x, 0, 1)
        return x + x, x * 0.5, x.sum(-1), x.amax(-1), x.sqrt(), column @ pypto.ones(1, 1)

    x = torch.tensor([[2.0**-149, 2.0**-140, 3 * 2.0**-130]])
    wanted = x + x, x * 0.5, x.sum(-1), x.amax(-1), x.sqrt(), x.T
    assert [y.tolist() for y in run(body, data(x))] == [y.tolist() for y in wanted]


@pytest.mark.parametrize(("dtype", "length"), [("BF16", 1000), ("FP16", 333), ("BF16", 40)])
def test_the_greatest_magnitude_of_16_bit_floats(backend, dtype, length):
    values = torch.randn(6, length).bfloat16().half().float()
    values[0, -1], values[1, 17], values[2, 33], values[3] = -9, math.nan, -math.inf, 0
    result = run(
        lambda x: pypto.amax(pypto.abs(pypto.cast(x, pypto.DT_FP32)), -1), data(values, dtype)
    )
    assert_same(result, values.abs().amax(-1))
