"""Tiles of attention's operands, in whatever order their axes are.

A layout spells the axes: B batch or page, S position, N head, D channel, and H the channels of all
heads. In a tiled cache, C counts the runs of D channels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pypto
from pypto import SymInt, Tensor


def annotation(layout: str, lengths: str = "BS") -> Any:
    """One compilation serves all sizes of the axes in `lengths`."""
    return Tensor([pypto.DYNAMIC if axis in lengths else pypto.STATIC for axis in layout])


class Run(NamedTuple):
    """`count` of up to `capacity` neighbouring positions of one entry of the batch."""

    batch: SymInt
    start: SymInt
    count: SymInt
    capacity: int


class Heads:
    """A tile has a row for each position of a run and, within that, for each head of a group."""

    def __init__(self, tensor: Tensor, layout: str, groups: int, group: int = 1) -> None:
        self.tensor, self.layout, self.group = tensor, layout, group
        self.sizes: dict[str, Any] = dict(zip(layout, tensor.shape))
        if "H" in layout:
            self.width = self.sizes["H"] // (groups * group)
        else:
            self.width = self.sizes["D"] * self.sizes.get("C", 1)
        self._order = sorted(layout, key="BSNHCD".index)

    def read(self, run: Run, h: SymInt) -> Tensor:
        shape, valid, offsets = self._box(run, h, self.layout)
        tile = pypto.view(self.tensor, shape, offsets, valid_shape=valid)
        tile = pypto.permute(tile, [self.layout.index(axis) for axis in self._order])
        rows, live = run.capacity * self.group, run.count * self.group
        return pypto.reshape(tile, [rows, self.width], valid_shape=[live, self.width])

    def write(self, run: Run, h: SymInt, rows: Tensor) -> None:
        shape, valid, _ = self._box(run, h, self._order)
        tile = pypto.reshape(rows.to(self.tensor.dtype), shape, valid_shape=valid)
        tile = pypto.permute(tile, [self._order.index(axis) for axis in self.layout])
        pypto.assemble(tile, self._box(run, h, self.layout)[2], self.tensor)

    def _box(self, run: Run, h: SymInt, axes: Any) -> list[list[Any]]:
        """The shape, the valid shape and the offsets."""
        group, span = self.group, self.group * self.width
        cuts = {
            "B": (1, 1, run.batch),
            "S": (run.capacity, run.count, run.start),
            "N": (group, group, h * group),
            "H": (span, span, h * span),
        }
        box = [cuts.get(axis, (self.sizes[axis], self.sizes[axis], 0)) for axis in axes]
        return [list(x) for x in zip(*box)]
