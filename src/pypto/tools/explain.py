"""Runs a program, and shows by source line what the compiler made of each kernel:
which release it is for, what was fused, which loops run in parallel or why not, and
why a kernel was compiled again.
For the GPU back end it shows the generated Triton, and the Python that launches it.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import TextIO
from unittest import mock

from pypto.backends.cpu import compiler, llvm
from pypto.backends.cpu.target import Target
from pypto.backends.gpu import compiler as gpu
from pypto.backends.gpu import host
from pypto.compat import dialect
from pypto.compat.releases import Release
from pypto.frontend.traced import Traced
from pypto.ir import printer, remarks
from pypto.ir import tile as ir
from pypto.language import observing
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime import executable, hooks, linker
from pypto.tools import script, terminal
from pypto.tools.performance import listing
from pypto.tools.performance.decisions import Decisions
from pypto.tools.performance.observers import Namer
from pypto.tools.performance.recompiles import History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", "--kernel", metavar="NAME", help="only the kernels of this name")
    add("--ir", action="store_true", help="also show the IR after each pass")
    add("--asm", action="store_true", help="also show the assembly")
    add("-o", "--output", metavar="FILE", help="write the report here, not to standard output")
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    with terminal.output(options.output, sys.stdout) as out:
        explainer = _Explainer(options, out)
        executable.warm_up()
        with (
            mock.patch.object(hooks, "on_trace", explainer.history.traced),
            mock.patch.object(hooks, "load_kernel", explainer.load),
            mock.patch.object(hooks, "on_schedule", explainer.scheduled),
            mock.patch.object(observing, "observer", explainer.watcher),
            terminal.progress(lambda: terminal.counted(len(explainer.reports), "kernel")),
        ):
            status = script.run(options)
        if status and not explainer.reports:
            terminal.spare(out)
        named = f" named {options.kernel!r}" if options.kernel else ""
        nothing = f"No kernel{named} was compiled for the CPU or a GPU."
        print("\n\n".join(explainer.reports) or nothing, file=out)
    return status


class _Watcher(Namer):
    """Also notes the dialect of each kernel that is not head's."""

    def __init__(self) -> None:
        super().__init__()
        self._dialects: dict[Traced, str] = {}

    def finish(self, traced: Traced) -> None:
        super().finish(traced)
        if (found := dialect.current()).release is not Release.HEAD:
            self._dialects[traced] = str(found)

    def dialect_of(self, function: ir.Function) -> str:
        return next((x for traced, x in self._dialects.items() if traced.function is function), "")


class _Explainer:
    def __init__(self, options: argparse.Namespace, out: TextIO) -> None:
        self.options, self.out = options, out
        self.history, self.reports = History(), list[str]()
        self.watcher = _Watcher()
        self._latest: dict[str, object] = {}

    def load(self, function: ir.Function, pattern: Pattern, target: Target) -> linker.Loaded:
        """The program gets the very code that it would get otherwise."""
        if self.options.kernel in (None, function.name):
            with linker.lock:
                self.reports.append("\n".join(self._report(function, pattern, target)))
        return linker.kernel(function, pattern, target)

    def scheduled(
        self, function: ir.Function, pattern: Pattern, traits: gpu.Traits, schedule: gpu.Schedule
    ) -> None:
        if self.options.kernel not in (None, function.name):
            return
        lines = list(self._heading(function, pattern))
        if traits.sizes:
            lines.append(f"  planned for dynamic axes of about {list(traits.sizes)}")
        if self.options.ir:
            lines += [self._title("buffer IR"), printer.text(schedule.program).rstrip()]
        lines += [self._title("host"), host.source(schedule).rstrip()]
        for k, kernel in enumerate(schedule.kernels):
            place, code = listing.place(listing.line_of(kernel.position)), kernel.code
            lines += [self._title(f"kernel{k}: {place}, {code.warps} warps"), code.source.rstrip()]
        self.reports.append("\n".join(lines))

    def _heading(self, function: ir.Function, pattern: Pattern) -> Iterator[str]:
        yield terminal.paint(listing.signature(function), "bold", self.out)
        if described := self.watcher.dialect_of(function):
            yield f"  dialect: {terminal.printable(described)}"
        for reason in self.history.reasons(function, pattern):
            yield f"  {terminal.paint('compiled again', 'yellow', self.out)}: {reason}"
        if reason := self.history.why_unguarded(function):
            yield f"  {terminal.paint('traced at each launch', 'yellow', self.out)}: {reason}"

    def _report(self, function: ir.Function, pattern: Pattern, target: Target) -> Iterator[str]:
        with remarks.listening() as heard:
            generated = compiler.generate(function, pattern, target)
        decisions = Decisions(heard)
        yield from self._heading(function, pattern)
        for k in pattern.constants:
            layout = "in strips" if generated.layouts[k] else "in its plain layout"
            name = terminal.printable(function.params[k].buffer.name)
            yield f"  the prepacked {name} is read {layout}"
        notes = decisions.notes()
        if notes == self._latest.get(function.name):
            yield "  its lines are as before"
        else:
            for line, texts in notes.items():
                place = terminal.paint(listing.place(line), "cyan", self.out)
                yield f"  {place}  {listing.source(line)}"
                yield from (f"      {terminal.printable(text)}" for text in texts)
        self._latest[function.name] = notes
        if self.options.ir:
            before = ""
            for module, result in [("tracing", function), *decisions.passes]:
                text = printer.text(result)
                yield self._title(
                    f"after {module.rpartition('.')[2]}{': no change' * (text == before)}"
                )
                yield from [text.rstrip()] * (text != before)
                before = text
        if self.options.asm:
            yield self._title("assembly")
            yield llvm.assembly(generated.module.text(), target).rstrip()

    def _title(self, text: str) -> str:
        return terminal.paint(f"\n--- {text}", "bold", self.out)
