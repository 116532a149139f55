"""Compares values without keeping any object of the user's alive."""

from __future__ import annotations

import ctypes
import enum
import hashlib
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from pypto.frontend.jit import library
from pypto.language.symbolic import SymbolicScalar


class Missing(enum.Enum):
    MISSING = enum.auto()


MISSING: Any = Missing.MISSING  # stands for a variable, an attribute or an item that is not there

# Values of these types are immutable, and equal ones cannot be told apart. The enums of libraries
# join the set when they are first met.
EXACT: set[type] = {int, bool, str, bytes, type(None), type(...), type(NotImplemented), Missing}
EXACT |= {torch.dtype, torch.device, torch.layout, torch.memory_format, re.Pattern}
_BY_TEXT = {float, complex, range}
_TUPLES = tuple, torch.Size
_NUMPY = np.number, np.bool_, np.str_, np.dtype


def is_plain(value: Any) -> bool:
    """Whether the value is immutable, and refers to nothing that belongs to the user."""
    kind = type(value)
    if kind in EXACT or kind in _BY_TEXT or issubclass(kind, SymbolicScalar):
        return True
    if kind in _TUPLES:
        return all(map(is_plain, value))
    if issubclass(kind, enum.Enum) and library.package(kind):
        EXACT.add(kind)
        return True
    return issubclass(kind, _NUMPY) and library.is_native(kind)


def token(value: Any) -> Hashable:
    """A key that is equal for interchangeable plain values. It tells 1 from True, 0.0 from -0.0."""
    kind: Any = type(value)
    if kind in _TUPLES:
        return kind, *map(token, value)
    if kind in _BY_TEXT:
        return kind, repr(value)
    if isinstance(value, SymbolicScalar):
        return kind, value._expr, str(value)
    return kind, value.tobytes() if issubclass(kind, np.generic) else value


def digest(array: Any) -> Hashable:
    """A hash of the layout and the elements of a NumPy array or a torch tensor.

    It is None if they cannot be read.
    """
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            return None
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return array.dtype, array.shape, array.strides, hashlib.sha256(data.data).digest()
    is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = array.is_nested or array.is_quantized or torch.nn.parameter.is_lazy(array)
    if is_wrapper or is_special or array.layout is not torch.strided:
        return None
    layout = array.dtype, array.device, array.shape, array.stride(), array.requires_grad
    if array.is_meta or not array.numel():
        return layout
    # The npu's memory is the host's. To read it directly keeps guards out of captured graphs.
    host = array if array.device.type in ("cpu", "npu") else array.detach().cpu()
    last = sum((size - 1) * stride for size, stride in zip(host.shape, host.stride()))
    if (size := (last + 1) * host.element_size()) > host.untyped_storage().nbytes():
        return None
    memory = (ctypes.c_char * size).from_address(host.data_ptr())
    return layout, host.is_conj(), host.is_neg(), hashlib.sha256(memory).digest()
