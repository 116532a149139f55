"""Kernels that put the keys and values of new tokens into their caches."""

import pypto
from torch_npu._kernels import Rows, kernel, widened
from torch_npu._kernels.rotary import rotated, unzipped

DYNAMIC, STATIC = pypto.DYNAMIC, pypto.STATIC
Tokens = pypto.Tensor([DYNAMIC, STATIC, STATIC])
Cache = pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC])
Places = pypto.Tensor([DYNAMIC])
Latent = pypto.Tensor([DYNAMIC, DYNAMIC, DYNAMIC, STATIC])


def _block_and_row(slot, blocks, block_size):
    assert slot < blocks * block_size, f"slot {slot} is past the end of the cache"
    return slot // block_size, slot % block_size


@kernel
def scatter_tokens(
    key: Tokens, value: Tokens, key_cache: Cache, value_cache: Cache, slots: Places, is_tiled
) -> None:
    count, pairs = key.shape[0], [(key, key_cache), (value, value_cache)]
    assert value.shape[0] == count, f"there are {count} keys, but {value.shape[0]} values"
    assert slots.shape[0] >= count, f"there are {count} tokens, but {slots.shape[0]} slots"
    blocks, block_size = key_cache.shape[0], key_cache.shape[2 if is_tiled else 1]
    for tokens, cache in pairs:
        _, heads, width = tokens.shape
        run = cache.shape[3]
        block = [heads * width / run, block_size, run] if is_tiled else [block_size, heads, width]
        assert cache.shape == [blocks, *block], f"a cache {cache.shape} does not fit the tokens"
    for t in pypto.loop(count):
        if (slot := slots[t]) >= 0:
            block, row = _block_and_row(slot, blocks, block_size)
            for tokens, cache in pairs:
                if is_tiled:
                    cache[block, :, row] = tokens[t].reshape(-1, cache.shape[3])
                else:
                    cache[block, row] = tokens[t]


def _normalised(u, gamma, epsilon):
    return u / pypto.sqrt(u.square().mean(-1, keepdim=True) + epsilon) * gamma.float().reshape(-1)


def _of_token(table, b, s):
    """Its row of a `(B, 1, S, width)` tensor, or of one that broadcasts to that."""
    place = [pypto.min(k, n - 1) for k, n in zip([b, 0, s][4 - table.dim :], table.shape)]
    return table[(*place, slice(None))]


def _check_table(table, batch, length):
    for size, wanted in zip(table.shape[-2::-1], [length, 1, batch]):
        assert size == 1 or size == wanted, f"cos or sin {table.shape} does not broadcast to kv"


def _check_cache(cache, scale, shape):
    assert cache.shape == shape, f"a cache is {cache.shape}, and not {shape}"
    is_int8 = cache.dtype == pypto.DT_INT8
    assert cache.is_floating_point() if scale is None else is_int8, "only an int8 cache has a scale"


def _store(cache, block, row, values, scale, mode):
    width = cache.shape[3]
    if scale is not None:
        values = (values * scale.float().reshape(-1)).round().clamp(-128, 127)
    values = values.to(cache.dtype)
    if mode.endswith("NZ"):
        run = 16 if scale is None else 32
        assert width % run == 0, f"the width of a tiled cache must be a multiple of {run}"
        shape = [cache.shape[0], width // run, cache.shape[1], run]
        pypto.reshape(cache, shape, inplace=True)[block, :, row] = values.reshape(-1, run)
    elif mode == "Norm":
        cache[block, 0, row] = values
    else:
        cache[block, row, 0] = values


@kernel
def normalise_rotate_and_store(
    kv: Latent,
    gamma: pypto.Tensor([STATIC]),
    cos: Rows,
    sin: Rows,
    index: Places,
    k_cache: Latent,
    c_cache: Latent,
    k_scale: pypto.Tensor() | None,
    c_scale: pypto.Tensor() | None,
    v: Latent | None,
    epsilon,
    mode,
):
    batch, _, length, _ = kv.shape
    width, turning = gamma.shape[-1], cos.shape[-1]
    k_width, c_width = (turning, width) if v is None else (width, v.shape[3])
    blocks, block_size = k_cache.shape[0], k_cache.shape[2 if mode == "Norm" else 1]
    wanted = [batch, 1, length, width + turning if v is None else width]
    assert kv.shape == wanted, f"kv is {kv.shape}, and not {wanted}"
    assert v is None or v.shape[:3] == wanted[:3], "v and kv have different tokens"
    outer = [blocks, 1, block_size] if mode == "Norm" else [blocks, block_size, 1]
    assert mode != "Norm" or blocks >= batch, f"the caches have no room for {batch} sequences"
    _check_cache(k_cache, k_scale, [*outer, k_width])
    _check_cache(c_cache, c_scale, [*outer, c_width])
    _check_table(cos, batch, length)
    _check_table(sin, batch, length)
    entries = pypto.ceildiv(length, block_size) if "BLK" in mode else length  # for each sequence
    assert index.shape[0] >= batch * entries, f"the index has only {index.shape[0]} entries"

    keys = pypto.tensor([batch, 1, length, k_width], kv.dtype)
    values = pypto.tensor([batch, 1, length, c_width], kv.dtype)
    rows = [pypto.reshape(x, [batch * length, x.shape[3]], inplace=True) for x in (keys, values)]
    for t in pypto.loop(batch * length):
        b, s = t // length, t % length
        token, angles = widened(kv[b, 0, s]), (_of_token(cos, b, s), _of_token(sin, b, s))
        normalised = _normalised(token[:width], gamma, epsilon)
        if v is None:
            k, c = rotated(unzipped(token[width:]), *angles), normalised
        else:
            k, c = rotated(unzipped(normalised[:turning]), *angles), v[b, 0, s].float()
            k = pypto.cat([k, normalised[turning:]]) if turning < width else k
        rows[0][t], rows[1][t] = k.to(kv.dtype), c.to(kv.dtype)

        slot = index[b * entries + (s // block_size if "BLK" in mode else s)]
        if slot >= 0:
            if mode == "Norm":
                assert slot < block_size, f"position {slot} is past the end of the cache"
                block, row = b, slot
            else:
                block, row = _block_and_row(slot, blocks, block_size)
                row = s % block_size if "BLK" in mode else row
            _store(k_cache, block, row, k, k_scale, mode)
            _store(c_cache, block, row, c, c_scale, mode)
    return keys, values
