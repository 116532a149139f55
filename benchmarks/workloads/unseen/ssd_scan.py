"""Mamba-2's chunked scan in FP32: masked attention within a chunk, and a state between chunks."""

import torch
from common import Case, Output

import pypto

CHUNK = 64
Heads = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC], pypto.DT_FP32)
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32)


@pypto.frontend.jit
def ssd_scan(
    x: Heads,
    dt: Rows,
    a: pypto.Tensor([1, pypto.STATIC], pypto.DT_FP32),
    b: Rows,
    c: Rows,
    y: Heads,
    final: pypto.Tensor([pypto.STATIC, pypto.STATIC, pypto.STATIC], pypto.DT_FP32),
):
    (seq, heads, dim), width = x.shape, b.shape[1]
    x_2d, y_2d = (pypto.reshape(t, [seq, heads * dim], inplace=True) for t in (x, y))
    pypto.set_cube_tile_shapes([64, 64], [64, 128], [64, 64])
    pypto.set_vec_tile_shapes(64, 128)
    for h in pypto.loop(heads, name="LOOP_HEADS", idx_name="h"):
        state = pypto.full([width, dim], 0.0, pypto.DT_FP32)
        for t in pypto.loop(0, seq, CHUNK, name="LOOP_CHUNKS", idx_name="t"):
            steps = pypto.view(dt, [CHUNK, 1], [t, h])
            inputs = pypto.view(x_2d, [CHUNK, dim], [t, h * dim]) * steps
            b_tile, c_tile = b[t : t + CHUNK, :], c[t : t + CHUNK, :]
            rates = steps * pypto.view(a, [1, 1], [0, h])
            decay, total = pypto.cumsum(rates, 0), pypto.sum(rates, 0, True)
            gaps = pypto.minimum(decay - pypto.transpose(decay, 0, 1), 0.0)
            scores = pypto.matmul(c_tile, b_tile, pypto.DT_FP32, b_trans=True)
            within = pypto.matmul(pypto.tril(scores * pypto.exp(gaps)), inputs, pypto.DT_FP32)
            earlier = pypto.matmul(c_tile, state, pypto.DT_FP32) * pypto.exp(decay)
            pypto.assemble(within + earlier, [t, h * dim], y_2d)
            faded = inputs * pypto.exp(total - decay)
            added = pypto.matmul(b_tile, faded, pypto.DT_FP32, a_trans=True)
            state[:] = state * pypto.exp(total) + added
        pypto.assemble(pypto.unsqueeze(state, 0), [h, 0, 0], final)


def make(small: bool) -> Case:
    seq, heads, dim, width = (150, 3, 24, 40) if small else (1024, 24, 64, 128)
    x, dt = torch.randn(seq, heads, dim), torch.rand(seq, heads) * 0.1 + 0.001
    a, (b, c) = -0.2 - torch.rand(1, heads), torch.randn(2, seq, width) * 0.3
    y, final = torch.empty_like(x), torch.empty(heads, width, dim)

    def recurrence():
        state, ys = torch.zeros(heads, width, dim).double(), []
        for x_, dt_, b_, c_ in zip(*(t.double() for t in (x, dt[..., None], b, c))):
            state.mul_((dt_ * a.T).exp()[..., None]).addcmul_(b_[:, None], (x_ * dt_)[:, None])
            ys.append(c_ @ state)
        return [torch.stack(ys), state]

    def by_chunks(size):
        """All heads go together, so they share the scores, and one product updates all states."""
        state, ys = torch.zeros(width, heads, dim), []
        for x_, dt_, b_, c_ in zip(*(t.split(size) for t in (x, dt, b, c))):
            inputs, decay = x_ * dt_[..., None], (dt_ * a).cumsum(0)
            rows = decay.T.contiguous()
            weights = (
                (rows[:, :, None] - rows[:, None]).clamp_(max=0).exp_().mul_((c_ @ b_.T).tril_())
            )
            earlier = (c_ @ state.flatten(1)).view_as(inputs)
            within = (weights @ inputs.transpose(0, 1)).transpose(0, 1)
            ys.append(earlier.mul_(decay.exp()[..., None]).add_(within))
            faded = inputs.mul_((decay[-1] - decay).exp_()[..., None])
            state.mul_(decay[-1, :, None].exp()).flatten(1).addmm_(b_.T, faded.flatten(1))
        return [torch.cat(ys), state.transpose(0, 1)]

    return Case(
        kind="attention",
        inputs=[x, dt, a, b, c],
        outputs=[Output(y, rtol=1e-4, atol=2e-5), Output(final, rtol=1e-4, atol=2e-5)],
        run=lambda: ssd_scan(x, dt, a, b, c, y, final),
        reference=recurrence,
        eager={"chunks of 32": lambda: by_chunks(32), "chunks of 64": lambda: by_chunks(64)},
        fusable=lambda: by_chunks(64),
        flops=2 * seq * (heads * dim * (2 * width + CHUNK) + CHUNK * width),
    )
