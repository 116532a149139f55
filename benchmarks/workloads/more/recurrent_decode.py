"""The gated delta rule token by token, as in decoding: a few tokens update each head's state."""

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16, size_of

import pypto

TOKENS = [pypto.DYNAMIC, pypto.STATIC, pypto.STATIC, pypto.STATIC]  # batch, steps, heads, size


@pypto.frontend.jit
def recurrent_decode(
    q: pypto.Tensor(TOKENS, pypto.DT_BF16),
    k: pypto.Tensor(TOKENS, pypto.DT_BF16),
    v: pypto.Tensor(TOKENS, pypto.DT_BF16),
    g: pypto.Tensor(TOKENS, pypto.DT_FP32),
    beta: pypto.Tensor(TOKENS, pypto.DT_FP32),
    states: pypto.Tensor(TOKENS, pypto.DT_FP32),
    out: pypto.Tensor(TOKENS, pypto.DT_BF16),
    states_out: pypto.Tensor(TOKENS, pypto.DT_FP32),
):
    batch, steps, heads, dim = q.shape

    def row(x, b, t, h):
        tile = pypto.view(x, [1, 1, 1, x.shape[3]], [b, t, h, 0])
        return pypto.cast(pypto.reshape(tile, [1, x.shape[3]]), pypto.DT_FP32)

    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        for h in pypto.loop(heads, name="LOOP_HEADS", idx_name="h"):
            pypto.set_vec_tile_shapes(64, dim)
            state = states[b, h]  # values by keys
            for t in pypto.loop(steps, name="LOOP_STEPS", idx_name="t"):
                key = row(k, b, t, h)
                decayed = state * pypto.exp(row(g, b, t, h))
                known = pypto.sum(decayed * key, -1, True)
                delta = (pypto.reshape(row(v, b, t, h), [dim, 1]) - known) * row(beta, b, t, h)
                state[:] = decayed + delta * key
                result = pypto.cast(pypto.sum(state * row(q, b, t, h), -1), pypto.DT_BF16)
                pypto.assemble(pypto.reshape(result, [1, 1, 1, dim]), [b, t, h, 0], out)
            states_out[b, h] = state


def make(small: bool, *sizes) -> Case:
    batch, steps, heads, dim = sizes or ((3, 3, 2, 40) if small else (8, 4, 32, 128))
    q, k = (F.normalize(torch.randn(batch, steps, heads, dim), dim=-1).bfloat16() for _ in range(2))
    v, states = randn_bf16(batch, steps, heads, dim), torch.randn(batch, heads, dim, dim)
    g, beta = -0.1 * torch.rand(batch, steps, heads, 1), torch.rand(batch, steps, heads, 1)
    out, states_out = torch.empty_like(v), torch.empty_like(states)

    def formula(wide: torch.dtype):
        state, results = states.to(wide), []
        for t in range(steps):
            q_t, k_t, v_t, g_t, beta_t = (x[:, t, :, None].to(wide) for x in (q, k, v, g, beta))
            state = state * g_t.exp()
            state = state + (v_t.mT - (state * k_t).sum(-1, keepdim=True)) * beta_t * k_t
            results.append((state * q_t).sum(-1))
        return [torch.stack(results, 1), state]

    def in_place():
        state = states
        for t in range(steps):
            q_t, k_t, v_t, g_t, beta_t = (x[:, t, :, None].float() for x in (q, k, v, g, beta))
            state = torch.mul(state, g_t.exp(), out=states_out)
            state.addcmul_(((v_t - k_t @ state.mT) * beta_t).mT, k_t)
            out[:, t] = (q_t @ state.mT)[:, :, 0]
        return [out, states_out]

    return Case(
        kind="attention",
        inputs=[q, k, v, g, beta, states],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-5), Output(states_out, atol=1e-5)],
        run=lambda: recurrent_decode(q, k, v, g, beta, states, out, states_out),
        reference=lambda: formula(torch.float64),
        eager={"in place": in_place},
        fusable=lambda: formula(torch.float32),
        bytes_moved=size_of(states, states_out),
    )
