"""Norms, SwiGLU and the loss, at the widths of a model of 8 billion parameters."""

import dataclasses

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.npu_operators.case import Case

TOKENS = {"decode": (4, 1), "prefill": (1, 2048)}
WIDTH, HIDDEN, CLASSES, EPSILON = 4096, 14336, 32000, 1e-6


def _rms_norm(x, gamma):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, True) + EPSILON) * gamma).to(x.dtype)


def _fused_rms_norm(x, gamma):
    return F.rms_norm(x, gamma.shape, gamma, EPSILON)


def rms_norm(size, dtype):
    arguments = torch.randn(*TOKENS[size], WIDTH, dtype=dtype), torch.randn(WIDTH, dtype=dtype)
    peers = {"formula": _rms_norm, "F.rms_norm": _fused_rms_norm}
    return Case(arguments, torch_npu.npu_rms_norm, peers, _rms_norm)


def add_rms_norm(size, dtype):
    def added(norm):
        return lambda x, residual, gamma: (norm(total := x + residual, gamma), total)

    def ours(x, residual, gamma):
        return torch_npu.npu_add_rms_norm(x, residual, gamma)[::2]

    x, gamma = rms_norm(size, dtype).arguments
    peers = {"formula": added(_rms_norm), "F.rms_norm": added(_fused_rms_norm)}
    return Case((x, torch.randn_like(x), gamma), ours, peers, added(_rms_norm))


def swiglu(size, dtype):
    def formula(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    x = torch.randn(*TOKENS[size], 2 * HIDDEN, dtype=dtype)
    return Case([x], torch_npu.npu_swiglu, {"formula": formula}, formula)


def cross_entropy_loss(size, dtype):
    def formula(x, target):
        logs = x.log_softmax(-1)
        return F.nll_loss(logs, target, reduction="none"), logs

    def ours(x, target):
        return torch_npu.npu_cross_entropy_loss(x, target, reduction="none")

    rows = {"decode": 4, "prefill": 1024}[size]
    arguments = torch.randn(rows, CLASSES, dtype=dtype), torch.randint(CLASSES, (rows,))
    return Case(arguments, ours, {"formula": formula}, formula)


def with_backward(make, trained):
    """The case with the gradients of its first `trained` arguments."""

    def training(size, dtype):
        case = make(size, dtype)
        for x in case.arguments[:trained]:
            x.requires_grad_()
        return dataclasses.replace(case, backward=True)

    training.__name__ = f"{make.__name__}_backward"
    return training


CASES = [rms_norm, add_rms_norm, swiglu, cross_entropy_loss]
CASES += [with_backward(*x) for x in [(rms_norm, 2), (swiglu, 1), (cross_entropy_loss, 1)]]
