"""The scopes in which options live.

Each thread has its own stack of scopes. The main thread's outermost scope is the process's: any
other thread sees it too, until it sets something outside all scopes itself.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

Settings = dict[tuple[str, str], Any]  # by the group and the key

defaults: Settings = {}  # Nearly all options only tune Ascend, so `compat` declares them.


@dataclass(slots=True)
class _Level:
    owner: Scope | None
    settings: Settings  # what differs from the defaults; shared, so replaced and never changed


_process = _Level(None, {})


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.stack = [_process]


scopes = _Scopes()


def option(group: str, key: str) -> Any:
    """The current value of an option, which the caller must not change."""
    value = scopes.stack[-1].settings.get((group, key))
    return defaults[group, key] if value is None else value


def settings() -> Settings:
    """Everything that differs from the defaults now. The dict never changes afterwards."""
    return scopes.stack[-1].settings


def replace(settings: Settings) -> None:
    """Makes these all that differs from the defaults, until the current scope ends."""
    stack = scopes.stack
    if stack[-1] is _process and threading.current_thread() is not threading.main_thread():
        stack[-1] = _Level(None, settings)
    else:
        stack[-1].settings = settings


class Scope:
    """A context manager and decorator that undoes the changes made within it. It is reusable."""

    def __init__(self, changes: Settings | None = None) -> None:
        self._changes = changes or {}

    def __enter__(self) -> Self:
        stack = scopes.stack
        stack.append(_Level(self, stack[-1].settings | self._changes))
        return self

    def __exit__(self, *exception: object) -> None:
        # An abandoned loop leaves its scope open, and closes it whenever it is collected.
        stack = scopes.stack
        for depth in reversed(range(len(stack))):
            if stack[depth].owner is self:
                del stack[depth:]
                return

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return scoped
