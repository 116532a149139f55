"""The padding that a subscript with an index makes valid on Ascend, though not here.

There `x[b, r : r + 8, :]` and `x[b, r:, :] = tile` pass through a reshape, whose result is fully
valid. This follows the axes that would be longer for it, up to where that changes a value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from pypto.ir import tile as ir
from pypto.tools.checker import marks
from pypto.tools.checker.faults import Faults
from pypto.tools.checker.sites import Site, op_of

# The axes that have their whole capacity on Ascend, each with the fault that makes it so.
Axes: TypeAlias = dict[int, np.int32]

_ADVICE = {
    "read": "use pypto.view, and give the reshape after it a valid_shape",
    "write": "use pypto.assemble, after pypto.unsqueeze, which keeps the valid shape",
}


class Subscripts:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._longer: dict[ir.Tile | ir.Buffer, Axes] = {}

    def longer(self, tile: ir.Tile) -> Axes:
        return self._longer.get(tile, {})

    def see(self, node: ir.Tile, valid: Sequence[int]) -> np.int32 | None:
        """Follows a tile, and gives a fault if its valid elements would differ on Ascend."""
        sizes = marks.sizes(node, valid)
        partial = [k for k, size in enumerate(sizes) if valid[k] < size]
        if partial and isinstance(node, ir.Reshape) and (advice := _ADVICE.get(op_of(node))):
            text = (
                f"on Ascend a subscript with an index makes all of {sizes} valid, "
                f"and not just {list(valid)}"
            )
            fault = self._faults.new("ascend-padding", node, text, advice)
            self._longer[node] = dict.fromkeys(partial, fault)
        else:
            found = ((k, self._inherited(node, k)) for k in partial)
            self._longer[node] = {k: fault for k, fault in found if fault}
        if not node.operands or not (first := self.longer(node.operands[0])):
            return None
        if isinstance(node, ir.Reduce):
            return first.get(node.axis)
        if isinstance(node, ir.Sort | ir.Matmul):
            return first.get(len(valid) - 1)
        # These would find nothing to fill.
        return min(first.values()) if op_of(node) in ("pad", "fillpad") else None

    def _inherited(self, node: ir.Tile, axis: int) -> np.int32 | None:
        """From the first operand that has this very extent, unless the user has stated it."""
        if isinstance(node.position, Site) and node.position.states_valid_shape:
            return None
        if isinstance(node, ir.Load):
            return self._longer.get(node.ref.buffer, {}).get(axis)
        if isinstance(node, ir.Window) and op_of(node) == "view":
            return self.longer(node.operands[0]).get(axis)
        for x in node.operands:
            same = [k for k, extent in enumerate(x.valid) if extent is node.valid[axis]]
            if same:
                return self.longer(x).get(axis if axis in same else same[0])
        return None

    def assign(self, node: ir.Assign) -> None:
        self._longer[node.ref.buffer] = self.longer(node.value)
