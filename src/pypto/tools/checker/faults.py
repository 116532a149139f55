"""Faults that have happened in a launch. One becomes an error if it turns out to matter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pypto.ir import tile as ir
from pypto.tools.checker.findings import Note, Report, Severity
from pypto.tools.checker.marks import FIRST_FAULT


@dataclass
class Trip:
    """The iteration that a running loop is in."""

    loop: ir.For
    label: str = ""


@dataclass(slots=True)
class Fault:
    name: str
    at: ir.Position | None
    message: str
    help: str
    notes: Sequence[Note]


class Faults:
    def __init__(self, report: Report, excuses: Mapping[str, str]) -> None:
        self.report, self._excuses = report, excuses
        self.trips: list[Trip] = []
        self.has_nan = False
        self._faults: list[Fault] = []

    def where(self) -> str:
        """The indices of the running loops, to end a message with."""
        labels = ", ".join(trip.label for trip in self.trips if trip.label)
        return f" ({labels})" if labels else ""

    def new(
        self, name: str, node: ir.Node, message: str, help: str, notes: Sequence[Note] = ()
    ) -> np.int32:
        """The mark of a new fault."""
        self._faults.append(Fault(name, node.position, message + self.where(), help, notes))
        return np.int32(FIRST_FAULT + len(self._faults) - 1)

    def __getitem__(self, mark: int | np.integer) -> Fault:
        return self._faults[mark - FIRST_FAULT]

    def tell(self, mark: int | np.integer, severity: Severity, *notes: Note) -> None:
        self.add(self[mark], severity, *notes)

    def add(self, fault: Fault, severity: Severity, *notes: Note) -> None:
        all_notes = [*fault.notes, *notes]
        if excuse := self._excuses.get(fault.name):
            severity, all_notes = "warning", [*all_notes, (None, excuse)]
        self.report._add(fault.name, severity, fault.at, fault.message, fault.help, all_notes)
