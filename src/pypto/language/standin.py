"""What a name holds at the top of a loop that may rebind it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pypto.language.cells import Cell
from pypto.language.handle import Handle
from pypto.language.memory import Slot
from pypto.language.trace import Point

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


class StandIn(Cell):
    """Is read in place of `origin` until the end of the loop shows whether the name is carried.

    Writing through the name settles early that it still means the tensor from before the loop.
    """

    def __init__(self, origin: Tensor, before: Point, top: Point) -> None:
        super().__init__(origin._handle.cell.trace, origin._handle.kind, before)
        self.origin: Tensor | None = origin
        self.entry, self._top = origin._handle.twin(), top
        self._dissolved = False

    def _initialise(self, slot: Slot) -> None:
        with self.trace.at(self.home):
            for extent, value in zip(slot.extents, self.entry.valid()):
                extent.expected = value
        if self._dissolved:
            self.dissolve()

    def carry(self, carried: Handle) -> None:
        """Each trip begins with the value of `carried`."""
        self.origin = None
        with self.trace.at(self._top):
            self.slot(self.kind).assign(carried.read())

    def dissolve(self) -> None:
        """All along, this was the tensor from before the loop."""
        self._dissolved = True
        for slot in self.slots.values():
            with self.trace.at(self._top):
                memory = self.entry.cell.slot(self.kind)
                slot.set_valid(memory.valid())
                slot.redirect(memory)
