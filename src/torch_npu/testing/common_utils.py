"""Inputs and skip conditions for tests."""

from __future__ import annotations

import contextlib
import os
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import torch_npu
from torch_npu import _missing


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    torch_npu.npu.set_device(device := get_npu_device())
    return device


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: torch.types.Device = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A random tensor and its copy on the npu. `item` is a NumPy dtype, a format and a shape."""
    dtype, format, shape = item[:3]
    on_cpu = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape), dtype))
    on_npu = on_cpu.to(get_npu_device() if device is None else device)
    return on_cpu, on_npu if format == -1 else torch_npu.npu_format_cast(on_npu, format)


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    """Skips a test unless the device's family is listed."""
    name = torch_npu.npu.get_device_name(0)
    length = 12 if name.startswith("Ascend910_") else 9 if name.startswith("Ascend950") else 10
    return unittest.skipUnless(name[:length] in supported_devices, f"needs {supported_devices}")


def SkipIfNotGteCANNVersion(version: str, module: str = "CANN") -> Callable[[Any], Any]:
    """Skips nothing: there is no toolkit to be too old."""
    return lambda test: test


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    saved = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(saved)


__getattr__ = _missing.attributes_of("torch_npu.testing.common_utils")
