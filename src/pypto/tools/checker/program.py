"""A traced kernel, with what the checker works out about it before it runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pypto._locks import cached_property
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO
from pypto.tools.checker.findings import Note, Severity

Write = ir.Store | ir.Scatter | ir.Assign


class Pending(NamedTuple):
    """A finding that stands only if the kernel runs."""

    name: str
    severity: Severity
    at: ir.Position | None
    message: str
    help: str
    notes: Sequence[Note] = ()


@dataclass
class Program:
    function: ir.Function
    position: ir.Position  # of its heading
    names: dict[ir.Buffer, str]
    if_repeated: dict[ir.Position, list[Pending]]  # by the loop that must make a second trip
    unused: dict[ir.Buffer, Pending] = field(default_factory=dict)
    padded: set[ir.Buffer] = field(default_factory=set)  # parameters that a launch pads
    packed: set[ir.Buffer] = field(default_factory=set)  # with two 4-bit codes in each byte
    excuses: dict[str, str] = field(default_factory=dict)  # why a finding is just a warning
    is_for_ascend: bool = False

    def __post_init__(self) -> None:
        self.parameters = {ref.buffer: ref for ref in self.function.params}
        self.nodes = list(ir.walk(self.function.body))
        self.users: dict[ir.Tile, list[ir.Node]] = defaultdict(list)
        self.writes: dict[ir.Buffer, list[Write]] = defaultdict(list)
        self.loads: dict[ir.Buffer, list[ir.Load]] = defaultdict(list)
        for node in self.nodes:
            for tile in ir.inputs(node):
                self.users[tile].append(node)
            if isinstance(node, Write):
                self.writes[node.ref.buffer].append(node)
            elif isinstance(node, ir.Load):
                self.loads[node.ref.buffer].append(node)

    def name(self, buffer: ir.Buffer) -> str:
        if known := self.names.get(buffer):
            return known
        if buffer in self.parameters:
            return buffer.name or f"parameter {list(self.parameters).index(buffer)}"
        return "a local"

    def subscripted(self, buffer: ir.Buffer) -> str:
        """The name to put a subscript after. Those of a 4-bit tensor count its bytes."""
        return f"bytes({self.name(buffer)})" if buffer in self.packed else self.name(buffer)

    @cached_property
    def live(self) -> set[ir.Buffer]:
        """The buffers whose contents may decide anything outside the kernel."""
        live = set(self.parameters)
        pending: list[ir.Node] = [n for n in self.nodes if isinstance(n, ir.Extract | ir.HostCall)]
        pending += [write for buffer in live for write in self.writes[buffer]]
        seen = set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += ir.inputs(node)
                if isinstance(node, ir.Load) and node.ref.buffer not in live:
                    live.add(node.ref.buffer)
                    pending += self.writes[node.ref.buffer]
        return live

    @cached_property
    def nominal(self) -> set[ir.Node]:
        """Loads that stand for a whole table, of which little is touched, and copies of those.

        They are the source of a gather, or the result of an in-place `scatter_update`.
        """
        found: set[ir.Node] = set()
        for buffer, loads in self.loads.items():
            is_cache = any(isinstance(write, ir.Scatter) for write in self.writes[buffer])
            for load in loads:
                users = self.users[load]
                is_copied = all(isinstance(user, ir.Store | ir.Assign) for user in users)
                if all(isinstance(u, ir.Gather) and u.operands[0] is load for u in users):
                    found.add(load)
                elif is_cache and is_copied and set(load.offsets) == {ZERO}:
                    found.update([load, *users])
        return found

    @cached_property
    def chunks(self) -> dict[ir.For, list[ir.For]]:
        """For each loop, all those that the same call made: one for each factor of an unroll."""
        groups: dict[int, list[ir.For]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, ir.For):
                groups[id(node.position)].append(node)
        return {loop: group for group in groups.values() for loop in group}


def writes_in(nodes: Sequence[ir.Node]) -> Iterator[Write]:
    return (node for node in ir.walk(nodes) if isinstance(node, Write))
