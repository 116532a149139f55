"""Functions of scalars."""

from typing import Any

from pypto.language.calls import public
from pypto.language.symbolic import SymbolicScalar, SymInt, to_scalar

__all__ = ["ceildiv", "max", "min"]


@public
def min(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The smaller of two integers, as a scalar. For tensors there is `minimum`."""
    return to_scalar(a).min(b)


@public
def max(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The larger of two integers, as a scalar. For tensors there is `maximum`."""
    return to_scalar(a).max(b)


@public
def ceildiv(a: SymInt, b: SymInt) -> Any:
    """`(a + b - 1) // b`: an int for ints, and otherwise a scalar."""
    return (a + b - 1) // b
