"""Norms and SwiGLU, at the widths of a model of 8 billion parameters."""

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.npu_operators.case import Case

ROWS = {"decode": 4, "prefill": 2048}
WIDTH, EPSILON = 4096, 1e-6


def _rms_norm(x, gamma):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, True) + EPSILON) * gamma).to(x.dtype)


def _fused_rms_norm(x, gamma):
    return F.rms_norm(x, gamma.shape, gamma, EPSILON)


def rms_norm(size, dtype):
    arguments = torch.randn(ROWS[size], WIDTH, dtype=dtype), torch.randn(WIDTH, dtype=dtype)
    peers = {"formula": _rms_norm, "F.rms_norm": _fused_rms_norm}
    return Case(arguments, torch_npu.npu_rms_norm, peers, _rms_norm)


CASES = [rms_norm]
