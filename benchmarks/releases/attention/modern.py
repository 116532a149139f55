"""The same block in today's spelling."""

import pypto
from benchmarks.releases.attention import stages
from benchmarks.releases.attention.config import Config
from benchmarks.releases.attention.stages import Cache, Linear, Rows
from benchmarks.releases.norm import rms_norm
from pypto import DT_BF16, DT_FP32, DT_INT8, DT_INT32, DT_INT64, DYNAMIC, STATIC, Tensor

TOKENS = Tensor([DYNAMIC, STATIC], DT_BF16)
PAGES = Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_BF16)
GAIN = Tensor([STATIC], DT_FP32)


def quantised_linear(x, linear, cfg):
    whole, step = stages.to_steps(x, cfg.clip_ratio)
    codes = pypto.cast(whole, DT_INT8, pypto.CastMode.CAST_TRUNC, pypto.SaturationMode.ON)
    pypto.set_cube_tile_shapes(*cfg.tiling.linear)
    return stages.dequantised_product(codes, step, linear, cfg)


def for_token_tiles(tokens, tiling, body):
    if tokens > tiling.decode_tokens:
        for t in pypto.loop(0, tokens, tiling.prefill_rows):
            body(Rows(t, tiling.prefill_rows, min(tokens - t, tiling.prefill_rows)))
    else:
        for t, size in pypto.loop_unroll(tokens, unroll_list=tiling.decode_unroll):
            body(Rows(t, size, size))


def paged_attention(q, cache, block_table, requests, positions, softmax_scale, cfg, out):
    group, dim = cfg.group, cfg.head_dim
    shape = [q.shape[0] * cfg.heads, dim]
    q_2d, out_2d = pypto.reshape(q, shape, inplace=True), pypto.reshape(out, shape, inplace=True)
    pypto.set_cube_tile_shapes(*cfg.tiling.scores)
    for t in pypto.loop(q.shape[0]):
        request, length = requests[t], positions[t] + 1
        for h in pypto.loop(cfg.kv_heads):
            row = t * cfg.heads + h * group
            pypto.set_vec_tile_shapes(group, 128)
            acc, total = pypto.zeros(group, dim), pypto.zeros(group, 1)
            peak = pypto.full([group, 1], -3e38, DT_FP32)
            for j in pypto.loop(pypto.ceildiv(length, cfg.block)):
                live = min(length - j * cfg.block, cfg.block)
                keys, values = cache.page(block_table[request, j], h, live, cfg)
                scores = stages.page_scores(q_2d[row : row + group, :], keys, softmax_scale)
                new_peak = pypto.maximum(peak, pypto.amax(scores, -1, True))
                decay = pypto.exp(peak - new_peak)
                part, weight = stages.weighted_values(scores, new_peak, values)
                acc, total, peak = acc * decay + part, total * decay + weight, new_peak
            out_2d[row:, :] = pypto.cast(acc / total, DT_BF16)


@pypto.jit
def attention_kernel(
    x: TOKENS,
    residual: TOKENS,
    gamma: GAIN,
    w_qkv: Tensor([STATIC, STATIC], DT_INT8),
    qkv_scale: Tensor([1, STATIC], DT_FP32),
    q_gamma: GAIN,
    k_gamma: GAIN,
    cos: TOKENS,
    sin: TOKENS,
    k_cache: PAGES,
    v_cache: PAGES,
    slots: Tensor([DYNAMIC, 1], DT_INT64),
    block_table: Tensor([DYNAMIC, DYNAMIC], DT_INT32),
    requests: Tensor([DYNAMIC], DT_INT32),
    positions: Tensor([DYNAMIC], DT_INT32),
    w_out: Tensor([STATIC, STATIC], DT_INT8),
    out_scale: Tensor([1, STATIC], DT_FP32),
    out: TOKENS,
    residual_out: TOKENS,
    cfg: Config,
    softmax_scale: float,
):
    tokens = x.shape[0]
    cache = Cache.flattened(k_cache, v_cache, cfg)
    queries = pypto.tensor([tokens, cfg.q_width], DT_BF16)
    attended = pypto.tensor([tokens, cfg.q_width], DT_BF16)

    def prolog(rows):
        pypto.set_vec_tile_shapes(2, cfg.hidden)
        summed = stages.widened(rows.of(x)) + stages.widened(rows.of(residual))
        rows.store(pypto.cast(summed, DT_BF16), residual_out)
        qkv = quantised_linear(rms_norm(summed, gamma, cfg.epsilon), Linear(w_qkv, qkv_scale), cfg)
        q, k, v = stages.split_heads(qkv, rows, cfg)
        pypto.set_vec_tile_shapes(2, 32, cfg.head_dim)
        q, k = rms_norm(q, q_gamma, cfg.epsilon), rms_norm(k, k_gamma, cfg.epsilon)
        rows.store(stages.rotated(q, rows, cos, sin), queries)
        cache.append(rows, slots, stages.rotated(k, rows, cos, sin), v)

    def epilog(rows):
        pypto.set_vec_tile_shapes(2, cfg.q_width)
        result = quantised_linear(stages.widened(rows.of(attended)), Linear(w_out, out_scale), cfg)
        rows.store(pypto.cast(result, DT_BF16), out)

    for_token_tiles(tokens, cfg.tiling, prolog)
    paged_attention(queries, cache, block_table, requests, positions, softmax_scale, cfg, attended)
    for_token_tiles(tokens, cfg.tiling, epilog)


def attention(cfg, weights, step, k_cache, v_cache, out, residual_out):
    attention_kernel(
        *(step.x, step.residual, weights.gamma, weights.qkv, weights.qkv_scale),
        *(weights.q_gamma, weights.k_gamma, step.cos, step.sin, k_cache, v_cache),
        *(step.slots, step.block_table, step.requests, step.positions),
        *(weights.out, weights.out_scale, out, residual_out),
        cfg,
        softmax_scale=cfg.head_dim**-0.5,
    )
