"""Bugs to plant in the compiler, to show that the generator would find them."""

from unittest import mock

from pypto.analysis import footprint
from pypto.backends.cpu import points
from pypto.backends.cpu.matmul import packing
from pypto.ir.expr import ZERO
from pypto.ir.types import Type
from pypto.passes.bufferize import lowering
from pypto.passes.tile import inspection


def _all_lanes(self):
    return self.r.const(True, Type.BOOL, self.lanes.width)


def _one_too_short(*arguments, of_tile=footprint.of_tile):
    spans, layout = of_tile(*arguments)
    return footprint.Footprint(tuple(x._replace(extent=x.extent - 1) for x in spans), layout)


# The test searches from these seeds, which save it time. It uses one thread, so that nothing is
# left to chance, but which program is first to show a bug may depend on the processor.
FOUND_BY = {"fusion": 69, "tail": 24, "dependence": 233, "inspection": 1, "packing": 2}

BUGS = {
    # The check at launch never finds two iterations that meet.
    "inspection": mock.patch.object(inspection, "_widest_span", lambda *_: ZERO),
    # A fused load moves past a write to its buffer.
    "fusion": mock.patch.object(lowering._Lowering, "save", lambda *_: None),
    # The lanes past the end of a row take part.
    "tail": mock.patch.object(points.Points, "mask", property(_all_lanes)),
    # A packed B ends with the last whole unit, and lacks the one that K ends in.
    "packing": mock.patch.object(packing._Packer, "finish", lambda *_: None),
    # Tiles that overlap by one element count as disjoint.
    "dependence": mock.patch.object(footprint, "of_tile", _one_too_short),
}
