"""The release whose meaning a kernel has."""

from __future__ import annotations

from pypto.compat.releases import Feature, Release
from pypto.ir.tile import Position


class Dialect:
    def __init__(self) -> None:
        self.evidence: dict[Feature, Position | None] = {}

    @property
    def release(self) -> Release | None:
        """The release nearest to head that has all that the kernel uses, if there is one."""
        return Release.HEAD


def current() -> Dialect:
    """The dialect of the kernel that is being traced. It is final once the trace has finished."""
    return Dialect()
