"""The devices, and the words that Python shares with the device's native code."""

from __future__ import annotations

import ctypes
import functools

import torch

DEVICE_COUNT = 16
HOST = torch.device("cpu")

_libc = ctypes.PyDLL(None)


class Usage(ctypes.Structure):
    """Bytes of live tensors, their peak, and two running totals."""

    _fields_ = [(name, ctypes.c_int64) for name in ("now", "peak", "allocated", "freed")]


class Shared(ctypes.Structure):
    _fields_ = (
        ("is_wanted", ctypes.c_int64),  # whether the program has shown that it is for the device
        ("key", ctypes.c_int64),  # of the index that each thread has selected
        ("usage", Usage * DEVICE_COUNT),
    )


USAGE_BYTES = ctypes.sizeof(Usage)
shared = Shared()
_libc.pthread_key_create(ctypes.byref(shared, Shared.key.offset), None)
_key = ctypes.c_ulong(shared.key)


def selected_index() -> int:
    return int(_libc.pthread_getspecific(_key))


def select_index(index: int) -> None:
    _libc.pthread_setspecific(_key, ctypes.c_void_p(index))


def is_npu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu"


@functools.cache
def device(index: int) -> torch.device:
    if not 0 <= index < DEVICE_COUNT:
        raise RuntimeError(f"there is no device npu:{index}; the last is npu:{DEVICE_COUNT - 1}")
    return torch.device("npu", index)
