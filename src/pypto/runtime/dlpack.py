"""DLPack: how native code reads torch tensors, and how other arrays become tensors with no copy."""

import ctypes
from typing import Any

import numpy as np
import torch

from pypto.error import FeError


class Tensor(ctypes.Structure):
    """A `DLTensor`. The device's type and index are taken as one word, and so is the dtype."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int64),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_FLAGS, _VERSIONED_TENSOR = 24, 32  # in a `DLManagedTensorVersioned`
_READ_ONLY, _COPIED = 1, 2
_FROM_PY_OBJECT = 40  # in a `DLPackExchangeAPI`


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


_exchange = torch.Tensor.__dlpack_c_exchange_api__
READ_TENSOR = _word(_pointer(_exchange, _name(_exchange)) + _FROM_PY_OBJECT)
_read = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(Tensor))(READ_TENSOR)


def read(tensor: torch.Tensor) -> Tensor:
    _read(tensor, seen := Tensor())
    return seen


def is_foreign(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not isinstance(value, torch.Tensor)


def is_read_only(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_pypto_read_only")


def flipped(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes along which an adopted array runs backwards, as no torch tensor can."""
    return getattr(tensor, "_pypto_flipped", ())


def adopt(array: Any, what: str = "") -> torch.Tensor:
    """A tensor on the memory of a NumPy array, or of any other producer."""
    dtype = None
    if isinstance(array, np.ndarray) and array.dtype.type.__module__ == "ml_dtypes":
        # NumPy cannot export these, and torch has those that it shares under the same names.
        dtype = getattr(torch, array.dtype.name, None)
        array = array.view(f"u{array.itemsize}") if dtype and dtype.is_floating_point else array
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before versions
            capsule = array.__dlpack__()
    except (BufferError, RuntimeError, TypeError) as error:
        raise FeError(TypeError(f"{what} cannot share its memory: {error}")) from None
    address, flags = _pointer(capsule, name := _name(capsule)), 0
    if name == b"dltensor_versioned":
        address, flags = address + _VERSIONED_TENSOR, _word(address + _FLAGS)
    tensor, axes = _forwards(capsule, Tensor.from_address(address))
    tensor = tensor.view(dtype) if dtype else tensor
    if axes:
        vars(tensor)["_pypto_flipped"] = axes
    if flags & (_READ_ONLY | _COPIED):
        vars(tensor)["_pypto_read_only"] = True
    return tensor


def _forwards(capsule: object, seen: Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The tensor with no negative stride, which would end the process, and the axes so turned."""
    strides = seen.strides[: seen.rank] if seen.strides else []
    if min(strides, default=0) >= 0:
        return torch.utils.dlpack.from_dlpack(capsule), ()
    sizes, item = seen.shape[: seen.rank], (seen.dtype >> 8 & 0xFF) * (seen.dtype >> 16) // 8
    axes = tuple(k for k, n in enumerate(sizes) if strides[k] < 0 and n > 1 and 0 not in sizes)
    # The description may be the producer's own, so it gets its old contents back.
    saved, positive = bytes(seen), (ctypes.c_int64 * seen.rank)(*map(abs, strides))
    seen.data += sum((sizes[k] - 1) * strides[k] for k in axes) * item
    seen.strides = positive
    tensor = torch.utils.dlpack.from_dlpack(capsule)
    ctypes.memmove(ctypes.addressof(seen), saved, len(saved))
    return tensor, axes
