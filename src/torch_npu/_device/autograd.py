"""Backward passes on the device."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import torch

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# ctypes raises whatever exception is pending when a function of Python's own API returns.
_raise_pending = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyErr_Occurred", ctypes.pythonapi))


class _Interrupted(threading.local):
    error: BaseException | None = None


_interrupted = _Interrupted()


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        # When a hook raises, a C++ destructor calls this with the exception still pending, and
        # aborts the process unless it is out of the way. The engine raises it again.
        try:
            _raise_pending()
        except BaseException as error:
            _interrupted.error = error
        return _DEVICE_TYPE


class Engine(torch._C._ImperativeEngine):
    """Stays on the caller's thread. Torch has a thread only for npu:0, and not even that if a
    backward pass ran before the device was named."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)
        except Exception:
            if _interrupted.error is None:
                raise
        error, _interrupted.error = _interrupted.error, None
        raise error
