"""The parts of the block that mean the same in every release."""

from dataclasses import dataclass

import pypto
from benchmarks.releases.attention.config import Config
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT32, SymInt, Tensor


@dataclass
class Rows:
    """A tile of `size` tokens from `start`, of which `live` exist."""

    start: SymInt
    size: int
    live: SymInt

    def of(self, tensor: Tensor) -> Tensor:
        width = tensor.shape[1]
        valid = [self.live, width]
        return pypto.view(tensor, [self.size, width], [self.start, 0], valid_shape=valid)

    def reshape(self, tile: Tensor, *inner: int) -> Tensor:
        return pypto.reshape(tile, [self.size, *inner], valid_shape=[self.live, *inner])

    def store(self, tile: Tensor, tensor: Tensor) -> None:
        pypto.assemble(tile, [self.start, 0], tensor)


@dataclass
class Linear:
    weight: Tensor  # INT8, [inputs, outputs]
    scale: Tensor  # FP32, [1, outputs]


@dataclass
class Cache:
    """The pages of keys and of values, each as one row for each token."""

    keys: Tensor
    values: Tensor

    @classmethod
    def flattened(cls, keys: Tensor, values: Tensor, cfg: Config) -> "Cache":
        shape = [keys.shape[0] * cfg.block, cfg.kv_width]
        return cls(*(pypto.reshape(pages, shape, inplace=True) for pages in (keys, values)))

    def append(self, rows: Rows, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        index = rows.of(slots)
        pypto.set_vec_tile_shapes(1, keys.shape[1])
        self.keys.move(pypto.scatter_update(self.keys, -2, index, keys))
        self.values.move(pypto.scatter_update(self.values, -2, index, values))

    def page(self, number: SymInt, head: SymInt, live: SymInt, cfg: Config) -> list[Tensor]:
        shape, at = [cfg.block, cfg.head_dim], [number * cfg.block, head * cfg.head_dim]
        valid = [live, cfg.head_dim]
        return [pypto.view(x, shape, at, valid_shape=valid) for x in (self.keys, self.values)]


def widened(tile: Tensor) -> Tensor:
    return pypto.cast(tile, DT_FP32)


def to_steps(x: Tensor, clip_ratio: float) -> tuple[Tensor, Tensor]:
    """Whole numbers in FP16, of which the largest exceed INT8, and the step of each row."""
    pypto.set_vec_tile_shapes(2, x.shape[1])
    step = pypto.maximum(pypto.amax(pypto.abs(x), -1, True), 1e-12) * (clip_ratio / 127)
    whole = pypto.cast(x / step, DT_INT32, pypto.CastMode.CAST_RINT)
    return pypto.cast(whole, DT_FP16, pypto.CastMode.CAST_ROUND), step


def dequantised_product(codes: Tensor, step: Tensor, linear: Linear, cfg: Config) -> Tensor:
    """In FP32. The caller sets the cube's tiles."""
    outputs, pieces = linear.weight.shape[1], []
    for first in range(0, outputs, cfg.tiling.columns):
        columns = slice(first, min(first + cfg.tiling.columns, outputs))
        product = pypto.matmul(codes, linear.weight[:, columns], DT_INT32)
        pypto.set_vec_tile_shapes(16, 512)
        pieces.append(widened(product) * step * linear.scale[:, columns])
    whole = pypto.concat(pieces, -1) if len(pieces) > 1 else pieces[0]
    return pypto.view(whole, whole.shape, [0, 0], valid_shape=[codes.valid_shape[0], outputs])


def split_heads(qkv: Tensor, rows: Rows, cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys with an axis of heads, and the values as the cache holds them."""
    keys_end = cfg.q_width + cfg.kv_width
    q = rows.reshape(qkv[:, : cfg.q_width], cfg.heads, cfg.head_dim)
    k = rows.reshape(qkv[:, cfg.q_width : keys_end], cfg.kv_heads, cfg.head_dim)
    return q, k, pypto.cast(qkv[:, keys_end:], DT_BF16)


def rotated(x: Tensor, rows: Rows, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [tokens, heads, dim], which gives BF16 with the heads side by side."""
    _, heads, dim = x.shape
    pypto.set_vec_tile_shapes(16, dim)
    cos, sin = (rows.reshape(widened(rows.of(table)), 1, dim) for table in (cos, sin))
    pypto.set_vec_tile_shapes(2, 32, dim)
    turned = pypto.concat([x[:, :, dim // 2 :] * -1.0, x[:, :, : dim // 2]], -1)
    return rows.reshape(pypto.cast(x * cos + turned * sin, DT_BF16), heads * dim)


def page_scores(q: Tensor, keys: Tensor, softmax_scale: float) -> Tensor:
    scores = pypto.matmul(q, keys, DT_FP32, b_trans=True)
    pypto.set_vec_tile_shapes(q.shape[0], 128)
    return scores * softmax_scale


def weighted_values(scores: Tensor, peak: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """One page's share of the softmax's numerator, and of its denominator."""
    weights = pypto.exp(scores - peak)
    return pypto.matmul(pypto.cast(weights, DT_BF16), values, DT_FP32), pypto.sum(weights, -1, True)
