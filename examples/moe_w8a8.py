"""Qwen3-30B-A3B's mixture-of-experts layer, with INT8 weights and INT8 activations.

One kernel routes each token to 8 of 128 experts, sorts the assignments by expert, runs every
expert's gated MLP on its own rows, and sums the weighted results. How many rows an expert gets is
known only at run time, and may be none.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from layers import (
    dequantise,
    quantise,
    random_bf16,
    random_int8,
    random_scale,
    torch_matmul,
    torch_quantise,
)

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC


@dataclass
class Config:
    tokens: int = 128
    hidden: int = 2048
    inner: int = 768
    experts: int = 128
    top_k: int = 8


@dataclass
class Tiling:
    tokens: int = 16
    unroll_list: tuple[int, ...] = (32, 16, 8, 4, 2, 1)
    router_cube: tuple = ([16, 16], [256, 512], [128, 128])
    expert_cube: tuple = ([32, 32], [256, 512], [256, 256])


def route(x, w_router, top_k: int, tiling: Tiling):
    """Each token's experts and their weights, with the tokens as INT8 codes and scales."""
    tokens, hidden = x.shape
    ids = pypto.tensor([tokens, top_k], DT_INT32, "ids")
    gates = pypto.tensor([tokens, top_k], DT_FP32, "gates")
    codes = pypto.tensor([tokens, hidden], DT_INT8, "codes")
    scales = pypto.tensor([tokens, 1], DT_FP32, "scales")
    for t in pypto.loop(0, tokens, tiling.tokens, name="LOOP_ROUTE", idx_name="t"):
        live = (tokens - t).min(tiling.tokens)
        tile = pypto.view(x, [tiling.tokens, hidden], [t, 0], valid_shape=[live, hidden])

        pypto.set_semantic_label("router")
        pypto.set_cube_tile_shapes(*tiling.router_cube)
        logits = pypto.matmul(tile, w_router, DT_FP32, b_trans=True)
        pypto.set_vec_tile_shapes(tiling.tokens, logits.shape[1])
        best, chosen = pypto.topk(pypto.softmax(logits, -1), top_k, -1, True)
        ids[t:, :] = chosen
        gates[t:, :] = best / pypto.sum(best, -1, keepdim=True)

        pypto.set_semantic_label("quantise")
        pypto.set_vec_tile_shapes(4, hidden)
        codes[t:, :], scales[t:, :] = quantise(pypto.cast(tile, DT_FP32))
    return ids, gates, codes, scales


def dispatch(ids, codes, scales, experts: int):
    """A counting sort: a copy of each token per expert, with every expert's rows together.

    Also gives the row that each assignment went to, and where each expert's rows start and end.
    """
    (tokens, top_k), hidden = ids.shape, codes.shape[1]
    pypto.set_semantic_label("dispatch")
    pypto.set_vec_tile_shapes(experts)
    counts = pypto.zeros(experts, dtype=DT_INT32)
    for t in pypto.loop(tokens, name="LOOP_COUNT", idx_name="t", submit_before_loop=True):
        for k in range(top_k):
            counts[ids[t, k]] = counts[ids[t, k]] + 1
    starts = pypto.cast(pypto.cumsum(counts, 0), DT_INT32) - counts

    ends = pypto.clone(starts)
    places = pypto.tensor([tokens, top_k], DT_INT32, "places")
    sorted_codes = pypto.tensor([tokens * top_k, hidden], DT_INT8, "sorted_codes")
    sorted_scales = pypto.tensor([tokens * top_k, 1], DT_FP32, "sorted_scales")
    for t in pypto.loop(tokens, name="LOOP_DISPATCH", idx_name="t", submit_before_loop=True):
        for k in range(top_k):
            expert = ids[t, k]
            place = ends[expert]
            ends[expert] = place + 1
            places[t, k] = place
            sorted_codes[place:, :] = codes[t : t + 1, :]
            sorted_scales[place:, :] = scales[t : t + 1, :]
    return sorted_codes, sorted_scales, places, starts, ends


def gated_mlp(codes, scales, w_in, w_in_scale, w_out, w_out_scale, tiling: Tiling):
    """One expert on some of its rows. `w_in` holds the gate and up projections side by side."""
    inner = w_out.shape[0]
    pypto.set_semantic_label("gate_up")
    pypto.set_cube_tile_shapes(*tiling.expert_cube)
    pypto.set_vec_tile_shapes(4, 2048)
    both = dequantise(pypto.matmul(codes, w_in, DT_INT32), scales, w_in_scale)

    pypto.set_semantic_label("swiglu")
    gate, up = both[:, :inner], both[:, inner:]
    codes, scales = quantise(gate * pypto.sigmoid(gate) * up)

    pypto.set_semantic_label("down")
    result = dequantise(pypto.matmul(codes, w_out, DT_INT32), scales, w_out_scale)
    return pypto.cast(result, DT_BF16)


def combine(results, places, gates, out):
    """Sums each token's results, weighted by their gates."""
    tokens, top_k = places.shape
    pypto.set_semantic_label("combine")
    pypto.set_vec_tile_shapes(top_k, 1024)
    for t in pypto.loop(tokens, name="LOOP_COMBINE", idx_name="t", submit_before_loop=True):
        rows = pypto.cast(pypto.index_select(results, 0, places[t]), DT_FP32)
        weighted = rows * pypto.reshape(gates[t], [top_k, 1])
        out[t:, :] = pypto.cast(pypto.sum(weighted, 0, keepdim=True), DT_BF16)


@pypto.frontend.jit(
    pass_options={"cube_nbuffer_setting": {-1: 2}},
    runtime_options={"device_sched_mode": 1},
)
def moe_w8a8(
    x: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
    w_router: pypto.Tensor([STATIC, STATIC], DT_BF16),
    w_in: pypto.Tensor([STATIC, STATIC, STATIC], DT_INT8),
    w_out: pypto.Tensor([STATIC, STATIC, STATIC], DT_INT8),
    w_in_scale: pypto.Tensor([STATIC, STATIC], DT_FP32),
    w_out_scale: pypto.Tensor([STATIC, STATIC], DT_FP32),
    out: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
    top_k: int,
    tiling: Tiling,
):
    tokens, (experts, inner, hidden) = x.shape[0], w_out.shape
    w_in_2d = pypto.reshape(w_in, [experts * hidden, 2 * inner], inplace=True)
    w_out_2d = pypto.reshape(w_out, [experts * inner, hidden], inplace=True)

    ids, gates, codes, scales = route(x, w_router, top_k, tiling)
    sorted_codes, sorted_scales, places, starts, ends = dispatch(ids, codes, scales, experts)

    results = pypto.tensor([tokens * top_k, hidden], DT_BF16, "results")
    for e in pypto.loop(experts, name="LOOP_EXPERTS", idx_name="e", submit_before_loop=True):
        for row, rows in pypto.loop_unroll(
            starts[e], ends[e], name="LOOP_ROWS", idx_name="row", unroll_list=[*tiling.unroll_list]
        ):
            results[row:, :] = gated_mlp(
                sorted_codes[row : row + rows, :],
                sorted_scales[row : row + rows, :],
                pypto.view(w_in_2d, [hidden, 2 * inner], [e * hidden, 0]),
                w_in_scale[e : e + 1, :],
                pypto.view(w_out_2d, [inner, hidden], [e * inner, 0]),
                w_out_scale[e : e + 1, :],
                tiling,
            )

    combine(results, places, gates, out)


class Problem:
    """Random weights and tokens."""

    def __init__(self, config: Config):
        self.config = c = config
        self.x = random_bf16(c.tokens, c.hidden)
        self.weights = (
            random_bf16(c.experts, c.hidden, std=c.hidden**-0.5),
            random_int8(c.experts, c.hidden, 2 * c.inner),
            random_int8(c.experts, c.inner, c.hidden),
        )
        self.scales = (
            random_scale(c.experts, 2 * c.inner, std=c.hidden**-0.5),
            random_scale(c.experts, c.hidden, std=c.inner**-0.5),
        )

    def run(self):
        out = torch.empty_like(self.x)
        moe_w8a8(self.x, *self.weights, *self.scales, out, self.config.top_k, Tiling())
        return out

    def reference(self, widen=torch.Tensor.float):
        """The same in PyTorch, as a function. `widen` picks the dtype that matmuls work in."""
        c, x, (w_in_scale, w_out_scale) = self.config, self.x, self.scales
        w_router, w_in, w_out = map(widen, self.weights)

        def layer():
            best, ids = torch_matmul(x, w_router.T).softmax(-1).topk(c.top_k)
            expert, order = ids.flatten().sort()
            counts, token = expert.bincount().tolist(), order // c.top_k

            def grouped_matmul(codes, scales, w, w_scale):
                parts = [torch_matmul(a, b) for a, b in zip(codes.split(counts), w) if len(a)]
                return torch.cat(parts).mul_(scales).mul_(w_scale[expert])

            codes, scales = torch_quantise(x.float())
            gate, up = grouped_matmul(codes[token], scales[token], w_in, w_in_scale).chunk(2, -1)
            results = grouped_matmul(*torch_quantise(F.silu(gate) * up), w_out, w_out_scale)
            gates = (best / best.sum(-1, keepdim=True)).view(-1, 1)[order]
            return torch.zeros(x.shape).index_add_(0, token, results.bfloat16() * gates).bfloat16()

        return layer

    def check(self):
        # An activation on a tie may round to either INT8 code.
        torch.testing.assert_close(self.run(), self.reference()(), rtol=1e-2, atol=5e-3)


if __name__ == "__main__":
    torch.manual_seed(0)
    Problem(Config()).check()
    print("The MoE layer agrees with PyTorch.")
