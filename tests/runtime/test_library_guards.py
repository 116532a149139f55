"""A library's kernel is guarded by its identity and its arguments alone."""

import torch

import pypto
from pypto.runtime.library import LibraryKernel


def _adding(amount):
    def shift(x, steps):
        return x + amount * len(steps)

    @LibraryKernel
    def add(x: pypto.Tensor([pypto.DYNAMIC]), steps, factor):
        return shift(x, steps) * factor

    return add


def test_closures_and_arguments_get_their_own_traces():
    kernels, x = {amount: _adding(amount) for amount in (1, 2)}, torch.arange(4.0)
    for steps, factor in [([0], 0.5), ([0], 0.25), ([0, 0], 0.25), ([0], 3)] * 2:
        for amount, add in kernels.items():
            assert torch.equal(add(x, steps, factor), (x + amount * len(steps)) * factor)
