"""Gating and routing, against loops over the tokens in FP64."""

import itertools

import pytest
import torch
from npu.operators import checks
from npu.operators.checks import call, close, draw, spread

import torch_npu

BF16 = torch.bfloat16


def best(scores, k):
    return sorted(range(len(scores)), key=lambda n: -scores[n])[:k]


def same(actual, expected, dtype):
    assert actual.dtype == dtype and actual.tolist() == expected


@pytest.fixture
def dtypes(exhaustive):
    return checks.FLOATS if exhaustive else [BF16]


def test_top_k_of_the_softmax(dtypes):
    for dtype, shape in itertools.product(dtypes, [(2, 3), (1,), (0,)]):
        x, finished = spread(draw(*shape, 20).round().to(dtype)), torch.rand(shape) < 0.4
        y, experts, places = call(torch_npu.npu_moe_gating_top_k_softmax, x, finished, 3)
        p, order = x.double().softmax(-1).sort(dim=-1, descending=True, stable=True)
        close(y, p[..., :3], dtype)
        close(experts, order[..., :3].masked_fill(finished[..., None], 20), torch.int32)
        count = finished.numel()
        close(places, torch.arange(3 * count).view(3, count).T.reshape(y.shape), torch.int32)


def gating(x, k, bias, k_group=1, group_count=1, group_select_mode=0, norm_type=0):
    p = x.sigmoid() if norm_type else x.softmax(1)
    size, chosen = x.shape[1] // group_count, []
    for scores in (p + bias).tolist():
        runs = [sorted(scores[n : n + size])[::-1] for n in range(0, len(scores), size)]
        kept = best([sum(run[: group_select_mode + 1]) for run in runs], k_group)
        chosen.append([n for n in best(scores, len(scores)) if n // size in kept][:k])
    y = p.gather(1, chosen := torch.tensor(chosen, dtype=torch.long).view(-1, k))
    return (y / (y.sum(1, True) + 0.25) if norm_type else y) * 2.5, chosen, p


@pytest.mark.parametrize(
    "options",
    checks.sample(
        1,
        [
            {"k_group": 2, "group_count": 4, "group_select_mode": 1, "norm_type": 1},
            {"k_group": 3, "group_count": 6},
            {},
        ],
    ),
)
def test_gating_in_groups(options, dtypes):
    def check(count, dtype):
        x, bias = draw(count, 24, dtype=dtype, strided=True), draw(24, dtype=dtype) / 4
        x[:1] = bias[5:] = 0  # ties
        bias[:2] = -torch.inf
        ours, exact = checks.to("npu", x.requires_grad_()), checks.wide(x)
        others = {"bias": bias.npu(), "routed_scaling_factor": 2.5, "eps": 0.25}
        results = torch_npu.npu_moe_gating_top_k(ours, 4, **others, **options)
        wanted = gating(exact, 4, bias.double(), **options)
        for result, want, kind in zip(results, wanted, [dtype, torch.int32, torch.float32]):
            close(result, want, kind)
        close(*checks.gradients(results[0], ours), *checks.gradients(wanted[0], exact), dtype)

    for dtype in dtypes:
        check(9, dtype)
        with checks.no_compilation():
            check(70, dtype)
    check(0, BF16)


def sorted_pairs(experts, start=0):
    flat = experts.flatten().tolist()
    return sorted(range(len(flat)), key=lambda n: flat[n] if flat[n] >= start else 99), flat


def rows_of(x, tokens, count):
    rows = x.new_zeros(count, *x.shape[1:])
    rows[: len(tokens)] = x[tokens][:count]
    return rows


@pytest.mark.parametrize("count", [7, 0])
@pytest.mark.parametrize(("bounds", "active"), [([], -1), ([2, 5], 0), ((2, 5), 4), ([0, 1], 99)])
def test_init_routing_sorts_and_counts(count, bounds, active):
    x, scale = draw(count, 6, dtype=BF16, strided=True), draw(count)
    experts, (start, end) = spread(torch.randint(-1, 8, (count, 3)).int()), bounds or (0, 8)
    order, flat = sorted_pairs(experts, start)
    tokens = [n // 3 for n in order if start <= flat[n] < end]
    places = [order.index(n) if start <= e < end else -1 for n, e in enumerate(flat)]
    counts = [flat.count(e) for e in range(start, end)]
    table = [[e, n] for e, n in enumerate(counts, start) if n]
    forms = [list(itertools.accumulate(counts)), counts, table + [[0, 0]] * (8 - len(table))]
    size = min(active, count * 3) if active > 0 else count * 3
    for form, wanted in enumerate(forms):
        results = call(
            torch_npu.npu_moe_init_routing_v2,
            x,
            experts,
            scale=scale if form else None,
            active_num=active,
            expert_num=8,
            expert_tokens_num_type=form,
            active_expert_range=bounds,
            row_idx_type=form % 2,
        )
        close(results[0], rows_of(x, tokens, size), BF16, slack=0)
        same(results[1], order if form % 2 else places, torch.int32)
        same(results[2], wanted, torch.int64)
        close(results[3], rows_of(scale * bool(form), tokens, size), torch.float32, slack=0)


def test_init_routing_without_a_number_of_experts():
    x, experts = torch.tensor([[1], [2]]), torch.tensor([[700], [3]])
    rows, places, counts, _ = call(torch_npu.npu_moe_init_routing_v2, x, experts)
    assert (rows.tolist(), places.tolist(), counts.tolist()) == ([[2], [1]], [1, 0], [])


def test_init_routing_quantises():
    def route(x, **options):
        options |= {"active_expert_range": [1, 4], "active_num": 9}
        return call(torch_npu.npu_moe_init_routing_v2, x, experts, **options)[::3]

    x, experts = draw(5, 128, dtype=BF16), torch.randint(0, 5, (5, 2))
    order, flat = sorted_pairs(experts, 1)
    pairs = [n for n in order if 1 <= flat[n] < 4]
    tokens, smooth = [n // 2 for n in pairs], draw(3, 128)
    rows = rows_of(x, tokens, 9)
    for scale, factors in [
        (None, 1),
        (smooth[:1], smooth[0]),
        (smooth, rows_of(smooth, [flat[n] - 1 for n in pairs], 9)),
    ]:
        codes, scales = route(x, scale=scale, quant_mode=1)
        exact = rows.double() * factors
        close(scales, peak := exact.abs().amax(1) / 127, torch.float32)
        close(codes, (exact / peak[:, None]).nan_to_num(), torch.int8, atol=0.5001)
    for mode, dtype in (2, torch.float8_e5m2), (3, torch.float8_e4m3fn):
        codes, scales = route(x, quant_mode=mode)
        runs = rows.double().view(9, 4, 32)
        powers = 2 ** (runs.abs().amax(2) / torch.finfo(dtype).max).log2().ceil().clamp(min=-127)
        close(scales, powers, torch.float8_e8m0fnu, slack=0)
        close(codes, (runs / powers[..., None]).flatten(1).to(dtype), dtype, slack=0)
    x, scale = x.to(dtype), torch.rand(5, 2, 2).to(torch.float8_e8m0fnu)
    codes, scales = route(x, scale=scale)
    close(codes, rows.to(dtype), dtype, slack=0)
    close(scales, rows_of(scale.view(torch.uint8), tokens, 9), torch.uint8)


@pytest.mark.parametrize(
    ("mode", "absent"), checks.sample(1, [(0, ""), (2, "skip2 bias"), (3, "scales skip1")])
)
def test_finalize_routing(mode, absent, dtypes):
    def check(count, dtype):
        rows, experts = draw(2, 5, 20, dtype=dtype), torch.randint(0, 4, (count, 3)).int()
        index = torch.randint(-1, 10, (count, 3)).int()
        shapes = {"skip1": (count, 20), "skip2": (count, 20), "bias": (4, 20), "scales": (count, 3)}
        terms = {name: draw(*n, dtype=dtype, strided=True) for name, n in shapes.items()}
        given = [None if name in absent else x for name, x in terms.items()]
        flat = (index.T if mode < 2 else index).flatten()
        result = call(torch_npu.npu_moe_finalize_routing, rows, *given, flat, experts, mode, 3)
        for name in absent.split():
            terms[name].fill_(name == "scales")
        skip1, skip2, bias, scales = checks.wide(list(terms.values()))
        exact = skip1 + skip2
        for r, j in itertools.product(range(count), range(3)):
            row = rows.view(10, 20)[index[r, j]] * (index[r, j] >= 0)
            exact[r] += scales[r, j] * (row + bias[experts[r, j]])
        close(result, exact, dtype)

    for dtype in dtypes:
        check(5, dtype)
        with checks.no_compilation():
            check(37, dtype)
    check(0, BF16)


@pytest.mark.parametrize(
    ("shape", "kept"), [((6, 3), None), ((6, 3), 7), ((9, 3), -2), ((6,), 0), ((0, 3), None)]
)
def test_token_permute(shape, kept, dtypes):
    for dtype in dtypes:
        x = draw(shape[0], 20, dtype=dtype, strided=True).requires_grad_()
        experts, ours, exact = torch.randint(0, 4, shape), checks.to("npu", x), checks.wide(x)
        rows, places = torch_npu.npu_moe_token_permute(ours, experts.npu(), kept)
        order, _ = sorted_pairs(experts)
        wanted = exact[[n // (*shape, 1)[1] for n in order][: kept or None]]
        close(rows, wanted, dtype, slack=0)
        same(places, [order.index(n) for n in range(len(order))], torch.int32)
        close(*checks.gradients(rows, ours), *checks.gradients(wanted, exact), dtype)


@pytest.mark.parametrize("weights", checks.sample(1, [torch.float32, None, BF16]))
def test_token_unpermute(weights, dtypes):
    def check(index, count, dtype):
        k = 3 if weights else 1
        rows = draw(count, 20, dtype=dtype, strided=True).requires_grad_()
        probs = weights and draw(len(index) // k, k, dtype=weights).requires_grad_()
        ours, exact = checks.to("npu", (rows, index.int(), probs)), checks.wide((rows, probs))
        result = torch_npu.npu_moe_token_unpermute(*ours)
        terms = torch.cat([exact[0], torch.zeros(1, 20)])[index.clamp(max=count)].view(-1, k, 20)
        wanted = (terms * exact[1][..., None] if weights else terms).sum(1)
        close(result, wanted, dtype)
        gradients = checks.gradients(result, ours), checks.gradients(wanted, exact)
        for got, want, kind in zip(*gradients, [dtype, weights]):
            close(got, want, kind)

    for dtype in dtypes:
        check(torch.randperm(12), 12, dtype)
        with checks.no_compilation():
            check(torch.randint(0, 30, (90,)), 25, dtype)
    check(torch.randperm(6), 0, BF16), check(torch.randperm(0), 4, BF16)


def test_many_choices_are_summed():
    rows, index, probs = draw(40, 6), torch.randperm(40), draw(2, 20)
    wanted = (rows.double()[index].view(2, 20, 6) * probs[..., None]).sum(1)
    close(call(torch_npu.npu_moe_token_unpermute, rows, index, probs), wanted, torch.float32)


@pytest.mark.parametrize("sizes", [[[2, 0, 1], [3, 4, 0]], [[0, 0], [0, 0]]])
def test_re_routing(sizes):
    experts = [e for row in sizes for e, n in enumerate(row) for _ in range(n)]
    sources = sorted(range(len(experts)), key=experts.__getitem__)
    x, table = spread(torch.randint(0, 99, (len(experts), 5)).char(), 2), torch.tensor(sizes).int()
    for scales in None, draw(len(x)), torch.rand(len(x), 2, 2).to(torch.float8_e8m0fnu):
        results = call(torch_npu.npu_moe_re_routing, x, table, per_token_scales=scales)
        close(results[0], x[sources], torch.int8)
        scales = torch.zeros(len(x)) if scales is None else scales
        close(results[1], scales.double()[sources], scales.dtype, slack=0)
        same(results[2], sources, torch.int32)
        same(results[3], [sum(column) for column in zip(*sizes)], torch.int32)


def leaf(*shape):
    return draw(*shape).requires_grad_()


def choices():
    return torch.randint(0, 4, (5, 2)).int()


def shuffle(*numbers):
    return torch.tensor(numbers)[torch.randperm(len(numbers))]


CALLS = [
    ("token_permute", lambda: (leaf(5, 8), choices()), {}),
    ("gating_top_k_softmax", lambda: (draw(5, 8), None, 2), {}),
    ("gating_top_k", lambda: (leaf(5, 8), 2), {"group_count": 2, "norm_type": 1}),
    ("init_routing_v2", lambda: (draw(5, 8), choices()), {"expert_num": 4, "quant_mode": 1}),
    ("init_routing_v2", lambda: (draw(5, 8), choices()), {"expert_num": 4, "active_num": 7}),
    ("finalize_routing", lambda: (draw(4, 8), *[None] * 3, draw(5, 2), choices(), None), {}),
    ("token_unpermute", lambda: (leaf(4, 8), choices().flatten(), leaf(5, 2)), {}),
    ("re_routing", lambda: (draw(6, 8), shuffle(0, 1, 2, 3).view(2, 2)), {}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), checks.sample(1, CALLS))
def test_tracing(name, arguments, options):
    def function(*args):
        return getattr(torch_npu, f"npu_moe_{name}")(*args, **options)

    checks.replays(function, arguments(), arguments())
    checks.opcheck(getattr(torch.ops.npu, f"npu_moe_{name}"), *arguments(), **options)
    checks.compiles(function, *arguments(), dynamic=True)


def test_one_graph_routes_any_number_of_tokens():
    @torch.compile(backend="eager", fullgraph=True, dynamic=True)
    def route(x, experts):
        sizes = {"active_num": experts.numel(), "expert_capacity": len(x), "expert_num": 4}
        return torch_npu.npu_moe_init_routing_v2(x, experts, **sizes)[0]

    for count, stance in (5, "default"), (9, "fail_on_recompile"):
        x, experts = draw(count, 8), torch.randint(4, (count, 2))
        with torch.compiler.set_stance(stance):
            assert torch.equal(route(x, experts), x[experts.flatten().argsort(stable=True) // 2])


X, INDEX = torch.ones(5, 8), torch.full((5, 2), 5).int()


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error"),
    [
        ("gating_top_k_softmax", (X, None, 9), {}, "k=9 of 8"),
        ("gating_top_k", (X, 5), {"group_count": 2}, "k=5 of 4"),
        ("gating_top_k", (X, 1), {"group_count": 3}, "equal groups"),
        ("gating_top_k", (X, 1), {"renorm": 1}, "not have .*renorm"),
        ("init_routing_v2", (X, INDEX), {"quant_mode": 0}, "not have quant_mode"),
        ("init_routing_v2", (X, INDEX), {"drop_pad_mode": 1}, "not have .*drop_pad_mode"),
        ("init_routing_v2", (X, INDEX[1:]), {}, "expert_idx must have the shape"),
        ("init_routing_v2", (X, INDEX), {"active_expert_range": [3, 2]}, "a start and an end"),
        ("finalize_routing", (X, *[None] * 3, X[:, :2], INDEX, None), {}, "index 5 is out of"),
        ("finalize_routing", (X, None, None, X, None, INDEX, None), {}, "bias needs"),
        ("token_permute", (X, INDEX), {"padded_mode": True}, "not have .*padded_mode"),
        ("token_unpermute", (X, INDEX, X), {}, "has 10 elements"),
        ("re_routing", (X, INDEX), {}, "have 50 rows, not 5"),
        ("re_routing", (X, torch.tensor([[2**40, 5 - 2**40]])), {}, "negative length"),
        ("re_routing", (X, INDEX), {"idx_type": 1}, "not have .*idx_type"),
    ],
)
def test_refusals(name, arguments, options, error):
    with pytest.raises(RuntimeError, match=f"npu_moe_{name}.*{error}") as raised:
        call(getattr(torch_npu, f"npu_moe_{name}"), *arguments, **options)
    assert isinstance(raised.value, NotImplementedError) == error.startswith("not have")
