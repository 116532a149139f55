"""Decoding with multi-head latent attention, whose heads share one paged cache."""

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

PAGE, SCALE = 128, 192**-0.5
Queries = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC], pypto.DT_BF16)
Cache = pypto.Tensor([pypto.DYNAMIC, PAGE, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def mla_decode(
    q_latent: Queries,
    q_rope: Queries,
    latents: Cache,
    ropes: Cache,
    table: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_INT32),
    lengths: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
    out: Queries,
):
    (batch, heads, rank), dim = q_latent.shape, q_rope.shape[2]
    q_latent_2d, q_rope_2d, latents_2d, ropes_2d, out_2d = (
        pypto.reshape(t, [t.shape[0] * t.shape[1], t.shape[2]], inplace=True)
        for t in (q_latent, q_rope, latents, ropes, out)
    )
    pypto.set_cube_tile_shapes([32, 32], [128, 256], [128, 128])
    pypto.set_vec_tile_shapes(heads, 256)
    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        halves = [q[b * heads : (b + 1) * heads, :] for q in (q_latent_2d, q_rope_2d)]
        query = pypto.concat(halves, -1)
        acc = pypto.full([heads, rank], 0.0, pypto.DT_FP32)
        row_sum = pypto.full([heads, 1], 0.0, pypto.DT_FP32)
        row_max = pypto.full([heads, 1], -3e38, pypto.DT_FP32)
        for j in pypto.loop(pypto.ceildiv(lengths[b], PAGE), name="LOOP_PAGES", idx_name="j"):
            live, first = (lengths[b] - j * PAGE).min(PAGE), table[b, j] * PAGE
            values = pypto.view(latents_2d, [PAGE, rank], [first, 0], valid_shape=[live, rank])
            rope = pypto.view(ropes_2d, [PAGE, dim], [first, 0], valid_shape=[live, dim])
            keys = pypto.concat([values, rope], -1)
            keys = pypto.view(keys, keys.shape, [0, 0], valid_shape=[live, rank + dim])
            scores = pypto.matmul(query, keys, pypto.DT_FP32, b_trans=True) * SCALE
            new_max = pypto.maximum(row_max, pypto.amax(scores, -1, True))
            p, old = pypto.exp(scores - new_max), pypto.exp(row_max - new_max)
            acc[:] = acc * old + pypto.matmul(pypto.cast(p, pypto.DT_BF16), values, pypto.DT_FP32)
            row_sum[:] = row_sum * old + pypto.sum(p, -1, True)
            row_max[:] = new_max
        pypto.assemble(pypto.cast(acc / row_sum, pypto.DT_BF16), [b * heads, 0], out_2d)


def make(small: bool) -> Case:
    counts = [1, 300, 129] if small else [2048, 700, 1531, 260, 1024, 1800, 90, 1200]
    heads, rank, dim = (5, 72, 24) if small else (32, 512, 64)
    batch, most = len(counts), -(-max(counts) // PAGE)
    q_latent, q_rope = (randn_bf16(batch, heads, n, std=0.7) for n in (rank, dim))
    latents, ropes = (randn_bf16(batch * most, PAGE, n) for n in (rank, dim))
    table, lengths = (
        torch.randperm(batch * most).view(batch, most).int(),
        torch.tensor(counts).int(),
    )
    out = torch.empty_like(q_latent)

    def by_sequences(dtype, attend):
        results = []
        for b, count in enumerate(counts):
            pages = table[b, : -(-count // PAGE)]
            cached = (t.index_select(0, pages).flatten(0, 1)[:count] for t in (latents, ropes))
            results.append(attend(*(t.to(dtype) for t in (q_latent[b], q_rope[b], *cached))))
        return torch.stack(results)

    def products(q, q_turned, values, rope):
        scores = torch.addmm(q_turned @ rope.T, q, values.T, beta=SCALE, alpha=SCALE)
        return scores.softmax(-1) @ values

    def sdpa(q, q_turned, values, rope):
        """Heads stand as queries, and keys as values, which the fused kernel needs as wide."""
        query, keys = (torch.cat(pair, -1)[None, None] for pair in ((q, q_turned), (values, rope)))
        return F.scaled_dot_product_attention(query, keys, keys, scale=SCALE)[0, 0, :, :rank]

    inputs = [q_latent, q_rope, latents, ropes, table, lengths]
    return Case(
        kind="attention",
        inputs=inputs,
        outputs=[Output(out, rtol=BF16_RTOL, atol=8e-3)],  # The weights are rounded to BF16.
        run=lambda: mla_decode(*inputs, out),
        reference=lambda: [by_sequences(torch.float64, products)],
        eager={
            "products in bf16": lambda: [by_sequences(torch.bfloat16, products)],
            "products in fp32": lambda: [out.copy_(by_sequences(torch.float32, products))],
            "sdpa in bf16": lambda: [by_sequences(torch.bfloat16, sdpa)],
            "sdpa in fp32": lambda: [out.copy_(by_sequences(torch.float32, sdpa))],
        },
        fusable=lambda: [by_sequences(torch.bfloat16, products)],
        flops=2 * sum(counts) * heads * (2 * rank + dim),
    )
