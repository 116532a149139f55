"""Moves the totals of a stream between its registers and the product's memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.frames import Callee
from pypto.backends.cpu.loop import Cell, Value
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import STRIP, Stream
from pypto.backends.cpu.matmul.steps import Step, Totals
from pypto.ir import nests, remarks
from pypto.ir.types import Type


class Tile(NamedTuple):
    """A few rows by a group of columns, of which so many `columns` exist."""

    number: Value  # So many tiles above it have met these columns in this pass.
    rows: Sequence[Value]
    columns: int | Value
    totals: Sequence[Mapping[Totals, Cell]]


@dataclass
class Results:
    node: Stream
    step: Step
    names: Callee
    n: nests.Axes  # These digits of N are not unrolled.
    column: Callable[[], Value]  # It gives the first column of the group at hand.
    corrections: Value  # Each row has a number at this address, which takes the dot's bias back.

    def address(self, row: Value, n: int) -> Value:
        node, total = self.node, self.node.total
        base = nests.affine(total.offset, [axis.index for axis in node.axes])[0]
        start, pitch = self.names.address(total.buffer, base), total.stride(node.m)
        return start + row * self.names.integer(pitch) + (self.column() + n) * UNIT

    def resume(self, tile: Tile) -> None:
        r, lanes = self.names.routine, self.step.total_lanes
        for row, totals in zip(tile.rows, tile.totals):
            for (_, part), total in totals.items():
                mask = r.iota(lanes, Type.I32) < (r.lift(tile.columns) - part * lanes).to(Type.I32)
                at = self.address(row, part * lanes)
                total.value = r.load(self.node.dot.total, lanes, at, mask=mask)

    def finish(self, tile: Tile) -> None:
        node, step, count = self.node, self.step, len(self.step.offsets)
        # Terms that are neighbouring columns are zipped, and stored as whole vectors.
        is_woven = step.offsets == list(range(nests.weight(node.n, self.n[-1]))) and not step.strip
        is_woven = is_woven and count.bit_count() == 1
        if is_woven and count > 1:
            remarks.note("technique", node.position, "woven totals")
        # A missing row has the address of the last one, but maybe not its sums, so it goes first.
        for row, totals in reversed(list(zip(tile.rows, tile.totals))):
            sums = [self.column_sums(row, totals, n) for n in step.offsets]
            if is_woven:
                _store(shuffles.woven(sums), self.address(row, 0), 1, tile.columns * count)
                continue
            for n, term in zip(step.offsets, sums):
                self.store(term, self.address(row, n), tile.columns)

    def column_sums(self, row: Value, totals: Mapping[Totals, Cell], n: int) -> Value:
        """One lane for each column of the terms with the offset `n`."""
        sums = shuffles.joined([cell.value for name, cell in totals.items() if name.n == n])
        if (partial := self.step.partial_sums) > 1:
            sums = shuffles.folded_rows(sums, sums.lanes // partial, Value.__add__)
        if self.node.dot.bias:
            sums += self.names.routine.load(Type.I32, 1, self.corrections, row * UNIT)
        return sums

    def store(self, sums: Value, address: Value, count: int | Value) -> None:
        """Strips are stored one by one, since the columns of other terms may lie between them."""
        digits, step = self.node.n, nests.weight(self.node.n, self.n[-1])
        if not self.step.strip:
            _store(sums, address, step, count)
            return
        r, pitch = self.names.routine, nests.weight(digits, self.n[-2]) * UNIT
        for line, strip in enumerate(shuffles.split(sums, STRIP)):
            with r.when(r.lift(count) > line):
                _store(strip, address + line * pitch, step, STRIP)


def _store(sums: Value, address: Value, step: int, count: int | Value) -> None:
    """Writes the first `count` lanes, `step` elements apart."""
    r = sums.routine
    if step > 1:
        r.store(sums, stack := r.stack(UNIT * sums.lanes))
        with r.loop(0, count) as k:
            r.store(r.load(sums.dtype, 1, stack, k * UNIT), address, k * (step * UNIT))
    elif isinstance(count, int):
        r.store(sums.resize(count), address)
    else:
        with r.when(count.eq(sums.lanes)):
            r.store(sums, address)
        with r.otherwise():
            r.store(sums, address, mask=r.iota(sums.lanes, Type.I32) < count.to(Type.I32))
