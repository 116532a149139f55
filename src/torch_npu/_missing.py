"""The error for names of the real package that this one lacks."""

from collections.abc import Callable
from typing import NoReturn


def attributes_of(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(
            f"OpenPTO's {module} does not provide '{name}'; docs/npu.md lists what it has"
        )

    return missing
