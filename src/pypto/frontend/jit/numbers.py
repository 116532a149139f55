"""The Python numbers that concrete scalars become when the jit form assigns them.

We know more constants than Ascend's compiler does, a valid extent that is always full for one. So
a program may treat such a number as an int or as a scalar, and both have to work.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from pypto.language.symbolic import Quotient, SymbolicScalar, to_expr


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Any:
        if not (isinstance(a, int | float) and isinstance(b, int | float)):
            return NotImplemented
        result = operation(*(int(x) if isinstance(x, int) else float(x) for x in (a, b)))
        if isinstance(result, int):
            return ConcreteInt(result)
        if not (isinstance(a, int | Quotient) and isinstance(b, int | Quotient)):
            return result
        try:
            whole = operation(*(SymbolicScalar._of(to_expr(x)) for x in (a, b))).concrete()
        except ValueError:  # as integers they divide by zero, or are too large
            return result
        quotient = _Quotient(result)
        quotient.whole = whole
        return quotient

    return apply, lambda a, b: apply(b, a)


class _Scalar:
    """Arithmetic that keeps the class, and the methods of a scalar."""

    __slots__ = ()

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)

    def __neg__(self) -> Any:
        return self * -1

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(SymbolicScalar(self), name)


class ConcreteInt(_Scalar, int):
    __slots__ = ()


class _Quotient(_Scalar, Quotient):
    __slots__ = ()

    def __index__(self) -> int:
        return self.whole


def settled(value: Any) -> Any:
    """What a name holds once `value` has been assigned to it."""
    if type(value) is SymbolicScalar and (known := value._term.value) is not None:
        return ConcreteInt(known)
    return value
