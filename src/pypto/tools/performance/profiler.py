"""Compiles kernels with probes, and turns what they count into time by source line."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from pypto.backends.cpu import compiler
from pypto.backends.cpu.target import Target
from pypto.ir import nests, remarks
from pypto.ir import tile as ir
from pypto.language import observing
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime import executable, hooks, linker
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.performance import listing, probes
from pypto.tools.performance.decisions import Decisions
from pypto.tools.performance.observers import Labelled, Labeller
from pypto.tools.performance.timeline import Timeline


@dataclass
class Cost:
    nanoseconds: float = 0
    bytes: int = 0
    flops: int = 0


class Profile:
    """Of one compiled kernel."""

    def __init__(self, function: ir.Function, probed: probes.Probes, decisions: Decisions) -> None:
        self.function, self.probes, self.decisions = function, probed, decisions

    def launches(self) -> tuple[int, int]:
        """Their number, and the nanoseconds of the fastest."""
        words = self.probes.totals()[0]
        return int(words[probes.RUNS]), int(words[probes.FASTEST])

    def lines(self) -> dict[ir.Position, Cost]:
        """The times add up to that of the launches. What no line explains is the kernel's own."""
        totals, found = self.probes.totals().tolist(), defaultdict[ir.Position, Cost](Cost)

        def visit(site: probes.Site, wall: float) -> None:
            # Threads overlap, so the statements of a loop share its time by their busy time.
            busy = [totals[child.number][probes.NANOSECONDS] for child in site.children]
            whole = max(totals[site.number][probes.NANOSECONDS], sum(busy), 1)
            for child, time in zip(site.children, busy):
                visit(child, wall * time / whole)
            if totals[site.number][probes.RUNS]:
                cost = found[listing.line_of(getattr(site.node, "position", None))]
                cost.nanoseconds += wall * (1 - sum(busy) / whole)
                cost.bytes += totals[site.number][probes.BYTES]
                cost.flops += totals[site.number][probes.FLOPS]

        visit(self.probes.sites[0], totals[0][probes.NANOSECONDS])
        return found


class Profiler:
    def __init__(self, timeline: Timeline | None = None) -> None:
        self.profiles: list[Profile] = []
        self.names: list[dict[str, Any]] = []
        self._timeline = timeline

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Kernels that are called meanwhile are compiled again, and stay profiled."""
        executable.warm_up()
        JitCallableWrapper._kernel_module_cache.clear()
        with (
            mock.patch.object(hooks, "load_kernel", self._load),
            mock.patch.object(observing, "observer", Labeller() if self._timeline else None),
        ):
            yield

    def _load(self, function: ir.Function, pattern: Pattern, target: Target) -> linker.Loaded:
        with linker.lock:
            probed = probes.Probes(target, self._timeline, len(self.names))
            with remarks.listening() as heard:
                kernel = compiler.generate(function, pattern, target, probed)
            for routine in probed.routines():
                kernel.module.add(routine, export=True)
            self.names += (_event(function, site.node) for site in probed.sites)
            self.profiles.append(Profile(function, probed, Decisions(heard)))
            binary = compiler.Compilation(target).of_kernel(kernel)
            routine_of = self._timeline.routine if self._timeline else linker.routine
            loaded = linker.link(binary, lambda name: routine_of(name, target))
            vars(loaded)["profiler"] = self  # the code has the addresses of its counters
            return loaded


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
        "name": ", ".join(labels) or listing.source(line, 60) or listing.place(line),
        "cat": "line",
        "args": {"kernel": function.name, "file": line.file, "line": line.line},
    }
