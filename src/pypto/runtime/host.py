"""Serves the calls that native code makes to Python."""

import ctypes
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pypto.ir.tile import Callback
from pypto.ir.types import Array, Type

_Server = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)


def bytes_at(address: int, size: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Host:
    """For one launch. An exception cannot cross native code, so the first is kept for later."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = callbacks
        self.failure: BaseException | None = None
        self._server = _Server(self._guarded)
        self.address = ctypes.cast(self._server, ctypes.c_void_p).value or 0

    def _guarded(self, words: Sequence[int], count: int) -> int:
        try:
            if self.failure is None:
                self.serve(words[:count])
        except BaseException as error:
            self.failure = error
        return 0

    def serve(self, message: Sequence[int]) -> None:
        """The callback and the tile count; each tile's address, type, rank, shape and valid
        extents; and then the scalars."""
        words = iter(message)
        callback, count = itertools.islice(words, 2)
        tiles = []
        for _ in range(count):
            address, number, rank = itertools.islice(words, 3)
            dtype, shape = list(Type)[number], list(itertools.islice(words, rank))
            whole = (
                bytes_at(address, math.prod(shape) * dtype.size).view(dtype.numpy).reshape(shape)
            )
            tiles.append(whole[tuple(map(slice, itertools.islice(words, rank)))].copy())
        self.callbacks[callback](tiles, list(words))
