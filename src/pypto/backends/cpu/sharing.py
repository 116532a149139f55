"""Decides which independent loops are shared among threads.

A loop is shared if it takes long enough at launch. How long that is depends on where it stands.
As a stage of another loop, it pays at every step for what one core writes and another reads, since
that must cross between their caches. Data that stays with one core, or is only read, costs nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from pypto._tuning import options
from pypto.analysis import cost
from pypto.backends.cpu import context, imbalance
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Value
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.types import LINE, Type

# These two are multiples of `threaded_cycles`. A stage needs more work than an outermost loop,
# whose data is seldom in the cache. No stage needs more than outweighs the move of a whole cache.
_LEAST_STAGE, _MOST_STAGE = 2, 32
# These are the cycles that a cache line takes to come from afar, and to visit another core.
_FETCHING, _CROSSING = 16, 32
_APART = 512  # A core's prefetchers take lines from any other that works within so many bytes.


class Decision(NamedTuple):
    cycles: Expr  # One iteration takes so long.
    least_cycles: int  # The loop is shared if the whole of it takes so long.
    least_iterations: int  # That takes at least so many iterations.
    grain: int  # A thread takes at least so many at a time.
    width: int  # The loops inside one iteration can keep so many threads busy.
    inspector: imbalance.Inspector | None  # It may find that only those loops should be shared.


def plan(program: nests.Program, costs: cost.Costs) -> dict[ir.Node, Decision]:
    """A decision for each loop that may be shared."""
    planner = _Planner(costs, program.body)
    decisions: dict[ir.Node, Decision] = {}
    for loop, least in planner.least.items():
        cycles = costs.at_launch(loop.body, _varying(loop))
        iterations = max(-(-least // max(cycles.interval[1], 1)), 2)
        grain = _least_grain(loop, costs)
        iterations = max(iterations, grain + 1)
        if loop.count.hi >= iterations:
            width = planner.width(loop.body)
            inspector = imbalance.inspector(loop, costs) if width > 1 else None
            decisions[loop] = Decision(cycles, least, iterations, grain, width, inspector)
    return decisions


def call(frame: Frame, loop: ir.For, decision: Decision, task: str, environment: Value) -> None:
    """Runs all iterations of `task`, on the threads that this one may use if that pays."""
    r, count = frame.routine, frame.integer(loop.count)
    threads = r.load(Type.I64, 1, frame.context, context.THREADS)
    cycles = frame.integer(decision.cycles).max(1)
    shares = (threads > 1) & (count > 1) & (loop.parallel or frame.integer(loop.apart) > 0)
    shares &= count.min(decision.least_cycles) * cycles >= decision.least_cycles
    width = r.const(1)
    if decision.width > 1:
        width = (cycles / options().threaded_cycles).min(decision.width).max(1)
    in_turn = r.cell(r.const(False, Type.BOOL))
    if decision.inspector:
        with r.when(shares & (width > 1)):
            in_turn.value = decision.inspector.is_lopsided(frame, threads, width)
    with r.when(shares & ~in_turn.value):
        grain = (r.const(options().chunk_cycles) / cycles).max(decision.grain)
        r.call("fork_join", frame.context, r.address_of(task), environment, count, grain, width)
    with r.otherwise():
        r.call(task, environment, frame.context, 0, count)


def _least_grain(loop: ir.For, costs: cost.Costs) -> int:
    """Keeps threads apart where an iteration rewrites a narrow strip of a buffer at every step."""
    match loop.body:
        case [ir.For(parallel=False) as steps]:
            work, stepping = cost.trips(loop) * costs.of_block(steps.body), _stepping(steps)
            strips = [
                abs(use.cut[1].value or _APART)
                for use in _uses(loop).values()
                if use.writes and use.cut and use.syms.isdisjoint(stepping)
                if 2 * use.bytes / LINE * _CROSSING > work
            ]
            return -(-_APART // min(strips, default=_APART))
    return 1


def _varying(loop: ir.For) -> set[Sym]:
    """The symbols that have no value before the loop begins."""
    nodes = list(ir.walk([loop]))
    indices = {node.index for node in nodes if isinstance(node, ir.For)}
    return indices | {node.sym for node in nodes if isinstance(node, nests.Let)}


def _may_share(loop: ir.For) -> bool:
    return loop.may_be_parallel and loop.count.hi > 1


def _statements(block: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Those of a block and of its branches."""
    for node in block:
        if isinstance(node, ir.If):
            yield from _statements([*node.then, *node.otherwise])
        else:
            yield node


def _loops(block: Sequence[ir.Node]) -> list[ir.For]:
    return [node for node in _statements(block) if isinstance(node, ir.For)]


def _stepping(loop: ir.For) -> set[Sym]:
    """The symbols that change from one iteration to the next."""
    return {loop.index, *(x.sym for x in _statements(loop.body) if isinstance(x, nests.Let))}


class _Use(NamedTuple):
    """How a statement uses a buffer."""

    bytes: int
    writes: bool
    syms: Set[Sym]  # Its addresses depend on these.
    cut: tuple[Expr, Expr] | None  # These are the trips of a loop, and its step in the buffer.


class _Planner:
    """Finds the `least` work that is worth threads, for each loop that may be shared."""

    def __init__(self, costs: cost.Costs, body: Sequence[ir.Node]) -> None:
        self.costs = costs
        self.least = {loop: options().threaded_cycles for loop in _loops(body) if _may_share(loop)}
        # Inner loops come first, because their decisions bear on those of the loops around them.
        for node in reversed(list(ir.walk(body))):
            if isinstance(node, ir.For) and any(map(_may_share, _loops(node.body))):
                self._weigh_stages(node)

    def _weigh_stages(self, outer: ir.For) -> None:
        """A stage that stays on one thread makes more traffic for the rest, so this repeats."""
        users: dict[ir.Buffer, dict[ir.Node, _Use]] = defaultdict(dict)
        for node in _statements(outer.body):
            for buffer, use in _uses(node).items():
                users[buffer][node] = use
        least, most = (k * options().threaded_cycles for k in (_LEAST_STAGE, _MOST_STAGE))
        loops, stepping = _loops(outer.body), _stepping(outer)
        stages = [loop for loop in loops if _may_share(loop)]
        shared = {*stages, *(x for x in loops if x not in stages and self.width([x]) > 1)}
        while True:
            for stage in stages:
                own = (uses[stage] for uses in users.values() if stage in uses)
                fresh = sum(use.bytes for use in own if use.syms & stepping)
                moved = sum(self._moved(stage, uses, shared) for uses in users.values())
                # Threads also share the wait for fresh data. Both amounts grow with the work.
                extra = (fresh * _FETCHING - moved * _CROSSING) / LINE
                gain = 1 + extra / max(self.costs.of(stage), 1)
                self.least[stage] = min(math.ceil(least / gain), most) if gain > 0 else most
            losers = {x for x in stages if x in shared and self.costs.of(x) < self.least[x]}
            if not losers:
                return
            shared -= losers

    def _moved(self, stage: ir.For, uses: dict[ir.Node, _Use], shared: set[ir.For]) -> int:
        """The bytes of one buffer that cross between cores because `stage` is shared.

        Two shared stages that cut the buffer alike keep each part on one core. If they cut it
        differently, the longer one pays, since the data must reach its threads in any case.
        """
        if (own := uses.get(stage)) is None:
            return 0
        moved = 0
        for other, use in uses.items():
            if other is stage or not (own.writes or use.writes):
                continue
            is_alike = own.cut is not None and own.cut == use.cut
            if other not in shared or not (is_alike or self.costs.of(other) > self.costs.of(stage)):
                moved = max(moved, min(own.bytes, use.bytes))
        return moved

    def width(self, block: Sequence[ir.Node]) -> int:
        """How many times faster the block would run if there were threads without end."""
        return round(self.costs.of_block(block) / max(self._span(block), 1)) or 1

    def _span(self, block: Sequence[ir.Node]) -> float:
        """The cycles that the block would take then."""
        total = 0.0
        for node in block:
            if isinstance(node, ir.If):
                total += max(map(self._span, ir.blocks(node)))
            elif not isinstance(node, ir.For):
                total += self.costs.of(node)
            elif _may_share(node) and self.costs.of(node) >= self.least[node]:
                total += max(self._span(node.body), options().chunk_cycles)
            else:
                total += cost.trips(node) * self._span(node.body)
        return total


def _uses(statement: ir.Node) -> dict[ir.Buffer, _Use]:
    found: dict[ir.Buffer, _Use] = {}

    def visit(node: ir.Node, loops: Sequence[tuple[set[Sym], int]]) -> None:
        """For each loop around `node`, `loops` has the symbols that it changes, and its trips."""
        if isinstance(node, ir.For):
            loops = [*loops, (_stepping(node), cost.trips(node))]
        for block in ir.blocks(node):
            for inner in block:
                visit(inner, loops)
        if not isinstance(node, nests.Nest | nests.Sort):
            return
        axes = [*node.axes, *([node.length] if isinstance(node, nests.Sort) else [])]
        for accesses, writes in (nests.fetches(node), False), (nests.targets(node), True):
            for access in accesses:
                parts = (x for x in nests.values([access]) if isinstance(x, nests.Access))
                syms = set[Sym]().union(*(x.offset.syms for x in parts))
                box = [axis for axis in axes if axis.index in syms]
                syms = syms.union(*(axis.lo.syms for axis in box))
                size = access.dtype.size * cost.points(box)
                size *= math.prod(trips for changed, trips in loops if changed & syms)
                cut = None
                if isinstance(statement, ir.For) and not access.lookups:
                    cut = _cut(statement, node, access)
                if old := found.get(access.buffer):
                    size, syms = max(size, old.bytes), syms | old.syms
                    cut = cut if cut == old.cut else None
                found[access.buffer] = _Use(size, writes or bool(old and old.writes), syms, cut)

    visit(statement, [])
    return found


def _cut(
    loop: ir.For, node: nests.Nest | nests.Sort, access: nests.Access
) -> tuple[Expr, Expr] | None:
    """The index of a loop may reach an address directly, or through the start of an axis."""
    step = access.offset.split(loop.index)[0]
    for axis in node.axes:
        if loop.index in axis.lo.syms:
            step += access.offset.split(axis.index)[0] * axis.lo.split(loop.index)[0]
    return None if step.value == 0 else (loop.count, step)
