"""Arguments that a kernel gets a converted copy of: hand-blocked NZ bytes, and host copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from pypto.language.options import option

_BLOCK_ROWS = 16
_BLOCK_BYTES = 32


class StandIn(NamedTuple):
    tensor: torch.Tensor
    write_back: Callable[[], object]


def unblocked(tensor: torch.Tensor, declared: Sequence[int | None]) -> StandIn | None:
    """The row-major form of an argument whose extra axes show it to be blocked by hand.

    Such a tensor is `[..., C/c, R/16, 16, c]` or `[..., C/c, R, c]` for a declared `[..., R, C]`.
    """
    extra = tensor.dim() - len(declared)
    if len(declared) < 2 or not (extra == 1 or (extra == 2 and tensor.size(-2) == _BLOCK_ROWS)):
        return None
    width = tensor.size(-1)
    if width * tensor.element_size() != _BLOCK_BYTES and (width, tensor.dtype) != (16, torch.int32):
        return None
    blocks = (tensor.flatten(-3, -2) if extra == 2 else tensor).detach().transpose(-3, -2)
    *_, rows, runs, _ = blocks.shape
    box = []
    for size, padded, unit in zip(declared[-2:], (rows, runs * width), (_BLOCK_ROWS, width)):
        counts_nibbles = unit == width and tensor.element_size() == 1 and size == 2 * padded
        if not (size is None or counts_nibbles or 0 <= padded - size < unit):
            return None
        box.append(slice(size))
    whole = blocks.flatten(-2).contiguous()
    part = whole[..., box[0], box[1]]
    plain = part.contiguous()

    def write_back() -> None:
        part.copy_(plain)
        blocks.copy_(whole.view(blocks.shape))

    return StandIn(plain, write_back)


def host_copies(tensors: Mapping[str, object]) -> dict[str, StandIn]:
    """Moves the CPU's half of each pair in `ready_on_host_tensors` to the GPU of the other half."""
    moved = {}
    for pair in option("runtime", "ready_on_host_tensors"):
        found = [(name, tensors.get(name)) for name in ([] if isinstance(pair, str) else pair)]
        for (name, own), (_, other) in zip(found, reversed(found)):
            if (
                isinstance(own, torch.Tensor)
                and isinstance(other, torch.Tensor)
                and own.is_cpu
                and other.is_cuda
            ):
                copy = own.to(other.device)
                moved[name] = StandIn(copy, functools.partial(own.copy_, copy))
    return moved
