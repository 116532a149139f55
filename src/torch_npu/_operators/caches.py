"""Operators that put the keys and values of new tokens into their caches."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_npu._codes import Code
from torch_npu._kernels import caches as kernels
from torch_npu._operators.definition import Invalid, LeftOut, composite, operator

_CACHES, _OFFSETS = ["k_cache", "ckv_cache"], ["k_rope_offset", "c_kv_offset"]
_MODES = "Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"
_COPIED_AS_THEY_ARE = {torch.bfloat16, torch.float16, torch.float32, torch.int8}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@operator(mutates=_CACHES, left_out=[*_OFFSETS, "k_cache_dtype", "ckv_cache_dtype"])
def npu_kv_rmsnorm_rope_cache_v2(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
    k_cache_dtype: Code | None = None,
    ckv_cache_dtype: Code | None = None,
) -> tuple[Tensor, Tensor]:
    if cache_mode not in _MODES:
        raise Invalid(f"cache_mode is one of {', '.join(_MODES)}, not {cache_mode!r}")
    if index.ndim != 1:
        if cache_mode == "Norm" and index.shape != (kv.shape[0], *kv.shape[2:3]):
            raise Invalid(f"the index is {list(index.shape)}, but kv {list(kv.shape)}")
        index = index.flatten()
    return kernels.normalise_rotate_and_store(
        kv,
        gamma,
        cos,
        sin,
        index,
        k_cache,
        ckv_cache,
        k_rope_scale,
        c_kv_scale,
        v,
        epsilon,
        cache_mode,
    )


@composite(mutates=_CACHES, returns=_CACHES, left_out=_OFFSETS)
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = kv, gamma, cos, sin, index, k_cache, ckv_cache
    k, c = npu_kv_rmsnorm_rope_cache_v2(
        *tensors,
        k_rope_scale=k_rope_scale,
        c_kv_scale=c_kv_scale,
        v=v,
        epsilon=epsilon,
        cache_mode=cache_mode,
    )
    return k_cache, ckv_cache, k, c


@operator(
    mutates=["key_cache", "value_cache"],
    left_out=["compress_lens", "compress_seq_offsets", "seq_lens"],
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    if key.ndim == 4:
        raise LeftOut("a key with four axes")
    if cache_mode not in ("PA_NZ", "Norm", None):
        raise Invalid(f"cache_mode is 'PA_NZ', 'Norm' or None, not {cache_mode!r}")
    key, key_cache = _copyable(key, key_cache)
    value, value_cache = _copyable(value, value_cache)
    kernels.scatter_tokens(key, value, key_cache, value_cache, slot_mapping, cache_mode == "PA_NZ")


def _copyable(tokens: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Kernels lack some of torch's dtypes, but a copy needs only the bits."""
    if (dtype := tokens.dtype) is not cache.dtype:
        raise Invalid(f"a cache of {cache.dtype} cannot take {dtype}")
    if dtype in _COPIED_AS_THEY_ARE:
        return tokens, cache
    bits = _BITS.get(dtype.itemsize, torch.int64)
    return tokens.view(bits), cache.view(bits)
