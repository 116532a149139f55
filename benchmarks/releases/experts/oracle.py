"""Random data for the layer, and what PyTorch makes of it in FP64."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.releases.experts import modern, old
from benchmarks.releases.experts.config import SMALL, Config
from benchmarks.releases.problem import Problem, activations, normed

_TOKENS = {
    ("decode", False): 8,
    ("prefill", False): 500,
    ("decode", True): 3,
    ("prefill", True): 37,
}
_ROUTED_SCALE = 2.446
_RESULTS = "out", "residual", "ids", "shares", "load"


class Weights(NamedTuple):
    gamma: torch.Tensor
    router: torch.Tensor
    bias: torch.Tensor
    w_in: torch.Tensor
    w_out: torch.Tensor
    shared_in: torch.Tensor
    shared_out: torch.Tensor


def _weights(cfg: Config) -> Weights:
    def linear(*shape, dtype=torch.bfloat16):
        bound = (3 / shape[-1]) ** 0.5
        return torch.empty(shape, dtype=dtype).uniform_(-bound, bound)

    return Weights(
        torch.rand(cfg.hidden) + 0.5,
        linear(cfg.experts, cfg.hidden, dtype=torch.float32),
        torch.randn(cfg.experts) * 0.05,
        linear(cfg.experts, 2 * cfg.inner, cfg.hidden),
        linear(cfg.experts, cfg.hidden, cfg.inner),
        linear(2 * cfg.shared_inner, cfg.hidden),
        linear(cfg.hidden, cfg.shared_inner),
    )


def _scores(cfg: Config, weights: Weights, summed: torch.Tensor) -> torch.Tensor:
    return F.linear(normed(summed, weights.gamma, cfg.epsilon), weights.router.double()).sigmoid()


def _inputs(cfg: Config, weights: Weights, tokens: int) -> list[torch.Tensor]:
    """Rows whose best experts nearly tie have no single right answer, so they are drawn again."""
    inputs = torch.empty(2, tokens, cfg.hidden, dtype=torch.bfloat16)
    unclear = torch.ones(tokens, dtype=torch.bool)
    while unclear.any():
        for x in inputs:
            x[unclear] = activations(tokens, cfg.hidden)[unclear]
        scores = _scores(cfg, weights, inputs.double().sum(0)) + weights.bias
        unclear = scores.topk(cfg.chosen + 1).values.diff().amax(-1) > -1e-5
    return list(inputs)


def _expected(cfg: Config, weights: Weights, x: torch.Tensor, residual: torch.Tensor):
    def mlp(rows, w_in, w_out):
        gate, up = F.linear(rows, w_in.double()).chunk(2, -1)
        return F.linear(F.silu(gate) * up, w_out.double())

    summed = x.double() + residual
    scores, rows = _scores(cfg, weights, summed), normed(summed, weights.gamma, cfg.epsilon)
    ids = (scores + weights.bias).topk(cfg.chosen).indices
    shares = F.normalize(scores.gather(1, ids), p=1)
    out = mlp(rows, weights.shared_in, weights.shared_out)
    for expert in ids.unique():
        token, choice = torch.where(ids == expert)
        result = mlp(rows[token], weights.w_in[expert], weights.w_out[expert])
        out[token] += _ROUTED_SCALE * shares[token, choice, None] * result
    load = ids.flatten().bincount(minlength=cfg.experts)
    return dict(zip(_RESULTS, (out, summed, ids.int(), shares, load.int())))


def make(size: str, small: bool) -> Problem:
    cfg, tokens = SMALL if small else Config(), _TOKENS[size, small]
    weights = _weights(cfg)
    x, residual = _inputs(cfg, weights, tokens)

    def call(spelling):
        results = spelling.experts(cfg, _ROUTED_SCALE, x, residual, weights)
        return dict(zip(_RESULTS, results, strict=True))

    return Problem(
        tokens=tokens,
        calls={"old": functools.partial(call, old), "modern": functools.partial(call, modern)},
        wanted=_expected(cfg, weights, x, residual),
        tolerance=0.01,  # The activations are rounded to BF16 four times.
    )
