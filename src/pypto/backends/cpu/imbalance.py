"""Finds out at launch whether one iteration of a loop has most of its work.

In a batch of sequences, one may be far longer than the rest. The thread that took it would finish
alone, so it is better to run the iterations in turn and to share the loops inside. Otherwise that
is worse, since those loops must exchange their data between cores.
"""

from collections.abc import Iterator, Sequence, Set

from pypto.analysis import cost, effects
from pypto.backends.cpu import nest
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Value
from pypto.ir import nests, remarks
from pypto.ir import tile as ir
from pypto.ir.expr import Sym
from pypto.ir.types import Type

_EXCHANGE = 1.25  # Sharing the loops inside is taken to add a quarter to their time.


def is_lopsided(
    frame: Frame, loop: nests.For, costs: cost.Costs, threads: Value, width: Value
) -> Value:
    """Whether the longest iteration takes longer on its own team than all do on all `threads`."""
    r, (lets, unknown) = frame.routine, _known_beforehand(loop)
    loaded = {let.sym for let in lets if nests.fetches(let)}
    ragged = list(_ragged_loops(loop.body, loaded, unknown))
    if not ragged:
        return r.const(False, Type.BOOL)
    remarks.note("technique", loop.position, "ragged")
    count = frame.integer(loop.count)
    total, longest = (r.cell(r.const(0, Type.F64)) for _ in range(2))
    with r.loop(0, count) as index:
        frame.defined[loop.index] = index
        for let in lets:
            frame.defined[let.sym] = nest.scalar_value(frame, let.value).to(Type.I64)
        cycles = r.const(0, Type.F64)
        for inner in ragged:
            trips = frame.integer(inner.count).max(0).to(Type.F64)
            cycles += trips * float(costs.of_block(inner.body))
        total.value += cycles
        longest.value = longest.value.max(cycles)
    team = (threads / count.max(1)).max(1)
    return longest.value * _time(team, width) > total.value * _time(threads, width) * _EXCHANGE


def _time(threads: Value, width: Value) -> Value:
    """By Amdahl's law, the share of its time that an iteration takes on so many threads."""
    return (threads + width - 1).to(Type.F64) / (threads * width).to(Type.F64)


def _known_beforehand(loop: nests.For) -> tuple[list[nests.Let], set[Sym]]:
    """The scalars of an iteration that can be computed before the loop, and the other symbols."""
    unknown, lets = effects.syms_defined(loop.body), []
    changed = {*effects.buffers_written(loop.body), *loop.locals}
    for node in loop.body:
        if isinstance(node, nests.Allocate):
            changed.add(node.ref.buffer)
        elif (
            isinstance(node, nests.Let)
            and unknown.isdisjoint(effects.syms_used(node))
            and changed.isdisjoint(effects.buffers_read([node]))
        ):
            lets.append(node)
            unknown.remove(node.sym)
    return lets, unknown


def _ragged_loops(
    block: Sequence[ir.Node], loaded: Set[Sym], unknown: Set[Sym]
) -> Iterator[ir.For]:
    """The outermost loops whose trips depend on `loaded` symbols, and on no `unknown` one."""
    for node in block:
        if isinstance(node, ir.For) and node.count.syms & loaded and not node.count.syms & unknown:
            yield node
        else:
            for inner in ir.blocks(node):
                yield from _ragged_loops(inner, loaded, unknown)
