"""Writes to a view, which change only the view."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pypto.ir import tile as ir
from pypto.language.cells import Cell
from pypto.tools.checker.calls import Call
from pypto.tools.checker.findings import Report
from pypto.tools.checker.program import Program
from pypto.tools.checker.sites import Site


class _Write(NamedTuple):
    site: Site
    view: Site
    cell: Cell  # that holds what was written


class ViewStores:
    """A view may serve as a variable. So a write is lost only if nothing uses what it wrote."""

    def __init__(self) -> None:
        self._views: dict[int, Site] = {}
        self._writes: dict[ir.Position, list[_Write]] = defaultdict(list)

    def see(self, call: Call) -> None:
        target = call.target
        if call.op == "scatter_update" and call.operands[0].id in self._views:
            self._note(call.site, self._views[call.operands[0].id], call.result._handle.cell)
        elif target is not None:
            if target.id in self._views:
                self._note(call.site, self._views[target.id], target._handle.cell)
        elif call.op in ("view", "read") and call.results and call.result is not call.operands[0]:
            self._views[call.result.id] = call.site
        elif call.op == "reshape" and call.arguments["inplace"] and call[0].id in self._views:
            self._views[call.result.id] = self._views[call[0].id]

    def _note(self, site: Site, view: Site, cell: Cell) -> None:
        self._writes[site].append(_Write(site, view, cell))

    def report(self, program: Program, report: Report) -> bool:
        """Whether any write is lost."""
        lost = [ws[0] for ws in self._writes.values() if all(_is_lost(w, program) for w in ws)]
        for site, view, _ in lost:
            source = view.subject or "its source"
            text = f"this writes to a view, so {source} does not change, and nothing uses the view"
            advice = f"store into {source} itself, with one subscript or with pypto.assemble"
            notes = [] if view == site else [(view, "the view is made here")]
            report._add("store-to-view", "error", site, text, advice, notes)
        return bool(lost)


def _is_lost(write: _Write, program: Program) -> bool:
    buffers = [slot.storage.ref.buffer for slot in write.cell.slots.values()]
    if not buffers:
        return write.cell.last_reader is None
    # The recording form drops the buffers of a path that merges with another.
    return all(program.writes[buffer] and buffer not in program.live for buffer in buffers)
