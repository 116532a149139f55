"""Gating, and the sums of the experts' rows, at the sizes of DeepSeek-V3 and Qwen3."""

import functools

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.npu_operators.case import Case

TOKENS = {"decode": 4, "prefill": 1024}
WIDTH, CHOICES, GROUPS, KEPT, FACTOR = 2048, 8, 8, 4, 2.5


def moe_gating_top_k_softmax(size, dtype):
    def formula(x):
        return x.softmax(-1, dtype=torch.float32).topk(CHOICES).values.to(x.dtype)

    ours = functools.partial(torch_npu.npu_moe_gating_top_k_softmax, k=CHOICES)
    return Case([torch.randn(TOKENS[size], 128, dtype=dtype)], ours, {"formula": formula}, formula)


def moe_gating_top_k(size, dtype):
    def ours(x, bias):
        groups = {"k_group": KEPT, "group_count": GROUPS, "group_select_mode": 1}
        others = {"bias": bias, "norm_type": 1, "routed_scaling_factor": FACTOR}
        return torch_npu.npu_moe_gating_top_k(x, CHOICES, **groups, **others)

    def formula(x, bias):
        p = x.float().sigmoid()
        scores = (p + bias).unflatten(1, (GROUPS, -1))
        dropped = scores.topk(2).values.sum(-1).topk(GROUPS - KEPT, largest=False).indices
        scores = scores.scatter(1, dropped[..., None].expand(-1, -1, scores.shape[2]), -torch.inf)
        y = p.gather(1, scores.flatten(1).topk(CHOICES).indices)
        return (y / y.sum(1, True) * FACTOR).to(x.dtype)

    arguments = torch.randn(TOKENS[size], 256, dtype=dtype), torch.randn(256) / 10
    return Case(arguments, ours, {"formula": formula}, formula)


def _weighted_sum(rows, index, weights):
    picked = rows[index].view(*weights.shape, -1)
    return (picked * weights[..., None].float()).sum(1).to(rows.dtype)


def _bag(rows, index, weights):
    return F.embedding_bag(index.view(weights.shape), rows, mode="sum", per_sample_weights=weights)


def _product(rows, index, weights):
    return torch.bmm(weights[:, None], rows.index_select(0, index).view(*weights.shape, -1))[:, 0]


def _combination(ours, size, dtype, backward=False):
    pairs, like = TOKENS[size] * CHOICES, {"dtype": dtype, "requires_grad": backward}
    rows, weights = torch.randn(pairs, WIDTH, **like), torch.rand(TOKENS[size], CHOICES, **like)
    peers = {"formula": _weighted_sum, "embedding_bag": _bag, "bmm": _product}
    return Case((rows, torch.randperm(pairs).int(), weights), ours, peers, _weighted_sum, backward)


def moe_finalize_routing(size, dtype):
    def ours(rows, index, scales):
        return torch_npu.npu_moe_finalize_routing(rows, None, None, None, scales, index, None, 2)

    return _combination(ours, size, dtype)


def moe_token_unpermute(size, dtype):
    return _combination(torch_npu.npu_moe_token_unpermute, size, dtype)


def moe_token_unpermute_training(size, dtype):
    return _combination(torch_npu.npu_moe_token_unpermute, size, dtype, backward=True)


CASES = [
    moe_gating_top_k_softmax,
    moe_gating_top_k,
    moe_finalize_routing,
    moe_token_unpermute,
    moe_token_unpermute_training,
]
