"""Attention. A case draws each sequence as (position, head, channel), and then lays them out."""

import dataclasses
import itertools
import math

import pytest
import torch
from npu.operators import checks
from torch._subclasses import FakeTensorMode

import torch_npu

BF16, FP16, FP32 = checks.FLOATS
ALL = 2**31 - 1
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
V1, V2 = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}


def each(cases, quick):
    """The first `quick` cases, and with `--all` the others. Most take a compilation."""
    marks = [()] * quick + [pytest.mark.slow] * len(cases)
    cases = [pytest.param(x, id=name, marks=m) for (name, x), m in zip(cases.items(), marks)]
    return pytest.mark.parametrize("case", cases)


def laid_out(sequences, layout, filler=0.0, spare=0):
    """One tensor, with `spare` more positions than the sequences need."""

    def padded(x, length):
        return torch.cat([x, x.new_full((length - len(x), *x.shape[1:]), filler)])

    if "T" in layout:
        x, axes = padded(torch.cat(sequences), sum(map(len, sequences)) + spare), "TND"
    else:
        length = max(map(len, sequences)) + spare
        x, axes = torch.stack([padded(x, length) for x in sequences]), "BSND"
    if "H" in layout:
        x, axes = x.flatten(2), "BSH"
    if layout == "NSD":
        x, axes = x[0], "SND"
    return x.permute([axes.index(axis) for axis in layout]).contiguous()


def paged(sequences, table, page, rank):
    cache = sequences[0].new_full((table.numel(), page, *sequences[0].shape[1:]), math.nan)
    for x, blocks in zip(sequences, table):
        j = torch.arange(len(x))
        cache[blocks[j // page], j % page] = x
    if rank == 5:
        return cache.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4).contiguous()
    return cache.flatten(2) if rank == 3 else cache.transpose(1, 2).contiguous()


@dataclasses.dataclass
class Case:
    layout: str = "BSND"
    queries: tuple = (70, 70)
    keys: tuple = (300, 300)
    heads: int = 6
    key_heads: int = 2
    width: int = 16
    value_width: int = 16
    dtype: torch.dtype = BF16
    mode: int | None = 3  # None for no mask
    before: int = ALL
    after: int = ALL
    mask: str = ""  # its axes before the last two, in modes 0 and 1
    mask_dtype: torch.dtype = torch.bool
    spare: int = 0
    step: int = 0  # of the last axis, if the operands are strided
    softmax_layout: str = ""
    cache: int = 0  # its rank
    page: int = 16
    rope: int = 0
    sink: bool = False
    scale: float = 0.3

    def draw(self):
        def some(lengths, heads, width):
            return [checks.draw(n, heads, width, dtype=self.dtype) for n in lengths]

        self.q = some(self.queries, self.heads, self.width + self.rope)
        self.k = some(self.keys, self.key_heads, self.width + self.rope)
        self.v = some(self.keys, self.key_heads, self.value_width)
        self.sinks = checks.draw(self.heads, dtype=self.dtype) * 3 if self.sink else None
        self.hidden = None if self.mode is None else TRIANGLE
        if self.mode in (0, 1):
            sizes = {"B": len(self.queries), "N": self.heads, "1": 1}
            shape = [sizes[x] for x in self.mask] + [max(self.queries) + 2, max(self.keys) + 3]
            self.hidden = torch.rand(shape) < 0.4
            self.hidden[..., 1, :] = self.hidden[..., 256:, :256] = self.hidden[..., :64, 256:] = (
                True
            )
            self.hidden = self.hidden.to(self.mask_dtype)
        return self

    def visible(self, b):
        i, j = torch.arange(self.queries[b])[:, None], torch.arange(self.keys[b])
        d, everything = self.keys[b] - self.queries[b], (i >= 0) & (j >= 0)
        if self.mode not in (0, 1):
            window = (i + d - self.before <= j) & (j <= i + d + self.after)
            return {None: everything, 2: j <= i, 3: j <= i + d, 4: window}[self.mode]
        mask = self.hidden[b % len(self.hidden)] if self.mask else self.hidden
        band = (i - self.before <= j) & (j <= i + self.after) if self.mode == 0 else everything
        return band & (mask[..., : len(i), : len(j)] == 0)

    def formula(self, operands=None):
        """The output, the peaks and the masses, each for all sequences."""
        results = []
        for b, (q, k, v) in enumerate(zip(*operands or checks.wide((self.q, self.k, self.v)))):
            k, v = (x.repeat_interleave(self.heads // self.key_heads, 1) for x in (k, v))
            s = torch.einsum("ind,jnd->nij", q, k) * self.scale
            s = s.masked_fill(~self.visible(b), -math.inf)
            sinks = self.sinks.double() if self.sink else torch.tensor(-math.inf)
            s = torch.cat([s, sinks.view(-1, 1, 1).expand(*s.shape[:2], 1)], -1)
            m = s.detach().amax(-1, True).clamp(min=torch.finfo(FP32).min)
            mass = (s - m).exp().sum(-1, True)
            out = torch.einsum("nij,jnd->ind", (s - m).exp()[..., :-1] / mass.clamp(min=1e-9), v)
            results.append((out, m.transpose(0, 1), mass.transpose(0, 1)))
        return list(zip(*results))

    def operand(self, sequences):
        x = laid_out(sequences, self.layout.partition("_")[0], math.nan, self.spare)
        return checks.spread(x, self.step) if self.step else x

    def lengths(self, lengths):
        return list(itertools.accumulate(lengths) if "T" in self.layout else lengths)

    def training(self):
        operands = [self.operand(x).requires_grad_() for x in (self.q, self.k, self.v)]
        return operands, {
            "head_num": self.heads,
            "input_layout": self.layout,
            "atten_mask": self.hidden,
            "scale": self.scale,
            "pre_tockens": self.before,
            "next_tockens": self.after,
            "actual_seq_qlen": self.lengths(self.queries),
            "actual_seq_kvlen": self.lengths(self.keys),
            "sparse_mode": self.mode or 0,
            "softmax_layout": self.softmax_layout,
        }

    def inference(self, name=V2):
        table = torch.randperm(len(self.keys) * (max(self.keys) // self.page + 2)).int()
        table = table.view(len(self.keys), -1)

        def cached(xs):
            return paged(xs, table, self.page, self.cache) if self.cache else self.operand(xs)

        q, k = ([x[..., : self.width] for x in xs] for xs in (self.q, self.k))
        operands = self.operand(q), cached(k), cached(self.v)
        options = {
            "num_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "input_layout": self.layout,
            "atten_mask": self.hidden,
            "scale": self.scale,
            "pre_tokens": self.before,
            "next_tokens": self.after,
            "actual_seq_lengths": self.lengths(self.queries),
            "actual_seq_lengths_kv": self.keys if self.cache else self.lengths(self.keys),
            "sparse_mode": self.mode or 0,
            "softmax_lse_flag": True,
        }
        if self.rope:
            options["query_rope"] = self.operand([x[..., self.width :] for x in self.q])
            options["key_rope"] = cached([x[..., self.width :] for x in self.k])
        if self.cache:
            unused = torch.arange(table.shape[1]) * self.page >= torch.tensor(self.keys)[:, None]
            options |= {"block_table": table.masked_fill(unused, 10**6), "block_size": self.page}
        if self.sink:
            options["learnable_sink"] = self.sinks
        return operands, {V2_NAMES.get(x, x) if name == V2 else x: y for x, y in options.items()}

    def statistic(self, columns):
        return laid_out(columns, "TND" if "T" in self.layout else "BNSD", 0, self.spare)

    def check_out(self, out, exact):
        exact = laid_out(exact, self.layout.split("_")[-1], 0, self.spare)
        assert out.is_contiguous()
        checks.close(out, exact, self.dtype, slack=2 if self.dtype is FP32 else 1)

    def check_inference(self, out, lse):
        exact, peaks, masses = self.formula()
        self.check_out(out, exact)
        logs = [torch.where(mass == 0, math.inf, m + mass.log()) for m, mass in zip(peaks, masses)]
        checks.close(lse, self.statistic(logs), FP32, atol=1e-5)


def call(name, operands, options):
    operands, options = checks.to("npu", (operands, options))
    return getattr(torch_npu, name)(*operands, **options)


RAGGED = {"queries": (70, 0, 1, 9, 130), "keys": (300, 4, 257, 0, 100), "spare": 3}
TRAINING = {
    "causal": Case(),
    "top left": Case(mode=2),
    "more queries than keys": Case(queries=(300,), keys=(70,)),
    "unmasked": Case(mode=None, before=1, after=1),
    "window": Case(mode=4, before=20, after=0),
    "band above the diagonal": Case(mode=4, before=-3, after=9),
    "one query": Case(queries=(1, 1), mode=2),
    "no keys": Case(keys=(0, 0)),
    "no queries": Case(queries=(0, 0)),
    "ragged": Case("TND", **RAGGED, value_width=24, dtype=FP32),
    "true order": Case("TND", **RAGGED, value_width=24, dtype=FP32, softmax_layout="TND"),
    "mask and band": Case("SBH", mode=0, before=30, after=100, dtype=FP16),
    "mask for each head": Case("SBH", mode=1, mask="BN", before=0, dtype=FP16),
    "mask for each sequence": Case("TND", **RAGGED, mode=1, mask="B", mask_dtype=torch.uint8),
    "mask for all sequences": Case("BNSD", (300, 300), mode=0, mask="1N", mask_dtype=torch.int8),
    "mask for all heads": Case("BSH", mode=0, mask="B1", key_heads=6, value_width=8),
    "one key head": Case("BNSD", key_heads=1, dtype=FP32, width=40),
    "strided": Case("BSH", step=1),
    "strided channels": Case("TND", **RAGGED, step=2),
}


@each(TRAINING, 11)
def test_training(case):
    operands, options = checks.to("npu", case.draw().training())
    out, peaks, masses, empty, *numbers = torch_npu.npu_fusion_attention(*operands, **options)
    wide = [[x.double().requires_grad_() for x in xs] for xs in (case.q, case.k, case.v)]
    exact, *statistics = case.formula(wide)
    case.check_out(out, exact)
    assert (empty.shape, numbers) == ((0,), [0, 0, 0])
    for got, columns in zip((peaks, masses), statistics):
        if case.layout == "TND" and not case.softmax_layout:
            columns = [x.transpose(0, 1).reshape(x.shape) for x in columns]
        checks.close(
            got, case.statistic(columns).repeat_interleave(8, -1), FP32, slack=8, atol=1e-5
        )
    wanted = iter(checks.gradients(laid_out(exact, case.layout, 0, case.spare), wide))
    for got in checks.gradients(out, operands):
        exact = laid_out([next(wanted) for _ in case.queries], case.layout, 0, case.spare)
        # The gradients start from the rounded output.
        checks.close(got, exact, case.dtype, atol=4 * torch.finfo(case.dtype).eps + 2e-5)


def test_gradients_of_a_block_of_keys_use_the_statistics_given():
    case = Case("TND", (70,), (300,), value_width=24, dtype=FP32, mode=None).draw()
    (q, k, v), options = checks.to("npu", case.training())
    out, peaks, masses, *_ = torch_npu.npu_fusion_attention(q, k, v, **options)
    dy = torch.randn_like(out)
    wide = [[x.double().requires_grad_()] for x in (*case.q, *case.k, *case.v)]
    exact = torch.autograd.grad(case.formula(wide)[0], [x for (x,) in wide], dy.cpu().double())
    given = {"softmax_max": peaks, "softmax_sum": masses, "attention_in": out, "scale_value": 0.3}
    given |= {"actual_seq_qlen": [70], "actual_seq_kvlen": [150]}
    with torch.no_grad():
        halves = zip(k.chunk(2), v.chunk(2))
        parts = [torch_npu.npu_fusion_attention_grad(q, *x, dy, 6, "TND", **given) for x in halves]
    dq, dk, dv, *empties = zip(*parts)
    for got, want in zip((sum(dq), torch.cat(dk), torch.cat(dv)), exact):
        checks.close(got, want, FP32, slack=4)
    assert [x[0].shape for x in empties] == [(0,), (0,)]


STEPS = {"queries": (1, 1, 1), "keys": (33, 300, 0), "mode": None}
INFERENCE = {
    "padded, with a mask": Case("BSH_BNSD", **RAGGED, mode=0, mask="B", after=50, dtype=FP16),
    "pages": Case("TND", **RAGGED, cache=3, sink=True),
    "window in pages": Case("TND", **RAGGED, cache=3, sink=True, mode=4, before=37, after=0),
    "tiled pages and rope": Case("BNSD_NBSD", **STEPS, cache=5, rope=16, width=32, key_heads=1),
    "ragged": Case("TND", **RAGGED),
    "window": Case("TND", **RAGGED, mode=4, before=20, after=0),
    "pages by head": Case("BSND", **RAGGED, cache=4, page=128, value_width=8, dtype=FP32),
    "odd pages": Case("BSH", **RAGGED, cache=3, page=5, mode=1, mask="BN"),
    "long pages": Case("BSH", (1, 200), (1500, 1100), cache=4, page=1024),
    "tiled prefill": Case("TND_NTD", **RAGGED, cache=5, width=32, value_width=48, dtype=FP16),
    "rope": Case("NTD_TND", **RAGGED, rope=8, value_width=24),
    "rope in H": Case("BSH_NBSD", **RAGGED, rope=8, step=1, mode=2),
    "sinks": Case("BNSD", **RAGGED, sink=True, dtype=FP32),
    "one sequence": Case("NSD", (70,), (300,)),
    "many heads": Case("TND", (1, 2), (40, 300), heads=200, key_heads=1),
    **{x: Case(x, **RAGGED) for x in ("NTD", "BNSD_BSND", "BSND_BNSD", "BSND_NBSD")},
}


@each(INFERENCE, 4)
def test_inference(case):
    for name in [V2] if case.sink else [V1, V2]:
        case.check_inference(*call(name, *case.draw().inference(name)))


@pytest.mark.slow
@pytest.mark.parametrize("rope", [0, 16])
@pytest.mark.parametrize("mode", [0, 1, 2, 4])
def test_a_single_token_has_rules_of_its_own(mode, rope):
    limits = {"before": 5, "after": 7}
    case = Case("BNSD", (1, 1), (20, 30), mode=mode, mask="B", rope=rope, **limits).draw()
    operands, options = case.inference()
    options["actual_seq_qlen"] = [0, 9, 9]
    if mode < 2:
        options["atten_mask"] = case.hidden[:, 0]
    if not rope:
        case.mode = 1 if mode < 2 else None
    case.check_inference(*call(V2, operands, options))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [None, [20], (20, 20, 99), torch.tensor([20, 20]).int()])
def test_spellings_of_plain_lengths(lengths):
    case = Case("BNSD", (20, 20), (20, 20)).draw()
    operands, options = case.inference()
    options |= {"actual_seq_qlen": lengths, "actual_seq_kvlen": lengths}
    case.check_inference(*call(V2, operands, options))


def test_totals_that_do_not_rise_are_empty_sequences():
    case = Case("TND", (2, 0, 3, 0), (4, 0, 5, 0), spare=2).draw()
    operands, options = case.inference()
    options |= {"actual_seq_qlen": [2, 1, 5, 0, 0], "actual_seq_kvlen": [4, 4, 9, 0, 0]}
    case.check_inference(*call(V2, operands, options))


@pytest.mark.slow
def test_operands_of_different_dtypes():
    case = Case("TND", **RAGGED).draw()
    (q, k, v), options = case.inference()
    case.check_inference(*call(V2, (q, k.float(), v.float()), options))


@pytest.mark.slow
def test_an_empty_batch():
    x = torch.empty(0, 2, 5, 16, dtype=BF16)
    out, lse = call(V1, (x, x, x), {"num_heads": 2, "input_layout": "BNSD"})
    assert (out.shape, lse.shape, lse.dtype) == (x.shape, (0,), FP32)


@pytest.mark.parametrize("name", [V1, V2])
def test_out_writes_into_its_arguments(name):
    case = Case("TND", **RAGGED).draw()
    operands, options = checks.to("npu", case.inference(name))
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(*operands, **options)
    out = [torch.full_like(operands[0], 7), torch.full((213, 6, 1), 7.0).npu()]
    overload = getattr(torch_npu, name).out
    results = overload(*operands, **options, workspace=workspace, out=out)
    assert [id(x) for x in results] == [id(x) for x in out]
    case.check_inference(*out)
    out = [torch.full_like(operands[0], 7), torch.full((1,), 7.0).npu()]
    options = {x: y for x, y in options.items() if "lse" not in x}
    getattr(torch_npu, name)(*operands, **options, out=out)  # The keyword chooses the overload.
    assert torch.equal(out[0], results[0]) and out[1].item() == 7


def test_one_compilation_serves_all_lengths_and_bands():
    def run(**changes):
        operands, options = checks.to("npu", Case(**changes).draw().training())
        checks.gradients(torch_npu.npu_fusion_attention(*operands, **options)[0], operands)
        call(V2, *Case("TND", cache=3, sink=True, **changes).draw().inference())

    run()
    with checks.no_compilation():
        run(queries=(1,), keys=(1,), scale=0.7)
        run(queries=(5, 5, 5), keys=(600, 600, 600), mode=4, before=3)
        run(mode=None)


@pytest.mark.slow
def test_one_compilation_serves_masks_that_broadcast():
    def run(queries, mask):
        case = Case("BNSD", queries, (300,) * len(queries), mode=1, mask=mask).draw()
        case.check_inference(*call(V2, *case.inference()))

    run((70, 70), "")
    with checks.no_compilation():
        run((5,), "")
        run((9, 2, 1), "B")
        run((9, 2, 1), "11")


def test_sequences_that_pad_a_batch_need_no_pages():
    case = Case("TND", (2, 3, 1), (4, 20, 0), cache=3, sink=True).draw()
    operands, options = case.inference()
    options |= {"actual_seq_qlen": [2, 5, 6, 0, 0], "block_table": options["block_table"][:2]}
    case.check_inference(*call(V2, operands, options))


@pytest.mark.slow
def test_a_window_may_follow_a_dynamic_length():
    def attend(x, mask):
        options = {"atten_mask": mask, "sparse_mode": 4, "input_layout": "BSH"}
        before = x.shape[1] // 2
        trained = torch_npu.npu_fusion_attention(x, x, x, 2, pre_tockens=before, **options)[0]
        return trained, getattr(torch_npu, V1)(x, x, x, num_heads=2, pre_tokens=before, **options)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in (9, "default"), (20, "fail_on_recompile"):
        x = checks.draw(3, length, 32, dtype=BF16)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x, TRIANGLE), attend(x, TRIANGLE), rtol=0, atol=0)


SMALL = {"queries": (3, 5), "keys": (4, 20)}


@pytest.mark.slow
def test_opcheck_of_training():
    operands, options = Case("TND", **SMALL, value_width=24, dtype=FP32).draw().training()
    checks.opcheck(torch_npu.npu_fusion_attention, *operands, **options)
    operands = [x.detach() for x in operands]
    out, peaks, masses, *_ = torch_npu.npu_fusion_attention(*operands, **options)
    options |= {"softmax_max": peaks, "softmax_sum": masses, "attention_in": out}
    options["scale_value"] = options.pop("scale")
    checks.opcheck(torch_npu.npu_fusion_attention_grad, *operands, out.cos(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [V1, V2])
def test_opcheck_of_inference(name):
    operands, options = Case("TND", **SMALL).draw().inference(name)
    checks.opcheck(getattr(torch_npu, name).default, *operands, **options)
    out = [torch.zeros_like(x) for x in getattr(torch_npu, name)(*operands, **options)]
    checks.opcheck(getattr(torch_npu, name).out, *operands, **options, out=out)


def _both(q, k, v, mask, queries, keys):
    lengths = {"actual_seq_qlen": queries, "actual_seq_kvlen": keys}
    options = {"input_layout": "TND", "atten_mask": mask, "sparse_mode": 3, **lengths}
    out = torch.empty_like(q), torch.zeros(1, device=q.device)
    getattr(torch_npu, V2).out(q, k, v, num_query_heads=6, **options, out=list(out))
    return torch_npu.npu_fusion_attention(q, k, v, q.shape[1], **options)[:3], out


def _arguments(queries, keys):
    return [checks.draw(9, n, 16, dtype=BF16) for n in (6, 2, 2)] + [TRIANGLE, queries, keys]


@pytest.mark.slow
@pytest.mark.parametrize("spelt", [torch.tensor, list])
def test_a_graph_with_dynamic_sizes(spelt):
    checks.compiles(_both, *_arguments(spelt([2, 9]), spelt([4, 8])), dynamic=True)


@pytest.mark.slow
def test_a_captured_graph_reads_its_lengths_again():
    first, second = (_arguments(*torch.tensor(x)) for x in ([[2, 9], [4, 8]], [[5, 7], [6, 9]]))
    checks.replays(_both, first, second)


def test_fake_tensors():
    real = _arguments(*torch.tensor([[2, 9], [4, 8]]))
    with FakeTensorMode() as mode:
        (out, peaks, _), _ = _both(*map(mode.from_tensor, real))
    assert (out.shape, peaks.shape, peaks.dtype) == ((9, 6, 16), (9, 6, 8), FP32)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"input_layout": "SBH"}, "input_layout"),
        ({"input_layout": "BNSD"}, "4 axes"),
        ({"num_query_heads": 4}, "4 heads"),
        ({"num_key_value_heads": 4}, "4 heads"),
        ({"actual_seq_qlen": None}, "lengths"),
        ({"actual_seq_qlen": [3, 9]}, "run to 9"),
        ({"actual_seq_kvlen": [4, 99]}, "key lengths"),
        ({"actual_seq_kvlen": [4, -1]}, "key lengths"),
        ({"actual_seq_kvlen": []}, "key lengths"),
        ({"block_size": 32}, "block_size"),
        ({"block_table": torch.zeros(1, 3).int()}, "1 rows for 2"),
        ({"block_table": torch.full((2, 3), 6).int()}, "block"),
        ({"block_table": torch.full((2, 3), -1).int()}, "block"),
        ({"atten_mask": torch.zeros(5, 20)}, "bool"),
        ({"atten_mask": torch.zeros(5, 19).bool(), "sparse_mode": 1}, "does not cover"),
        ({"query_rope": torch.zeros(8, 6, 4, dtype=BF16)}, "together"),
        ({"learnable_sink": torch.zeros(2)}, "learnable_sink"),
    ],
)
def test_invalid_arguments(changes, text):
    operands, options = Case("TND", **SMALL, cache=3, sink=True).draw().inference()
    with pytest.raises(RuntimeError, match=f"{V2}: .*{text}"):
        call(V2, operands, options | changes)


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("npu_fusion_attention", "keep_prob", 0.9),
        ("npu_fusion_attention", "prefix", [1]),
        ("npu_fusion_attention", "sparse_mode", 5),
        (V1, "antiquant_mode", 1),
        (V1, "kv_padding_size", torch.ones(1)),
        (V2, "out_dtype", torch.int8),
        (V2, "sparse_mode", 9),
    ],
)
def test_what_is_left_out(name, parameter, value):
    case = Case("TND", **SMALL).draw()
    operands, options = case.inference(name) if name in (V1, V2) else case.training()
    with pytest.raises(NotImplementedError, match=f"{name} .*{parameter}"):
        call(name, operands, options | {parameter: value})
