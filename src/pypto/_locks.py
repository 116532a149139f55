"""Locks and caches that a forked child can use, whatever its parent's other threads were doing."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def lock(*, delays_fork: bool = False) -> threading.RLock:
    """A child finds it free. With `delays_fork`, it also finds no work under it half done."""
    made = threading.RLock()
    os.register_at_fork(after_in_child=made._at_fork_reinit)  # type: ignore[attr-defined]
    if delays_fork:
        os.register_at_fork(before=made.acquire, after_in_parent=made.release)
    return made


class cached_property(Generic[T]):
    """As that of Python 3.12. That of 3.11 has a lock, which a child may inherit closed."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
