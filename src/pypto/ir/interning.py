"""A table that gives each key one object, for at least as long as anything else holds that.

A `WeakValueDictionary` runs Python code as each value dies, and a Ctrl-C that arrives there is
lost. A compilation drops many thousands.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from pypto import _locks

T = TypeVar("T")

# The latest values are kept, since most are soon wanted again, with what was proved about them.
_RECENT = 4096


class _Entry(weakref.ref[T]):
    __slots__ = ("key",)
    key: Hashable


class Table(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._dead: list[_Entry[T]] = []
        self._recent: deque[T] = deque(maxlen=_RECENT)
        self._lock = _locks.lock()  # one thread may trace while another compiles

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return None if entry is None else entry()

    def setdefault(self, key: Hashable, value: T) -> T:
        with self._lock:
            while self._dead:
                if self._entries.get((dead := self._dead.pop()).key) is dead:
                    del self._entries[dead.key]
            if (found := self.get(key)) is not None:
                return found
            entry = _Entry(value, self._dead.append)
            entry.key = key
            self._entries[key] = entry
            self._recent.append(value)
            return value
