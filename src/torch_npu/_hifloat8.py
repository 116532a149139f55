"""HiFloat8, which torch has no dtype for: tensors hold its codes as uint8."""

import functools
import math

import torch

LARGEST = 32768.0
_NAN = 0x80
_OVERFLOW = 49152.0  # what the code of infinity would stand for


def _magnitude(code: int) -> float:
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    if code < 16:
        return 1 + code % 8 / 8
    # The prefix gives the widths of the exponent and the mantissa.
    wide, narrow = (0, 3) if code < 32 else (code // 32, 4 - code // 32)
    exponent = 2**wide + (code >> narrow) % 2**wide
    sign = -1 if code >> narrow + wide & 1 else 1
    return float(2.0 ** (sign * exponent) * (1 + code % 2**narrow / 2**narrow))


@functools.cache
def _magnitudes() -> list[float]:
    return [_magnitude(code) for code in range(128)]


def decode(codes: torch.Tensor) -> torch.Tensor:
    positive = [math.inf if x == _OVERFLOW else x for x in _magnitudes()]
    values = [*positive, math.nan, *(-x for x in positive[1:])]
    table = torch.tensor(values, dtype=torch.float32, device=codes.device)
    return table[codes.view(torch.uint8).long()]


def encode(x: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest, with ties away from zero."""
    values, codes = torch.tensor(_magnitudes(), dtype=torch.float32, device=x.device).sort()
    midpoints = (values[:-1] + values[1:]) / 2
    nearest = codes[torch.bucketize(x.float().abs().contiguous(), midpoints, right=True)]
    signed = nearest + 0x80 * ((x.float() < 0) & (nearest != 0))
    return signed.masked_fill(x.isnan(), _NAN).to(torch.uint8)
