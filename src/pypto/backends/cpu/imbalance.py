"""Finds out at launch whether one iteration of a loop has most of its work.

In a batch of sequences, one may be far longer than the rest. The thread that took it would finish
alone, so it is better to run the iterations in turn and to share the loops inside. Otherwise that
is worse, since those loops must exchange their data between cores.

An inspector goes through the iterations before the loop. It reads the lengths that each will read,
and gives them to the cost model.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pypto.analysis import cost, effects
from pypto.backends.cpu import nest
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Value
from pypto.ir import nests, remarks
from pypto.ir import tile as ir
from pypto.ir.expr import Sym
from pypto.ir.types import Type

_EXCHANGE = 1.25  # Sharing the loops inside is taken to add a quarter to their time.


class Inspector(NamedTuple):
    loop: ir.For
    costs: cost.Costs
    lets: set[nests.Let]  # These can be computed before the loop.
    unknown: set[Sym]  # These symbols of an iteration cannot.

    def is_lopsided(self, frame: Frame, threads: Value, width: Value) -> Value:
        """Whether the longest iteration takes longer on its own team than all on all `threads`."""
        r, count = frame.routine, frame.integer(self.loop.count)
        total, longest = (r.cell(r.const(0, Type.F64)) for _ in range(2))
        with r.loop(0, count) as frame.defined[self.loop.index]:
            cycles = self._cycles(frame, self.loop.body)
            total.value += cycles
            longest.value = longest.value.max(cycles)
        team = (threads / count.max(1)).max(1)
        return longest.value * _time(team, width) > total.value * _time(threads, width) * _EXCHANGE

    def _cycles(self, frame: Frame, block: Sequence[ir.Node]) -> Value:
        """A scalar is read only where the iteration reads it, lest its index be out of range."""
        r, rest = frame.routine, []
        cycles = r.cell(r.const(0, Type.F64))
        for node in block:
            if self.lets.isdisjoint(ir.walk([node])):
                rest.append(node)
            elif isinstance(node, nests.Let):
                frame.defined[node.sym] = nest.scalar_value(frame, node.value).to(Type.I64)
            elif isinstance(node, ir.If):
                with r.when(frame.integer(node.condition).ne(0)):
                    cycles.value += self._cycles(frame, node.then)
                with r.otherwise():
                    cycles.value += self._cycles(frame, node.otherwise)
            elif isinstance(node, ir.For):
                with r.when((trips := frame.integer(node.count)) > 0):
                    cycles.value += trips.to(Type.F64) * self._cycles(frame, node.body)
        return cycles.value + frame.integer(self.costs.at_launch(rest, self.unknown)).to(Type.F64)


def inspector(loop: ir.For, costs: cost.Costs) -> Inspector | None:
    """There is one if data that can be read beforehand steers the loops or branches inside."""
    nodes = list(ir.walk([loop]))
    changed = effects.buffers_written(loop.body)
    changed |= {x.ref.buffer for x in nodes if isinstance(x, nests.Allocate)}
    changed |= {buffer for x in nodes if isinstance(x, nests.For) for buffer in x.locals}
    lets, unknown = set[nests.Let](), effects.syms_defined(loop.body)

    def find_lets(block: Sequence[ir.Node]) -> None:
        for node in block:
            is_scalar = isinstance(node, nests.Let | ir.For | ir.If)
            if not is_scalar or effects.syms_used(node) & unknown:
                continue
            if isinstance(node, nests.Let) and changed.isdisjoint(effects.buffers_read([node])):
                lets.add(node)
                unknown.discard(node.sym)
            for inner in ir.blocks(node):
                find_lets(inner)

    find_lets(loop.body)
    loaded = {let.sym for let in lets if nests.fetches(let)}
    if not any(effects.syms_used(x) & loaded for x in nodes if isinstance(x, ir.For | ir.If)):
        return None
    remarks.note("technique", loop.position, "ragged")
    return Inspector(loop, costs, lets, unknown)


def _time(threads: Value, width: Value) -> Value:
    """By Amdahl's law, the share of its time that an iteration takes on so many threads."""
    return (threads + width - 1).to(Type.F64) / (threads * width).to(Type.F64)
