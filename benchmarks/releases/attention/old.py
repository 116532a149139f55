"""The block for release 0.1.1. Its casts clamp, and its `rms_norm` adds epsilon after the root."""

import pypto
from benchmarks.releases.attention import stages
from benchmarks.releases.attention.stages import Cache, Linear, Rows
from pypto import DT_BF16, DT_FP32, DT_INT8


def quantised_linear(x, linear, cfg):
    whole, step = stages.to_steps(x, cfg.clip_ratio)
    codes = pypto.cast(whole, DT_INT8, pypto.CastMode.CAST_TRUNC)
    pypto.set_cube_tile_shapes(*cfg.tiling.linear, True, False)
    return stages.dequantised_product(codes, step, linear, cfg)


def for_token_tiles(tokens, tiling, name, is_prefill, body):
    if is_prefill:
        size = tiling.prefill_rows
        for i in pypto.loop((tokens + size - 1) // size, name=f"{name}_PREFILL", idx_name="i"):
            body(Rows(i * size, size, (tokens - i * size).min(size)))
    else:
        for t, size in pypto.loop_unroll(
            0, tokens, 1, name=f"{name}_DECODE", idx_name="t", unroll_list=tiling.decode_unroll
        ):
            body(Rows(t, size, size))


def paged_attention(q, cache, block_table, requests, positions, softmax_scale, cfg, out):
    group, dim = cfg.group, cfg.head_dim
    shape = [q.shape[0] * cfg.heads, dim]
    q_2d, out_2d = pypto.reshape(q, shape, inplace=True), pypto.reshape(out, shape, inplace=True)
    pypto.set_pass_options(cube_l1_reuse_mode=0, cube_nbuffer_mode=1)
    pypto.set_cube_tile_shapes(*cfg.tiling.scores, enable_multi_data_load=False)
    for t in pypto.loop(q.shape[0], name="TOKENS", idx_name="t", submit_before_loop=True):
        request, length = requests[t], positions[t] + 1
        length.as_variable()
        pages = (length + cfg.block - 1) // cfg.block
        for h in pypto.loop(cfg.kv_heads, name="KV_HEADS", idx_name="h"):
            row = t * cfg.heads + h * group
            acc = pypto.tensor([group, dim], DT_FP32, "acc")
            total = pypto.tensor([group, 1], DT_FP32, "total")
            peak = pypto.tensor([group, 1], DT_FP32, "peak")
            unroll = cfg.tiling.block_unroll
            for j in pypto.loop(pages, name="PAGES", idx_name="j", unroll_list=unroll):
                live = (length - j * cfg.block).min(cfg.block)
                keys, values = cache.page(block_table[request, j], h, live, cfg)
                scores = stages.page_scores(q_2d[row : row + group, :], keys, softmax_scale)
                if pypto.cond(pypto.is_loop_begin(j)):
                    peak[:] = pypto.amax(scores, -1, True)
                    acc[:], total[:] = stages.weighted_values(scores, peak, values)
                else:
                    new_peak = pypto.maximum(peak, pypto.amax(scores, -1, True))
                    decay = pypto.exp(pypto.sub(input=peak, other=new_peak))
                    part, weight = stages.weighted_values(scores, new_peak, values)
                    acc[:] = acc * decay + part
                    total[:] = total * decay + weight
                    peak[:] = new_peak
                if pypto.cond(pypto.is_loop_end(j)):
                    out_2d[row:, :] = pypto.cast(acc / total, DT_BF16)


@pypto.jit(
    pass_options={"pg_upper_bound": 20000, "vec_nbuffer_mode": 1, "cube_l1_reuse_mode": 1},
    runtime_options={
        "stitch_function_inner_memory": 512,
        "stitch_function_outcast_memory": 512,
        "stitch_function_num_initial": 64,
        "stitch_cfgcache_size": 4 << 20,
    },
)
def attention_kernel(
    x,
    residual,
    gamma,
    cfg,
    w_qkv,
    qkv_scale,
    q_gamma,
    k_gamma,
    cos,
    sin,
    k_cache,
    v_cache,
    slots,
    block_table,
    requests,
    positions,
    softmax_scale,
    w_out,
    out_scale,
    out,
    residual_out,
):
    pypto.experimental.set_operation_options(force_combine_axis=True)
    tokens = x.shape[0]
    cache = Cache.flattened(k_cache, v_cache, cfg)
    queries = pypto.tensor([tokens, cfg.q_width], DT_BF16, "queries")
    attended = pypto.tensor([tokens, cfg.q_width], DT_BF16, "attended")

    def prolog(rows):
        pypto.set_vec_tile_shapes(2, cfg.hidden)
        summed = pypto.add(
            input=stages.widened(rows.of(x)), other=stages.widened(rows.of(residual))
        )
        rows.store(pypto.cast(summed, DT_BF16), residual_out)
        normed = pypto.rms_norm(summed, gamma, cfg.epsilon)
        qkv = quantised_linear(normed, Linear(w_qkv, qkv_scale), cfg)
        q, k, v = stages.split_heads(qkv, rows, cfg)
        pypto.set_vec_tile_shapes(2, 32, cfg.head_dim)
        q, k = pypto.rms_norm(q, q_gamma, cfg.epsilon), pypto.rms_norm(k, k_gamma, cfg.epsilon)
        rows.store(stages.rotated(q, rows, cos, sin), queries)
        cache.append(rows, slots, stages.rotated(k, rows, cos, sin), v)

    def epilog(rows):
        pypto.set_vec_tile_shapes(2, cfg.q_width)
        result = quantised_linear(stages.widened(rows.of(attended)), Linear(w_out, out_scale), cfg)
        rows.store(pypto.cast(result, DT_BF16), out)

    is_prefill = pypto.cond(tokens > cfg.tiling.decode_tokens)
    for_token_tiles(tokens, cfg.tiling, "PROLOG", is_prefill, prolog)
    paged_attention(queries, cache, block_table, requests, positions, softmax_scale, cfg, attended)
    for_token_tiles(tokens, cfg.tiling, "EPILOG", is_prefill, epilog)


def attention(cfg, weights, step, k_cache, v_cache, out, residual_out):
    def static(*tensors):
        return [pypto.from_torch(tensor=tensor) for tensor in tensors]

    def dynamic(*tensors):
        return [pypto.from_torch(tensor, dynamic_axis=[0]) for tensor in tensors]

    attention_kernel(
        *dynamic(step.x, step.residual),
        *static(weights.gamma),
        cfg,
        *static(weights.qkv, weights.qkv_scale, weights.q_gamma, weights.k_gamma),
        *dynamic(step.cos, step.sin, k_cache, v_cache, step.slots),
        pypto.from_torch(step.block_table, "block_table", dynamic_axis=[0, 1]),
        *dynamic(step.requests, step.positions),
        cfg.head_dim**-0.5,
        *static(weights.out, weights.out_scale),
        *dynamic(out, residual_out),
    )
