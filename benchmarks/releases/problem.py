"""A layer's data for one step, its two spellings, and how their results are judged."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Results = Mapping[str, torch.Tensor]
SIZES = "decode", "prefill"
SPELLINGS = "old", "modern"


@dataclass(frozen=True)
class Problem:
    tokens: int
    calls: Mapping[str, Callable[[], Results]]  # for each spelling; they may be repeated
    wanted: Results  # by PyTorch
    tolerance: float  # for each row of floats, relative and in norm
    reset: Callable[[], object] = lambda: None  # undoes what a call has written

    def verify(self, spelling: str) -> float:
        """Runs one spelling, and gives the error of its worst row."""
        self.reset()
        found, worst = self.calls[spelling](), 0.0
        for name, want in self.wanted.items():
            got = found[name]
            if got.shape != want.shape:
                raise AssertionError(f"{spelling}: '{name}' has the shape {list(got.shape)}")
            if not want.is_floating_point():
                torch.testing.assert_close(got, want, rtol=0, atol=0)
                continue
            error = ((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
            if not error <= self.tolerance:
                raise AssertionError(f"{spelling}: a row of '{name}' is off by {error:.1e}")
            worst = max(worst, error)
        return worst


def activations(tokens: int, width: int) -> torch.Tensor:
    """BF16 rows. The first is so faint that it matters where a norm adds its epsilon."""
    x = torch.randn(tokens, width)
    x[0] *= 1e-3
    return x.bfloat16()


def normed(x: torch.Tensor, gamma: torch.Tensor, epsilon: float) -> torch.Tensor:
    """The oracles' RMS norm."""
    return x / (x.square().mean(-1, keepdim=True).sqrt() + epsilon) * gamma
