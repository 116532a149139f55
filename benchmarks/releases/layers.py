"""The layers by name."""

import torch

from benchmarks.releases.attention import oracle as attention
from benchmarks.releases.experts import oracle as experts
from benchmarks.releases.problem import Problem

LAYERS = {"attention": attention.make, "experts": experts.make}


def problem(layer: str, size: str, small: bool) -> Problem:
    torch.manual_seed(0)
    return LAYERS[layer](size, small)
