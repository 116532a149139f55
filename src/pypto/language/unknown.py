"""Python numbers that a run-time loop has changed, where no variable follows the change.

Such a number may be a count of traces or of paths, which the program prints or tests afterwards.
So it keeps the value that tracing gave it. It is an error only for a kernel to compute with it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any


def _spreading(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Any:
        if not (isinstance(a, int | float) and isinstance(b, int | float)):
            return NotImplemented
        unknown: Any = a if isinstance(a, Unknown) else b
        return Unknown.of(operation(a.real, b.real), unknown.on_use)

    return apply, lambda a, b: apply(b, a)


class Unknown:
    on_use: Callable[[], None]  # raises, or makes the launch fail

    __add__, __radd__ = _spreading(operator.add)
    __sub__, __rsub__ = _spreading(operator.sub)
    __mul__, __rmul__ = _spreading(operator.mul)
    __truediv__, __rtruediv__ = _spreading(operator.truediv)
    __floordiv__, __rfloordiv__ = _spreading(operator.floordiv)
    __mod__, __rmod__ = _spreading(operator.mod)

    @staticmethod
    def of(value: Any, on_use: Callable[[], None]) -> Any:
        """`value` with the mark, if it is a number."""
        if not isinstance(value, int | float):
            return value
        made = _UnknownInt(value) if isinstance(value, int) else _UnknownFloat(value)
        made.on_use = on_use
        return made

    def __reduce__(self: Any) -> tuple[type, tuple[float]]:
        return type(self.real), (self.real,)


class _UnknownInt(Unknown, int):
    pass


class _UnknownFloat(Unknown, float):
    pass


def refuse_unknown(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, Unknown):
            value.on_use()
