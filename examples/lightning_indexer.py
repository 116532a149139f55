"""DeepSeek-V3.2's lightning indexer: picks the 2048 earlier tokens that a query will attend to.

    score[position] = sum over heads of weight * relu(query . key[position])

Queries and the paged keys are INT8. Rows of scores are declared at the model's longest context,
131072, and only their valid part costs time. A query that sees too few tokens takes them all, and
its row is padded with -1.
"""

from dataclasses import dataclass

import torch
from layers import random_block_table, random_int8, random_scale, torch_matmul

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC

MAX_CONTEXT = 131072


@dataclass
class Config:
    lengths: tuple[int, ...] = (131072, 5000, 1500, 32768)
    queries: int = 2  # per sequence: the next token and one speculated after it
    heads: int = 64
    dim: int = 128
    top_k: int = 2048
    block_size: int = 128


@dataclass
class Tiling:
    unroll_list: tuple[int, ...] = (16, 4, 1)
    score_cube: tuple = ([128, 128], [128, 128], [128, 128])
    top_k_vec: tuple = (1, 4096)


def gather_blocks(cache, block_table, b, first, count: int, block_size: int, name: str):
    """`count` of sequence `b`'s blocks, one after another."""
    width = cache.shape[1]
    rows = pypto.tensor([count * block_size, width], cache.dtype, name)
    for i in range(count):
        start = block_table[b, first + i].max(0) * block_size
        rows[i * block_size :, :] = pypto.view(cache, [block_size, width], [start, 0])
    return rows


def score(q, head_weights, keys, key_scales, tiling: Tiling) -> pypto.Tensor:
    """`[queries, keys]` scores. The scales are positive, so they may follow the ReLU."""
    queries, heads, _ = head_weights.shape
    count = keys.shape[0]
    pypto.set_semantic_label("logits")
    pypto.set_cube_tile_shapes(*tiling.score_cube)
    logits = pypto.matmul(q, keys, DT_INT32, b_trans=True)

    pypto.set_semantic_label("sum_heads")
    pypto.set_vec_tile_shapes(heads, 128)
    logits = pypto.relu(pypto.cast(logits, DT_FP32))
    pypto.set_vec_tile_shapes(1, heads, 128)
    summed = pypto.sum(pypto.reshape(logits, [queries, heads, count]) * head_weights, 1)
    pypto.set_vec_tile_shapes(1, 2048)
    return summed * pypto.cast(pypto.reshape(key_scales, [1, count]), DT_FP32)


@pypto.frontend.jit(runtime_options={"device_sched_mode": 1, "stitch_function_max_num": 512})
def lightning_indexer(
    q: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_INT8),
    q_scales: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP16),
    weights: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP16),
    k_cache: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_INT8),
    k_scales: pypto.Tensor([DYNAMIC, STATIC, 1, 1], DT_FP16),
    block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
    lengths: pypto.Tensor([DYNAMIC], DT_INT32),
    chosen: pypto.Tensor([DYNAMIC, STATIC], DT_INT32),
    tiling: Tiling,
):
    batch, queries, heads, dim = q.shape
    block_count, block_size = k_cache.shape[:2]
    top_k, rows = chosen.shape[1], queries * heads
    q_2d = pypto.reshape(q, [batch * rows, dim], inplace=True)
    q_scales_3d = pypto.reshape(q_scales, [batch * queries, heads, 1], inplace=True)
    weights_3d = pypto.reshape(weights, [batch * queries, heads, 1], inplace=True)
    k_2d = pypto.reshape(k_cache, [block_count * block_size, dim], inplace=True)
    k_scales_2d = pypto.reshape(k_scales, [block_count * block_size, 1], inplace=True)

    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        length, first = lengths[b], b * queries
        pypto.set_vec_tile_shapes(1, heads, 16)
        head_weights = pypto.cast(weights_3d[first : first + queries], DT_FP32)
        head_weights = head_weights * pypto.cast(q_scales_3d[first : first + queries], DT_FP32)
        scores = pypto.tensor([queries, MAX_CONTEXT], DT_FP32, "scores")

        used = pypto.ceildiv(length, block_size)
        for j, count in pypto.loop_unroll(
            used, name="LOOP_BLOCKS", idx_name="j", unroll_list=list(tiling.unroll_list)
        ):
            keys = gather_blocks(k_2d, block_table, b, j, count, block_size, "keys")
            scales = gather_blocks(k_scales_2d, block_table, b, j, count, block_size, "scales")
            q_tile = pypto.view(q_2d, [rows, dim], [b * rows, 0])
            scores[:, j * block_size :] = score(q_tile, head_weights, keys, scales, tiling)

        for s in pypto.loop(queries, name="LOOP_QUERIES", idx_name="s"):
            pypto.set_semantic_label("top_k")
            pypto.set_vec_tile_shapes(*tiling.top_k_vec)
            visible = length - queries + 1 + s
            if visible >= top_k:
                row = pypto.view(scores, [1, MAX_CONTEXT], [s, 0], valid_shape=[1, visible])
                _, best = pypto.topk(row, top_k, -1, True)
                pypto.assemble(best, [first + s, 0], chosen)
            else:
                everything = pypto.reshape(pypto.arange(top_k), [1, top_k])
                padding = pypto.full([1, top_k], -1, DT_INT32, valid_shape=[1, top_k - visible])
                pypto.assemble(everything, [first + s, 0], chosen)
                pypto.assemble(padding, [first + s, visible], chosen)


class Problem:
    """Random queries and a random paged cache of keys."""

    def __init__(self, config: Config):
        self.config = c = config
        heads = len(c.lengths), c.queries, c.heads
        block_table, blocks = random_block_table(c.lengths, c.block_size)
        self.inputs = (
            random_int8(*heads, c.dim),
            random_scale(*heads).half(),
            torch.randn(heads).mul_((c.heads * c.dim) ** -0.5).half(),
            random_int8(blocks, c.block_size, 1, c.dim),
            random_scale(blocks, c.block_size, 1, 1).half(),
            block_table,
            torch.tensor(c.lengths, dtype=torch.int32),
        )

    def run(self):
        c = self.config
        chosen = torch.empty(len(c.lengths) * c.queries, c.top_k, dtype=torch.int32)
        lightning_indexer(*self.inputs, chosen, Tiling())
        return chosen

    def torch_scores(self, widen):
        """Each query's scores of the positions that it sees."""
        c, (q, q_scales, weights, k_cache, k_scales, block_table, _) = self.config, self.inputs
        head_weights = (weights.float() * q_scales)[:, :, None]
        for b, length in enumerate(c.lengths):
            blocks = block_table[b, : pypto.ceildiv(length, c.block_size)]
            keys, scales = (t.index_select(0, blocks).flatten(0, 2) for t in (k_cache, k_scales))
            logits = torch_matmul(q[b].flatten(0, 1), widen(keys).T).relu_()
            scores = (head_weights[b] @ logits.view(c.queries, c.heads, -1))[:, 0] * scales.T
            yield from (row[: length - c.queries + 1 + s] for s, row in enumerate(scores))

    def reference(self, widen=torch.Tensor.float):
        """The same in PyTorch, as a function. `widen` picks the dtype that matmuls work in."""
        k = self.config.top_k
        return lambda: [row.topk(min(k, len(row))).indices for row in self.torch_scores(widen)]

    def check(self):
        """Near ties may fall either way, so this compares the scores of what was chosen."""
        for chosen, scores in zip(self.run(), self.torch_scores(torch.Tensor.float), strict=True):
            count = min(len(chosen), len(scores))
            picked, padding = chosen[:count], chosen[count:]
            assert len(picked.unique()) == count and (picked >= 0).all() and (padding == -1).all()
            torch.testing.assert_close(scores[picked].topk(count)[0], scores.topk(count)[0])


if __name__ == "__main__":
    torch.manual_seed(0)
    Problem(Config()).check()
    print("The indexer agrees with PyTorch.")
