"""Floats that each launch passes, so that one compilation serves all their values.

The kernel's Python has ordinary numbers, which a `Watcher` knows by their identity. An operation
gets such a float as a `RunTimeFloat`. If it only makes a tile of it, the launch passes the value.
Whatever else it finds out about the number becomes a condition for using the trace again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np


class Watcher:
    """Follows the numbers that may be others in a later launch. This one knows of none."""

    def is_open(self, value: object) -> bool:
        return False

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Applies a pure function to numbers. The trace may depend on what the result is."""
        return function(*operands)

    def fix(self, value: Any) -> Any:
        """Gives the value, on which the trace now depends."""
        return value


_NOBODY = Watcher()
watcher: ContextVar[Watcher] = ContextVar("watcher", default=_NOBODY)


def lent(value: Any) -> Any:
    """What an operation gets for a value of the kernel's."""
    is_float = isinstance(value, float | np.floating)
    return RunTimeFloat(value) if is_float and watcher.get().is_open(value) else value


def as_float(value: Any) -> float:
    """`float(value)`, which stays a `RunTimeFloat`."""
    return _computed(float, value) if type(value) is RunTimeFloat else float(value)


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    values = [x.number if type(x) is RunTimeFloat else x for x in operands]
    if not all(isinstance(x, int | float | np.number) for x in values):
        return NotImplemented
    return lent(watcher.get().compute(function, *values))


def _operator(function: Any) -> Any:
    return lambda *operands: _computed(function, *operands)


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _operator(function), lambda a, b: _computed(function, b, a)


def _fixing(function: Any) -> Any:
    return lambda self, *others: function(watcher.get().fix(self.number), *others)


class RunTimeFloat:
    """Passes for its number, but has another class, so that even C code cannot read it unseen."""

    __slots__ = ("number",)
    __array_ufunc__ = None  # makes a NumPy number on the left defer to our operators

    def __init__(self, number: float) -> None:
        self.number = number

    __class__ = property(lambda self: type(self.number))

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __neg__, __pos__, __abs__ = map(_operator, (operator.neg, operator.pos, abs))
    __lt__, __le__, __eq__ = map(_operator, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_operator, (operator.gt, operator.ge, operator.ne))
    __bool__, __int__, __round__ = map(_operator, (bool, int, round))
    __float__, __hash__, __format__ = _fixing(float), _fixing(hash), _fixing(format)
    __repr__, __str__ = map(_fixing, (repr, str))

    def __getattr__(self, name: str) -> Any:
        return getattr(watcher.get().fix(self.number), name)


RunTimeFloat.__name__ = "float"  # as errors are to call it
