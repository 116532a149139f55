"""Divides a program into kernels.

A statement joins the kernel before it unless a launch of its own is modelled to be faster. A loop
or a branch either runs inside a kernel, or is *opened*: its body is then divided in the same way,
an independent loop becomes part of the grid of those kernels, and the host runs a dependent one.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from pypto.analysis import effects
from pypto.backends.gpu import loops, lowering, statements, tiling
from pypto.backends.gpu.regions import Facts, Region
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym, expr

_LIKELY_BLIND_TRIPS = 8  # of a loop whose length only the device knows
# A kernel is planned anew for each statement that joins it, so it stops growing at this many.
_MAX_JOINED = 48


@dataclass(eq=False, slots=True)
class Stage(ir.Node):
    """One kernel. Before its own statements it repeats the `Let`s and tests that enclose it."""

    tiling: tiling.Tiling


@dataclass(eq=False, slots=True)
class Opened(nests.For):
    """Runs for `range(bound)`, which the host knows. The device skips what is past `count`."""

    bound: Expr = dataclasses.field(kw_only=True)
    likely: int = dataclasses.field(kw_only=True)


@dataclass(eq=False, slots=True)
class Fetch(ir.Node):
    """The host waits for the device, and reads `sym` from the start of `buffer`."""

    sym: Sym
    buffer: ir.Buffer


class _Plan(NamedTuple):
    time: float
    steps: list[ir.Node]


def run(program: nests.Program, machine: tiling.Machine, dims: Sequence[int]) -> list[ir.Node]:
    """The steps for dynamic axes of about the lengths `dims`. They are right for any lengths."""
    guesses = dict(zip(program.dims, dims))
    for node in ir.walk(program.body):
        if isinstance(node, nests.For) and node.count.syms <= guesses.keys():
            guesses.setdefault(node.index, (tiling.trips(node, guesses) - 1) // 2)
        elif (
            isinstance(node, nests.Let)
            and isinstance(node.value, nests.Index)
            and node.value.expr.syms <= guesses.keys()
        ):
            guesses.setdefault(node.sym, scalar.evaluate(node.value.expr, guesses))
    setting = tiling.Setting(machine, guesses, frozenset(program.dims))
    return _Planner(program).block(program.body, set(program.locals), setting).steps


class _Planner:
    def __init__(self, program: nests.Program) -> None:
        self.facts = Facts()
        self.fetched = lowering.host_syms(program.body)

    def mentions(self, block: Sequence[ir.Node]) -> list[set[ir.Buffer]]:
        """The buffers that each statement needs, also for the `Let`s that it may repeat."""
        sources: dict[Sym, set[ir.Buffer]] = {}
        found = []
        for statement in block:
            nodes = list(ir.walk([statement]))
            buffers = {buffer for node in nodes for buffer in nests.buffers(node)}
            for sym in sources.keys() & set().union(*map(effects.syms_used, nodes)):
                buffers |= sources[sym]
            if isinstance(statement, nests.Let):
                sources[statement.sym] = buffers
            found.append(buffers)
        return found

    def block(self, block: Sequence[ir.Node], own: Set[ir.Buffer], where: tiling.Setting) -> _Plan:
        """Nothing outside the block needs what it leaves in the buffers `own`."""
        mentions = self.mentions(block)
        total = Counter(buffer for buffers in mentions for buffer in buffers)
        fetches = [x for x in block if isinstance(x, nests.Let) and x.sym in self.fetched]
        where = dataclasses.replace(where, known=where.known | {let.sym for let in fetches})

        def private(start: int, stop: int) -> set[ir.Buffer]:
            inside = Counter(buffer for buffers in mentions[start:stop] for buffer in buffers)
            return {b for b, count in inside.items() if b in own and count == total[b]}

        def kernel(start: int, stop: int) -> _Plan:
            return self.kernel(block[start:stop], private(start, stop), where)

        whole = None if fetches or lowering.needs_host(block) else kernel(0, len(block))
        if whole and whole.time <= 1.25 * tiling.LAUNCH:
            return whole
        plans: list[_Plan] = []
        start: int | None = None  # of the last plan, while that is a kernel that can grow
        for k, node in enumerate(block):
            if node in fetches or lowering.needs_host([node]):
                plans.append(self.on_host(node, private(k, k + 1), where))
                start = None
                continue
            alone = best = whole if whole and len(block) == 1 else kernel(k, k + 1)
            if ir.blocks(node):
                opened = self.opened(node, private(k, k + 1), where)
                best = opened if opened and opened.time < alone.time else alone
            joined = None if start is None or k - start >= _MAX_JOINED else kernel(start, k + 1)
            if joined and joined.time <= plans[-1].time + best.time:
                plans[-1] = joined
            else:
                plans.append(best)
                start = k if best is alone and best.time else None
        parts = _Plan(sum(x.time for x in plans), [step for x in plans for step in x.steps])
        return whole if whole and whole.time <= parts.time else parts

    def kernel(self, body: Sequence[ir.Node], own: Set[ir.Buffer], where: tiling.Setting) -> _Plan:
        lets: list[ir.Node] = [node for node in body if isinstance(node, nests.Let)]
        region = Region(body, own | statements.locals_of(body), self.facts)
        if not (region.nests or region.has_checks):
            return _Plan(0, lets)
        chosen = tiling.choose(region, where)
        position = (region.nests or body)[0].position
        return _Plan(chosen.time, [Stage(chosen, position=position), *lets])

    def on_host(self, node: ir.Node, own: Set[ir.Buffer], where: tiling.Setting) -> _Plan:
        if isinstance(node, nests.Let):
            return _Plan(tiling.LAUNCH, [Fetch(node.sym, *nests.buffers(node))])
        if isinstance(node, nests.For):
            node = dataclasses.replace(node, parallel=False)
        plan = self.opened(node, own, where) if ir.blocks(node) else _Plan(tiling.LAUNCH, [node])
        assert plan
        return plan

    def opened(self, node: ir.Node, own: Set[ir.Buffer], where: tiling.Setting) -> _Plan | None:
        if isinstance(node, ir.If):
            then, otherwise = (self.block(side, own, where) for side in ir.blocks(node))
            is_known = node.condition.syms <= where.known
            time = max(then.time, otherwise.time) if is_known else then.time + otherwise.time
            return _Plan(time, [ir.If(node.condition, then.steps, otherwise.steps)])
        assert isinstance(node, nests.For)
        likely, most = tiling.trips(node, where.guesses), node.count.interval[1]
        if node.count.syms <= where.known:
            bound = node.count
        elif most <= loops.AHEAD:
            bound, likely = expr(most), likely if node.parallel else max(most, 1)
        else:
            return self.blind(node, where) if node.parallel else None
        plans = [self.loop(node, bound, likely, where)]
        is_splittable = not (node.parallel or lowering.needs_host([node]))
        rounds = loops.distributed(node, likely) if is_splittable else None
        if rounds and rounds.count.syms <= where.known:
            where.guesses[rounds.index] = 0
            plans.append(
                self.loop(rounds, rounds.count, tiling.trips(rounds, where.guesses), where)
            )
        return min(plans, key=lambda plan: plan.time)

    def blind(self, node: nests.For, where: tiling.Setting) -> _Plan:
        """For an independent loop whose length only the device knows.

        Either it is dealt out to enough programs to fill the GPU, or its first iterations are
        launched in stages, whether they exist or not, and only the rest are dealt out.
        """
        hands = max(2 * where.machine.processors // where.copies, _LIKELY_BLIND_TRIPS)
        whole = self.loop(loops.dealt(node, hands), expr(hands), _LIKELY_BLIND_TRIPS, where)
        first = self.loop(node, expr(loops.AHEAD), _LIKELY_BLIND_TRIPS, where)
        if whole.time <= first.time + tiling.LAUNCH:
            return whole
        rest = self.loop(loops.dealt(node, hands, loops.AHEAD), expr(hands), hands, where)
        return _Plan(first.time + tiling.LAUNCH, first.steps + rest.steps)

    def loop(self, node: nests.For, bound: Expr, likely: int, where: tiling.Setting) -> _Plan:
        if node.parallel:
            inner = dataclasses.replace(where, copies=where.copies * likely)
        else:
            inner = dataclasses.replace(where, known=where.known | {node.index})
        time, body = self.block(node.body, set(node.locals), inner)
        own = tuple(statements.locals_of([node, *body]))
        loop = Opened(node.index, node.count, body, node.parallel, own, bound=bound, likely=likely)
        return _Plan(time if node.parallel else time * likely, [loop])
