"""The same layer in today's spelling, where the caller allocates the results."""

import dataclasses

import torch

import pypto
from benchmarks.releases.experts import stages
from benchmarks.releases.experts.config import Config
from benchmarks.releases.norm import rms_norm
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor

TOKENS = Tensor([DYNAMIC, STATIC], DT_BF16)


def tile_at(ctx, start, end, size):
    return dataclasses.replace(ctx, start=start, size=size, live=min(end - start, size))


@pypto.jit
def experts_kernel(
    x: TOKENS,
    residual: TOKENS,
    gamma: Tensor([STATIC], DT_FP32),
    router: Tensor([STATIC, STATIC], DT_FP32),
    bias: Tensor([STATIC], DT_FP32),
    w_in: Tensor([STATIC, STATIC, STATIC], DT_BF16),
    w_out: Tensor([STATIC, STATIC, STATIC], DT_BF16),
    shared_in: Tensor([STATIC, STATIC], DT_BF16),
    shared_out: Tensor([STATIC, STATIC], DT_BF16),
    out: TOKENS,
    residual_out: TOKENS,
    ids: Tensor([DYNAMIC, STATIC], DT_INT32),
    shares: Tensor([DYNAMIC, STATIC], DT_FP32),
    load: Tensor([STATIC], DT_INT32),
    cfg: Config,
    scale: float,
):
    tokens = x.shape[0]
    layer = stages.Context(cfg, pypto.tensor([tokens, cfg.hidden], DT_BF16))
    pypto.set_cube_tile_shapes(*map(list, cfg.cube))
    bias_2d = pypto.reshape(bias, [1, cfg.experts], inplace=True)

    for t in pypto.loop(0, tokens, cfg.token_tile):
        ctx = tile_at(layer, t, tokens, cfg.token_tile)
        summed = stages.add_residual(ctx, x, residual)
        residual_out[t:, :] = pypto.cast(summed, DT_BF16)
        normed = rms_norm(summed, gamma, cfg.epsilon)
        layer.normed[t:, :] = pypto.cast(normed, DT_BF16)
        ids[t:, :], shares[t:, :] = stages.route(ctx, normed, router, bias_2d)

    pypto.set_vec_tile_shapes(cfg.experts)
    load[:] = pypto.zeros(cfg.experts, dtype=DT_INT32)
    plan = stages.sort_by_expert(cfg, ids, load)
    outputs = pypto.tensor([tokens * cfg.chosen, cfg.hidden], DT_BF16)
    for e in pypto.loop(cfg.experts):
        end = plan.starts[e + 1]
        for row in pypto.loop(plan.starts[e], end, cfg.expert_tile):
            ctx = tile_at(layer, row, end, cfg.expert_tile)
            outputs[row:, :] = stages.run_expert(ctx, e, plan, w_in, w_out)

    for t in pypto.loop(0, tokens, cfg.token_tile):
        ctx = tile_at(layer, t, tokens, cfg.token_tile)
        shared = stages.gated_mlp(ctx.rows(ctx.normed), shared_in, shared_out)
        mixed = shared + stages.mixture(ctx, plan, outputs, shares) * scale
        out[t:, :] = pypto.cast(mixed, DT_BF16)


def experts(cfg, scale, x, residual, weights):
    results = (
        torch.empty_like(x),
        torch.empty_like(x),
        torch.empty(len(x), cfg.chosen, dtype=torch.int32),
        torch.empty(len(x), cfg.chosen),
        torch.empty(cfg.experts, dtype=torch.int32),
    )
    experts_kernel(x, residual, *weights, *results, cfg, scale)
    return results
