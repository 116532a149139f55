"""Rotary embedding, and the writes to caches."""

import functools

import torch

import torch_npu
from benchmarks.npu_operators.case import Case
from benchmarks.npu_operators.families.layers import TOKENS, with_backward

BLOCKS, BLOCK = 64, 128


def _rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def _rotated_in_fewer_passes(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([-b, a], -1), sin)


def _unzipped(x):
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def _peers(formula):
    """`formula` takes the rotation first. This gives the eager peers and the fusable one."""
    plain, fewer = (functools.partial(formula, f) for f in (_rotated, _rotated_in_fewer_passes))
    return {"formula": plain, "addcmul": fewer}, plain


def _draw(dtype, *shapes):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def rotary_mul(size, dtype):
    arguments = _draw(dtype, *((*TOKENS[size], heads, 128) for heads in (32, 1, 1)))
    return Case(arguments, torch_npu.npu_rotary_mul, *_peers(lambda rotate, *given: rotate(*given)))


def interleave_rope(size, dtype):
    def formula(rotate, x, cos, sin):
        return rotate(_unzipped(x), cos, sin)

    batch, length = TOKENS[size]
    arguments = _draw(dtype, *((batch, heads, length, 64) for heads in (128, 1, 1)))
    return Case(arguments, torch_npu.npu_interleave_rope, *_peers(formula))


def apply_rotary_pos_emb(size, dtype):
    def formula(rotate, query, key, cos, sin):
        return query.copy_(rotate(query, cos, sin)), key.copy_(rotate(key, cos, sin))

    query, key, angles = _draw(
        dtype, *((*TOKENS[size], *n) for n in [(32, 128), (8, 128), (1, 64)])
    )
    angles = angles.repeat(1, 1, 1, 2)  # A true rotation keeps the values in range.
    arguments = query, key, angles.cos(), angles.sin()
    return Case(arguments, torch_npu.npu_apply_rotary_pos_emb, *_peers(formula))


def _store_tiled(cache, slots, tokens):
    tiles = cache.view(BLOCKS, -1, BLOCK, 16)
    tiles[slots // BLOCK, :, slots % BLOCK] = tokens.reshape(len(slots), -1, 16)


def _store(cache, slots, tokens):
    cache.view(BLOCKS * BLOCK, -1).index_copy_(0, slots, tokens.reshape(len(slots), -1))


def _slots(size):
    """Each sequence fills blocks of its own in turn."""
    batch, length = TOKENS[size]
    slots = torch.randperm(BLOCKS)[:, None] * BLOCK + torch.arange(BLOCK)
    return slots.view(batch, -1)[:, :length].flatten()


def _latent_cache(size, dtype, mode, store):
    def formula(rotate, kv, gamma, cos, sin, slots, k_cache, c_cache):
        c = torch.rms_norm(kv[..., :512], [512], gamma, 1e-5)
        k = rotate(_unzipped(kv[..., 512:]), cos, sin)
        store(k_cache, slots, k)
        store(c_cache, slots, c)
        return k_cache, c_cache, k, c

    def ours(*arguments):
        return torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, cache_mode=mode)

    batch, length = TOKENS[size]
    kv, cos, sin = _draw(dtype, *((batch, 1, length, n) for n in (576, 64, 64)))
    caches = (torch.zeros(BLOCKS, BLOCK, 1, n, dtype=dtype) for n in (64, 512))
    return Case((kv, *_draw(dtype, 512), cos, sin, _slots(size), *caches), ours, *_peers(formula))


def kv_rmsnorm_rope_cache(size, dtype):
    return _latent_cache(size, dtype, "PA", _store)


def kv_rmsnorm_rope_cache_nz(size, dtype):
    return _latent_cache(size, dtype, "PA_NZ", _store_tiled)


def _paged_cache(size, dtype, mode, store, block):
    def formula(key, value, key_cache, value_cache, slots):
        store(key_cache, slots, key)
        store(value_cache, slots, value)
        return key_cache, value_cache

    def ours(key, value, key_cache, value_cache, slots):
        torch_npu.npu_scatter_pa_kv_cache(
            key, value, key_cache, value_cache, slots, cache_mode=mode
        )
        return key_cache, value_cache

    slots, caches = _slots(size), (torch.zeros(BLOCKS, *block, dtype=dtype) for _ in range(2))
    tokens = _draw(dtype, *[(len(slots), 8, 128)] * 2)
    return Case((*tokens, *caches, slots), ours, {"formula": formula}, formula)


def scatter_pa_kv_cache(size, dtype):
    return _paged_cache(size, dtype, "Norm", _store, (BLOCK, 8, 128))


def scatter_pa_kv_cache_nz(size, dtype):
    return _paged_cache(size, dtype, "PA_NZ", _store_tiled, (64, BLOCK, 16))


CASES = [
    rotary_mul,
    with_backward(rotary_mul, 1),
    interleave_rope,
    apply_rotary_pos_emb,
    kv_rmsnorm_rope_cache,
    kv_rmsnorm_rope_cache_nz,
    scatter_pa_kv_cache,
    scatter_pa_kv_cache_nz,
]
