"""Which iteration of a parallel loop last wrote, and first read, each element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pypto.ir import tile as ir
from pypto.ir.types import Array
from pypto.tools.checker import marks
from pypto.tools.checker.faults import Fault, Faults
from pypto.tools.checker.program import Program, writes_in
from pypto.tools.checker.sites import op_of

# An event's number counts up, and its low bits say what kind it is.
_READ, _SET, _COMBINE, _REPLACE = range(4)
_ADVICE = "give each iteration its own elements, use pypto.atomic_add, or drop parallel=True"


class Place(NamedTuple):
    """Some elements of a buffer: `key` picks them from the layout `shape`."""

    buffer: ir.Buffer
    shape: tuple[int, ...]
    key: tuple[Any, ...]

    def describe(self, name: str, mask: Array) -> str:
        if isinstance(self.key[0], slice):
            return name + marks.box(mask, [axis.start or 0 for axis in self.key])
        return f"{name}{[int(axis[mask][0]) for axis in self.key]}"


class _Loop:
    def __init__(self, node: ir.For, start: int, same: dict[ir.Buffer, ir.Buffer]) -> None:
        self.start = self.trip_start = start
        written = (write.ref.buffer for write in writes_in(node.body))
        self.written = {same.get(buffer, buffer) for buffer in written}
        self.read = {n.ref.buffer for n in ir.walk(node.body) if isinstance(n, ir.Load)}


class Races:
    def __init__(self, program: Program, faults: Faults, same: dict[ir.Buffer, ir.Buffer]) -> None:
        self.loops: list[_Loop] = []
        self._program, self._faults, self._same = program, faults, same
        self._events: list[tuple[ir.Node, str] | None] = [None]
        self._history: dict[ir.Buffer, tuple[Array, Array]] = {}
        self._set_at: dict[ir.Var, tuple[int, int]] = {}  # with the value before the loop

    @property
    def _now(self) -> int:
        return 4 * len(self._events)

    def open(self, node: ir.For) -> None:
        self.loops.append(_Loop(node, self._now, self._same))

    def begin_trip(self) -> None:
        self.loops[-1].trip_start = self._now

    def close(self) -> None:
        self.loops.pop()

    def _event(self, node: ir.Node, kind: int) -> int:
        number = self._now + kind
        self._events.append((node, self._faults.where()))
        return number

    def _of_others(self, events: Any) -> Any:
        """Which of the events belong to another iteration of a running loop."""
        found: Any = False
        for loop in self.loops:
            found = found | ((events >= loop.start) & (events < loop.trip_start))
        return found

    def _arrays(self, place: Place, size: int) -> list[Array] | None:
        buffer = self._same.get(place.buffer, place.buffer)
        if buffer not in self.loops[0].written:
            return None
        if buffer not in self._history or len(self._history[buffer][0]) != size:
            self._history[buffer] = np.zeros(size, np.int32), np.zeros(size, np.int32)
        return [x[: math.prod(place.shape)].reshape(place.shape) for x in self._history[buffer]]

    def _note(self, number: int, verb: str) -> tuple[ir.Position | None, str]:
        node, where = self._events[number // 4] or (ir.Node(), "")
        return _position(node), f"the other iteration {verb} it here{where}"

    def forget(self, node: ir.Declare) -> None:
        self._history.pop(node.ref.buffer, None)

    def replace(self, node: ir.Assign, size: int) -> None:
        """A whole new value makes a variable this iteration's own."""
        writes = np.full(size, self._event(node, _REPLACE), np.int32)
        self._history[node.ref.buffer] = writes, np.zeros(size, np.int32)

    def read(self, node: ir.Load, place: Place, size: int) -> tuple[Array, np.int32] | None:
        """The elements that another iteration wrote, and their fault."""
        if node in self._program.nominal or not (arrays := self._arrays(place, size)):
            return None
        writes, reads = (x[place.key] for x in arrays)
        if op_of(node):
            reads[reads < self.loops[0].start] = self._event(node, _READ)
        if not (clash := self._of_others(writes)).any():
            return None
        other = int(writes[clash][0])
        what = place.describe(self._program.subscripted(place.buffer), clash)
        text = f"{what} is read in one iteration of a parallel loop, and written in another"
        note = self._note(other, "writes")
        culprit = node if op_of(node) else ir.Node(position=note[0])
        return clash, self._faults.new("race", culprit, text, _ADVICE, [note])

    def write(self, node: ir.Store | ir.Scatter, place: Place, old: Array, new: Array) -> None:
        """`old` is the whole buffer."""
        if node in self._program.nominal or not (arrays := self._arrays(place, old.size)):
            return
        writes, reads = (x[place.key] for x in arrays)
        kinds = writes & 3
        harmless = (kinds == _REPLACE) | ((kinds == _COMBINE) & bool(node.combine))
        clashes = self._of_others(writes) & ~harmless, self._of_others(reads)
        for clash, events, verb in zip(clashes, (writes, reads), ("writes", "reads")):
            if clash.any() and not self._faults.report._has("race", "error", node.position):
                before = old[: math.prod(place.shape)].reshape(place.shape)[place.key]
                changes = clash & ((before != new) | bool(node.combine))
                self._clash(
                    node, place, changes if changes.any() else clash, events, verb, changes.any()
                )
        arrays[0][place.key] = self._event(node, _COMBINE if node.combine else _SET)

    def _clash(
        self, node: ir.Node, place: Place, clash: Array, events: Array, verb: str, differs: bool
    ) -> None:
        # A local that each iteration fills and then reads is scratch, and gets a copy for each.
        buffer = place.buffer
        is_scratch = buffer not in self._program.parameters and buffer in self.loops[-1].read
        what = place.describe(self._program.subscripted(buffer), clash)
        text = f"{what} is written in one iteration of a parallel loop, and another {verb} it"
        advice = "declare it inside the loop" if is_scratch else _ADVICE
        note = self._note(int(events[clash][0]), verb)
        fault = Fault("race", node.position, text + self._faults.where(), advice, [note])
        self._faults.add(fault, "error" if differs and not is_scratch else "warning")

    def set_variable(self, node: ir.SetVar, old: int) -> None:
        event, first = self._set_at.get(node.var, (0, old))
        first = first if event >= self.loops[0].start else old
        self._set_at[node.var] = self._event(node, _REPLACE), first

    def get_variable(self, node: ir.GetVar, value: int) -> np.int32 | None:
        """A fault, if another iteration has changed an integer of the user's."""
        event, first = self._set_at.get(node.var, (0, value))
        if value == first or not node.var.name.isidentifier() or not self._of_others(event):
            return None
        text = f"{node.var.name} is carried from one iteration of a parallel loop to the next"
        advice = "compute it from the loop's index, or drop parallel=True"
        return self._faults.new("race", node, text, advice)


def _position(node: ir.Node) -> ir.Position | None:
    """For the copy that carries a name round a loop, the line that computed the value."""
    while not op_of(node) and ir.inputs(node):
        node = ir.inputs(node)[0]
    return node.position


def same_memory(program: Program, memory: Sequence[Array]) -> dict[ir.Buffer, ir.Buffer]:
    """For each parameter, the first that has the very same elements."""
    first: dict[tuple[int, ...], ir.Buffer] = {}
    return {
        buffer: first.setdefault((data.ctypes.data, data.size, buffer.dtype.size), buffer)
        for buffer, data in zip(program.parameters, memory)
    }
