"""The list of public operations, which each joins where it is defined."""

from collections.abc import Callable
from typing import TypeVar

from pypto.language.observing import observed

F = TypeVar("F", bound=Callable[..., object])

NAMES: list[str] = []


def operation(function: F) -> F:
    """Exports a function as `pypto.<its name>`."""
    NAMES.append(function.__name__)
    return observed(function)
