"""Quantised, grouped and batched products, against their formulas in FP64."""

import itertools
import random

import pytest
import torch
from npu.operators import checks
from npu.operators.checks import close, draw, spread, to

import torch_npu

ops = torch.ops.npu
BF16, FP16, FP32 = checks.FLOATS
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
SIZES = [3, 0, 21, 1]  # Two more rows follow these groups.


def sampled(exhaustive, count, *choices):
    every = list(itertools.product(*choices))
    return every if exhaustive else random.Random(0).sample(every, count)


def on_npu(operator, *args, **options):
    return operator(*to("npu", args), **to("npu", options))


def integers(*shape, top=128, dtype=torch.int8):
    return torch.randint(-top, top, shape, dtype=dtype)


def flipped(x, is_flipped=True):
    return x.mT.contiguous().mT if is_flipped else x


def packed(codes, dtype, is_flipped=False):
    if is_flipped:
        return packed(codes.mT, dtype).mT
    nibbles = (codes & 15).to(torch.uint8)
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous().view(dtype)


def quantised(exact):
    return exact.round().clamp(-128, 127)


def powers(*lead, k):
    """MX scales `[..., ceil(k / 64), 2]`, and the factor of each element."""
    codes = torch.randint(124, 130, (*lead, -(-k // 64), 2), dtype=torch.uint8)
    return codes, 2.0 ** (codes.flatten(-2)[..., torch.arange(k) // 32].double() - 127)


def by_groups(sizes, rows, formula):
    """`formula(g, run)` for each run of rows, and zeros after them."""
    ends = [0, *itertools.accumulate(sizes)]
    parts = [formula(g, slice(*run)) for g, run in enumerate(itertools.pairwise(ends))]
    return torch.cat([*parts, parts[0].new_zeros(rows - ends[-1], parts[0].shape[1])])


def grouped(x, weight, sizes=SIZES, **options):
    lists = {name: [t] if torch.is_tensor(t) else t for name, t in options.items()}
    common = {"group_list": torch.tensor(sizes), "group_list_type": 1, "group_type": 0}
    (result,) = on_npu(ops.npu_grouped_matmul, [x], [weight], split_item=3, **common | lists)
    return result


# npu_trans_quant_param


def test_a_word_holds_a_short_scale_and_a_clamped_offset():
    scale, offset = torch.tensor([1 + 2**-10 - 2**-20, -2, 0.5]), torch.tensor([-3.2, 999, 2.5])
    bits, shifts = [0x3F800000, 0xC0000000, 0x3F000000], [512 - 3, 255, 2]
    words = on_npu(torch_npu.npu_trans_quant_param, scale, offset)
    assert words.tolist() == [b | 1 << 46 | s << 37 for b, s in zip(bits, shifts)]
    rounded = on_npu(torch_npu.npu_trans_quant_param, scale[None, :1], round_mode=1)
    assert rounded.tolist() == [[0x3F802000 | 1 << 46]]


# npu_quant_matmul


def test_int8_products_take_every_term(exhaustive):
    for dtype, is_flipped, bias_type in sampled(
        exhaustive, 1, checks.FLOATS, [False, True], [torch.int32, BF16]
    ):
        w, scale = flipped(integers(70, 45), is_flipped), draw(45) / 999
        offset, bias = draw(45), integers(45).to(bias_type)
        for call, m in enumerate([19, 1, 0, 530]):
            x, tokens = spread(integers(m, 70)), draw(m)
            inner, outer = (0, bias) if bias.is_floating_point() else (bias, 0)
            exact = (x.double() @ w.double() + inner) * scale * tokens[:, None] + offset + outer
            terms = {"offset": offset, "pertoken_scale": tokens, "bias": bias}
            with checks.no_compilation() if call > 2 else torch.no_grad():
                result = on_npu(ops.npu_quant_matmul, x, w, scale, output_dtype=dtype, **terms)
            close(result, exact, dtype)


def test_int8_results_come_from_the_packed_scale():
    x, w, scale = integers(2, 3, 64), integers(64, 5), torch.arange(1, 6) / 4096
    exact, offset = quantised(x.double() @ w.double() * scale - 3), torch.full((5,), -3.2)
    close(on_npu(ops.npu_quant_matmul, x, w, scale + 2**-30, offset=offset), exact, torch.int8)
    words = ops.npu_trans_quant_param(scale, offset)
    close(on_npu(ops.npu_quant_matmul, x, w, words), exact, torch.int8)


def test_batches_broadcast_and_may_have_a_bias_each():
    x, w, bias = integers(2, 1, 5, 40), integers(3, 40, 7), integers(3, 1, 7, dtype=torch.int32)
    result = on_npu(ops.npu_quant_matmul, x, w, draw(7), bias=bias, output_dtype=torch.int32)
    close(result, x.double() @ w.double() + bias, torch.int32)


def test_int4_is_packed_along_the_axis_that_is_dense(exhaustive):
    for x_flipped, w_flipped, k in sampled(exhaustive, 1, [False, True], [False, True], [8, 72]):
        x, w, scale = integers(24, k, top=8), integers(k, 16, top=8), torch.tensor([0.5])
        a, b = packed(x, torch.int32, x_flipped), packed(w, torch.int32, w_flipped)
        result = on_npu(ops.npu_quant_matmul, a, b, scale, output_dtype=FP16)
        close(result, x.double() @ w.double() / 2, FP16)


def test_a_transposed_int4_operand_may_be_one_word_high():
    a, b = torch.randint(-8, 8, (2, 16, 8))
    x, w = (((t & 15) << 4 * torch.arange(8)).sum(-1, True).int() for t in (a, b))
    result = torch_npu.npu_quant_matmul(x.T, w, torch.ones(1), output_dtype=torch.int32)
    assert torch.equal(result, (a.T @ b).int())


def test_8_bit_floats_multiply_exactly(exhaustive):
    hifloat8 = torch_npu.hifloat8
    for kinds in sampled(exhaustive, 1, [E4M3, E5M2], [E4M3]) + [(hifloat8, hifloat8)] * exhaustive:
        x, w, scale, token = integers(9, 50, top=5), integers(50, 20, top=5), draw(20), draw(1)
        a, b = (ops.npu_dtype_cast(t.float(), kind) for t, kind in zip((x, w), kinds))
        options = {"x1_dtype": kinds[0], "x2_dtype": kinds[1], "output_dtype": FP32}
        result = on_npu(ops.npu_quant_matmul, a, b, scale, pertoken_scale=token, **options)
        close(result, x.double() @ w.double() * scale * token, FP32)


def test_mx_scales_multiply_runs_of_32(exhaustive):
    for is_fp4, is_flipped, (batch, k) in sampled(
        exhaustive, 2, [False, True], [False, True], [((), 128), ((), 72), ((2,), 96)]
    ):
        (rows, row_factors), (columns, factors) = (powers(*batch, n, k=k) for n in (5, 18))
        options = {"pertoken_scale": rows, "group_sizes": [1, 1, 32], "output_dtype": FP32}
        if is_fp4:
            x, w = torch.randint(16, (*batch, 5, k)), torch.randint(16, (*batch, k, 18))
            a, b, x, w = packed(x, torch.uint8), packed(w, torch.uint8, is_flipped), FP4[x], FP4[w]
            options |= dict.fromkeys(["x1_dtype", "x2_dtype"], torch_npu.float4_e2m1fn_x2)
        else:
            a, b = draw(*batch, 5, k, dtype=E4M3), draw(*batch, k, 18, dtype=E5M2)
            x, w, b, columns = a.double(), b.double(), flipped(b, is_flipped), columns.view(E8M0)
        columns = columns.transpose(-3, -2)
        scale = columns if is_flipped else columns.contiguous()
        result = on_npu(ops.npu_quant_matmul, a, b, scale, **options)
        close(result, (x * row_factors) @ (w * factors.mT), FP32)


# npu_grouped_matmul


def test_each_run_of_rows_meets_its_own_weight(exhaustive):
    for dtype, is_flipped in sampled(exhaustive, 1, checks.FLOATS, [False, True]):
        for call, (sizes, rows) in enumerate([(SIZES, 27), ([600, 2], 602), ([0, 0, 0], 0)]):
            x, bias = spread(draw(rows, 40, dtype=dtype)), draw(len(sizes), 33)
            w = flipped(draw(len(sizes), 40, 33, dtype=dtype), is_flipped)
            x[sum(sizes) :] = torch.nan
            exact = by_groups(sizes, rows, lambda g, run: x[run].double() @ w[g].double() + bias[g])  # noqa: B023
            with checks.no_compilation() if call == 1 else torch.no_grad():
                close(grouped(x, w, sizes, bias=bias), exact, dtype)


def test_int8_groups(exhaustive):
    x, w, tokens = integers(27, 40), integers(4, 40, 33), draw(27)
    bias, scale = integers(4, 33, dtype=torch.int32), integers(4, 33).float() / 2**17
    sums = by_groups(SIZES, 27, lambda g, run: x[run].double() @ w[g].double() + bias[g])
    scaled = by_groups(SIZES, 27, lambda g, run: sums[run] * scale[g])
    options = {"bias": bias, "scale": scale.bfloat16(), "per_token_scale": tokens}
    nz = torch_npu.npu_format_cast(w.npu(), 29)
    close(grouped(x, nz, output_dtype=BF16, **options), scaled * tokens[:, None], BF16)
    if exhaustive:
        close(grouped(x, w, output_dtype=torch.int32, **options), sums, torch.int32)
        words = scale.view(torch.int32).long()
        close(grouped(x, flipped(w), bias=bias, scale=words), quantised(scaled), torch.int8)


def test_int8_weights_are_rounded_to_the_type_of_x(exhaustive):
    for dtype, is_flipped in sampled(exhaustive, 1, checks.FLOATS, [False, True]):
        x, w = draw(27, 40, dtype=dtype), flipped(integers(4, 40, 33), is_flipped)
        scale, offset = draw(4, 33, dtype=dtype), integers(4, 33).to(dtype)
        values = ((w.float() + offset[:, None]) * scale[:, None]).to(dtype).double()
        exact = by_groups(SIZES, 27, lambda g, run: x[run].double() @ values[g])  # noqa: B023
        close(grouped(x, w, antiquant_scale=scale, antiquant_offset=offset), exact, dtype)


def test_fp8_groups_have_mx_scales(exhaustive):
    for is_flipped, k in sampled(exhaustive, 1, [False, True], [128, 80]):
        x, w = draw(27, k, dtype=E4M3), flipped(draw(4, k, 18, dtype=E4M3), is_flipped)
        (rows, row_factors), (columns, factors) = powers(27, k=k), powers(4, 18, k=k)
        a, b = x.double() * row_factors, w.double() * factors.mT
        scales = {"scale": columns.transpose(1, 2).view(E8M0), "per_token_scale": rows.view(E8M0)}
        exact = by_groups(SIZES, 27, lambda g, run: a[run] @ b[g])  # noqa: B023
        close(grouped(x, w, output_dtype=BF16, **scales), exact, BF16)


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_operands_and_results_may_be_lists(kind):
    x, w, ends = draw(9, 8), draw(3, 8, 5), [2, 2, 7]
    exact = by_groups([2, 0, 5], 9, lambda g, run: x[run].double() @ w[g].double())
    for weights, split_item in itertools.product([[w], list(w), w.split(1)], [1, 2]):
        options = {"group_list": kind(ends), "split_item": split_item}
        options |= {} if kind is list else {"group_type": 0}
        results = on_npu(torch_npu.npu_grouped_matmul, [x], weights, bias=[], **options)
        wanted = [exact] if split_item == 2 else exact[:7].split([2, 0, 5])
        for result, part in zip(results, wanted, strict=True):
            close(result, part, FP32)


@pytest.mark.parametrize("options", [{"group_type": -1}, {"group_list": []}])
def test_separate_groups_may_differ_in_every_size(options):
    x, w = [draw(2, 3, 8), draw(4, 6)], [draw(8, 5), draw(6, 7)]
    for result, a, b in zip(on_npu(ops.npu_grouped_matmul, x, w, **options), x, w, strict=True):
        close(result, a.double() @ b.double(), FP32)


def test_runs_of_k_give_the_gradients_of_weights(exhaustive):
    for dtype, is_flipped in sampled(exhaustive, 1, checks.FLOATS, [True, False]):
        for call, sizes in enumerate([SIZES, [4200, 5]]):
            k, ends = sum(sizes) + 2, [0, *itertools.accumulate(sizes)]
            x, w = flipped(draw(19, k, dtype=dtype), is_flipped), draw(k, 33, dtype=dtype)
            exact = [x[:, i:j].double() @ w[i:j].double() for i, j in itertools.pairwise(ends)]
            with checks.no_compilation() if call else torch.no_grad():
                close(grouped(x, w, sizes, group_type=2), torch.stack(exact), dtype, slack=2)


# npu_transpose_batchmatmul


def test_heads_end_up_on_the_second_axis(exhaustive):
    for dtype, first, second in sampled(
        exhaustive, 2, checks.FLOATS, [[0, 1, 2], [1, 0, 2]], [[0, 1, 2], [0, 2, 1]]
    ):
        for m, parts in (18, 1), (1, 2), (0, 1):
            x, w = draw(4, m, 24, dtype=dtype), draw(4, 24, 9, dtype=dtype)
            exact = (x.double() @ w.double()).transpose(0, 1)
            exact = exact if parts == 1 else exact.reshape(m, 2, 18).transpose(0, 1)
            given = spread(x.permute(first)), w.permute(second).contiguous()
            options = {"perm_x1": first, "perm_x2": second, "batch_split_factor": parts}
            close(on_npu(ops.npu_transpose_batchmatmul, *given, **options), exact, dtype)


# All of them


@pytest.mark.parametrize("sizes", [[3, 0, 21, 4], [3, -1, 2, 2], [2**62] * 4])
def test_groups_must_lie_inside_x(sizes):
    with pytest.raises(RuntimeError, match=r"npu_grouped_matmul: .*group \d runs from"):
        grouped(draw(27, 8), draw(4, 8, 5), sizes)


X, W, CODES, WORDS = draw(27, 8), draw(4, 8, 5), integers(8, 8), integers(8, 1, dtype=torch.int32)
REFUSALS = {
    RuntimeError: [
        ("group_type", lambda: grouped(X, W, group_type=None)),
        ("4 groups", lambda: grouped(X, W[:3])),
        ("rows", lambda: grouped(X, W.mT)),
        ("bias", lambda: grouped(X, W, bias=draw(4, 6))),
        ("multiply", lambda: grouped(X, W.half())),
        ("scale", lambda: ops.npu_quant_matmul(CODES, CODES, draw(3))),
        ("broadcast", lambda: ops.npu_quant_matmul(CODES.expand(2, 8, 8), W.char(), draw(1))),
        ("perm_y", lambda: ops.npu_transpose_batchmatmul(W, W.mT, perm_y=[0, 1, 2])),
    ],
    NotImplementedError: [
        ("offset", lambda: grouped(X, W, offset=draw(4, 5))),
        ("act_type", lambda: grouped(X, W, act_type=1)),
        ("group_list_type", lambda: grouped(X, W, group_list_type=2)),
        ("4-bit", lambda: grouped(X, W.int())),
        ("along K", lambda: grouped(X, W.char(), antiquant_scale=draw(4, 2, 5))),
        ("e8m0", lambda: grouped(X.to(E4M3), W.to(E4M3), scale=draw(4, 5), output_dtype=FP32)),
        ("group_type", lambda: grouped(CODES, CODES, group_type=2)),
        ("4-bit", lambda: ops.npu_quant_matmul(CODES, WORDS, draw(8))),
        ("y_scale", lambda: ops.npu_quant_matmul(CODES, CODES, draw(8), y_scale=draw(8))),
        ("group_sizes", lambda: ops.npu_quant_matmul(CODES, CODES, X, group_sizes=[1, 128, 128])),
        ("bias", lambda: ops.npu_transpose_batchmatmul(W, W.mT, bias=draw(8))),
    ],
}


@pytest.mark.parametrize("error", REFUSALS)
def test_refusals_name_the_operator_and_the_cause(error):
    for word, call in REFUSALS[error]:
        with pytest.raises(error, match=f"npu_.*{word}") as caught:
            call()
        assert caught.type is error


def test_operators_can_be_traced(exhaustive):
    ends, options = [3, 3, 24, 25], {"group_type": 0, "split_item": 2}
    checks.opcheck(
        ops.npu_grouped_matmul.default, [X], [W], group_list=torch.tensor(ends), **options
    )
    checks.opcheck(ops.npu_quant_matmul.default, CODES, CODES, draw(8))
    checks.opcheck(ops.npu_trans_quant_param.default, draw(8), draw(1))
    checks.opcheck(ops.npu_transpose_batchmatmul.default, W, W.mT)

    def experts(x, w, groups):
        return [
            *torch_npu.npu_grouped_matmul([x], [w], group_list=groups, **options),
            *torch_npu.npu_grouped_matmul([x], list(w), group_list=groups, **options),
            *torch_npu.npu_grouped_matmul([x], [w], group_list=ends, **options),
            *torch_npu.npu_grouped_matmul([x], [w], group_list=ends),
        ]

    for dynamic in [None, True][: 1 + exhaustive]:
        checks.compiles(experts, X, W, torch.tensor(ends), dynamic=dynamic)
    checks.replays(experts, (X, W, torch.tensor(ends)), (-X, W, torch.tensor([9, 10, 11, 27])))
