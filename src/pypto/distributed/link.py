"""Reaches the heap of a rank on another machine, by `torch.distributed`'s sends and receives.

A thread of that rank carries out each request at once, whatever its kernel is doing, and answers.
So an operation is complete when it returns, as it is in shared memory. Only tensors of numbers
are exchanged.
"""

from __future__ import annotations

import contextlib
import datetime
import enum
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pypto import _switches
from pypto.distributed.heap import MISMATCH, Buffer, Heap
from pypto.ir.types import Array, Type

# The tags keep these messages apart from the program's own.
_REQUESTS, _ANSWERS = 0x50544F00, 0x50544F01
_FOR_EVER = datetime.timedelta(days=36500)
_WORDS, _REFUSED = 24, -1
_TYPES = list(Type)


class _Request(enum.IntEnum):
    PUT, GET, SIGNAL, RELEASE, PROGRESS, GOODBYE = range(6)


class Link:
    """Has the methods of a `Heap` that other ranks use, and serves the same of `own`."""

    def __init__(self, backend: Any, pe: int, own: Heap) -> None:
        self.progress, self.has_left = 0, False
        self._backend, self._pe, self._own = backend, pe, own
        self._turn = threading.Lock()
        self._server = threading.Thread(target=self._serve, name=f"openpto-{pe}", daemon=True)
        self._server.start()

    def put(self, buffer: Buffer, offsets: Sequence[int], data: Array, adds: bool) -> None:
        if data.size:
            words = adds, _TYPES.index(_type_of(data)), *offsets, *data.shape
            self._ask(_Request.PUT, buffer, words, sent=np.ascontiguousarray(data))

    def get(self, buffer: Buffer, offsets: Sequence[int], out: Array) -> None:
        if out.size:
            data = np.empty(out.shape, out.dtype)
            self._ask(_Request.GET, buffer, (0, 0, *offsets, *out.shape), received=data)
            out[...] = data

    def signal(self, buffer: Buffer, key: int, value: int, adds: bool) -> int:
        return self._ask(_Request.SIGNAL, buffer, (key, value, adds))

    def release(self, buffer: Buffer) -> None:
        with contextlib.suppress(ConnectionError):  # its memory has gone with it
            self._ask(_Request.RELEASE, buffer, ())

    def announce(self, progress: int) -> None:
        with contextlib.suppress(ConnectionError):
            self._ask(_Request.PROGRESS, None, (progress,))

    def say_goodbye(self) -> None:
        """No more requests will come from here."""
        with contextlib.suppress(ConnectionError):
            self._ask(_Request.GOODBYE, None, ())

    def linger(self) -> None:
        """Serves the other rank until it has left too."""
        self._server.join()

    def _ask(
        self,
        request: _Request,
        buffer: Buffer | None,
        words: Sequence[int],
        sent: Array | None = None,
        received: Array | None = None,
    ) -> int:
        buffer = buffer or _NO_BUFFER
        number, shape = buffer.number, buffer.shape
        header, answer = np.zeros(_WORDS, np.int64), np.zeros(1, np.int64)
        fields = (
            request,
            number,
            buffer.first,
            _TYPES.index(buffer.dtype),
            len(shape),
            *shape,
            *words,
        )
        header[: len(fields)] = fields
        limit = datetime.timedelta(seconds=_switches.peer_timeout())
        with self._turn:
            try:
                for array in (header, *([] if sent is None else [sent])):
                    self._move(self._backend.send, array, _REQUESTS, limit)
                self._move(self._backend.recv, answer, _ANSWERS, limit)
                if received is not None and answer[0] != _REFUSED:
                    self._move(self._backend.recv, received, _ANSWERS, limit)
            except RuntimeError as error:
                raise ConnectionError(f"PE {self._pe} has died or does not answer") from error
        if answer[0] == _REFUSED:
            text = f"PE {self._pe} has no memory for buffer {number}, or has created it"
            raise RuntimeError(f"{text} {MISMATCH}")
        return int(answer[0])

    def _move(self, method: Any, array: Array, tag: int, limit: datetime.timedelta) -> Array:
        data = array.reshape(-1).view(np.uint8)
        data = data if data.flags.writeable else data.copy()
        method([torch.from_numpy(data)], self._pe, tag).wait(limit)
        return array

    def _receive(self, shape: Sequence[int], dtype: Type) -> Array:
        return self._move(self._backend.recv, np.empty(shape, dtype.numpy), _REQUESTS, _FOR_EVER)

    def _serve(self) -> None:
        request = None
        with contextlib.suppress(RuntimeError):  # the connection has closed
            while request != _Request.GOODBYE:
                header = self._receive([_WORDS], Type.I64).tolist()
                request, number, first, dtype, rank, *words = header
                buffer = Buffer(number, first, _TYPES[dtype], tuple(words[:rank]))
                try:
                    answer, *data = self._carry_out(request, buffer, words[rank:])
                except RuntimeError:
                    answer, data = _REFUSED, []
                for array in np.array([answer], np.int64), *data:
                    self._move(self._backend.send, array, _ANSWERS, _FOR_EVER)
        self.has_left = True

    def _carry_out(self, request: int, buffer: Buffer, words: list[int]) -> tuple[Any, ...]:
        rank = len(buffer.shape)
        offsets, box = words[2 : 2 + rank], words[2 + rank : 2 + 2 * rank]
        match request:
            case _Request.PUT:
                self._own.put(buffer, offsets, self._receive(box, _TYPES[words[1]]), bool(words[0]))
            case _Request.GET:
                self._own.get(buffer, offsets, data := np.empty(box, buffer.dtype.numpy))
                return 0, data
            case _Request.SIGNAL:
                return (self._own.signal(buffer, words[0], words[1], bool(words[2])),)
            case _Request.RELEASE:
                self._own.release(buffer)
            case _Request.PROGRESS:
                self.progress = words[0]
        return (0,)


_NO_BUFFER = Buffer(0, 0, Type.I32, ())


def _type_of(data: Array) -> Type:
    return next(dtype for dtype in _TYPES if dtype.numpy == data.dtype)
