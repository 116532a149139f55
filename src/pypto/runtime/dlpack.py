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


def not_contiguous(what: str, remedy: str) -> FeError:
    text = f"not all tensors are contiguous: {what} is not"
    return FeError(ValueError(f"{text}\nhelp: pass a copy made with {remedy}"))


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
    # Checked first, since a negative stride ends the process in torch.
    if not _is_contiguous(Tensor.from_address(address)):
        raise not_contiguous(what, "numpy.ascontiguousarray, or its like")
    tensor = torch.utils.dlpack.from_dlpack(capsule)
    tensor = tensor.view(dtype) if dtype else tensor
    if flags & (_READ_ONLY | _COPIED):
        vars(tensor)["_pypto_read_only"] = True
    return tensor


def _is_contiguous(seen: Tensor) -> bool:
    """Also mends the strides that do not matter, which may be negative."""
    sizes, count = seen.shape[: seen.rank], 1
    for axis in reversed(range(seen.rank if seen.strides else 0)):
        if seen.strides[axis] != count:
            if sizes[axis] > 1 and 0 not in sizes:
                return False
            if seen.strides[axis] < 0:
                seen.strides[axis] = count
        count *= sizes[axis]
    return True
