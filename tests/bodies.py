"""Runs a body that plain Python can run too, given 1, a trip count and `range`."""

import torch

import pypto
from pypto import Tensor


def run(body, n):
    @pypto.jit
    def kernel(x: Tensor(), count: Tensor(), out: Tensor()):
        out[:] = body(x + 0, count[0], pypto.loop)

    kernel(torch.ones(1, dtype=torch.int32), torch.tensor([n]), out := torch.zeros(1).int())
    return out.item()
