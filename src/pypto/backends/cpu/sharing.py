"""Decides which independent loops are shared among threads.

A loop is shared if it takes long enough at launch. How long that is depends on where it stands.
The first job of a launch may have to wake the workers. Inside another loop they are awake, but
what one core has written and another reads must cross between their caches, at every step.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pypto._tuning import options
from pypto.analysis import cost
from pypto.backends.cpu import context
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Value
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.types import LINE, Type

# These two are relative to `threaded_cycles`. Workers that are awake need so many times less work.
_AWAKE = 4
# So many times more work outweighs the move of all that a core's own cache can hold.
_WHOLE_CACHE = 12
_CROSSING = 32  # It takes so many cycles to move a line to another core, and to take it back.


class Decision(NamedTuple):
    cycles: Expr  # One iteration takes so long.
    least_cycles: int  # The loop is shared if the whole of it takes so long.
    least_iterations: int  # That is so many iterations, if their tiles are full.
    width: int  # The loops inside one iteration can keep so many threads busy.


def plan(program: nests.Program, costs: cost.Costs) -> dict[ir.Node, Decision]:
    """A decision for each loop that may be shared."""
    planner = _Planner(costs)
    for loop in _outermost_loops(program.body):
        planner.least[loop] = options().threaded_cycles
        planner.visit(loop, is_awake=False)
    decisions: dict[ir.Node, Decision] = {}
    for loop, least in planner.least.items():
        if not _may_share(loop):
            continue
        cycles = costs.at_launch(loop.body, _varying(loop))
        iterations = max(-(-least // max(costs.of_block(loop.body), 1)), 2)
        if loop.count.hi >= iterations or (cycles.terms and _has_unbounded_work(loop)):
            decisions[loop] = Decision(cycles, least, iterations, planner.width(loop.body))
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
        if _is_ragged(loop):
            # The longest iteration may take a round more. Sharing only the loops inside takes
            # `1 / threads + 1 / width` of the time, less what that counts twice (Amdahl's law).
            rounds = (count + threads - 1) / threads + 1
            shares &= rounds * threads * width <= (count + count / 8) * (threads + width - 1)
    with r.when(shares):
        grain = (r.const(options().chunk_cycles) / cycles).max(1)
        r.call("fork_join", frame.context, r.address_of(task), environment, count, grain, width)
    with r.otherwise():
        r.call(task, environment, frame.context, 0, count)


def _has_unbounded_work(loop: ir.For) -> bool:
    """Whether an iteration may take much longer than it is likely to."""
    for node in ir.walk(loop.body):
        if isinstance(node, ir.For) and node.count.hi > cost.trips(node):
            return True
        if isinstance(node, nests.Nest) and any(x.capacity > cost.USUAL_LENGTH for x in node.axes):
            return True
    return False


def _varying(loop: ir.For) -> set[Sym]:
    """The symbols that have no value before the loop begins."""
    nodes = list(ir.walk([loop]))
    indices = {node.index for node in nodes if isinstance(node, ir.For)}
    return indices | {node.sym for node in nodes if isinstance(node, nests.Let)}


def _is_ragged(loop: ir.For) -> bool:
    """Whether some iterations may be much longer than others.

    The number of an independent loop's iterations does not count: that varies with the last tile.
    """
    syms, nodes = _varying(loop), ir.walk(loop.body)
    return any(isinstance(x, ir.For) and not x.parallel and x.count.syms & syms for x in nodes)


def _may_share(loop: ir.For) -> bool:
    return loop.may_be_parallel and loop.count.hi > 1


def _statements(block: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Those of a block and of its branches."""
    for node in block:
        if isinstance(node, ir.If):
            yield from _statements([*node.then, *node.otherwise])
        else:
            yield node


def _outermost_loops(block: Sequence[ir.Node]) -> list[ir.For]:
    return [node for node in _statements(block) if isinstance(node, ir.For)]


class _Use(NamedTuple):
    """How a statement uses a buffer."""

    bytes: int
    writes: bool
    cut: tuple[Expr, Expr] | None  # These are the trips of a loop, and its step in the buffer.


class _Planner:
    def __init__(self, costs: cost.Costs) -> None:
        self.costs = costs
        self.least: dict[ir.For, int] = {}

    def visit(self, outer: ir.For, is_awake: bool) -> None:
        """Finds the least work that is worth threads for each loop in `outer`."""
        threaded = options().threaded_cycles
        is_awake |= not outer.may_be_parallel and self.costs.of(outer) >= 2 * threaded
        loops = _outermost_loops(outer.body)
        self.least |= dict.fromkeys(loops, threaded // _AWAKE if is_awake else threaded)
        if stages := [loop for loop in loops if _may_share(loop)]:
            self._charge_for_traffic(stages, outer)
        for loop in loops:
            self.visit(loop, is_awake)

    def _charge_for_traffic(self, stages: Sequence[ir.For], outer: ir.For) -> None:
        """A stage that stays on one thread makes more traffic for the rest, so this repeats."""
        users: dict[ir.Buffer, dict[ir.Node, _Use]] = defaultdict(dict)
        for node in _statements(outer.body):
            for buffer, use in _uses(node).items():
                users[buffer][node] = use
        fork, most = self.least[stages[0]], _WHOLE_CACHE * options().threaded_cycles
        # A sequential loop among the statements counts as shared if the loops in it may be.
        shared = {x for x in _outermost_loops(outer.body) if self._holds_much_parallel_work(x)}
        while True:
            for stage in stages:
                moved = sum(self._moved(stage, uses, shared) for uses in users.values())
                gain = 1 - moved / LINE * _CROSSING / max(self.costs.of(stage), 1)
                self.least[stage] = min(round(fork / gain), most) if gain > 0 else most
            losers = {x for x in stages if x in shared and self.costs.of(x) < self.least[x]}
            if not losers:
                return
            shared -= losers

    def _holds_much_parallel_work(self, loop: ir.For) -> bool:
        inner = (x for x in ir.walk([loop]) if isinstance(x, ir.For) and _may_share(x))
        enough = options().threaded_cycles * (1 if loop.may_be_parallel else _WHOLE_CACHE) // _AWAKE
        return any(self.costs.of(x) >= enough for x in inner)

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
            lets = (x.sym for x in _statements(node.body) if isinstance(x, nests.Let))
            loops = [*loops, ({node.index, *lets}, cost.trips(node))]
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
                size = access.dtype.size * cost.points(x for x in axes if x.index in syms)
                size *= math.prod(trips for changed, trips in loops if changed & syms)
                cut = None
                if isinstance(statement, ir.For) and not access.lookups:
                    cut = _cut(statement, node, access)
                old = found.get(access.buffer, _Use(0, False, cut))
                cut = cut if cut == old.cut else None
                found[access.buffer] = _Use(max(size, old.bytes), writes or old.writes, cut)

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
