"""Reads and writes of a patch of points, a few rows by a few columns, that needs no checks."""

from collections.abc import Callable
from typing import NamedTuple

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value

Load = Callable[[int, Value], Value]  # so many consecutive elements, so many bytes on
Store = Callable[[Value, Value], None]

_MAX_SPARSENESS = 4  # of elements that are read together with those between them


class Patch(NamedTuple):
    """Each row takes up `width` lanes, of which the first `active` matter. Steps are in bytes."""

    rows: int
    width: int
    active: int
    down: Value
    across: Value
    size: int  # of an element

    def read(self, load: Load) -> Value:
        rows, width, active, down, across, size = self
        first, is_wide = down.like(0), width >= down.routine.target.lanes
        if down.constant == across.constant == 0:
            return load(1, first)
        if down.constant == size and across.constant != 0 and not self._dense(1):
            edge = shuffles.side(size)
            if rows % edge == 0 and active == width >= edge:
                strips = (
                    shuffles.transposed([load(edge, across * k + row * size) for k in range(width)])
                    for row in range(0, rows, edge)
                )
                return shuffles.joined([row for strip in strips for row in strip])
            if rows >= width:
                columns = [load(rows, across * min(k, active - 1)) for k in range(width)]
                return shuffles.woven(columns)
        if (places := self._dense(rows)) and not (is_wide and across.constant in (0, size)):
            return _picked(load, places, first, size)
        return shuffles.joined([self._row(load, down * row) for row in range(rows)])

    def _dense(self, rows: int) -> list[int]:
        """The position of each lane's element, if the first `rows` rows lie close together."""
        down, across = self.down.constant if rows > 1 else 0, self.across.constant
        if down is None or across is None or min(down, across) < 0:
            return []
        columns = [min(k, self.active - 1) * across for k in range(self.width)]
        places = [row * down + column for row in range(rows) for column in columns]
        close = places[-1] < _MAX_SPARSENESS * len(set(places)) * self.size
        whole = down % self.size == across % self.size == 0
        return [place // self.size for place in places] if close and whole else []

    def _row(self, load: Load, start: Value) -> Value:
        if self.across.constant == 0:
            return load(1, start).splat(self.width)
        if places := self._dense(1):
            return _picked(load, places, start, self.size)
        places = [min(k, self.active - 1) for k in range(self.width)]
        elements = {k: load(1, start + self.across * k) for k in dict.fromkeys(places)}
        return shuffles.joined([elements[k] for k in places])

    def write(self, store: Store, data: Value) -> None:
        _, width, active, down, across, size = self
        if across.constant == size and down.constant == active * size:
            kept = [lane for lane in range(data.lanes) if lane % width < active]
            store(data if active == width else data.shuffle(kept), down.like(0))
            return
        for row, values in enumerate(shuffles.split(data, width)):
            if across.constant == size:
                store(values.resize(active), down * row)
            else:
                for k, value in enumerate(shuffles.split(values, 1)[:active]):
                    store(value, down * row + across * k)


def _picked(load: Load, places: list[int], start: Value, size: int) -> Value:
    """Reads nothing past the last place: an odd length takes two vectors that overlap."""
    span = places[-1] + 1
    if places == [min(k, span - 1) for k in range(len(places))]:
        return load(span, start).resize(len(places))
    lanes = 1 << span.bit_length() - 1
    low = load(lanes, start)
    if lanes == span:
        return low.shuffle(places)
    high = load(lanes, start + (span - lanes) * size)
    return low.shuffle([k if k < lanes else k + 2 * lanes - span for k in places], high)
