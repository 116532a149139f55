"""The layer for release 0.1.1: a factory of kernels that allocate and return their results."""

import dataclasses
import functools

import pypto
from benchmarks.releases.experts import stages
from pypto import DT_BF16, DT_FP32, DT_INT32


def run_experts(ctx, plan, w_in, w_out, outputs):
    size = ctx.cfg.expert_tile
    pypto.set_pass_options(cube_l1_reuse_mode=1, cube_nbuffer_mode=1)
    for e in pypto.loop(ctx.cfg.experts, name="EXPERTS", idx_name="e", submit_before_loop=True):
        end = plan.starts[e + 1]
        for row in pypto.loop(plan.starts[e], end, size, name="EXPERT_ROWS", idx_name="row"):
            ctx = dataclasses.replace(ctx, start=row, size=size, live=(end - row).min(size))
            outputs[row:, :] = stages.run_expert(ctx, e, plan, w_in, w_out)


@functools.cache
def make_kernel(cfg, scale):
    n = pypto.frontend.dynamic("n")
    token_shape, choice_shape = (n, cfg.hidden), (n, cfg.chosen)

    @pypto.frontend.jit(
        pass_options={"pg_upper_bound": 50000, "vec_nbuffer_mode": 2, "pg_skip_partition": False},
        runtime_options={
            "stitch_function_num_initial": 128,
            "stitch_function_num_step": 20,
            "stitch_function_outcast_memory": 1024,
            "stitch_function_inner_memory": 1024,
        },
        use_cache=True,
    )
    def experts_kernel(
        x: pypto.Tensor(token_shape, DT_BF16),
        residual: pypto.Tensor(token_shape, DT_BF16),
        gamma: pypto.Tensor((cfg.hidden,), DT_FP32),
        router: pypto.Tensor((cfg.experts, cfg.hidden), DT_FP32),
        bias: pypto.Tensor((cfg.experts,), DT_FP32),
        w_in: pypto.Tensor((cfg.experts, 2 * cfg.inner, cfg.hidden), DT_BF16),
        w_out: pypto.Tensor((cfg.experts, cfg.hidden, cfg.inner), DT_BF16),
        shared_in: pypto.Tensor((2 * cfg.shared_inner, cfg.hidden), DT_BF16),
        shared_out: pypto.Tensor((cfg.hidden, cfg.shared_inner), DT_BF16),
    ) -> (
        pypto.Tensor(token_shape, DT_BF16),
        pypto.Tensor(token_shape, DT_BF16),
        pypto.Tensor(choice_shape, DT_INT32),
        pypto.Tensor(choice_shape, DT_FP32),
        pypto.Tensor((cfg.experts,), DT_INT32),
    ):
        scale = scale  # noqa: F823 (the parser of 0.1.1 reads the factory's variable)
        size = cfg.token_tile
        tiles = (n + size - 1) // size
        out = pypto.tensor(token_shape, DT_BF16)
        ids = pypto.tensor(choice_shape, DT_INT32)
        shares = pypto.tensor(choice_shape, DT_FP32)
        ctx = stages.Context(cfg, pypto.tensor(token_shape, DT_BF16, "normed"), size=size)
        pypto.set_cube_tile_shapes(*map(list, cfg.cube), True, False)
        bias = pypto.reshape(bias, [1, cfg.experts], inplace=True)

        for i in pypto.loop(tiles, name="ROUTE", idx_name="i"):
            ctx = dataclasses.replace(ctx, start=i * size, live=(n - i * size).min(size))
            summed = stages.add_residual(ctx, x, residual)
            residual_out[ctx.start :, :] = pypto.cast(summed, DT_BF16)  # noqa: F821
            normed = pypto.rms_norm(summed, gamma, cfg.epsilon)
            ctx.normed[ctx.start :, :] = pypto.cast(normed, DT_BF16)
            ids[ctx.start :, :], shares[ctx.start :, :] = stages.route(ctx, normed, router, bias)

        pypto.set_vec_tile_shapes(cfg.experts)
        load = pypto.zeros(cfg.experts, dtype=DT_INT32)
        plan = stages.sort_by_expert(cfg, ids, load)
        outputs = pypto.tensor((n * cfg.chosen, cfg.hidden), DT_BF16, "outputs")
        run_experts(ctx, plan, w_in, w_out, outputs)

        for i in pypto.loop(tiles, name="COMBINE", idx_name="i", submit_before_loop=True):
            ctx = dataclasses.replace(ctx, start=i * size, live=(n - i * size).min(size))
            shared = stages.gated_mlp(ctx.rows(ctx.normed), shared_in, shared_out)
            mixed = pypto.add(shared, stages.mixture(ctx, plan, outputs, shares), alpha=scale)
            pypto.assemble(pypto.cast(mixed, DT_BF16), [ctx.start, 0], out)
        return out, residual_out, ids, shares, load  # noqa: F821 (returning a name declares it)

    return experts_kernel


def experts(cfg, scale, x, residual, weights):
    return make_kernel(cfg, scale)(x, residual, *weights)
