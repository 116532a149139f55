"""The kinds of layer, and the weights that all contenders share."""

from typing import NamedTuple

import torch

GROUP = 128  # This many 4-bit weights along K share a scale.


class Kind(NamedTuple):
    bits: int  # of a weight
    integer_products: bool  # Activations are then quantised to 8 bits.

    @property
    def error(self) -> float:
        """The relative error that is allowed. That of FP32 leaves no room for narrower products."""
        return 2e-2 if self.integer_products else 1e-5


KINDS = {
    "fp32": Kind(32, False),
    "int8": Kind(8, True),
    "int4-fp32": Kind(4, False),
    "int4-int8": Kind(4, True),
}


class Weights(NamedTuple):
    codes: torch.Tensor  # It is [N, K], and FP32 or signed INT8.
    scales: torch.Tensor  # It is [N, groups].

    def values(self) -> torch.Tensor:
        return (
            self.codes.unflatten(1, (self.scales.shape[1], -1)) * self.scales[..., None]
        ).flatten(1)

    def nibbles(self, zero_point: int) -> torch.Tensor:
        """Two codes to a byte, the even one low. A zero point of 0 keeps them signed."""
        codes = (self.codes + zero_point).view(torch.uint8) & 15
        return codes[:, 0::2] | codes[:, 1::2] << 4


def random_weights(kind: Kind, n: int, k: int) -> Weights:
    if kind.bits == 32:
        return Weights(torch.randn(n, k) * k**-0.5, torch.ones(n, 1))
    # Without VNNI, both peers add pairs of products in 16 bits, which only 7-bit weights fit.
    top, groups = (8, k // GROUP) if kind.bits == 4 else (64, 1)
    scales = (torch.rand(n, groups) + 0.5) / top * k**-0.5
    return Weights(torch.randint(-top, top, (n, k), dtype=torch.int8), scales)
