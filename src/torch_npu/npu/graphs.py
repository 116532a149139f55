"""Graphs: operators and kernel launches that are captured once and replayed on the same memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_npu._device import registration, state
from torch_npu._device.capture import Recording
from torch_npu.npu import streams

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "make_graphed_callables",
]

_pools = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    """A token without effect: each graph keeps its own memory."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return state.capture.recording is not None


def _record_launch(run: Callable[[], None], written: Sequence[torch.Tensor]) -> None:
    """The launches of other threads are no part of the graph."""
    if recording := state.capture.recording:
        recording.launch(run, written)
    else:
        run()


class NPUGraph:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        from pypto.runtime import hooks

        if hooks.observer is _record_launch:
            raise RuntimeError("another graph is being captured")
        registration.initialize()
        state.capture.recording = self._recording = Recording()
        hooks.set_observer(_record_launch)
        self._recording.__enter__()  # type: ignore[no-untyped-call]

    def capture_end(self) -> None:
        from pypto.runtime import hooks

        if self._recording is None or state.capture.recording is not self._recording:
            raise RuntimeError("this graph is not being captured")
        self._recording.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        hooks.set_observer(None)
        state.capture.recording = None
        self._recording.undo()

    def replay(self) -> None:
        if self._recording is None:
            raise RuntimeError("this graph has not been captured")
        if is_current_stream_capturing():
            raise RuntimeError("a graph cannot be replayed during a capture")
        self._recording.replay()

    def reset(self) -> None:
        if self._recording is not None and state.capture.recording is self._recording:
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


def make_graphed_callables(
    callables: object, sample_args: object, *args: object, **options: object
) -> object:
    """Gives the callables as they are, since a replay would be no faster."""
    return callables
