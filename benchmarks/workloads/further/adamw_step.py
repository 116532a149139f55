"""A step of AdamW in mixed precision: it clips BF16 gradients by their norm, and updates FP32
weights and moments in place, and a BF16 copy of the weights."""

import torch
from common import BF16_RTOL, Case, Output, randn_bf16, size_of

import pypto

TILE = 16384
RATE, BETA1, BETA2, EPSILON, DECAY, MAX_NORM, STEP = 1e-2, 0.9, 0.95, 1e-8, 0.1, 1.0, 10
Wide = pypto.Tensor([pypto.DYNAMIC], pypto.DT_FP32)
Narrow = pypto.Tensor([pypto.DYNAMIC], pypto.DT_BF16)


@pypto.frontend.jit
def adamw_step(
    grads: Narrow,
    corrections: pypto.Tensor([2], pypto.DT_FP32),
    weights: Wide,
    means: Wide,
    squares: Wide,
    copy: Narrow,
):
    count = grads.shape[0]
    pypto.set_vec_tile_shapes(4096)
    total = pypto.full([1], 0.0, pypto.DT_FP32)
    for i in pypto.loop(0, count, TILE, name="LOOP_NORM", idx_name="i"):
        g = pypto.cast(grads[i : i + TILE], pypto.DT_FP32)
        total[:] = total + pypto.sum(g * g, 0, True)
    excess = pypto.maximum(pypto.sqrt(total) * (1.0 / MAX_NORM), 1.0)
    for i in pypto.loop(0, count, TILE, name="LOOP_UPDATE", idx_name="i"):
        g = pypto.cast(grads[i : i + TILE], pypto.DT_FP32) / excess
        m = means[i : i + TILE] * BETA1 + g * (1 - BETA1)
        v = squares[i : i + TILE] * BETA2 + g * g * (1 - BETA2)
        update = (m / corrections[0:1]) / (pypto.sqrt(v / corrections[1:2]) + EPSILON)
        w = weights[i : i + TILE] * (1 - RATE * DECAY) - update * RATE
        pypto.assemble(m, [i], means)
        pypto.assemble(v, [i], squares)
        pypto.assemble(w, [i], weights)
        pypto.assemble(pypto.cast(w, pypto.DT_BF16), [i], copy)


def make(small: bool) -> Case:
    count = 40_001 if small else 2_000_000
    grads, weights = randn_bf16(count), torch.randn(count) * 0.02
    means, squares = torch.randn(count) * count**-0.5, (torch.rand(count) + 0.5) / count
    corrections, copy = torch.tensor([1 - BETA1**STEP, 1 - BETA2**STEP]), torch.empty_like(grads)
    state, steps = (weights, means, squares), [torch.tensor(float(STEP))]

    def updated(dtype):
        g, w, m, v = (t.to(dtype) for t in (grads, *state))
        g = g / (g.square().sum().sqrt() / MAX_NORM).clamp(min=1)
        m, v = m * BETA1 + g * (1 - BETA1), v * BETA2 + g * g * (1 - BETA2)
        update = (m / corrections[0]) / ((v / corrections[1]).sqrt() + EPSILON)
        return [w := w * (1 - RATE * DECAY) - update * RATE, m, v, w]

    def fused():
        g = grads.float()
        excess = (g.dot(g).sqrt() / MAX_NORM).clamp(min=1)
        settings = {"lr": RATE, "beta1": BETA1, "beta2": BETA2, "weight_decay": DECAY}
        settings |= {"eps": EPSILON, "amsgrad": False, "maximize": False, "grad_scale": excess}
        torch._fused_adamw_([weights], [g], [means], [squares], [], steps, **settings)
        return [*state, copy.copy_(weights)]

    def fusable():
        return [old.copy_(new) for old, new in zip((*state, copy), updated(torch.float32))]

    return Case(
        kind="memory",
        inputs=[grads, corrections],
        outputs=[
            Output(weights, rtol=1e-4, atol=1e-6, in_place=True),
            Output(means, rtol=1e-4, atol=1e-8, in_place=True),
            Output(squares, rtol=1e-4, in_place=True),
            Output(copy, rtol=BF16_RTOL, atol=1e-6),
        ],
        run=lambda: adamw_step(grads, corrections, *state, copy),
        reference=lambda: updated(torch.float64),
        eager={"fused AdamW": fused},
        fusable=fusable,
        bytes_moved=2 * size_of(*state) + size_of(grads, copy),
    )
