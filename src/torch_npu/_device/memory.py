"""One memory, seen as a CPU tensor or as an npu tensor.

An npu storage points into a CPU storage, which it keeps in its attribute `_host`.
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import torch

Storage = Any  # a torch.UntypedStorage with attributes of ours

DEVICE_COUNT = 16
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
HOST = torch.device("cpu")

_C: Any = torch._C
_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_DLPACK_DEVICE_OFFSET, _DLPACK_EXTENSION_DEVICE = 8, 12
_StorageWords = ctypes.c_uint64 * 10


@dataclass(slots=True)
class Usage:
    now: int = 0
    peak: int = 0


is_wanted = False  # whether the program has shown that it is written for the device
usage = [Usage() for _ in range(DEVICE_COUNT)]


class _Charge:
    """Counts a storage's bytes for as long as the storage holds it."""

    __slots__ = ("_size", "_usage")

    def __init__(self, usage: Usage, size: int) -> None:
        self._usage, self._size = usage, size
        usage.now += size
        usage.peak = max(usage.peak, usage.now)

    def __del__(self) -> None:
        self._usage.now -= self._size


def is_npu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu"


@functools.cache
def device(index: int) -> torch.device:
    if not 0 <= index < DEVICE_COUNT:
        raise RuntimeError(f"there is no device npu:{index}; the last is npu:{DEVICE_COUNT - 1}")
    return torch.device("npu", index)


def device_storage(host: torch.UntypedStorage, index: int) -> Storage:
    global is_wanted
    is_wanted = True
    storage = _C._construct_storage_from_data_pointer(host.data_ptr(), device(index), host.nbytes())
    storage._host, storage._charge = host, _Charge(usage[index], host.nbytes())
    return storage


def host_storage(storage: Storage) -> torch.UntypedStorage:
    if not hasattr(storage, "_host"):  # a slice of another storage, or an import through DLPack
        borrowed = _C._construct_storage_from_data_pointer(
            storage.data_ptr(), HOST, storage.nbytes()
        )
        borrowed._owner = storage
        return borrowed  # type: ignore[no-any-return]
    return storage._host  # type: ignore[no-any-return]


def follow(storage: Storage) -> None:
    """Points `storage`, and so every tensor on it, at where its host storage is now."""
    host = storage._host
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        _point(storage, host.data_ptr(), host.nbytes())
        del storage._charge
        storage._charge = _Charge(usage[storage.device.index], host.nbytes())


def _point(storage: Storage, address: int, size: int) -> None:
    if hasattr(storage, "_swap_data_ptr_"):
        # Sizes can be swapped only with an empty storage.
        for at, length in (0, 0), (address, size):
            other = _C._construct_storage_from_data_pointer(at, storage.device, length)
            storage._swap_data_ptr_(other)
    else:  # torch 2.11 has no call for it; the storage owns nothing, so two words are all it takes
        words = _StorageWords.from_address(storage._cdata)
        for position, value in zip(_address_and_size(), (address, size), strict=True):
            words[position] = value


@functools.cache
def _address_and_size() -> list[int]:
    """Which words of a C++ storage hold these."""
    marks = 0x5A5A5A50, 0x3C3C3C30
    probe = _C._construct_storage_from_data_pointer(marks[0], HOST, marks[1])
    return [list(_StorageWords.from_address(probe._cdata)).index(mark) for mark in marks]


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on the memory of an npu tensor."""
    alias = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return _like(alias, host_storage(tensor.untyped_storage()), tensor)


def to_device(tensor: torch.Tensor, index: int, storage: Storage = None) -> torch.Tensor:
    """An npu tensor on the memory of a CPU tensor, whose `storage` on the device may exist."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise NotImplementedError("the npu device has no sparse, quantized or nested tensors")
    if storage is None:
        storage = device_storage(tensor.untyped_storage(), index)
    return _like(_blank(tensor.dtype, storage.device.index), storage, tensor)


def reshape_like(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """Gives an npu tensor the memory and the geometry that its CPU alias has come to have."""
    storage: Storage = tensor.untyped_storage()
    host = alias.untyped_storage()
    if host is not getattr(storage, "_host", None) and host.data_ptr() != storage.data_ptr():
        storage = device_storage(host, tensor.device.index)
    set_like(tensor, storage, alias)


def set_like(tensor: torch.Tensor, storage: Storage, alias: torch.Tensor) -> None:
    if hasattr(storage, "_host"):
        follow(storage)
    _like(tensor, storage, alias)


def _like(tensor: torch.Tensor, storage: Storage, model: torch.Tensor) -> torch.Tensor:
    _set(CPU_KEYS, tensor, storage, model.storage_offset(), model.shape, model.stride())
    if model.is_conj():
        _C._set_conj(tensor, True)
    if model.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def _blank(dtype: torch.dtype, index: int) -> torch.Tensor:
    if index == 0:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    # Torch makes tensors only for index 0, but takes any index from a DLPack capsule.
    capsule = _C._to_dlpack(torch.empty(0, dtype=dtype, device=HOST))
    address = _capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET
    (ctypes.c_int32 * 2).from_address(address)[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return _C._from_dlpack(capsule)  # type: ignore[no-any-return]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
