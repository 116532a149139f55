"""The data types, and their counterparts in the IR and in torch."""

import torch

from pypto.error import FeError
from pypto.ir.types import Type
from pypto.language.calls import public
from pypto.language.enums import Enum

__all__ = [
    "DT_BF16", "DT_BOOL", "DT_BOTTOM", "DT_DOUBLE", "DT_FP4_E1M2", "DT_FP4_E1M2X2", "DT_FP4_E2M1",
    "DT_FP4_E2M1X2", "DT_FP8", "DT_FP8E4M3", "DT_FP8E5M2", "DT_FP8E8M0", "DT_FP16", "DT_FP32",
    "DT_FP64", "DT_HF4", "DT_HF8", "DT_INT4", "DT_INT8", "DT_INT16", "DT_INT32", "DT_INT64",
    "DT_UINT8", "DT_UINT16", "DT_UINT32", "DT_UINT64", "DataType", "bytes_of",
]  # fmt: skip


class DataType(Enum):
    """The type of a tensor's elements. An element of an `X2` type is a pair of 4-bit values."""

    DT_INT4 = 0
    DT_INT8 = 1
    DT_INT16 = 2
    DT_INT32 = 3
    DT_INT64 = 4
    DT_FP8 = 5
    DT_FP16 = 6
    DT_FP32 = 7
    DT_BF16 = 8
    DT_HF4 = 9
    DT_HF8 = 10
    DT_UINT8 = 11
    DT_UINT16 = 12
    DT_UINT32 = 13
    DT_UINT64 = 14
    DT_BOOL = 15
    DT_DOUBLE = 16
    DT_FP8E4M3 = 17
    DT_FP8E5M2 = 18
    DT_FP8E8M0 = 19
    DT_FP4_E2M1X2 = 20
    DT_FP4_E1M2X2 = 21
    DT_FP4_E2M1 = 22
    DT_FP4_E1M2 = 23
    DT_BOTTOM = 24
    DT_FP64 = DT_DOUBLE


DT_INT4 = DataType.DT_INT4
DT_INT8 = DataType.DT_INT8
DT_INT16 = DataType.DT_INT16
DT_INT32 = DataType.DT_INT32
DT_INT64 = DataType.DT_INT64
DT_FP8 = DataType.DT_FP8
DT_FP16 = DataType.DT_FP16
DT_FP32 = DataType.DT_FP32
DT_BF16 = DataType.DT_BF16
DT_HF4 = DataType.DT_HF4
DT_HF8 = DataType.DT_HF8
DT_UINT8 = DataType.DT_UINT8
DT_UINT16 = DataType.DT_UINT16
DT_UINT32 = DataType.DT_UINT32
DT_UINT64 = DataType.DT_UINT64
DT_BOOL = DataType.DT_BOOL
DT_DOUBLE = DT_FP64 = DataType.DT_DOUBLE
DT_FP8E4M3 = DataType.DT_FP8E4M3
DT_FP8E5M2 = DataType.DT_FP8E5M2
DT_FP8E8M0 = DataType.DT_FP8E8M0
DT_FP4_E2M1X2 = DataType.DT_FP4_E2M1X2
DT_FP4_E1M2X2 = DataType.DT_FP4_E1M2X2
DT_FP4_E2M1 = DataType.DT_FP4_E2M1
DT_FP4_E1M2 = DataType.DT_FP4_E1M2
DT_BOTTOM = DataType.DT_BOTTOM

_NATIVE = {
    DT_BOOL: Type.BOOL,
    DT_INT8: Type.I8,
    DT_INT16: Type.I16,
    DT_INT32: Type.I32,
    DT_INT64: Type.I64,
    DT_UINT8: Type.U8,
    DT_UINT16: Type.U16,
    DT_UINT32: Type.U32,
    DT_UINT64: Type.U64,
    DT_FP16: Type.F16,
    DT_BF16: Type.BF16,
    DT_FP32: Type.F32,
    DT_DOUBLE: Type.F64,
}
_STORAGE = {dtype: _NATIVE.get(dtype, Type.U8) for dtype in DataType if dtype is not DT_BOTTOM}
_NIBBLES = {DT_INT4, DT_HF4, DT_FP4_E2M1, DT_FP4_E1M2}

# The types whose data torch holds as uint8.
CARRIED_IN_UINT8 = frozenset([DT_HF8, DT_FP4_E2M1X2, DT_FP4_E1M2X2, DT_FP4_E2M1, DT_FP4_E1M2])

_FROM_TORCH = {
    torch.bool: DT_BOOL,
    torch.int8: DT_INT8,
    torch.int16: DT_INT16,
    torch.int32: DT_INT32,
    torch.int64: DT_INT64,
    torch.uint8: DT_UINT8,
    torch.uint16: DT_UINT16,
    torch.uint32: DT_UINT32,
    torch.uint64: DT_UINT64,
    torch.float16: DT_FP16,
    torch.bfloat16: DT_BF16,
    torch.float32: DT_FP32,
    torch.float64: DT_DOUBLE,
    torch.float8_e4m3fn: DT_FP8E4M3,
    torch.float8_e5m2: DT_FP8E5M2,
    torch.float8_e8m0fnu: DT_FP8E8M0,
    torch.float4_e2m1fn_x2: DT_FP4_E2M1X2,
}
_TO_TORCH = dict.fromkeys(CARRIED_IN_UINT8, torch.uint8) | {
    ours: theirs for theirs, ours in _FROM_TORCH.items()
}


def storage(dtype: DataType) -> Type:
    """The IR type of one element. Types that the IR lacks are U8 codes."""
    if not isinstance(dtype, DataType) or dtype is DT_BOTTOM:
        raise FeError(TypeError(f"expected a data type such as pypto.DT_FP32, got {dtype!r}"))
    return _STORAGE[dtype]


def is_float(dtype: DataType) -> bool:
    """Whether it is a floating-point type, of any width."""
    return storage(dtype).is_float if dtype in _NATIVE else dtype not in (DT_INT4, DT_BOTTOM)


def is_coded(dtype: DataType) -> bool:
    """Whether the IR lacks the type, so that its tiles hold codes and not numbers."""
    return dtype not in _NATIVE


@public
def bytes_of(dtype: DataType) -> int:
    """The size of an element in bytes, rounded up to a whole byte."""
    return storage(dtype).size


def bits(dtype: DataType) -> int:
    """The size of an element in the caller's memory."""
    return bytes_of(dtype) * (4 if dtype in _NIBBLES else 8)


def from_torch_dtype(dtype: torch.dtype) -> DataType:
    """The data type of a torch tensor's elements."""
    if dtype not in _FROM_TORCH:
        raise FeError(ValueError(f"{dtype!r} has no PyPTO data type"))
    return _FROM_TORCH[dtype]


def of_torch(dtype: torch.dtype) -> DataType | None:
    return _FROM_TORCH.get(dtype)


def to_torch_dtype(dtype: DataType) -> torch.dtype:
    """The torch dtype that holds data of this type."""
    if dtype not in _TO_TORCH:
        raise FeError(ValueError(f"{dtype!r} has no torch dtype"))
    return _TO_TORCH[dtype]
