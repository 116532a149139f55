"""The sizes of the layer, and how it is tiled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """By default, those of Moonlight-16B, whose weights for one layer take 1.1 GB."""

    hidden: int = 2048
    inner: int = 1408
    experts: int = 64
    chosen: int = 6
    shared_inner: int = 2816
    epsilon: float = 1e-5
    token_tile: int = 64
    expert_tile: int = 64  # rows for each matmul of an expert
    cube: tuple[tuple[int, int], ...] = ((64, 64), (128, 256), (128, 128))


SMALL = Config(
    hidden=64, inner=48, experts=16, chosen=3, shared_inner=96, token_tile=16, expert_tile=8
)
