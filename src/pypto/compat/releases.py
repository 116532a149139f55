"""Huawei's releases of PyPTO, and the features that only some of them have."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple


@functools.total_ordering
class Release(enum.Enum):
    """They compare by age. Head is the vendor's branch of August 2026."""

    V0_1_0 = "0.1.0"
    V0_1_1 = "0.1.1"
    V0_2_0 = "0.2.0"
    V9_1_0 = "9.1.0"
    HEAD = "head"
    V0_3_0 = "0.3.0"

    def __lt__(self, other: Release) -> bool:
        return _AGES[self] < _AGES[other]

    def __str__(self) -> str:
        return self.value


_AGES = {release: position for position, release in enumerate(Release)}


class Releases(NamedTuple):
    """The releases from `first` to `last`. There are none if `last` is the older."""

    first: Release = Release.V0_1_0
    last: Release = Release.V0_3_0

    def has(self, release: Release) -> bool:
        return self.first <= release <= self.last

    @property
    def nearest(self) -> Release:
        """The one that is nearest to head."""
        return min(max(Release.HEAD, self.first), self.last)

    def __str__(self) -> str:
        return str(self.first) if self.first is self.last else f"{self.first} to {self.last}"


ALL = Releases()
ONLY_0_1_0 = Releases(last=Release.V0_1_0)
ONLY_0_1_1 = Releases(Release.V0_1_1, Release.V0_1_1)
ONLY_0_2_0 = Releases(Release.V0_2_0, Release.V0_2_0)
TO_0_1_1 = Releases(last=Release.V0_1_1)
TO_0_2_0 = Releases(last=Release.V0_2_0)
TO_9_1_0 = Releases(last=Release.V9_1_0)
TO_HEAD = Releases(last=Release.HEAD)
FROM_0_3_0 = Releases(first=Release.V0_3_0)


class Feature(NamedTuple):
    """Something that a program can use in these releases only."""

    name: str
    releases: Releases
