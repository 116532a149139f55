"""Compiles a kernel with probes, and turns what they count into time by source line."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pypto.backends.cpu import compiler
from pypto.backends.cpu.target import Target
from pypto.ir import nests, remarks
from pypto.ir import tile as ir
from pypto.language.naming import Labelled
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime import linker
from pypto.tools.performance import listing, probes
from pypto.tools.performance.decisions import Decisions
from pypto.tools.performance.timeline import Timeline


class Cost(NamedTuple):
    nanoseconds: float = 0
    bytes: int = 0
    flops: int = 0


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs)))


class Probed:
    """`loaded` is the code, which counts its launches here."""

    def __init__(
        self, function: ir.Function, pattern: Pattern, target: Target, timeline: Timeline | None
    ) -> None:
        self.function, self.pattern, self.timeline = function, pattern, timeline
        self._probes = probes.Probes(target, timeline)
        with remarks.listening() as heard:
            kernel = compiler.generate(function, pattern, target, self._probes)
        self.decisions = Decisions(heard)
        for routine in self._probes.routines():
            kernel.module.add(routine, export=True)
        if timeline:
            timeline.names += (_event(function, site.node) for site in self._probes.sites)
        binary = compiler.Compilation(target).of_kernel(kernel)
        routine_of = timeline.routine if timeline else linker.routine
        self.loaded = linker.link(binary, lambda name: routine_of(name, target))
        vars(self.loaded)["probes"] = self._probes  # The code has the addresses of its counters.

    def launches(self) -> tuple[int, int]:
        """Their number, and the nanoseconds of the fastest."""
        words = self._probes.rows()[:, 0]
        fastest = min(filter(None, words[:, probes.FASTEST].tolist()), default=0)
        return int(words[:, probes.RUNS].sum()), fastest

    def costs(self) -> Iterator[tuple[ir.Position, Cost]]:
        """Of each statement that ran, by its line. The times add up to that of the launches."""
        totals = self._probes.rows().sum(0).tolist()

        def visit(site: probes.Site, wall: float) -> Iterator[tuple[ir.Position, Cost]]:
            # Threads overlap, so the statements of a loop share its time by their busy time.
            words = totals[site.number]
            busy = [totals[child.number][probes.NANOSECONDS] for child in site.children]
            whole = max(words[probes.NANOSECONDS], sum(busy), 1)
            for child, time in zip(site.children, busy):
                yield from visit(child, wall * time / whole)
            if words[probes.RUNS]:
                own = wall * (1 - sum(busy) / whole)
                line = listing.line_of(getattr(site.node, "position", None))
                yield line, Cost(own, words[probes.BYTES], words[probes.FLOPS])

        return visit(self._probes.sites[0], totals[0][probes.NANOSECONDS])


def by_line(kernels: Iterable[Probed]) -> dict[ir.Position, Cost]:
    found = defaultdict(list)
    for kernel in kernels:
        for line, cost in kernel.costs():
            found[line].append(cost)
    return {line: total(costs) for line, costs in found.items()}


def _event(function: ir.Function, node: ir.Node | nests.Program) -> dict[str, Any]:
    if isinstance(node, nests.Program):
        return {
            "name": function.name,
            "cat": "kernel",
            "args": {"signature": listing.signature(function)},
        }
    line = listing.line_of(node.position)
    # A loop goes by the labels of its statements, which are often too short for spans of their own.
    labels = dict.fromkeys(
        x.position.label for x in ir.walk([node]) if isinstance(x.position, Labelled)
    )
    return {
        "name": ", ".join(labels)
        or listing.shortened(listing.text(line), 60)
        or listing.place(line),
        "cat": "line",
        "args": {"kernel": function.name, "file": line.file, "line": line.line},
    }
