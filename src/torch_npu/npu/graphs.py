"""Graphs: operators and kernel launches that are captured once and replayed on the same memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from torch_npu._device import registration, state
from torch_npu._device.capture import Recording
from torch_npu.npu import streams

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]

_pools = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    """A token without effect: each graph keeps its own memory."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return state.recording is not None


class NPUGraph:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        from pypto.runtime import hooks

        if state.recording is not None:
            raise RuntimeError("another graph is being captured")
        registration.initialize()
        state.recording = self._recording = Recording()
        hooks.set_observer(self._recording.record)

    def capture_end(self) -> None:
        from pypto.runtime import hooks

        if self._recording is None or state.recording is not self._recording:
            raise RuntimeError("this graph is not being captured")
        hooks.set_observer(None)
        state.recording = None
        self._recording.undo()

    def replay(self) -> None:
        if self._recording is None:
            raise RuntimeError("this graph has not been captured")
        self._recording.replay()

    def reset(self) -> None:
        if self._recording is not None and state.recording is self._recording:
            self.capture_end()
        self._recording = None

    def pool(self) -> tuple[int, int]:
        return self._pool


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: object = None,
    stream: streams.Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Captures the block. If it raises, its writes are undone and the graph stays empty."""
    with streams.stream(stream):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            npu_graph.reset()
            raise
        npu_graph.capture_end()
