"""Attention. The peers are SDPA and plain products, each in the operands' dtype and in FP32."""

import functools
import itertools

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.npu_operators.case import Case

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PAGE = 128


def _sdpa(q, k, v, scale, mask=None):
    """On (B, N, S, D). For one token, the heads that share a key head stand as its queries."""
    if q.shape[2] > 1:
        causal = mask is None
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0, causal, scale=scale, enable_gqa=True
        )
    rows = q.view(len(q), k.shape[1], -1, q.shape[3])
    return F.scaled_dot_product_attention(rows, k, v, scale=scale).reshape(*q.shape[:3], -1)


def _products(q, k, v, scale):
    """For one token."""
    rows = q.view(len(q), k.shape[1], -1, q.shape[3])
    return ((rows @ k.mT * scale).softmax(-1) @ v).view(*q.shape[:3], -1)


def _widened(attend, q, k, v, *others):
    return attend(q.float(), k.float(), v.float(), *others).to(q.dtype)


def _case(arguments, ours, formula, size, backward=False):
    """`formula(attend, *arguments)` lays the operands out for `attend`."""
    ways = {"sdpa": _sdpa} | ({"products": _products} if size == "decode" else {})
    if arguments[0].dtype != torch.float32:
        ways = {f"{x}, fp32": functools.partial(_widened, f) for x, f in ways.items()} | ways
    peers = {name: functools.partial(formula, attend) for name, attend in ways.items()}
    return Case(arguments, ours, peers, peers.get("products", peers["sdpa"]), backward)


def _dense(size, dtype, batch, length, heads, key_heads, width):
    queries, scale = 1 if size == "decode" else length, width**-0.5
    q = torch.randn(batch, heads, queries, width, dtype=dtype)
    k, v = (torch.randn(batch, key_heads, length, width, dtype=dtype) for _ in range(2))

    def ours(q, k, v, mask):
        return torch_npu.npu_fused_infer_attention_score(
            q,
            k,
            v,
            num_heads=heads,
            num_key_value_heads=key_heads,
            input_layout="BNSD",
            scale=scale,
            atten_mask=mask,
            sparse_mode=3,
        )

    return _case((q, k, v, TRIANGLE), ours, lambda attend, q, k, v, _: attend(q, k, v, scale), size)


def attention_short(size, dtype):
    return _dense(size, dtype, 1, 128, 9, 3, 64)


def attention_long(size, dtype):
    return _dense(size, dtype, 1, 4096 if size == "decode" else 2048, 16, 4, 128)


def attention_ungrouped(size, dtype):
    return _dense(size, dtype, 4, 512, 12, 12, 64)


def attention_paged(size, dtype):
    lengths = [2048, 129, 1290, 515, 1777, 1024, 300, 901] if size == "decode" else [700, 90, 260]
    counts = [1] * len(lengths) if size == "decode" else lengths
    totals, scale = list(itertools.accumulate(counts)), 128**-0.5
    table = torch.randperm(16 * len(lengths)).view(-1, 16).int()
    q = torch.randn(totals[-1], 32, 128, dtype=dtype)
    k, v = (torch.randn(table.numel(), PAGE, 8 * 128, dtype=dtype) for _ in range(2))

    def ours(q, k, v, table, mask):
        return torch_npu.npu_fused_infer_attention_score(
            q,
            k,
            v,
            num_heads=32,
            num_key_value_heads=8,
            input_layout="TND",
            scale=scale,
            atten_mask=mask,
            sparse_mode=3,
            block_table=table,
            block_size=PAGE,
            actual_seq_lengths=totals,
            actual_seq_lengths_kv=lengths,
        )

    def formula(attend, q, k, v, table, _):
        results = []
        for rows, pages, n in zip(q.split(counts), table, lengths):
            cached = (_gathered(x, pages, n).view(n, 8, 128) for x in (k, v))
            operands = (x.transpose(0, 1)[None] for x in (rows, *cached))
            results.append(attend(*operands, scale)[0].transpose(0, 1))
        return torch.cat(results)

    return _case((q, k, v, table, TRIANGLE), ours, formula, size)


def _gathered(cache, pages, length):
    return cache.index_select(0, pages[: -(-length // PAGE)]).flatten(0, 1)[:length]


def attention_latent(size, dtype):
    """Decoding reads one tiled cache of latents, and prefill has keys and values for each head."""
    return _latent_decode(dtype) if size == "decode" else _latent_prefill(dtype)


def _latent_decode(dtype):
    lengths, scale = [2048, 700, 1531, 260], 192**-0.5
    table = torch.randperm(64).view(4, 16).int()
    queries = [torch.randn(4, 32, 1, n, dtype=dtype) * 0.7 for n in (512, 64)]
    caches = [torch.randn(64, PAGE, n, dtype=dtype) for n in (512, 64)]
    tiled = [x.view(64, 1, PAGE, -1, 16).transpose(2, 3).contiguous() for x in caches]

    def ours(q, q_rope, table, latents, ropes, *_):
        return torch_npu.npu_fused_infer_attention_score(
            q,
            latents,
            latents,
            query_rope=q_rope,
            key_rope=ropes,
            num_heads=32,
            num_key_value_heads=1,
            input_layout="BNSD",
            scale=scale,
            block_table=table,
            block_size=PAGE,
            actual_seq_lengths_kv=lengths,
        )

    def formula(attend, q, q_rope, table, _, __, joined):
        """The peers get one plain cache of both parts."""
        results = []
        for rows, pages, n in zip(torch.cat([q, q_rope], -1).split(1), table, lengths):
            keys = _gathered(joined, pages, n)[None, None]
            results.append(attend(rows, keys, keys[..., :512], scale))
        return torch.cat(results)

    return _case((*queries, table, *tiled, torch.cat(caches, -1)), ours, formula, "decode")


def _latent_prefill(dtype):
    operands, scale = [torch.randn(1024, 8, n, dtype=dtype) for n in (128, 128, 128, 64, 64)], 0.07

    def ours(q, k, v, q_rope, k_rope, mask):
        return torch_npu.npu_fused_infer_attention_score(
            q,
            k,
            v,
            query_rope=q_rope,
            key_rope=k_rope,
            num_heads=8,
            input_layout="TND",
            scale=scale,
            atten_mask=mask,
            sparse_mode=3,
            actual_seq_lengths=[1024],
            actual_seq_lengths_kv=[1024],
        )

    def formula(attend, q, k, v, q_rope, k_rope, _):
        """Torch's fused kernel needs values as wide as the keys."""
        wide = torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), F.pad(v, [0, 64])
        return attend(*(x.transpose(0, 1)[None] for x in wide), scale)[0, ..., :128].transpose(0, 1)

    return _case((*operands, TRIANGLE), ours, formula, "prefill")


def _training(size, dtype, backward, is_masked=False):
    """Training has no decoding, so its small size is that of a short sequence."""
    shape = (1, 64, 9, 3, 64) if size == "decode" else (2, 1024, 8, 2, 128)
    (batch, length, heads, key_heads, width), scale = shape, shape[-1] ** -0.5
    operands = [
        torch.randn(batch, length, n, width, dtype=dtype, requires_grad=backward)
        for n in (heads, key_heads, key_heads)
    ]
    mask = TRIANGLE[:length, :length].repeat(batch, 1, 1, 1) if is_masked else TRIANGLE

    def ours(q, k, v, mask, _):
        options = {"atten_mask": mask, "scale": scale, "sparse_mode": 0 if is_masked else 3}
        return torch_npu.npu_fusion_attention(q, k, v, heads, "BSND", **options)

    def formula(attend, q, k, v, _, visible):
        return attend(*(x.transpose(1, 2) for x in (q, k, v)), scale, visible).transpose(1, 2)

    arguments = *operands, mask, ~mask if is_masked else None
    return _case(arguments, ours, formula, "prefill", backward)


def fusion_attention(size, dtype):
    return _training(size, dtype, backward=False)


def fusion_attention_masked(size, dtype):
    return _training(size, dtype, backward=False, is_masked=True)


def fusion_attention_backward(size, dtype):
    return _training(size, dtype, backward=True)


CASES = [
    attention_short,
    attention_long,
    attention_ungrouped,
    attention_paged,
    attention_latent,
    fusion_attention,
    fusion_attention_masked,
    fusion_attention_backward,
]
