"""Element types of the IR. The language's 8- and 4-bit floats travel as U8 codes."""

import enum
import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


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
    BF16 = ("f", 2, ml_dtypes.bfloat16)
    F32 = ("f", 4, np.float32)
    F64 = ("f", 8, np.float64)

    def __init__(self, kind: str, size: int, numpy: type) -> None:
        self.kind = kind
        self.size = size
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        # 16-bit floats are only stored, selected, converted and multiplied as matrices.
        self.is_half = kind == "f" and size == 2

    __hash__ = object.__hash__  # Enum's own is written in Python, and types key many tables

    def __str__(self) -> str:
        return self.name.lower()

    @functools.cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.is_float:
            highest = float(ml_dtypes.finfo(self.numpy).max)  # type: ignore[no-untyped-call]
            return -highest, highest
        if self is Type.BOOL:
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    def fit(self, value: float) -> float:
        """The constant of this type for `value`: floats round, integers truncate and wrap."""
        if self is Type.BOOL:
            return bool(value)
        if self.is_float:
            with np.errstate(over="ignore"):
                wide = np.array(float(value), np.float32 if self.is_half else self.numpy)
                return float(wide.astype(self.numpy))
        low, high = self.limits
        if isinstance(value, float) and not math.isfinite(value):
            return 0 if math.isnan(value) else high if value > 0 else low
        return (int(value) - low) % (1 << 8 * self.size) + low
