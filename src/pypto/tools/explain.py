"""Runs a program, and shows by source line what the compiler made of each kernel:
what was fused, which loops run in parallel or why not, and why a kernel was compiled again.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import TextIO
from unittest import mock

from pypto.backends.cpu import compiler, llvm
from pypto.backends.cpu.target import Target
from pypto.ir import printer, remarks
from pypto.ir import tile as ir
from pypto.language import observing
from pypto.passes.aliasing import Pattern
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
            mock.patch.object(observing, "observer", Namer()),
            terminal.progress(lambda: terminal.counted(len(explainer.reports), "kernel")),
        ):
            status = script.run(options)
        named = f" named {options.kernel!r}" if options.kernel else ""
        nothing = f"No kernel{named} was compiled for the CPU back end."
        print("\n\n".join(explainer.reports) or nothing, file=out)
    return status


class _Explainer:
    def __init__(self, options: argparse.Namespace, out: TextIO) -> None:
        self.options, self.out = options, out
        self.history, self.reports = History(), list[str]()
        self._latest: dict[str, object] = {}

    def load(self, function: ir.Function, pattern: Pattern, target: Target) -> linker.Loaded:
        """The program gets the very code that it would get otherwise."""
        if self.options.kernel in (None, function.name):
            with linker.lock:
                self.reports.append("\n".join(self._report(function, pattern, target)))
        return linker.kernel(function, pattern, target)

    def _report(self, function: ir.Function, pattern: Pattern, target: Target) -> Iterator[str]:
        with remarks.listening() as heard:
            generated = compiler.generate(function, pattern, target)
        decisions = Decisions(heard)
        yield terminal.paint(listing.signature(function), "bold", self.out)
        for reason in self.history.reasons(function, pattern):
            yield f"  {terminal.paint('compiled again', 'yellow', self.out)}: {reason}"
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
