"""Generates the index arithmetic of a nest at one vector of points, and finds which lanes count."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pypto.backends.cpu.frames import Names
from pypto.backends.cpu.loop import Value
from pypto.backends.cpu.runs import Span
from pypto.backends.cpu.schedule import Schedule
from pypto.ir import nests
from pypto.ir.expr import ZERO, Expr
from pypto.ir.types import Type


class Lanes(NamedTuple):
    """A vector of points: `rows` rows of `width`, of which the first `active` exist.

    Several rows are taken only where no access needs a check, and `active` is known.
    """

    width: int
    active: int | Value
    rows: int = 1

    @property
    def total(self) -> int:
        return self.rows * self.width


class Indices:
    def __init__(
        self, names: Names, schedule: Schedule, indices: Mapping[int, Value], lanes: Lanes
    ) -> None:
        """`indices` has the open loops, outermost first."""
        self.names, self.r, self.schedule = names, names.routine, schedule
        self.indices, self.lanes = indices, lanes

    def _terms(self, e: Expr) -> list[Value]:
        steps = self.schedule.linear[e].steps
        return [index * self.names.integer(steps[k]) for k, index in self.indices.items()]

    def _first(self, e: Expr) -> Value:
        """`e` in the first lane."""
        return sum(self._terms(e), start=self.names.integer(self.schedule.linear[e].base))

    def _spread(self, e: Expr, first: Value) -> Value:
        """`e` in all lanes. It stays a scalar if they agree."""
        places = [divmod(k, self.lanes.width) for k in range(self.lanes.total)]
        for axis, step in (1, self.schedule.step(e)), (0, self.schedule.row_step(e)):
            picks = [place[axis] for place in places]
            if step is not ZERO and any(picks):
                first = (
                    self._numbers(picks, first.dtype) * self.names.integer(step).to(first.dtype)
                    + first
                )
        return first

    def _numbers(self, picks: list[int], dtype: Type) -> Value:
        lanes = self.r.iota(len(picks), dtype)
        return lanes if picks == list(range(len(picks))) else lanes.shuffle(picks)

    def _within(self, limit: nests.Limit) -> Value:
        first, size = self._first(limit.place), self.names.integer(limit.size)
        width, _, rows = self.lanes
        if width == 1 or rows > 1 or self.schedule.step(limit.place).value != 1:
            return below(self._spread(limit.place, first), size)
        # Lane numbers are compared, which fit 32 bits whatever the positions are.
        lane = self.r.iota(width, Type.I32)
        inside = lane < (size - first).max(0).min(width).to(Type.I32)
        return (
            inside
            if limit.place.lo >= 0
            else inside & (lane >= (-first).max(0).min(width).to(Type.I32))
        )

    def moves(self, limit: nests.Limit, loop: int) -> bool:
        return self.schedule.linear[limit.place].steps[loop] is not ZERO

    def span(self, limits: Sequence[nests.Limit], loop: int, count: Value) -> Span:
        """Those of the next `count` steps of a loop at which all limits hold."""
        start, stop = self.r.const(0), count
        for limit in limits:
            step = self.schedule.linear[limit.place].steps[loop].const
            first, size = self._first(limit.place), self.names.integer(limit.size)
            may_be_early = step < 0 or limit.place.interval[0] < 0
            if step < 0:
                first, step = size - 1 - first, -step
            if may_be_early:
                first = first.max(count * -step)
                start = start.max((step - 1 - first) / step)
            stop = stop.min((size - first.min(size) + (step - 1)) / step)
        return Span(start if start.constant == 0 else start.min(stop), stop)

    def _existing(self, edges: Sequence[nests.Limit]) -> Span:
        """The lanes that exist, and at which `edges` hold."""
        assert self.schedule.vector is not None
        count = self.r.lift(self.lanes.active).min(self.lanes.width)
        return self.span(edges, self.schedule.vector, count)

    @property
    def mask(self) -> Value:
        """Which lanes exist."""
        width, active, _ = self.lanes
        if isinstance(active, int) and active == width:
            return self.r.const(True, Type.BOOL)
        columns = self._numbers([k % width for k in range(self.lanes.total)], Type.I32)
        return columns < self.r.lift(active).min(width).to(Type.I32)


def below(place: Value, size: Value) -> Value:
    """`0 <= place < size`, for a size that is not negative."""
    return place.to(Type.U64) < size.to(Type.U64)
