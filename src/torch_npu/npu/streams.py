"""Streams and events. Work is done in the order of its calls, which satisfies every wait."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from typing import Any

import torch
from torch.types import Device

from torch_npu._device import registration, state
from torch_npu.npu.devices import limited

__all__ = [
    "Event",
    "Stream",
    "current_stream",
    "default_stream",
    "get_stream_limit",
    "set_stream",
    "set_stream_limit",
    "stream",
]

_handles = itertools.count(1)


class Stream(torch.Stream):
    npu_stream: int
    _limits: dict[str, int]
    _outer: list[Stream]

    def __new__(cls, device: Device = None, priority: int = 0, **kwargs: Any) -> Stream:
        registration.initialize()
        handle, kind = next(_handles), torch._C._autograd.DeviceType.PrivateUse1.value
        new: Any = super().__new__
        self: Stream = new(
            cls, stream_id=handle, device_index=state.index_of(device), device_type=kind
        )
        self.npu_stream, self._limits, self._outer = handle, {}, []
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        self._outer.append(current_stream(self.device))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer.pop())


class Event:
    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to the other."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("both events must be recorded before the time between is asked")
        return (end_event._time - self._time) * 1e3


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


_current = _Current()
_defaults: dict[int, Stream] = {}


def default_stream(device: Device = None) -> Stream:
    if (index := state.index_of(device)) not in _defaults:
        _defaults[index] = Stream(index)
    return _defaults[index]


def current_stream(device: Device = None) -> Stream:
    return _current.streams.get(state.index_of(device)) or default_stream(device)


def set_stream(stream: Stream) -> None:
    _current.streams[stream.device_index] = stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else stream


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    limited(stream._limits, cube_num, vector_num)


def get_stream_limit(stream: Stream) -> dict[str, int]:
    return limited(stream._limits)
