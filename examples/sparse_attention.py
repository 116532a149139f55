"""DeepSeek-V3.2's sparse attention: each query attends to the keys that the indexer chose.

All heads share one latent per token, which serves as key and as value. The paged cache holds it
as INT8 with a scale per group of channels, beside the key's rotary part in BF16.
"""

from dataclasses import dataclass

import torch
from layers import random_bf16, random_block_table, random_int8, random_scale

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC
from pypto.experimental import gather_in_l1, gather_in_ub


@dataclass
class Config:
    lengths: tuple[int, ...] = (16384, 5000, 1500, 32768)
    queries: int = 2  # per sequence: the next token and one speculated after it
    heads: int = 128
    kv_rank: int = 512
    rope_dim: int = 64
    scale_groups: int = 4
    top_k: int = 2048
    block_size: int = 128
    softmax_scale: float = 192**-0.5


@dataclass
class Tiling:
    heads: int = 128
    keys: int = 512
    score_cube: tuple = ([128, 128], [64, 192], [128, 128])
    value_cube: tuple = ([128, 128], [128, 256], [128, 128])
    gather_vec: tuple = (32, 512)
    softmax_vec: tuple = (16, 512)


def gather_latents(cache, scales, indices, blocks, block_size: int, tiling: Tiling):
    """The chosen rows of the INT8 cache, as BF16."""
    rows, live = indices.shape[1], indices.valid_shape[1]
    width, groups = cache.shape[1], scales.shape[1]
    pypto.set_vec_tile_shapes(*tiling.gather_vec)
    codes = gather_in_ub(cache, indices, blocks, block_size, -2)
    scale = gather_in_ub(scales, indices, blocks, block_size, -2)
    values = pypto.cast(pypto.cast(codes, DT_FP16), DT_FP32)
    size = width // groups
    values = pypto.reshape(values, [rows * groups, size], valid_shape=[live * groups, size])
    scale = pypto.reshape(scale, [rows * groups, 1], valid_shape=[live * groups, 1])
    latents = pypto.reshape(values * scale, [rows, width], valid_shape=[live, width])
    return pypto.cast(latents, DT_BF16)


def join(nope: pypto.Tensor, rope: pypto.Tensor, name: str) -> pypto.Tensor:
    """The two parts side by side, so that one matmul scores both."""
    rows, width = nope.shape[0], nope.shape[1] + rope.shape[1]
    both = pypto.tensor([rows, width], DT_BF16, name)
    pypto.assemble(nope, [0, 0], both)
    pypto.assemble(rope, [0, nope.shape[1]], both)
    return pypto.view(both, [rows, width], [0, 0], valid_shape=[nope.valid_shape[0], width])


def attend(q, keys, values, scale: float, tiling: Tiling):
    """Attention over one tile of keys, not yet normalised: output, row maximum and row sum."""
    pypto.set_semantic_label("scores")
    pypto.set_cube_tile_shapes(*tiling.score_cube)
    scores = pypto.matmul(q, keys, DT_FP32, b_trans=True)

    pypto.set_semantic_label("softmax")
    pypto.set_vec_tile_shapes(*tiling.softmax_vec)
    scores = pypto.mul(scores, scale)
    peak = pypto.amax(scores, -1, keepdim=True)
    weights = pypto.exp(scores - peak)
    total = pypto.sum(weights, -1, keepdim=True)

    pypto.set_semantic_label("values")
    pypto.set_cube_tile_shapes(*tiling.value_cube)
    return pypto.matmul(pypto.cast(weights, DT_BF16), values, DT_FP32), peak, total


@pypto.frontend.jit(
    pass_options={"cube_l1_reuse_setting": {-1: 2}, "vec_nbuffer_setting": {-1: 2}},
    runtime_options={"device_sched_mode": 3},
)
def sparse_attention(
    q_nope: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    q_rope: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    kv_cache: pypto.Tensor([STATIC, STATIC, 1, STATIC], DT_INT8),
    kv_scales: pypto.Tensor([STATIC, STATIC, 1, STATIC], DT_FP32),
    kr_cache: pypto.Tensor([STATIC, STATIC, 1, STATIC], DT_BF16),
    chosen: pypto.Tensor([DYNAMIC, STATIC], DT_INT32),
    block_table: pypto.Tensor([DYNAMIC, STATIC], DT_INT32),
    lengths: pypto.Tensor([DYNAMIC], DT_INT32),
    out: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    softmax_scale: float,
    tiling: Tiling,
):
    tokens, heads, kv_rank = q_nope.shape
    block_count, block_size, _, rope_dim = kr_cache.shape
    batch, top_k, slots = lengths.shape[0], chosen.shape[1], block_count * block_size
    queries, group = tokens // batch, min(tiling.heads, heads)
    q_nope_2d = pypto.reshape(q_nope, [tokens * heads, kv_rank], inplace=True)
    q_rope_2d = pypto.reshape(q_rope, [tokens * heads, rope_dim], inplace=True)
    out_2d = pypto.reshape(out, [tokens * heads, kv_rank], inplace=True)
    kv_2d = pypto.reshape(kv_cache, [slots, kv_rank], inplace=True)
    scales_2d = pypto.reshape(kv_scales, [slots, kv_scales.shape[3]], inplace=True)
    kr_2d = pypto.reshape(kr_cache, [slots, rope_dim], inplace=True)

    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        for s in pypto.loop(queries, name="LOOP_QUERIES", idx_name="s"):
            token = b * queries + s
            count = (lengths[b] - queries + 1 + s).max(0).min(top_k)
            for g in pypto.loop(heads // group, name="LOOP_HEADS", idx_name="g"):
                row = token * heads + g * group
                acc = pypto.tensor([group, kv_rank], DT_FP32, "acc")
                row_max = pypto.tensor([group, 1], DT_FP32, "row_max")
                row_sum = pypto.tensor([group, 1], DT_FP32, "row_sum")
                tiles = pypto.ceildiv(count, tiling.keys)
                for j in pypto.loop(tiles, name="LOOP_KEYS", idx_name="j", unroll_list=[4, 2, 1]):
                    pypto.set_semantic_label("gather")
                    live = (count - j * tiling.keys).min(tiling.keys)
                    indices = pypto.view(
                        chosen, [1, tiling.keys], [token, j * tiling.keys], valid_shape=[1, live]
                    )
                    blocks = block_table[b : b + 1, :]
                    latents = gather_latents(kv_2d, scales_2d, indices, blocks, block_size, tiling)
                    k_rope = gather_in_l1(
                        kr_2d,
                        indices,
                        blocks,
                        block_size,
                        rope_dim,
                        is_b_matrix=True,
                        is_trans=True,
                    )
                    q = join(q_nope_2d[row : row + group, :], q_rope_2d[row : row + group, :], "q")
                    keys = join(latents, k_rope, "keys")
                    part, peak, total = attend(q, keys, latents, softmax_scale, tiling)

                    pypto.set_semantic_label("update")
                    pypto.set_vec_tile_shapes(*tiling.softmax_vec)
                    if pypto.is_loop_begin(j):
                        acc[:], row_max[:], row_sum[:] = part, peak, total
                    else:
                        new_max = pypto.maximum(row_max, peak)
                        old, new = pypto.exp(row_max - new_max), pypto.exp(peak - new_max)
                        acc[:] = acc * old + part * new
                        row_sum[:] = row_sum * old + total * new
                        row_max[:] = new_max
                    if pypto.is_loop_end(j):
                        out_2d[row:, :] = pypto.cast(acc / row_sum, DT_BF16)


class Problem:
    """Random caches, and for each query a random choice of earlier positions, padded with -1."""

    def __init__(self, config: Config):
        self.config = c = config
        tokens = len(c.lengths) * c.queries
        block_table, blocks = random_block_table(c.lengths, c.block_size)
        chosen = torch.full((tokens, c.top_k), -1, dtype=torch.int32)
        visible = (length - c.queries + 1 + s for length in c.lengths for s in range(c.queries))
        for row, count in zip(chosen, visible):
            row[:count] = torch.randperm(count)[: c.top_k]
        self.inputs = (
            random_bf16(tokens, c.heads, c.kv_rank),
            random_bf16(tokens, c.heads, c.rope_dim),
            random_int8(blocks, c.block_size, 1, c.kv_rank),
            random_scale(blocks, c.block_size, 1, c.scale_groups),
            random_bf16(blocks, c.block_size, 1, c.rope_dim),
            chosen,
            block_table,
            torch.tensor(c.lengths, dtype=torch.int32),
        )

    def run(self):
        out = torch.empty_like(self.inputs[0])
        sparse_attention(*self.inputs, out, self.config.softmax_scale, Tiling())
        return out

    def reference(self, widen=torch.Tensor.float):
        """The same in PyTorch, as a function. `widen` picks the dtype that matmuls work in."""
        c, (q_nope, q_rope, *caches, chosen, block_table, _) = self.config, self.inputs

        def attention():
            positions = chosen.clamp(min=0).long()
            blocks = block_table.repeat_interleave(c.queries, 0).gather(
                1, positions // c.block_size
            )
            slots = (blocks * c.block_size + positions % c.block_size).flatten()
            codes, scales, k_rope = (t.flatten(0, 2).index_select(0, slots) for t in caches)
            latents = codes.view(*scales.shape, -1).float().mul_(scales[..., None]).bfloat16()
            latents, k_rope = (widen(t).view(*chosen.shape, -1) for t in (latents, k_rope))
            scores = (widen(q_nope) @ latents.mT).baddbmm_(widen(q_rope), k_rope.mT)
            scores.mul_(c.softmax_scale).masked_fill_(chosen[:, None] < 0, -torch.inf)
            return (scores.softmax(-1) @ latents).bfloat16()

        return attention

    def check(self):
        # The kernel rounds the attention weights to BF16.
        torch.testing.assert_close(self.run(), self.reference()(), rtol=1e-2, atol=1e-2)


if __name__ == "__main__":
    torch.manual_seed(0)
    Problem(Config()).check()
    print("Sparse attention agrees with PyTorch.")
