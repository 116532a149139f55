"""The arithmetic that the rules share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pypto.compat.releases import Release, Releases
from pypto.language import dtypes
from pypto.language.dtypes import DataType
from pypto.language.tensor import Tensor
from pypto.language.views import NIBBLES
from pypto.tools.checker.verdicts import Problem

BLOCK = 32  # bytes, the unit in which Ascend moves data
MAX_ELEMENTS = 2**31 - 1
FROM_9_1_0 = Releases(first=Release.V9_1_0)

Problems = Iterator[Problem]


def item_size(dtype: DataType) -> float:
    return 0.5 if dtype in NIBBLES else dtypes.bytes_of(dtype)


def round_up(size: float, unit: int) -> int:
    return int(-(-size // unit) * unit)


def amount(size: float) -> str:
    return f"{size / 1024:.6g} KiB" if size >= 1024 else f"{size:g} B"


def times(factors: Iterable[float]) -> str:
    return " x ".join(f"{factor:g}" if factor % 1 else str(int(factor)) for factor in factors)


def short(dtype: DataType) -> str:
    return dtype.name.removeprefix("DT_")


def is_static(tensor: Tensor) -> bool:
    return tensor._handle.type.is_static


def known_valid(tensor: Tensor) -> list[int | None]:
    """The valid extents that are constants."""
    return [extent.value for extent in tensor._handle.valid()]
