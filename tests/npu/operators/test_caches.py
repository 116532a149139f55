"""The operators that write to caches, against loops over the tokens in FP64."""

import itertools

import pytest
import torch
from npu.operators import checks
from npu.operators.checks import draw
from npu.operators.rotations import rotated, unzipped

import torch_npu

BF16, BLOCK = torch.bfloat16, 4


def latent(mode, batch=2, length=6, dtype=BF16, widths=(32, 64), has_v=False, strided=False):
    """Arguments whose caches hold a pattern, and whose index skips a token."""
    if mode == "Norm":
        outer = batch, 1, length + 3
        index = torch.rand(batch, length + 3).argsort()[:, :length].contiguous()
    else:
        outer = batch * length + 2, BLOCK, 1
        blocks = torch.randperm(outer[0])[: batch * -(-length // BLOCK)]
        slots = torch.randperm(outer[0] * BLOCK)[: batch * length]
        index = blocks * BLOCK + 1 if "BLK" in mode else slots.int()
    index.view(-1)[1:2] = -1
    total, normalised = (widths[0],) * 2 if has_v else (sum(widths), widths[1])
    shapes = (batch, 1, length, total), (normalised,), *[(batch, 1, length, 32)] * 2
    floats = [draw(*shape, dtype=dtype, strided=strided) for shape in shapes]
    return [*floats, index, *(torch.randint(-9, 9, (*outer, n)).to(dtype) for n in widths)]


def formula(kv, gamma, cos, sin, v=None):
    u = kv[..., : len(gamma)]
    normalised = u / (u.square().mean(-1, True) + 1e-5).sqrt() * gamma
    if v is None:
        return rotated(unzipped(kv[..., len(gamma) :]), cos, sin), normalised
    turned = rotated(unzipped(normalised[..., : cos.shape[-1]]), cos, sin)
    return torch.cat([turned, normalised[..., cos.shape[-1] :]], -1), v


def stored(cache, tokens, index, mode):
    run = 32 if cache.dtype is torch.int8 else 16
    cache, (batch, _, length, width) = cache.double().contiguous(), tokens.shape
    for b, s in itertools.product(range(batch), range(length)):
        entry = b * -(-length // BLOCK) + s // BLOCK if "BLK" in mode else b * length + s
        if (slot := int(index.flatten()[entry])) < 0:
            continue
        block, row, token = slot // BLOCK, (s if "BLK" in mode else slot) % BLOCK, tokens[b, 0, s]
        if mode == "Norm":
            cache[b, 0, slot] = token
        elif mode.endswith("NZ"):
            cache.view(-1, width // run, BLOCK, run)[block, :, row] = token.view(-1, run)
        else:
            cache[block, row, 0] = token
    return cache


def check_latent(given, mode, **keywords):
    ours, others = checks.to("npu", (given, keywords))
    *caches, k, c = torch_npu.npu_kv_rmsnorm_rope_cache(*ours, cache_mode=mode, **others)
    exact = formula(*checks.wide([*given[:4], keywords.get("v")]))
    for place, name in enumerate(["k_rope_scale", "c_kv_scale"]):
        cache, values, before = caches[place], exact[place], given[5 + place]
        assert cache is ours[5 + place]
        checks.close((k, c)[place], values, given[0].dtype)
        if name in keywords:
            scaled = (values * keywords[name]).clamp(-128, 127)
            checks.close(cache, stored(before, scaled, given[4], mode), torch.int8, atol=0.5001)
        else:
            checks.close(cache, stored(before, values, given[4], mode), before.dtype)


@pytest.mark.parametrize(
    "mode", checks.sample(2, ["PA_NZ", "Norm", "PA_BLK_BNSD", "PA", "PA_BNSD", "PA_BLK_NZ"])
)
def test_each_mode_of_the_latent_cache(mode, dtype):
    for lengths in (2, 6), (1, 1), (3, 0), (0, 2), (3, 70):
        check_latent(latent(mode, *lengths, dtype), mode)


@pytest.mark.parametrize(
    ("mode", "names"),
    checks.sample(1, [("PA_NZ", ["c_kv_scale"]), ("Norm", ["k_rope_scale", "c_kv_scale"])]),
)
def test_a_cache_with_a_scale_is_quantised(mode, names):
    given, scales = latent(mode), {}
    for name in names:
        place = 5 + (name == "c_kv_scale")
        given[place], scales[name] = given[place].to(torch.int8), draw(given[place].shape[-1]) * 90
    check_latent(given, mode, **scales)


@pytest.mark.parametrize("width", checks.sample(0, [48, 32]))
def test_given_values_are_copied_and_the_whole_key_is_normalised(width):
    given = latent("PA", widths=(width, 16), has_v=True)
    check_latent(given, "PA", v=draw(2, 1, 6, 16, dtype=BF16))


@pytest.mark.parametrize("mode", checks.sample(0, ["PA", "PA_NZ"]))
def test_strided_arguments_and_broadcast_tables(mode):
    kv, gamma, cos, sin, index, *caches = latent(mode, strided=True)
    given = kv, gamma, cos[:, :, :1], sin[0, 0], checks.spread(index, 2)
    check_latent([*given, *map(checks.spread, caches)], mode)


@checks.slow
def test_the_last_of_equal_slots_wins():
    given = latent("PA_NZ", 3, 700)
    given[4] = torch.randint(5, (2100,), dtype=torch.int32)
    check_latent(given, "PA_NZ")


def paged(mode, count=5, dtype=BF16, heads=2):
    """Keys and values that are slices of a fused projection."""
    run = 32 if dtype is torch.int8 else 16
    qkv = torch.randint(-9, 9, (count, heads, 112)).to(dtype)
    tokens, slots = qkv.split([16, 64, 32], -1)[1:], torch.randperm((count + 2) * BLOCK)[:count]
    slots[1:2] = -1
    blocks = (
        (heads * n // run, BLOCK, run) if mode == "PA_NZ" else (BLOCK, heads, n) for n in (64, 32)
    )
    return [*tokens, *(torch.ones(count + 2, *block).to(dtype) for block in blocks), slots]


@pytest.mark.parametrize(
    ("mode", "kind"),
    checks.sample(
        2,
        [
            ("PA_NZ", BF16),
            ("Norm", BF16),
            ("PA_NZ", torch.int8),
            (None, torch.float8_e4m3fn),
            ("PA_NZ", torch.float64),
            ("Norm", torch.bool),
        ],
    ),
)
def test_scatter_pa_kv_cache(mode, kind):
    for count in 5, 1, 0, 300:
        given = paged(mode, count, kind)
        ours = checks.to("npu", given)
        assert torch_npu.npu_scatter_pa_kv_cache(*ours, cache_mode=mode) is None
        for tokens, cache, result in zip(given[:2], given[2:4], ours[2:4]):
            cache = cache.double()
            rows = cache.transpose(1, 2) if mode == "PA_NZ" else cache
            for token, slot in zip(tokens.double(), given[4].tolist()):
                if slot >= 0:
                    rows[slot // BLOCK, slot % BLOCK] = token.reshape(rows.shape[2:])
            assert torch.equal(result.cpu().double(), cache)


def layer(kv, gamma, cos, sin, index, k_cache, c_cache, *others):
    torch_npu.npu_scatter_pa_kv_cache(*others)
    given = kv, gamma, cos, sin, index, k_cache, c_cache
    first = torch_npu.npu_kv_rmsnorm_rope_cache(*given, cache_mode="PA_NZ")
    return first[1] * 2, torch_npu.npu_kv_rmsnorm_rope_cache_v2(*given, cache_mode="PA_NZ")


def arguments(batch=2, length=6):
    return *latent("PA_NZ", batch, length), *paged("PA_NZ", batch * length + 2)


def test_lengths_compile_nothing():
    layer(*arguments())
    with checks.no_compilation():
        for lengths in (1, 1), (5, 1), (1, 90), (0, 3):
            layer(*arguments(*lengths))


@checks.slow
def test_opcheck():
    checks.opcheck(torch_npu.npu_kv_rmsnorm_rope_cache, *latent("PA_NZ"), cache_mode="PA_NZ")
    checks.opcheck(torch_npu.npu_kv_rmsnorm_rope_cache_v2, *latent("Norm"))
    checks.opcheck(torch_npu.npu_scatter_pa_kv_cache, *paged("PA_NZ"))


@checks.slow
def test_graphs():
    checks.compiles(layer, *arguments(), dynamic=True)
    checks.replays(layer, arguments(), arguments())


@pytest.mark.parametrize(
    ("mode", "place", "change", "text"),
    checks.sample(
        1,
        [
            ("PA_NZ", 4, lambda x: x + 56, "past the end"),
            ("Norm", 4, lambda x: x + 9, "past the end"),
            ("PA_NZ", 4, lambda x: x[:-1], "only 11 entries"),
            ("Norm", 4, lambda x: x[:, 1:], "the index is"),
            ("PA_NZ", 0, lambda x: x.repeat(1, 2, 1, 1), "kv is"),
            ("PA_NZ", 2, lambda x: x[:, :, :4].contiguous(), "does not broadcast"),
            ("PA_NZ", 6, lambda x: x[:-1], "a cache is"),
            ("PA_NZ", 6, lambda x: x.to(torch.int8), "scale"),
            ("PA_BLK", 0, lambda x: x, "cache_mode"),
        ],
    ),
)
def test_wrong_arguments_of_the_latent_cache(mode, place, change, text):
    given = latent(mode)
    given[place] = change(given[place])
    with pytest.raises(RuntimeError, match=f"^npu_kv_rmsnorm_rope_cache: .*{text}"):
        torch_npu.npu_kv_rmsnorm_rope_cache(*given, cache_mode=mode)


@pytest.mark.parametrize(
    ("place", "change", "text"),
    checks.sample(
        2,
        [
            (4, lambda x: x + 2**40, "past the end"),
            (4, lambda x: x[:-1], "4 slots"),
            (4, lambda x: x.float(), ""),
            (1, lambda x: x[:-1], "4 values"),
            (2, lambda x: x.half(), "cannot take"),
            (3, lambda x: x.view(-1, BLOCK, 2, 32), "does not fit"),
        ],
    ),
)
def test_wrong_arguments_of_the_scatter(place, change, text):
    given = paged("PA_NZ")
    given[place] = change(given[place])
    with pytest.raises(RuntimeError, match=f"^npu_scatter_pa_kv_cache: .*{text}"):
        torch_npu.npu_scatter_pa_kv_cache(*given)


def test_what_is_left_out():
    key, *others = paged("PA_NZ")
    with pytest.raises(NotImplementedError, match=r"npu_scatter_pa_kv_cache.*four axes"):
        torch_npu.npu_scatter_pa_kv_cache(key[None], *others)
    with pytest.raises(NotImplementedError, match="seq_lens"):
        torch_npu.npu_scatter_pa_kv_cache(key, *others, seq_lens=others[-1])
    with pytest.raises(NotImplementedError, match="c_kv_offset"):
        torch_npu.npu_kv_rmsnorm_rope_cache(*latent("Norm"), c_kv_offset=torch.ones(64))
    with pytest.raises(NotImplementedError, match="k_cache_dtype"):
        torch_npu.npu_kv_rmsnorm_rope_cache_v2(*latent("Norm"), k_cache_dtype=torch.int8)
