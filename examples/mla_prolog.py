"""DeepSeek-V3's multi-head latent attention prolog: all that comes before attention itself.

    query:  x -> W_DQ -> RMSNorm -> INT8 -> W_UQ_QR -+-> W_UK, per head -> q_nope
                                                     +-> rotary         -> q_rope
    key:    x -> W_DKV_KR -+-> RMSNorm -> kv_cache
                           +-> rotary  -> kr_cache

The token axis is dynamic: one compilation serves every batch.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from layers import (
    dequantise,
    quantise,
    random_bf16,
    random_int8,
    random_scale,
    torch_matmul,
    torch_quantise,
)

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT8, DT_INT32, DT_INT64, DYNAMIC, STATIC


@dataclass
class Config:
    tokens: int = 64
    hidden: int = 7168
    heads: int = 128
    q_rank: int = 1536
    kv_rank: int = 512
    nope_dim: int = 128
    rope_dim: int = 64
    blocks: int = 64
    block_size: int = 128
    epsilon: float = 1e-6


@dataclass
class Tiling:
    unroll_list: list[int] = field(default_factory=lambda: [32, 16, 8, 4, 2, 1])
    down_cube: tuple = ([32, 32], [256, 512], [64, 64])
    up_cube: tuple = ([32, 32], [256, 512], [256, 256])
    absorb_cube: tuple = ([32, 32], [128, 128], [256, 256])


def rms_norm(x: pypto.Tensor, gamma: pypto.Tensor, epsilon: float) -> pypto.Tensor:
    x = pypto.cast(x, DT_FP32)
    mean_square = pypto.sum(x * x * (1.0 / x.shape[-1]), -1, keepdim=True)
    return x / pypto.sqrt(mean_square + epsilon) * pypto.cast(gamma, DT_FP32)


def rotate_half(x: pypto.Tensor) -> pypto.Tensor:
    half = x.shape[-1] // 2
    return pypto.concat([x[..., half:] * -1.0, x[..., :half]], -1)


def rotary(x: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor) -> pypto.Tensor:
    """Rotates `[tokens, heads, dim]`, whose pairs come interleaved and leave as two halves."""
    tokens, heads, dim = x.shape
    pypto.set_vec_tile_shapes(1, 64, dim)
    cos = pypto.cast(pypto.reshape(cos, [tokens, 1, dim]), DT_FP32)
    sin = pypto.cast(pypto.reshape(sin, [tokens, 1, dim]), DT_FP32)
    pairs = pypto.reshape(pypto.cast(x, DT_FP32), [tokens, heads, dim // 2, 2])
    pypto.set_vec_tile_shapes(1, 64, 32, 32)
    halves = pypto.reshape(pypto.transpose(pairs, 2, 3), [tokens, heads, dim])
    pypto.set_vec_tile_shapes(1, 64, dim)
    return pypto.cast(halves * cos + rotate_half(halves) * sin, DT_BF16)


def project_query(x, w_dq, gamma, w_uq_qr, w_scale, epsilon: float, tiling: Tiling):
    pypto.set_semantic_label("query_down")
    pypto.set_cube_tile_shapes(*tiling.down_cube)
    latent = pypto.matmul(x, w_dq, DT_FP32)

    pypto.set_semantic_label("query_norm_quant")
    pypto.set_vec_tile_shapes(4, latent.shape[-1])
    codes, scale = quantise(rms_norm(latent, gamma, epsilon))

    pypto.set_semantic_label("query_up")
    pypto.set_cube_tile_shapes(*tiling.up_cube)
    acc = pypto.matmul(codes, w_uq_qr, DT_INT32)
    pypto.set_vec_tile_shapes(4, 2048)
    return pypto.cast(dequantise(acc, scale, w_scale), DT_BF16)


def absorb(q_nope: pypto.Tensor, w_uk: pypto.Tensor, tiling: Tiling) -> pypto.Tensor:
    """Moves each head's query into the latent space, so that keys need no up-projection."""
    pypto.set_semantic_label("absorb_w_uk")
    pypto.set_vec_tile_shapes(8, 8, 128)
    by_head = pypto.transpose(q_nope, 0, 1)
    pypto.set_cube_tile_shapes(*tiling.absorb_cube)
    absorbed = pypto.matmul(by_head, w_uk, DT_BF16)
    pypto.set_vec_tile_shapes(8, 8, 512)
    return pypto.transpose(absorbed, 0, 1)


def write_cache(cache: pypto.Tensor, slots: pypto.Tensor, rows: pypto.Tensor) -> pypto.Tensor:
    tokens, width = rows.shape[0], rows.shape[-1]
    pypto.set_vec_tile_shapes(32, 1, 1, width)
    return pypto.scatter_update(cache, -2, slots, pypto.reshape(rows, [tokens, 1, 1, width]))


@pypto.frontend.jit(
    pass_options={"cube_l1_reuse_setting": {-1: 4}},
    runtime_options={"device_sched_mode": 2},
)
def mla_prolog(
    x: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
    cos: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
    sin: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
    slots: pypto.Tensor([DYNAMIC], DT_INT64),
    w_dq: pypto.Tensor([STATIC, STATIC], DT_BF16),
    w_uq_qr: pypto.Tensor([STATIC, STATIC], DT_INT8),
    w_uk: pypto.Tensor([STATIC, STATIC, STATIC], DT_BF16),
    w_dkv_kr: pypto.Tensor([STATIC, STATIC], DT_BF16),
    w_uq_qr_scale: pypto.Tensor([STATIC], DT_FP32),
    gamma_q: pypto.Tensor([STATIC], DT_BF16),
    gamma_kv: pypto.Tensor([STATIC], DT_BF16),
    kv_cache: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_BF16),
    kr_cache: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_BF16),
    q_nope_out: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    q_rope_out: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    kv_cache_out: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_BF16),
    kr_cache_out: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_BF16),
    epsilon: float,
    tiling: Tiling,
):
    tokens, hidden = x.shape
    heads, nope_dim, kv_rank = w_uk.shape
    q_rank, rope_dim = w_dq.shape[1], cos.shape[1]
    slots_2d = pypto.reshape(slots, [tokens, 1], inplace=True)
    w_scale = pypto.reshape(w_uq_qr_scale, [1, heads * (nope_dim + rope_dim)], inplace=True)
    gamma_q_2d = pypto.reshape(gamma_q, [1, q_rank], inplace=True)
    gamma_kv_2d = pypto.reshape(gamma_kv, [1, kv_rank], inplace=True)

    for t, rows in pypto.loop_unroll(
        0, tokens, 1, name="LOOP_TOKENS", idx_name="t", unroll_list=tiling.unroll_list
    ):
        x_tile = pypto.view(x, [rows, hidden], [t, 0])
        cos_tile, sin_tile = cos[t : t + rows, :], sin[t : t + rows, :]

        q = project_query(x_tile, w_dq, gamma_q_2d, w_uq_qr, w_scale, epsilon, tiling)
        q = pypto.reshape(q, [rows, heads, nope_dim + rope_dim])
        q_nope = pypto.view(q, [rows, heads, nope_dim], [0, 0, 0])
        q_rope = pypto.view(q, [rows, heads, rope_dim], [0, 0, nope_dim])
        pypto.assemble(absorb(q_nope, w_uk, tiling), [t, 0, 0], q_nope_out)
        pypto.set_semantic_label("query_rotary")
        pypto.assemble(rotary(q_rope, cos_tile, sin_tile), [t, 0, 0], q_rope_out)

        pypto.set_semantic_label("key_down")
        pypto.set_cube_tile_shapes(*tiling.down_cube)
        compressed = pypto.matmul(x_tile, w_dkv_kr, DT_FP32)
        pypto.set_semantic_label("key_norm_rotary")
        pypto.set_vec_tile_shapes(8, kv_rank)
        k_nope = pypto.cast(rms_norm(compressed[:, :kv_rank], gamma_kv_2d, epsilon), DT_BF16)
        k_rope = pypto.reshape(compressed[:, kv_rank:], [rows, 1, rope_dim])
        k_rope = rotary(k_rope, cos_tile, sin_tile)

        pypto.set_semantic_label("cache_update")
        index = pypto.view(slots_2d, [rows, 1], [t, 0])
        kv_cache_out[:] = write_cache(kv_cache, index, k_nope)
        kr_cache_out[:] = write_cache(kr_cache, index, k_rope)


def torch_rotary(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    rotated = torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]
    return rotated.bfloat16()


class Problem:
    """Random weights and caches, and a batch of tokens."""

    def __init__(self, config: Config):
        self.config = c = config
        q_width = c.heads * (c.nope_dim + c.rope_dim)
        self.weights = (
            random_bf16(c.hidden, c.q_rank, std=c.hidden**-0.5),
            random_int8(c.q_rank, q_width),
            random_bf16(c.heads, c.nope_dim, c.kv_rank, std=c.nope_dim**-0.5),
            random_bf16(c.hidden, c.kv_rank + c.rope_dim, std=c.hidden**-0.5),
        )
        self.scales = (
            random_scale(q_width, std=c.q_rank**-0.5),
            1 + random_bf16(c.q_rank, std=0.1),
            1 + random_bf16(c.kv_rank, std=0.1),
        )
        self.caches = [random_bf16(c.blocks, c.block_size, 1, d) for d in (c.kv_rank, c.rope_dim)]
        self.draw_batch(c.tokens)

    def draw_batch(self, tokens):
        c = self.config
        frequencies = 10000 ** (-torch.arange(0, c.rope_dim, 2) / c.rope_dim)
        angles = torch.outer(torch.randint(4096, (tokens,)), frequencies).repeat(1, 2)
        self.batch = (
            random_bf16(tokens, c.hidden),
            angles.cos().bfloat16(),
            angles.sin().bfloat16(),
            torch.randperm(c.blocks * c.block_size)[:tokens],
        )

    def run(self):
        c, x = self.config, self.batch[0]
        outputs = [x.new_empty(len(x), c.heads, d) for d in (c.kv_rank, c.rope_dim)] + self.caches
        inputs = *self.batch, *self.weights, *self.scales, *self.caches
        mla_prolog(*inputs, *outputs, c.epsilon, Tiling())
        return outputs

    def reference(self, widen=torch.Tensor.float):
        """The same in PyTorch, as a function. `widen` picks the dtype that matmuls work in."""
        c, (x, cos, sin, slots) = self.config, self.batch
        w_dq, w_uq_qr, w_uk, w_dkv_kr = map(widen, self.weights)
        w_scale, gamma_q, gamma_kv = (scale.float() for scale in self.scales)
        kv_cache, kr_cache = (cache.clone() for cache in self.caches)

        def prolog():
            latent = F.rms_norm(torch_matmul(x, w_dq), [c.q_rank], gamma_q, c.epsilon)
            codes, scale = torch_quantise(latent)
            q = torch_matmul(codes, w_uq_qr).mul_(scale).mul_(w_scale).bfloat16()
            q_nope, q_rope = q.view(len(x), c.heads, -1).split([c.nope_dim, c.rope_dim], -1)
            q_nope = (q_nope.transpose(0, 1).to(w_uk.dtype) @ w_uk).transpose(0, 1).bfloat16()
            k_nope, k_rope = torch_matmul(x, w_dkv_kr)[:, None].split([c.kv_rank, c.rope_dim], -1)
            k_nope = F.rms_norm(k_nope, [c.kv_rank], gamma_kv, c.epsilon)
            kv_cache.flatten(0, 1)[slots] = k_nope.bfloat16()
            kr_cache.flatten(0, 1)[slots] = torch_rotary(k_rope, cos, sin)
            return [q_nope, torch_rotary(q_rope.float(), cos, sin), kv_cache, kr_cache]

        return prolog

    def check(self):
        want, got = self.reference()(), self.run()
        # A latent value on a tie may round to either INT8 code, which moves that token's query.
        torch.testing.assert_close(got[:2], want[:2], rtol=1e-2, atol=3e-2)
        torch.testing.assert_close(got[2:], want[2:], rtol=1e-2, atol=1e-4)


def main():
    torch.manual_seed(0)
    problem = Problem(Config())
    for tokens in (1, 7, 64):
        problem.draw_batch(tokens)
        problem.check()
        print(f"A batch of {tokens} agrees with PyTorch.")


if __name__ == "__main__":
    main()
