"""Constant operands, which each kernel gets in the layout that it reads fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pypto import _locks
from pypto.ir.tile import STRIP_COLUMNS, STRIP_WORD_BYTES, Strips
from pypto.ir.types import LINE, Array
from pypto.language.enums import TileOpFormat
from pypto.runtime import host

Layout = Strips | None  # None is the plain, row-major layout.

_lock = _locks.lock()


class Prepacked:
    """A read-only snapshot of a tensor, from `pypto.prepack`. Any kernel takes it as an input."""

    def __init__(self, tensor: torch.Tensor, format: TileOpFormat) -> None:
        self._device, self._format = tensor.device, format
        # The memory of each layout is held by a tensor of the operand's own shape and dtype, so
        # a launch checks it as it does any argument. Only in the plain layout are its values right.
        self._layouts: dict[Layout, torch.Tensor] = {}  # those that kernels have asked for
        self._outline = _snapshot(tensor)  # the first of them, or until then the plain one

    @property
    def shape(self) -> torch.Size:
        return self._outline.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._outline.dtype

    @property
    def device(self) -> torch.device:
        return self._device

    def unpack(self) -> torch.Tensor:
        """A new contiguous tensor with the values, on the device of the original."""
        return self._copy().to(self._device)

    def __repr__(self) -> str:
        return f"Prepacked(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        # Torch cannot pickle tensors of every dtype, but it can their bytes.
        data = self.unpack().reshape(-1).view(torch.uint8)
        return _restored, (data, self.dtype, self.shape, self._format)

    def _memory(self, layout: Layout) -> torch.Tensor:
        """The tensor that holds a layout. It is converted once, and then kept."""
        if (found := self._layouts.get(layout)) is not None:
            return found
        with _lock:
            if layout not in self._layouts:
                found = self._plain()
                if layout:
                    found = _holding(_to_strips(_bytes(found), layout), found)
                if not self._layouts:
                    self._outline = found
                self._layouts[layout] = found
            return self._layouts[layout]

    def _plain(self) -> torch.Tensor:
        """The values, in memory that may be this operand's own."""
        with _lock:
            strips = None if None in self._layouts else next(iter(self._layouts), None)
            held = self._layouts.get(strips, self._outline)
        return _holding(_from_strips(held, strips), held) if strips else held

    def _copy(self) -> torch.Tensor:
        return _snapshot(self._plain())


Argument = torch.Tensor | Prepacked


def outline(argument: Argument) -> torch.Tensor:
    """A tensor with the argument's shape, dtype and kind of memory, if not with its values."""
    return argument._outline if isinstance(argument, Prepacked) else argument


def _restored(
    data: torch.Tensor, dtype: torch.dtype, shape: torch.Size, format: TileOpFormat
) -> Prepacked:
    tensor = data.view(dtype) if data.numel() else data.new_empty(0, dtype=dtype)
    return Prepacked(tensor.view(shape), format)


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy. That of an npu tensor is a CPU tensor, since both are host memory."""
    source, device = tensor.detach().resolve_neg(), tensor.device if tensor.is_cuda else "cpu"
    copy = torch.empty(source.shape, dtype=source.dtype, device=device)
    # Torch cannot copy strided tensors of every narrow dtype, but it can their bytes.
    as_bytes = torch.uint8 if source.element_size() == 1 else source.dtype
    copy.view(as_bytes).copy_(source.view(as_bytes))
    return copy


# The conversions use NumPy, so that no tracer or dispatch mode round a launch sees them.


def _bytes(holder: torch.Tensor, count: int | None = None) -> Array:
    return host.bytes_at(holder.data_ptr(), holder.nbytes if count is None else count)


def _holding(memory: Array, like: torch.Tensor) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.from_numpy(memory[: like.nbytes]).view(like.dtype).view(like.shape)


def _zeros(count: int) -> Array:
    """Bytes that begin at a cache line."""
    memory = np.zeros(count + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:count]


def _to_strips(plain: Array, layout: Strips) -> Array:
    matrices = _matrices(plain, layout)
    memory = _zeros(_padded_bytes(matrices))
    for matrix, strips in _parts(matrices, memory):
        strips[...] = matrix
    return memory


def _from_strips(holder: torch.Tensor, layout: Strips) -> Array:
    matrices = _matrices(plain := _zeros(holder.nbytes), layout)
    memory = _bytes(holder, _padded_bytes(matrices))
    for matrix, strips in _parts(matrices, memory):
        matrix[...] = strips
    return plain


def _matrices(plain: Array, layout: Strips) -> Array:
    """The bytes as [batch, N, K]. Where K is whole words in memory, those are the elements."""
    size, columns, depth, is_along_k = layout
    columns = columns or plain.size // (size * depth)
    if not is_along_k:
        return plain.view(f"u{size}").reshape(-1, depth, columns).swapaxes(1, 2)
    element = size if depth * size % STRIP_WORD_BYTES else STRIP_WORD_BYTES
    return plain.view(f"u{element}").reshape(-1, columns, depth * size // element)


def _strips_shape(matrices: Array) -> tuple[int, int, int, int, int]:
    (batch, columns, depth), run = matrices.shape, STRIP_WORD_BYTES // matrices.itemsize
    return batch, -(-columns // STRIP_COLUMNS), -(-depth // run), STRIP_COLUMNS, run


def _padded_bytes(matrices: Array) -> int:
    return math.prod(_strips_shape(matrices)) * matrices.itemsize


def _parts(matrices: Array, memory: Array) -> Iterator[tuple[Array, Array]]:
    """Pairs of views with the same elements: one for each strip and each place in a word."""
    strips = memory.view(matrices.dtype).reshape(_strips_shape(matrices))
    _, count, _, width, run = strips.shape
    for strip, place in itertools.product(range(count), range(run)):
        part = matrices[:, strip * width : (strip + 1) * width, place::run].swapaxes(1, 2)
        yield part, strips[:, strip, : part.shape[1], : part.shape[2], place]
