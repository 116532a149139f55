"""Tracks in-place writes, which make the copies of a tensor out of date."""

from __future__ import annotations

import itertools
from collections.abc import Callable

# Orders the events of a trace. Each reading is later than all before it.
clock = itertools.count(1).__next__


class Writes:
    """The in-place writes to one tensor, or to any of the memory that has several names."""

    __slots__ = ("_watchers", "latest")

    def __init__(self) -> None:
        self.latest = 0
        self._watchers: list[Callable[[], None]] = []

    def watch(self, watcher: Callable[[], None]) -> None:
        """Has `watcher` called at the next write."""
        self._watchers.append(watcher)

    def note(self) -> None:
        self.latest = clock()
        while self._watchers:
            self._watchers.pop()()
