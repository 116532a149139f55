"""Element types of the IR. The language's 8- and 4-bit floats travel as U8 codes."""

import enum
import importlib
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from pypto._locks import cached_property

Array = npt.NDArray[Any]
LINE = 64  # bytes in a cache line


class Type(enum.Enum):
    BOOL = ("b", 1, np.bool_)
    I8 = ("i", 1, np.int8)
    I16 = ("i", 2, np.int16)
    I32 = ("i", 4, np.int32)
    I64 = ("i", 8, np.int64)
    U8 = ("u", 1, np.uint8)
    U16 = ("u", 2, np.uint16)
    U32 = ("u", 4, np.uint32)
    U64 = ("u", 8, np.uint64)
    F16 = ("f", 2, np.float16)
    BF16 = ("f", 2, None)
    F32 = ("f", 4, np.float32)
    F64 = ("f", 8, np.float64)

    def __init__(self, kind: str, size: int, numpy: type | None) -> None:
        self.kind = kind
        self.size = size
        self._numpy = numpy
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        # 16-bit floats are only stored, selected, converted and multiplied as matrices.
        self.is_half = kind == "f" and size == 2

    __hash__ = object.__hash__  # Enum's own is written in Python, and types key many tables

    def __str__(self) -> str:
        return self.name.lower()

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """Compiling never asks this of BF16, since importing `ml_dtypes` takes most of a second."""
        return np.dtype(self._numpy or importlib.import_module("ml_dtypes").bfloat16)

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.is_float:
            highest = _bfloat(0x7F7F) if self is Type.BF16 else float(np.finfo(self.numpy).max)
            return -highest, highest
        if self is Type.BOOL:
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    def fit(self, value: float) -> float:
        """The constant of this type for `value`: floats round, integers truncate and wrap."""
        if self is Type.BOOL:
            return bool(value)
        if self is Type.BF16:
            return _bfloat(self.half_bits(value))
        if self.is_float:
            with np.errstate(over="ignore"):
                wide = np.array(float(value), np.float32 if self.is_half else self.numpy)
                return float(wide.astype(self.numpy))
        low, high = self.limits
        if isinstance(value, float) and not math.isfinite(value):
            return 0 if math.isnan(value) else high if value > 0 else low
        return (int(value) - low) % (1 << 8 * self.size) + low

    def half_bits(self, value: float) -> int:
        """The encoding of `value`, rounded to FP32 and then to this 16-bit float."""
        with np.errstate(over="ignore"):
            wide = np.array(float(value), np.float32)
            if self is Type.F16:
                return int(wide.astype(np.float16).view(np.uint16))
        bits = int(wide.view(np.uint32))
        if math.isnan(value):
            return bits >> 16 & 0x8000 | 0x7FC0
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _bfloat(bits: int) -> float:
    return float(np.uint32(bits << 16).view(np.float32))


def power_of_two(n: int) -> int:
    """The least that is not below `n`. Vectors and blocks have such lengths."""
    return 1 << max(n - 1, 0).bit_length()
