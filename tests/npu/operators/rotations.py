"""The formulas of rotary embedding."""

import torch


def rotated(x, cos, sin, mode="half"):
    if mode == "half":
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def unzipped(x):
    return torch.cat([x[..., ::2], x[..., 1::2]], -1)
