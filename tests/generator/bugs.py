"""Bugs to plant in the compiler, to show that the generator would find them."""

from unittest import mock

from generator.programs import WHOLE_TENSORS
from pypto.analysis import footprint
from pypto.backends.cpu import points
from pypto.backends.cpu.matmul import packing
from pypto.ir.expr import ZERO
from pypto.ir.types import Type
from pypto.passes.bufferize import lowering
from pypto.passes.tile import inspection, tiling


def _all_lanes(self):
    return self.r.const(True, Type.BOOL, self.lanes.width)


def _one_too_short(*arguments, of_tile=footprint.of_tile):
    spans, layout = of_tile(*arguments)
    return footprint.Footprint(tuple(x._replace(extent=x.extent - 1) for x in spans), layout)


# The test searches from these seeds, which save it time. It uses one thread, so that nothing is
# left to chance, but which program is first to show a bug may depend on the processor.
FOUND_BY = {"fusion": 69, "tail": 24, "dependence": 233, "inspection": 1, "packing": 2}
FOUND_BY["tiling"] = WHOLE_TENSORS + 3

BUGS = {
    # The check at launch never finds two iterations that meet.
    "inspection": mock.patch.object(inspection, "_widest_span", lambda *_: ZERO),
    # A fused load moves past a write to its buffer.
    "fusion": mock.patch.object(lowering._Lowering, "save", lambda *_: None),
    # The lanes past the end of a row take part.
    "tail": mock.patch.object(points.Points, "mask", property(_all_lanes)),
    # A packed B ends with the last whole unit, and lacks the one that K ends in.
    "packing": mock.patch.object(packing._Packer, "finish", lambda *_: None),
    # Statements on whole tensors share a loop, whatever they read and write.
    "tiling": mock.patch.object(tiling._Plan, "_keeps_order", lambda *_: True),
    # Tiles that overlap by one element count as disjoint.
    "dependence": mock.patch.object(footprint, "of_tile", _one_too_short),
}
