"""Random data for the block, and what PyTorch makes of it in FP64."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.releases.attention import modern, old
from benchmarks.releases.attention.config import SMALL, Config
from benchmarks.releases.problem import Problem, activations, normed

# For each request, the tokens in the cache and the new ones.
_REQUESTS = {
    ("decode", False): [(n, 1) for n in (2047, 128, 1290, 515, 1777, 1023, 300, 901)],
    ("prefill", False): [(0, 300), (256, 200)],
    ("decode", True): [(n, 1) for n in (0, 15, 16, 90, 37, 5)],
    ("prefill", True): [(0, 18), (30, 3)],
}


class Weights(NamedTuple):
    gamma: torch.Tensor
    q_gamma: torch.Tensor
    k_gamma: torch.Tensor
    qkv: torch.Tensor
    qkv_scale: torch.Tensor
    out: torch.Tensor
    out_scale: torch.Tensor


class Step(NamedTuple):
    x: torch.Tensor
    residual: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    slots: torch.Tensor  # each token's row in the cache
    block_table: torch.Tensor
    requests: torch.Tensor  # each token's row in the table
    positions: torch.Tensor


def _weights(cfg: Config) -> Weights:
    def linear(inputs, outputs):
        codes = torch.randint(-127, 128, (inputs, outputs), dtype=torch.int8)
        return codes, (torch.rand(1, outputs) + 0.5) / (73 * inputs**0.5)

    gains = (torch.rand(n) + 0.5 for n in (cfg.hidden, cfg.head_dim, cfg.head_dim))
    qkv = linear(cfg.hidden, cfg.q_width + 2 * cfg.kv_width)
    return Weights(*gains, *qkv, *linear(cfg.q_width, cfg.hidden))


def _step(cfg: Config, lengths: list[tuple[int, int]]) -> Step:
    counts = [-(-(past + new) // cfg.block) for past, new in lengths]
    pages = torch.randperm(sum(counts)).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True, padding_value=-1)
    positions = torch.cat([torch.arange(past, past + new) for past, new in lengths])
    requests = torch.repeat_interleave(torch.tensor([new for _, new in lengths]))
    slots = table[requests, positions // cfg.block] * cfg.block + positions % cfg.block
    half = cfg.head_dim // 2
    angle = torch.outer(positions, 1e6 ** (-torch.arange(half) / half)).repeat(1, 2)
    return Step(
        *(activations(len(positions), cfg.hidden) for _ in range(2)),
        *(angle.cos().bfloat16(), angle.sin().bfloat16()),
        *(slots[:, None], table.int(), requests.int(), positions.int()),
    )


def _expected(cfg: Config, weights: Weights, step: Step, k_cache, v_cache):
    def linear(x, codes, scale):
        unit = x.abs().amax(-1, keepdim=True) * cfg.clip_ratio / 127
        return (x / unit).round().clamp(-128, 127) @ codes.double() * unit * scale

    def rope(x):
        low, high = x.chunk(2, -1)
        return (x * step.cos[:, None] + torch.cat([-high, low], -1) * step.sin[:, None]).bfloat16()

    summed = step.x.double() + step.residual
    qkv = linear(normed(summed, weights.gamma, cfg.epsilon), weights.qkv, weights.qkv_scale)
    q, k, v = qkv.unflatten(1, (-1, cfg.head_dim)).split([cfg.heads, *[cfg.kv_heads] * 2], 1)
    q = rope(normed(q, weights.q_gamma, cfg.epsilon)).double()
    keys, values = k_cache.double(), v_cache.double()
    keys.flatten(0, 1)[step.slots[:, 0]] = rope(normed(k, weights.k_gamma, cfg.epsilon)).double()
    values.flatten(0, 1)[step.slots[:, 0]] = v.bfloat16().double()
    attended = torch.empty_like(q)
    for request, pages in enumerate(step.block_table):
        own = step.requests == request
        k, v = (x[pages[pages >= 0]].flatten(0, 1).transpose(0, 1) for x in (keys, values))
        visible = torch.arange(k.shape[1]) <= step.positions[own, None]
        heads = F.scaled_dot_product_attention(
            q[own].transpose(0, 1), k, v, visible, enable_gqa=True
        )
        attended[own] = heads.transpose(0, 1)
    out = linear(attended.flatten(1).bfloat16().double(), weights.out, weights.out_scale)
    return {"out": out, "residual": summed, "keys": keys, "values": values}


def make(size: str, small: bool) -> Problem:
    cfg = SMALL if small else Config()
    weights, step = _weights(cfg), _step(cfg, _REQUESTS[size, small])
    shape = int(step.block_table.max()) + 1, cfg.block, cfg.kv_heads, cfg.head_dim
    caches = [torch.randn(shape).bfloat16() for _ in range(2)]
    before = [*caches, *[torch.full_like(step.x, torch.nan)] * 2]
    written = dict(zip(["keys", "values", "out", "residual"], map(torch.clone, before)))

    def call(spelling):
        spelling.attention(cfg, weights, step, *written.values())
        return written

    return Problem(
        tokens=len(step.x),
        calls={"old": functools.partial(call, old), "modern": functools.partial(call, modern)},
        wanted=_expected(cfg, weights, step, *caches),
        tolerance=0.03,  # A rounding to BF16 can move a value to the next step of INT8.
        reset=lambda: [x.copy_(y) for x, y in zip(written.values(), before)],
    )
