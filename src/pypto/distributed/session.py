"""What the operations do when a kernel runs.

A session lasts for one launch. Each step takes what `operations` knew when it traced the call,
and then the call's tiles and scalars, of which the first is usually the handle of a buffer.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pypto import _switches
from pypto.distributed import groups, heap
from pypto.distributed.groups import Group
from pypto.distributed.heap import Heap
from pypto.distributed.link import Link
from pypto.error import PyptoRtError, Span
from pypto.ir.tile import Callback, Position
from pypto.ir.types import Array, Type
from pypto.runtime import host

EVERYONE = -1
_NAP = 0.1  # seconds between looks at the other ranks' health

Tiles = Sequence[Array]
Scalars = Sequence[int]


class Event(NamedTuple):
    """An access to the buffer `number` that the PE `holder` of a group has."""

    kind: str  # "write" or "read", with the box as details; "set", "add" or "wait"
    group: str
    number: int
    holder: int
    details: Sequence[int]  # for a counter, its key and how many signals it had had by then
    position: Position | None


# A tool's function, which gets the events of each launch that ends well, and the groups it used.
listener: Callable[[list[Event], list[Group]], None] | None = None


class Buffer(heap.Buffer):
    def __init__(self, group: Group, dtype: Type, shape: tuple[int, ...]) -> None:
        super().__init__(group.created, group.finished, dtype, shape)
        self.group, self.barriers = group, 0
        group.created += 1

    def at(self, pe: int) -> Heap | Link:
        if not 0 <= pe < self.group.size:
            raise RuntimeError(f"there is no PE {pe} in a group of {self.group.size}")
        return self.group.heaps[pe]

    def release(self) -> None:
        for each in self.group.heaps:
            each.release(self)


def callback(step: Callable[..., None], position: Position | None, *known: Any) -> Callback:
    """Runs a method of the launch's session, and blames the user's line for what it refuses."""

    def run(tiles: Tiles, scalars: Scalars) -> None:
        launch: Any = host.launch()
        if (session := launch.session) is None:
            session = launch.session = Session()
        session.position = position
        try:
            step(session, *known, tiles, scalars)
        except (RuntimeError, ConnectionError) as cause:
            error = PyptoRtError(RuntimeError(str(cause)))
            raise (error.at(Span(*position)) if position else error) from None

    return run


class Session:
    def __init__(self) -> None:
        self.position: Position | None = None
        self._buffers: dict[int, Buffer] = {}  # by handle; none is 0
        self._groups: dict[str, Group] = {}
        self._handles = 0
        self._events: list[Event] | None = [] if listener else None

    def close(self, has_failed: bool) -> None:
        try:
            for buffer in () if has_failed else self._buffers.values():
                buffer.release()
        except BaseException:
            has_failed = True
            raise
        finally:
            for group in self._groups.values():
                group.finish(has_failed)
        if listener and self._events is not None and not has_failed:
            listener(self._events, [self._groups[name] for name in sorted(self._groups)])

    def _buffer(self, handle: int) -> Buffer:
        if (buffer := self._buffers.get(handle)) is None:
            raise RuntimeError("this buffer's creation was skipped, by a branch or an empty loop")
        return buffer

    def _log(self, kind: str, buffer: Buffer, holder: int, *details: int) -> None:
        if self._events is not None:
            name = buffer.group.name
            self._events.append(Event(kind, name, buffer.number, holder, details, self.position))

    def pe(self, name: str, tiles: Tiles, scalars: Scalars) -> None:
        tiles[0][0] = (self._groups.get(name) or groups.find(name)).pe

    def create(
        self, name: str, size: int, dtype: Type, shape: tuple[int, ...], tiles: Tiles, last: Scalars
    ) -> None:
        """Nothing can refer any longer to the buffer that this same call made `last`."""
        if (group := self._groups.get(name)) is None:
            if (group := groups.find(name)).has_failed:
                raise RuntimeError(f"an earlier kernel has failed on the group {name!r}")
            self._groups[name] = group
        if size != group.size:
            raise RuntimeError(f"n_pes is {size}, but the group {name!r} has {group.size} ranks")
        if last[0]:
            self._buffers.pop(last[0]).release()
        tiles[0][0] = self._handles = self._handles + 1
        self._buffers[self._handles] = Buffer(group, dtype, shape)

    def put(self, adds: bool, tiles: Tiles, scalars: Scalars) -> None:
        handle, pe, *offsets = scalars
        buffer = self._buffer(handle)
        buffer.at(pe).put(buffer, offsets, tiles[0], adds)
        self._log("write", buffer, pe, *offsets, *tiles[0].shape)

    def get(self, tiles: Tiles, scalars: Scalars) -> None:
        buffer, pe, out = self._buffer(scalars[0]), scalars[1], tiles[0]
        offsets, valid = scalars[2 : 2 + out.ndim], tuple(scalars[2 + out.ndim :])
        out = out if valid == out.shape else out[tuple(map(slice, valid))]
        buffer.at(pe).get(buffer, offsets, out)
        self._log("read", buffer, pe, *offsets, *valid)

    def clear_data(self, tiles: Tiles, scalars: Scalars) -> None:
        buffer = self._buffer(scalars[0])
        offsets, valid = scalars[1 : 1 + len(buffer.shape)], scalars[1 + len(buffer.shape) :]
        zeros = np.broadcast_to(np.zeros(1, buffer.dtype.numpy), valid)
        self.put(False, [zeros], [scalars[0], buffer.group.pe, *offsets])

    def signal(self, value: int, adds: bool, to_all: bool, tiles: Tiles, scalars: Scalars) -> None:
        buffer, key = self._buffer(scalars[0]), _key(*scalars[2:])
        for pe in range(buffer.group.size) if to_all else scalars[1:2]:
            signals = buffer.at(pe).signal(buffer, key, value, adds)
            self._log("add" if adds else "set", buffer, pe, key, signals)

    def wait(self, wanted: range, clears: bool, tiles: Tiles, scalars: Scalars) -> None:
        buffer, key = self._buffer(scalars[0]), _key(*scalars[1:])
        value, signals, reason = _wait(buffer, key, wanted, clears)
        if reason:
            window = f", offsets={list(scalars[2:])}" * bool(buffer.shape)
            counter = f"its counter (src_pe={scalars[1]}{window}) to be {wanted.start}"
            raise _gave_up(buffer, f"{counter}, and it is {value}", reason)
        self._log("wait", buffer, buffer.group.pe, key, signals)

    def barrier(self, tiles: Tiles, scalars: Scalars) -> None:
        buffer = self._buffer(scalars[0])
        size, logged_key = buffer.group.size, 2 * buffer.barriers + 1
        before, buffer.barriers = buffer.barriers * size, buffer.barriers + 1
        for pe in range(size):
            buffer.at(pe).signal(buffer, heap.BARRIER, 1, True)
            self._log("add", buffer, pe, logged_key, 0)
        # A rank that has passed this barrier may have come to the next.
        value, _, reason = _wait(buffer, heap.BARRIER, range(before + size, 2**62), False)
        if reason:
            raise _gave_up(buffer, f"a barrier, where {value - before} of {size} have come", reason)
        self._log("wait", buffer, buffer.group.pe, logged_key, 0)

    def clear_signal(self, tiles: Tiles, scalars: Scalars) -> None:
        buffer = self._buffer(scalars[0])
        buffer.group.own.clear_counters(buffer)


def _wait(buffer: Buffer, key: int, wanted: range, clears: bool) -> tuple[int, int, str | None]:
    """The counter's value, its count of signals, and the reason if the wait was given up."""
    group, start, reason = buffer.group, time.monotonic(), None
    counter = group.own.counter(buffer, key)
    while True:
        # After a reason there is one more look, since a rank may signal and leave at once.
        group.own.watch(counter, wanted, 0 if reason else _NAP)
        value, signals = group.own.take(counter, wanted, clears)
        if value in wanted or reason:
            return value, signals, None if value in wanted else reason
        reason = group.why_hopeless(buffer.number)
        if not reason and time.monotonic() - start > (limit := _switches.peer_timeout()):
            reason = f"{limit:g} s have passed (PYPTO_PEER_TIMEOUT)"


def _key(src_pe: int, *offsets: int) -> int:
    """Equal in every process, and even."""
    return hash((src_pe & 0xFFFFFFFF, *offsets)) & ~1


def _gave_up(buffer: Buffer, awaited: str, reason: str) -> RuntimeError:
    group = buffer.group
    who = f"{group.describe(group.pe)}, on buffer {buffer.number} of group {group.name!r},"
    return RuntimeError(f"{who} waits for {awaited}, but {reason}")
