"""A BF16 linear layer for a batch of requests, each of which adds its own LoRA adapter."""

from itertools import accumulate, pairwise

import torch
from common import Case, Output, randn_bf16

import pypto

TILE_TOKENS, TILE_N, SCALING = 32, 256, 2.0
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16)
Adapters = pypto.Tensor([pypto.STATIC, pypto.STATIC, pypto.STATIC], pypto.DT_BF16)
Ints = pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)


@pypto.frontend.jit
def multi_lora(
    x: Rows,
    w: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
    lora_a: Adapters,
    lora_b: Adapters,
    starts: Ints,
    adapter_ids: Ints,
    out: Rows,
):
    (n, k), (count, rank, _) = w.shape, lora_a.shape
    a_2d = pypto.reshape(lora_a, [count * rank, k], inplace=True)
    b_2d = pypto.reshape(lora_b, [count * n, rank], inplace=True)
    pypto.set_cube_tile_shapes([32, 32], [128, 256], [256, 256])
    pypto.set_vec_tile_shapes(TILE_TOKENS, TILE_N)
    for r in pypto.loop(adapter_ids.shape[0], name="LOOP_REQUESTS", idx_name="r"):
        adapter, end = adapter_ids[r], starts[r + 1]
        for t in pypto.loop(starts[r], end, TILE_TOKENS, name="LOOP_TOKENS", idx_name="t"):
            live = (end - t).min(TILE_TOKENS)
            rows = pypto.view(x, [TILE_TOKENS, k], [t, 0], valid_shape=[live, k])
            down = pypto.view(a_2d, [rank, k], [adapter * rank, 0])
            shrunk = pypto.matmul(rows, down, pypto.DT_BF16, b_trans=True)
            for j in pypto.loop(0, n, TILE_N, name="LOOP_N", idx_name="j"):
                width = pypto.min(n - j, TILE_N)
                base = pypto.matmul(rows, w[j : j + TILE_N, :], pypto.DT_FP32, b_trans=True)
                up = pypto.view(
                    b_2d, [TILE_N, rank], [adapter * n + j, 0], valid_shape=[width, rank]
                )
                delta = pypto.matmul(shrunk, up, pypto.DT_FP32, b_trans=True)
                pypto.assemble(pypto.cast(base + delta * SCALING, pypto.DT_BF16), [t, j], out)


def make(small: bool) -> Case:
    lengths = [1, 37, 5] if small else [1, 1, 96, 1, 17, 1, 64, 40, 1, 1, 32, 1]
    k, n, count, rank = (203, 300, 4, 8) if small else (1536, 1536, 8, 16)
    bounds = [0, *accumulate(lengths)]
    x, w = randn_bf16(bounds[-1], k), randn_bf16(n, k, std=k**-0.5)
    lora_a, lora_b = randn_bf16(count, rank, k, std=k**-0.5), randn_bf16(count, n, rank, std=0.05)
    starts, ids = torch.tensor(bounds).int(), torch.randint(count, [len(lengths)]).int()
    out, segments = torch.empty(len(x), n).bfloat16(), [*zip(pairwise(bounds), ids.tolist())]
    dtypes = torch.bfloat16, torch.float32, torch.float64
    kept = {dtype: [t.to(dtype) for t in (w, lora_a, lora_b)] for dtype in dtypes}
    joined = {dtype: b.transpose(1, 2).flatten(0, 1) * SCALING for dtype, (*_, b) in kept.items()}

    def by_requests(dtype):
        wide, (base, down, up) = x.to(dtype), kept[dtype]
        y = wide @ base.T
        for (first, end), adapter in segments:
            y[first:end].addmm_(wide[first:end] @ down[adapter].T, up[adapter].T, alpha=SCALING)
        return y

    def masked(dtype):
        """All adapters act on all tokens, and a mask keeps each token's own."""
        wide, (base, down, _) = x.to(dtype), kept[dtype]
        own = ids.repeat_interleave(starts.diff(), output_size=len(x))
        shrunk = (wide @ down.flatten(0, 1).T).view(-1, count, rank)
        shrunk = shrunk * (own[:, None] == torch.arange(count))[..., None]
        return [(wide @ base.T).addmm_(shrunk.flatten(1), joined[dtype]).bfloat16()]

    inputs = [x, w, lora_a, lora_b, starts, ids]
    return Case(
        kind="matmul",
        inputs=inputs,
        outputs=[Output(out, rtol=5e-3, atol=6e-3)],  # The shrunk rows are rounded to BF16.
        run=lambda: multi_lora(*inputs, out),
        reference=lambda: [by_requests(torch.float64)],
        eager={
            "by requests, bf16": lambda: [by_requests(torch.bfloat16)],
            "by requests, fp32": lambda: [out.copy_(by_requests(torch.float32))],
            "masked, bf16": lambda: masked(torch.bfloat16),
            "masked, fp32": lambda: masked(torch.float32),
        },
        fusable=lambda: masked(torch.bfloat16),
        flops=2 * len(x) * (k * n + rank * (k + n)),
    )
