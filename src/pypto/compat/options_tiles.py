"""The forms of tile shapes. They tune Ascend's schedule, so their values are never enforced."""

import dataclasses
import operator
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from pypto.error import FeError, suggestion
from pypto.language.calls import public

T = TypeVar("T")


@dataclass_transform()
def _record(cls: type[T]) -> type[T]:
    made: Any = dataclasses.dataclass(cls)
    made.__init__ = public(made.__init__)
    return cls


@dataclasses.dataclass
class _TileInfo:
    def __setattr__(self, name: str, value: object) -> None:
        if name not in (known := self.__dataclass_fields__):
            text = f"{type(self).__name__} has no field {name!r}"
            raise AttributeError(text + suggestion(name, known))
        super().__setattr__(name, sizes(name, [value])[0])


@_record
class TileL1Info(_TileInfo):
    """The tile of a convolution in Ascend's L1 buffer."""

    tileHin: int = 0
    tileHout: int = 0
    tileWin: int = 0
    tileWout: int = 0
    tileCinFmap: int = 0
    tileCinWeight: int = 0
    tileN: int = 0
    tileBatch: int = 0


@_record
class TileL0Info(_TileInfo):
    """The tile of a convolution in Ascend's L0 buffers."""

    tileH: int = 0
    tileW: int = 0
    tileK: int = 0
    tileN: int = 0


@_record
class ConvBpTileL1Info(_TileInfo):
    """The tile of a convolution's gradient in Ascend's L1 buffer."""

    tileML1: int = 0
    tileKL1: int = 0
    tileNL1: int = 0


@_record
class ConvBpTileL0Info(_TileInfo):
    """The tile of a convolution's gradient in Ascend's L0 buffers."""

    tileML0: int = 0
    tileKL0: int = 0
    tileNL0: int = 0


class NamedCubeTile(NamedTuple):
    m: list[int]
    k: list[int]
    n: list[int]
    enableSplitK: bool


GradientTile = tuple[ConvBpTileL1Info, ConvBpTileL0Info]
CubeTile = tuple[list[int], list[int], list[int], bool]
ConvTile = tuple[TileL1Info, TileL0Info, bool]


def sizes(what: str, values: Any, *lengths: int) -> list[int]:
    """`values` as ints. If `lengths` are given, there must be as many as one of them says."""
    try:
        result = [operator.index(value) for value in values]
    except (TypeError, ValueError):
        text = f"{what} takes ints or concrete scalars, got {values!r}"
        raise FeError(TypeError(text)) from None
    if lengths and len(result) not in lengths:
        allowed = " or ".join(map(str, lengths))
        raise FeError(ValueError(f"{what} must have {allowed} entries, got {result}"))
    return result


def vec(key: str, shape: object) -> list[int]:
    return sizes("a vector tile", shape)


def matrix(key: str, size: object) -> list[int]:
    return sizes("the matrix size", size)


def cube(key: str, shapes: object) -> CubeTile:
    """Of five items, the fourth is a hint for loads."""
    if not isinstance(shapes, list | tuple) or len(shapes) not in (3, 4, 5):
        raise FeError(ValueError(f"a cube tile is (m, k, n[, enable_split_k]), got {shapes!r}"))
    m = sizes("the cube tile's m", shapes[0], 2)
    k = sizes("the cube tile's k", shapes[1], 2, 3)
    n = sizes("the cube tile's n", shapes[2], 2)
    return m, [*k[:2], k[-1]], n, len(shapes) > 3 and bool(shapes[-1])


def conv(key: str, shapes: object) -> ConvTile:
    match shapes:
        case (TileL1Info() as l1) | [TileL1Info() as l1] | [TileL1Info() as l1, None]:
            return dataclasses.replace(l1), TileL0Info(), False
        case [TileL1Info() as l1, TileL0Info() as l0, *given]:
            return dataclasses.replace(l1), dataclasses.replace(l0), all(given)
    raise FeError(TypeError(f"a conv tile is (TileL1Info[, TileL0Info]), got {shapes!r}"))


def gradient(key: str, shapes: object) -> GradientTile:
    match shapes:
        case [ConvBpTileL1Info() as l1, ConvBpTileL0Info() as l0]:
            return dataclasses.replace(l1), dataclasses.replace(l0)
    raise FeError(TypeError(f"{key} takes (ConvBpTileL1Info, ConvBpTileL0Info), got {shapes!r}"))
