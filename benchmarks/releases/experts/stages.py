"""The parts of the layer that mean the same in every release."""

from dataclasses import dataclass

import pypto
from benchmarks.releases.experts.config import Config
from pypto import DT_BF16, DT_FP32, DT_INT32, SymInt, Tensor


@dataclass
class Context:
    """What the stages share, and the tile of rows that they are at."""

    cfg: Config
    normed: Tensor  # BF16, a row for each token
    start: SymInt = 0
    size: int = 0
    live: SymInt = 0

    def rows(self, tensor: Tensor) -> Tensor:
        inner = tensor.shape[1:]
        at = [self.start] + [0] * len(inner)
        return pypto.view(tensor, [self.size, *inner], at, valid_shape=[self.live, *inner])


@dataclass
class Plan:
    """The pairs of a token and a chosen expert, sorted by expert."""

    starts: Tensor  # where each expert's run begins
    tokens: Tensor  # the token at each place
    places: Tensor  # [chosen, tokens]: the place of each pair


def add_residual(ctx: Context, x: Tensor, residual: Tensor) -> Tensor:
    pypto.set_vec_tile_shapes(4, ctx.cfg.hidden)
    return pypto.cast(ctx.rows(x), DT_FP32) + pypto.cast(ctx.rows(residual), DT_FP32)


def route(ctx: Context, normed: Tensor, router: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen experts, and their shares. The bias only steers the choice."""
    logits = pypto.matmul(normed, router, DT_FP32, b_trans=True)
    pypto.set_vec_tile_shapes(16, ctx.cfg.experts)
    scores = pypto.sigmoid(logits)
    _, ids = pypto.topk(scores + bias, ctx.cfg.chosen, -1, True)
    picked = pypto.gather(scores, 1, ids)
    return ids, picked / pypto.sum(picked, -1, True)


def sort_by_expert(cfg: Config, ids: Tensor, load: Tensor) -> Plan:
    """A counting sort. It adds each expert's count to `load`, which must begin as zeros."""
    tokens = ids.shape[0]
    plan = Plan(
        pypto.zeros(cfg.experts + 1, dtype=DT_INT32),
        pypto.tensor([tokens * cfg.chosen], DT_INT32, "sorted_tokens"),
        pypto.tensor([cfg.chosen, tokens], DT_INT32, "places"),
    )
    ranks = pypto.tensor([tokens, cfg.chosen], DT_INT32, "ranks")
    for t in pypto.loop(tokens, name="COUNT", idx_name="t", submit_before_loop=True):
        for j in range(cfg.chosen):
            ranks[t, j] = load[ids[t, j]]
            load[ids[t, j]] = ranks[t, j] + 1
    for e in pypto.loop(cfg.experts, name="PREFIX", idx_name="e", submit_before_loop=True):
        plan.starts[e + 1] = plan.starts[e] + load[e]
    for t in pypto.loop(tokens, name="PLACE", idx_name="t", submit_before_loop=True):
        for j in range(cfg.chosen):
            place = plan.starts[ids[t, j]] + ranks[t, j]
            plan.tokens[place] = t
            plan.places[j, t] = place
    return plan


def gated_mlp(x: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    """`w_in` has the gate's rows and then the other branch's. The result is FP32."""
    inner = w_out.shape[1]
    both = pypto.matmul(x, w_in, DT_FP32, b_trans=True)
    pypto.set_vec_tile_shapes(16, 256)
    gate, up = both[:, :inner], both[:, inner:]
    active = pypto.cast(gate * pypto.sigmoid(gate) * up, DT_BF16)
    return pypto.matmul(active, w_out, DT_FP32, b_trans=True)


def run_expert(ctx: Context, expert: SymInt, plan: Plan, w_in: Tensor, w_out: Tensor) -> Tensor:
    """On a tile of the sorted pairs."""
    pypto.set_vec_tile_shapes(8, ctx.cfg.hidden)
    x = pypto.index_select(ctx.normed, 0, ctx.rows(plan.tokens))
    return pypto.cast(gated_mlp(x, w_in[expert], w_out[expert]), DT_BF16)


def mixture(ctx: Context, plan: Plan, outputs: Tensor, shares: Tensor) -> Tensor:
    """Each token's sum over its experts, of their rows in `outputs` times their shares."""
    pypto.set_vec_tile_shapes(4, ctx.cfg.hidden)
    shares, total = ctx.rows(shares), None
    for j in range(ctx.cfg.chosen):
        places = pypto.view(plan.places, [1, ctx.size], [j, ctx.start], valid_shape=[1, ctx.live])
        places = pypto.reshape(places, [ctx.size], valid_shape=[ctx.live])
        term = pypto.cast(pypto.index_select(outputs, 0, places), DT_FP32) * shares[:, j : j + 1]
        total = term if total is None else total + term
    return total
