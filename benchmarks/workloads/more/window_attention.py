"""Causal sliding-window attention in BF16, over sequences packed one after another."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

WINDOW, TILE_QUERIES = 128, 64
SPAN = WINDOW + TILE_QUERIES  # the keys that a tile of queries can see
TOKENS = [pypto.DYNAMIC, pypto.STATIC, pypto.STATIC]  # tokens, heads, head size


@pypto.frontend.jit(runtime_options={"device_sched_mode": 1})
def window_attention(
    q: pypto.Tensor(TOKENS, pypto.DT_BF16),
    k: pypto.Tensor(TOKENS, pypto.DT_BF16),
    v: pypto.Tensor(TOKENS, pypto.DT_BF16),
    starts: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
    band: pypto.Tensor([TILE_QUERIES, SPAN], pypto.DT_FP32),
    out: pypto.Tensor(TOKENS, pypto.DT_BF16),
):
    tokens, heads, dim = q.shape
    q_2d, k_2d, v_2d, out_2d = [
        pypto.reshape(t, [tokens, heads * dim], inplace=True) for t in (q, k, v, out)
    ]
    pypto.set_cube_tile_shapes([64, 64], [64, 128], [128, 128])
    pypto.set_vec_tile_shapes(32, SPAN)
    for b in pypto.loop(starts.shape[0] - 1, name="LOOP_BATCH", idx_name="b"):
        start, end = starts[b], starts[b + 1]
        for h in pypto.loop(heads, name="LOOP_HEADS", idx_name="h"):
            for row in pypto.loop(start, end, TILE_QUERIES, name="LOOP_Q", idx_name="row"):
                live, first = (end - row).min(TILE_QUERIES), (row - WINDOW).max(start)
                seen = row + live - first
                shape, at = [TILE_QUERIES, dim], [row, h * dim]
                queries = pypto.view(q_2d, shape, at, valid_shape=[live, dim])
                keys = pypto.view(k_2d, [SPAN, dim], [first, h * dim], valid_shape=[seen, dim])
                values = pypto.view(v_2d, [SPAN, dim], [first, h * dim], valid_shape=[seen, dim])
                cut = [0, first - (row - WINDOW)]
                mask = pypto.view(band, [TILE_QUERIES, SPAN], cut, valid_shape=[live, seen])
                scores = pypto.matmul(queries, keys, pypto.DT_FP32, b_trans=True) * dim**-0.5 + mask
                weights = pypto.exp(scores - pypto.amax(scores, -1, True))
                total = pypto.sum(weights, -1, True)
                mixed = pypto.matmul(pypto.cast(weights, pypto.DT_BF16), values, pypto.DT_FP32)
                pypto.assemble(pypto.cast(mixed / total, pypto.DT_BF16), at, out_2d)


def make(small: bool, *sizes) -> Case:
    lengths, heads, dim = sizes or (
        ([1, 200, 64, 331], 2, 64) if small else ([1024, 333, 77, 614], 8, 64)
    )
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    q, k, v = (randn_bf16(sum(lengths), heads, dim, std=std) for std in (2.0, 1.0, 1.0))
    back = torch.arange(TILE_QUERIES)[:, None] + WINDOW - torch.arange(SPAN)
    band, out = torch.where((back >= 0) & (back < WINDOW), 0, -torch.inf), torch.empty_like(q)

    # The peers batch all tiles, so that they too skip the keys outside the window.
    tiles = [(a, b, row) for a, b in pairwise(starts.tolist()) for row in range(a, b, TILE_QUERIES)]
    start, end, row = torch.tensor(tiles).T[..., None]
    queries, keys = row + torch.arange(TILE_QUERIES), row - WINDOW + torch.arange(SPAN)
    mask = band.masked_fill((keys < start)[:, None, None], -torch.inf)
    kept = (queries < end).flatten().nonzero()[:, 0]
    queries, keys = (at.clamp(0, len(q) - 1) for at in (queries, keys))

    def tiled(dtype):
        operands = (
            x.to(dtype)[at].transpose(1, 2) for x, at in ((q, queries), (k, keys), (v, keys))
        )
        mixed = F.scaled_dot_product_attention(*operands, mask.to(dtype))
        return [mixed.transpose(1, 2).flatten(0, 1).index_select(0, kept)]

    def reference():
        results = []
        for parts in zip(*(x.double().transpose(0, 1).split(lengths, 1) for x in (q, k, v))):
            seen = torch.ones(parts[0].shape[1], parts[0].shape[1]).tril().triu(1 - WINDOW).bool()
            results.append(F.scaled_dot_product_attention(*parts, seen).transpose(0, 1))
        return [torch.cat(results)]

    return Case(
        kind="attention",
        inputs=[q, k, v, starts, band],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-2)],  # the weights are rounded to BF16
        run=lambda: window_attention(q, k, v, starts, band, out),
        reference=reference,
        eager={"sdpa": lambda: tiled(torch.bfloat16), "sdpa in fp32": lambda: tiled(torch.float32)},
        fusable=lambda: tiled(torch.bfloat16),
        flops=4 * sum(lengths) * heads * WINDOW * dim,
    )
