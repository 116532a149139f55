"""Weighted sums of rows gathered from a BF16 table, as when an MoE layer combines its experts."""

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16, size_of

import pypto

TILE_BAGS = 4


@pypto.frontend.jit
def embedding_bag(
    table: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
    ids: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_INT32),
    weights: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
):
    bags, size = ids.shape
    for b in pypto.loop(0, bags, TILE_BAGS, name="LOOP_BAGS", idx_name="b"):
        live = (bags - b).min(TILE_BAGS)
        pypto.set_vec_tile_shapes(1, size, 1024)
        chosen = pypto.view(ids, [TILE_BAGS, size], [b, 0], valid_shape=[live, size])
        weight = pypto.view(weights, [TILE_BAGS, size], [b, 0], valid_shape=[live, size])
        rows = pypto.cast(pypto.index_select(table, 0, chosen), pypto.DT_FP32)
        total = pypto.sum(rows * pypto.unsqueeze(weight, 2), 1)
        pypto.assemble(pypto.cast(total, pypto.DT_BF16), [b, 0], out)


def make(small: bool, *sizes) -> Case:
    bags, size, rows, width = sizes or ((19, 3, 50, 200) if small else (2048, 8, 16384, 1024))
    table, weights = randn_bf16(rows, width), torch.rand(bags, size).bfloat16().float()
    ids, narrow_weights = torch.randint(rows, (bags, size), dtype=torch.int32), weights.bfloat16()
    out = torch.empty(bags, width, dtype=torch.bfloat16)

    def formula(wide: torch.dtype, result: torch.dtype):
        return [(table[ids].to(wide) * weights[..., None]).sum(1).to(result)]

    def library():
        return [F.embedding_bag(ids, table, mode="sum", per_sample_weights=narrow_weights)]

    return Case(
        kind="memory",
        inputs=[table, ids, weights],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-5)],
        run=lambda: embedding_bag(table, ids, weights, out),
        reference=lambda: formula(torch.float64, torch.float64),
        eager={"embedding_bag": library},
        fusable=lambda: formula(torch.float32, torch.bfloat16),
        bytes_moved=(size + 1) * size_of(out),
    )
