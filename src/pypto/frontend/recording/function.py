"""The recording form: `with pypto.function(...)`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from pypto.error import FeError, boundary
from pypto.frontend.recording.blocks import BlockRun
from pypto.frontend.recording.paths import user_frame
from pypto.frontend.traced import Traced
from pypto.ir import printer
from pypto.language import control, trace
from pypto.language.calls import public
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor

__all__ = ["Function", "function", "get_current_function", "get_last_function"]


class Controller:
    """The state of the recording form."""

    in_function = False
    current: Function | None = None
    last: Function | None = None  # of any thread


class _Thread(threading.local):
    last: Function | None = None


_thread = _Thread()


class Function:
    """A kernel that is recorded by running the block of a `with` statement."""

    _traced: Traced | None = None
    _block: BlockRun | None = None

    def __init__(self, name: str, tensors: list[Tensor]) -> None:
        self.raw_name, self._tensors = name, tensors

    def dump(self) -> str:
        """The kernel's IR, as text."""
        return f"{self.raw_name}: {printer.text(self._traced.function) if self._traced else '...'}"

    @boundary(FeError)
    def __enter__(self) -> Self:
        self._block = BlockRun(user_frame(), self._tensors)
        Controller.in_function, Controller.current = True, self
        return self

    @boundary(FeError)
    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if isinstance(error, Exception):
                raise error
            if error is None and self._block:
                self._traced = self._block.finish(self.raw_name)
                Controller.last = _thread.last = self
        finally:
            self._end()

    def _end(self) -> None:
        if self._block:
            Controller.in_function, Controller.current = False, None
            self._block.close()
            self._block = None

    def __iter__(self) -> Iterator[SymbolicScalar]:
        return iter(control.loop(1))


@public
def function(name: str, *args: object) -> Function:
    """Records the block of a `with` statement as a kernel, whose parameters are the tensors given.

    `pypto.runtime._device_run_once_data_from_host` runs the latest recording.
    """
    if not isinstance(name, str):
        raise FeError(TypeError(f"pypto.function takes a name first, but got {name!r}"))
    return Function(name, [arg for arg in args if isinstance(arg, Tensor)])


def get_last_function() -> Function | None:
    """The function that was recorded last, by this thread if it has recorded any."""
    return _thread.last or Controller.last


def get_current_function() -> Function | None:
    """The function that is being recorded."""
    return Controller.current if trace.active() else None


def reset() -> None:
    """Forgets the last function, and abandons one that is being recorded."""
    if current := get_current_function():
        current._end()
    Controller.last = _thread.last = None


def dump() -> str:
    """The IR of the last function, as text."""
    return last.dump() if (last := get_last_function()) else ""
