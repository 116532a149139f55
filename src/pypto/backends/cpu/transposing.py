"""Serves the reads of a nest that run across the rows of their buffer.

The nest goes through its two loops in blocks. A shared routine first transposes the block of each
such read into scratch memory, where the nest's own code finds it contiguous.
"""

from collections.abc import Mapping

from pypto.backends.cpu.frames import Callee
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.points import Points
from pypto.backends.cpu.routines import transpose
from pypto.backends.cpu.runs import Span
from pypto.backends.cpu.schedule import Staging
from pypto.ir.types import LINE, Type


def fill(staging: Staging, callee: Callee, corner: Points, counts: Mapping[int, Value]) -> None:
    """Stages the block that starts at `corner`. `counts` has the steps of its two loops."""
    r, access, size = callee.routine, staging.first, staging.first.dtype.size
    row, column = counts
    assert staging.scratch.size is not None
    scratch = r.stack(staging.scratch.size * size)
    origin = corner.indices[row] * (staging.every * staging.pitch) + corner.indices[column] * size
    callee.own[staging.scratch] = scratch - origin

    limits = {k: [x for x in access.limits if corner.moves(x, k)] for k in counts}
    others = [x for x in access.limits if x not in (*limits[row], *limits[column])]
    source, allowed = corner.origin(access, others)
    rows, columns = (corner.span(limits[k], k, counts[k]) for k in counts)
    if access.limits or access.lookups:
        columns = Span(columns.start, select(allowed, columns.stop, columns.start))
        has_gaps = rows.length.ne(counts[row]) | columns.length.ne(counts[column])
        used = counts[row] * (staging.every * staging.pitch)
        with r.when(has_gaps), r.loop(0, used, LINE) as at:
            r.store(r.const(0, Type.U8, LINE), scratch, at)
    rows = rows.spread(staging.every, staging.width)
    stride = callee.integer(corner.schedule.step(access.offset))
    r.call(
        transpose.name(size),
        scratch + rows.start * staging.pitch + columns.start * size,
        staging.pitch,
        source + rows.start * size + columns.start * stride,
        stride,
        rows.length,
        columns.length,
    )
