"""An import path that programs use."""

from collections.abc import Callable
from typing import TypeVar

from pypto.error import unknown_names
from pypto.language.arithmetic import max, min
from pypto.language.views import assemble, atomic_add, clone, reshape, unsqueeze, view

__all__ = [
    "assemble", "atomic_add", "clone", "max", "min", "op_wrapper", "reshape", "unsqueeze", "view",
]  # fmt: skip
__getattr__ = unknown_names(__name__)

F = TypeVar("F", bound=Callable[..., object])


def op_wrapper(func: F) -> F:
    """Decorates a function that calls `pypto_impl`, whose tensors are the language's own here."""
    return func
