"""Backward passes on the device."""

from __future__ import annotations

from typing import Any

import torch

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


class Guard(torch._C._acc.DeviceGuard):
    """Serves until the device's first use, when a native one takes over."""

    def type_(self) -> Any:
        return _DEVICE_TYPE


class Engine(torch._C._ImperativeEngine):
    """Stays on the caller's thread, where Ctrl-C arrives. Besides, torch has no threads for the
    device if a backward pass ran before its first use."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)
