"""Qwen3-Next's linear attention, the gated delta rule, over packed sequences of any length.

Token by token, each head updates a `[key, value]` state and reads it:

    state = state * exp(g)
    state = state + outer(k, beta * (v - k @ state))
    out   = q @ state

The kernel takes 64 tokens at a time, which turns those steps into matmuls and the inverse of one
triangular matrix.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from layers import random_bf16

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC

CHUNK = 64
EPSILON = 1e-6


@dataclass
class Config:
    lengths: tuple[int, ...] = (1024, 333, 64, 700)
    key_heads: int = 16
    value_heads: int = 32
    key_dim: int = 128
    value_dim: int = 128


def matmul(a: pypto.Tensor, b: pypto.Tensor, **transposes) -> pypto.Tensor:
    return pypto.matmul(a, b, DT_FP32, **transposes)


def load_chunk(x: pypto.Tensor, row, live, head, width: int) -> pypto.Tensor:
    """One head's chunk as FP32. The zeros that pad the last chunk leave the state as it is."""
    tile = pypto.view(x, [CHUNK, width], [row, head * width], valid_shape=[live, width])
    return pypto.fillpad(pypto.cast(tile, DT_FP32), "constant", 0.0)


def l2_norm(x: pypto.Tensor) -> pypto.Tensor:
    return x * pypto.rsqrt(pypto.sum(x * x, -1, keepdim=True) + EPSILON)


def invert_unit_lower(a: pypto.Tensor, masks: pypto.Tensor) -> pypto.Tensor:
    """The inverse of the identity plus what `a` holds below its diagonal.

    Diagonal blocks double in size at each level, by inv([[P, 0], [R, Q]]) = [[P', 0], [-Q' R P',
    Q']]. `masks[0]` is the identity, and each later mask picks the blocks R of one level.
    """
    inverse = masks[0] - a * masks[1]
    for level in range(2, masks.shape[0]):
        inverse = inverse - matmul(matmul(inverse, a * masks[level]), inverse)
    return inverse


def chunk_step(q, k, v, g, beta, state, masks):
    """The output for one chunk, and the state after it."""
    pypto.set_semantic_label("decay")
    g = pypto.cumsum(g, 0)
    g_last = g[CHUNK - 1 : CHUNK, :]
    decay = pypto.tril(pypto.exp(pypto.tril(g - pypto.transpose(g, 0, 1))))
    carried = pypto.exp(g)

    pypto.set_semantic_label("inverse")
    k_beta = k * beta
    inverse = invert_unit_lower(matmul(k_beta, k, b_trans=True) * decay, masks)

    pypto.set_semantic_label("delta")
    u, w = matmul(inverse, v * beta), matmul(inverse, k_beta * carried)
    delta = u - matmul(w, state)

    pypto.set_semantic_label("output")
    out = matmul(q * carried, state) + matmul(matmul(q, k, b_trans=True) * decay, delta)

    pypto.set_semantic_label("state")
    kept = pypto.expand_clone(pypto.exp(g_last), [state.shape[0], 1])
    return out, state * kept + matmul(k * pypto.exp(g_last - g), delta, a_trans=True)


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 32})
def gated_delta_rule(
    q: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    k: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    v: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    g: pypto.Tensor([DYNAMIC, STATIC], DT_FP32),
    beta: pypto.Tensor([DYNAMIC, STATIC], DT_FP32),
    states: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_FP32),
    starts: pypto.Tensor([DYNAMIC], DT_INT32),
    masks: pypto.Tensor([STATIC, CHUNK, CHUNK], DT_FP32),
    out: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
    states_out: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_FP32),
):
    tokens, key_heads, key_dim = q.shape
    batch, heads, _, value_dim = states.shape
    q_2d = pypto.reshape(q, [tokens, key_heads * key_dim], inplace=True)
    k_2d = pypto.reshape(k, [tokens, key_heads * key_dim], inplace=True)
    v_2d = pypto.reshape(v, [tokens, heads * value_dim], inplace=True)
    out_2d = pypto.reshape(out, [tokens, heads * value_dim], inplace=True)
    pypto.set_cube_tile_shapes([64, 64], [64, 128], [128, 128])
    pypto.set_vec_tile_shapes(64, 128)

    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        start, end = starts[b], starts[b + 1]
        for h in pypto.loop(heads, name="LOOP_HEADS", idx_name="h"):
            key_head = h // (heads // key_heads)
            state = states[b, h]
            for row in pypto.loop(start, end, CHUNK, name="LOOP_CHUNKS", idx_name="row"):
                pypto.set_semantic_label("load")
                live = (end - row).min(CHUNK)
                result, new_state = chunk_step(
                    l2_norm(load_chunk(q_2d, row, live, key_head, key_dim)) * key_dim**-0.5,
                    l2_norm(load_chunk(k_2d, row, live, key_head, key_dim)),
                    load_chunk(v_2d, row, live, h, value_dim),
                    load_chunk(g, row, live, h, 1),
                    load_chunk(beta, row, live, h, 1),
                    state,
                    masks,
                )
                state[:] = new_state
                result = pypto.view(result, result.shape, [0, 0], valid_shape=[live, value_dim])
                pypto.assemble(pypto.cast(result, DT_BF16), [row, h * value_dim], out_2d)
            states_out[b, h] = state


def level_masks():
    """Mask n holds the places on or below the diagonal whose row XOR column is n bits long."""
    lengths = [[(row ^ column).bit_length() for column in range(CHUNK)] for row in range(CHUNK)]
    return (torch.tensor(lengths) == torch.arange(CHUNK.bit_length()).view(-1, 1, 1)).tril().float()


def torch_chunked(q, k, v, g, beta, state):
    """One sequence, with heads and chunks batched wherever the state is not involved."""
    length = len(q)
    q, k, v, g, beta = (
        F.pad(t.transpose(0, 1), (0, 0, 0, -length % CHUNK)).unflatten(1, (-1, CHUNK))
        for t in (q, k, v, g, beta)
    )
    g, k_beta = g.cumsum(-2), k * beta
    decay = (g - g.mT).tril_().exp_().tril_()
    inverse = torch.linalg.solve_triangular(
        (k_beta @ k.mT).mul_(decay), torch.eye(CHUNK), upper=False, unitriangular=True
    )
    u, w, local = inverse @ (v * beta), inverse @ (k_beta * g.exp()), (q @ k.mT).mul_(decay)
    q, k, kept = q * g.exp(), k * (g[:, :, -1:] - g).exp(), g[:, :, -1:].exp()
    outputs = []
    for i in range(q.shape[1]):
        delta = torch.baddbmm(u[:, i], w[:, i], state, alpha=-1)
        outputs.append((q[:, i] @ state).baddbmm_(local[:, i], delta))
        state = (state * kept[:, i]).baddbmm_(k[:, i].mT, delta)
    return torch.cat(outputs, 1)[:, :length].transpose(0, 1).bfloat16(), state


def torch_recurrent(q, k, v, g, beta, state):
    """One sequence by the definition, a token at a time."""
    outputs = []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(t[:, :, None] for t in (q, k, v, g, beta))):
        state = state * g_t.exp()
        state.baddbmm_(k_t.mT, beta_t * (v_t - k_t @ state))
        outputs.append((q_t @ state)[:, 0])
    return torch.stack(outputs).bfloat16(), state


class Problem:
    """Random sequences, packed one after another, each with a random initial state."""

    def __init__(self, config: Config):
        self.config = c = config
        tokens = sum(c.lengths)
        self.inputs = (
            random_bf16(tokens, c.key_heads, c.key_dim),
            random_bf16(tokens, c.key_heads, c.key_dim),
            random_bf16(tokens, c.value_heads, c.value_dim),
            -0.1 * torch.rand(tokens, c.value_heads),
            torch.rand(tokens, c.value_heads),
            torch.randn(len(c.lengths), c.value_heads, c.key_dim, c.value_dim),
            torch.tensor([0, *accumulate(c.lengths)], dtype=torch.int32),
        )
        self.masks = level_masks()

    def run(self):
        _, _, v, _, _, states, _ = self.inputs
        outputs = torch.empty_like(v), torch.empty_like(states)
        gated_delta_rule(*self.inputs, self.masks, *outputs)
        return outputs

    def torch_layer(self, rule):
        c, (q, k, v, g, beta, states, starts) = self.config, self.inputs

        def normalised(x, scale):
            x = x.float()
            x *= (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt() * scale
            return x.repeat_interleave(c.value_heads // c.key_heads, 1)

        q, k = normalised(q, c.key_dim**-0.5), normalised(k, 1.0)
        packed = q, k, v.float(), g[..., None], beta[..., None]
        results = [
            rule(*(t[start:end] for t in packed), state)
            for (start, end), state in zip(pairwise(starts.tolist()), states)
        ]
        outputs, final_states = zip(*results)
        return torch.cat(outputs), torch.stack(final_states)

    def reference(self, widen=None):
        """The same in PyTorch, as a function. Its matmuls are FP32, so there is none to widen."""
        return lambda: self.torch_layer(torch_chunked)

    def check(self):
        want, want_states = self.torch_layer(torch_recurrent)
        for got, got_states in (self.run(), self.reference()()):
            torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-5)
            torch.testing.assert_close(got_states, want_states, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    torch.manual_seed(0)
    Problem(Config()).check()
    print("The gated delta rule agrees with PyTorch.")
