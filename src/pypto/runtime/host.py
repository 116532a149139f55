"""Serves the calls that a kernel makes to Python, which all come on the launching thread."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pypto.ir.tile import Callback
from pypto.ir.types import Array, Type

_Server = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)


def bytes_at(address: int, size: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Session(Protocol):
    def close(self, has_failed: bool) -> None: ...


class Launch:
    """The context of one launch. Its callbacks may keep a `session` in it."""

    session: Session | None = None
    failure: BaseException | None = None  # of a callback: it cannot cross native code

    def __enter__(self) -> None:
        _thread.launches.append(self)

    def __exit__(self, kind: object, *details: object) -> None:
        _thread.launches.pop()
        if self.session:
            self.session.close(kind is not None)

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


class _Thread(threading.local):
    def __init__(self) -> None:
        self.launches: list[Launch] = []


_thread = _Thread()


def launch() -> Launch:
    return _thread.launches[-1]


class Host:
    """Native code calls `address` with a message, and stops soon if the answer is not 0.

    A message is the callback and the tile count; each tile's address, type, rank, shape and valid
    extents; and then the scalars.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._server = _Server(functools.partial(_serve, callbacks))
        self.address = ctypes.cast(self._server, ctypes.c_void_p).value or 0


def _serve(callbacks: Sequence[Callback], message: Sequence[int], count: int) -> bool:
    now = _thread.launches[-1]
    try:
        if now.failure is None:
            words, at, tiles = message[:count], 2, []
            for _ in range(words[1]):
                end = at + 3 + 2 * words[at + 2]
                tiles.append(_tile(*words[at:end]))
                at = end
            callbacks[words[0]](tiles, words[at:])
    except BaseException as error:
        now.failure = error
    return now.failure is not None


@functools.lru_cache(maxsize=1024)  # scratch memory is reused, and so the same tiles recur
def _tile(address: int, type: int, rank: int, *sizes: int) -> Array:
    dtype, shape = list(Type)[type], sizes[:rank]
    whole = bytes_at(address, math.prod(shape) * dtype.size).view(dtype.numpy).reshape(shape)
    return whole[tuple(map(slice, sizes[rank:]))]
