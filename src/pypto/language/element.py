"""Typed constants."""

import numbers

from pypto.error import FeError
from pypto.language import floats
from pypto.language.calls import public
from pypto.language.dtypes import DataType, is_float

__all__ = ["Element", "element"]


class Element:
    """A constant with a data type. `data` is an int or a float."""

    __slots__ = ("_dtype", "_value")

    @public
    def __init__(self, dtype: DataType, data: float) -> None:
        if not isinstance(dtype, DataType):
            raise FeError(TypeError(f"the dtype of an Element is a DataType, got {dtype!r}"))
        if not isinstance(data, numbers.Real):
            raise FeError(TypeError(f"the data of an Element is an int or a float, got {data!r}"))
        self._dtype: DataType = dtype
        is_int = isinstance(data, numbers.Integral) and not is_float(dtype)
        self._value: float = int(data) if is_int else floats.as_float(data)

    @property
    def dtype(self) -> DataType:
        """The data type."""
        return self._dtype

    @property
    def value(self) -> float:
        """The number, before any rounding to the data type. For a float type it is a float."""
        return self._value.real

    def __repr__(self) -> str:
        return f"Element({self._dtype}, {self._value})"


element = Element
