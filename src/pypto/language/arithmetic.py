"""Functions of scalars."""

from typing import Any

from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr

__all__ = ["ceildiv", "max", "min"]


def _scalar(value: SymInt) -> SymbolicScalar:
    return value if isinstance(value, SymbolicScalar) else SymbolicScalar._of(to_expr(value))


def min(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The smaller of two integers, as a scalar. For tensors there is `minimum`."""
    return _scalar(a).min(b)


def max(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The larger of two integers, as a scalar. For tensors there is `maximum`."""
    return _scalar(a).max(b)


def ceildiv(a: SymInt, b: SymInt) -> Any:
    """`(a + b - 1) // b`: an int for ints, and otherwise a scalar."""
    return (a + b - 1) // b
