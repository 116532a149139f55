"""The sizes of the block, and how it is tiled."""

from dataclasses import dataclass, field


@dataclass
class Tiling:
    decode_tokens: int = 32  # More tokens than this are a prefill.
    decode_unroll: list[int] = field(default_factory=lambda: [32, 8, 1])
    prefill_rows: int = 128
    columns: int = 1024  # of a weight, for each matmul
    block_unroll: list[int] = field(default_factory=lambda: [4, 1])
    linear: tuple[list[int], ...] = ([128, 128], [128, 512], [256, 256])
    scores: tuple[list[int], ...] = ([16, 16], [128, 128], [128, 128])


@dataclass
class Config:
    """By default, those of Qwen3-8B."""

    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    block: int = 128  # tokens in a page of the cache
    epsilon: float = 1e-6
    clip_ratio: float = 0.9  # The scale fits this share of a row's peak, and the rest saturates.
    tiling: Tiling = field(default_factory=Tiling)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim


SMALL = Config(
    hidden=96,
    heads=4,
    kv_heads=2,
    head_dim=32,
    block=16,
    tiling=Tiling(decode_tokens=8, decode_unroll=[4, 1], prefill_rows=16, columns=160),
)
