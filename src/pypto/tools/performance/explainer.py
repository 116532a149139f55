"""`pypto.explain`: what the compiler made of each line of a kernel, as data and as text."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from pypto.backends.cpu import compiler, llvm
from pypto.backends.cpu.target import Target
from pypto.backends.gpu import host
from pypto.backends.gpu.compiler import Schedule, Traits
from pypto.ir import printer, remarks
from pypto.ir import tile as ir
from pypto.passes.tile.aliasing import Pattern
from pypto.passes.tile.strides import Step
from pypto.runtime import hooks
from pypto.tools import terminal
from pypto.tools.performance import listing
from pypto.tools.performance.decisions import Decisions
from pypto.tools.performance.history import History
from pypto.tools.performance.session import Tool

Listing = tuple[str, str]  # a title, and the code under it


@dataclass(frozen=True)
class ExplainedLine:
    file: str
    line: int
    source: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class ExplainedKernel:
    """One compilation. `notes` are about the whole of it, such as why it was needed."""

    name: str
    signature: str
    notes: tuple[str, ...]
    lines: tuple[ExplainedLine, ...]
    listings: tuple[Listing, ...]


class explain(Tool):
    """Says what the compiler made of the kernels that any thread launches in the block.

    The end of the block prints the report, unless `quiet`. The object has it too: `str()` gives the
    text, and `kernels` its parts. `kernel`, or its name, picks one. `ir` adds the IR after each
    pass, and `asm` the assembly.
    """

    def __init__(
        self,
        kernel: Callable[..., object] | str | None = None,
        *,
        ir: bool = False,
        asm: bool = False,
        quiet: bool = False,
    ) -> None:
        super().__init__(quiet)
        self._name = getattr(kernel, "__name__", kernel)
        if not isinstance(self._name, str | None):
            raise TypeError(f"explain takes a kernel or its name, and not {kernel!r}")
        self._shows_ir, self._shows_assembly = ir, asm
        self._history = History()
        self._explained: dict[Hashable, ExplainedKernel] = {}

    @property
    def kernels(self) -> list[ExplainedKernel]:
        """In the order of their first launches."""
        return list(self._explained.values())

    def _traced(self, tracing: hooks.Tracing) -> None:
        self._history.add(tracing)

    def _loading(self, function: ir.Function, pattern: Pattern, target: Target) -> None:
        if not self._wants(function, key := (function, pattern, target)):
            return
        with remarks.listening() as heard:
            generated = compiler.generate(function, pattern, target)
        decisions, notes = Decisions(heard), list(self._history.notes(function, pattern))
        for k in pattern.constants:
            layout = "in strips" if generated.layouts[k] else "in its plain layout"
            notes.append(f"the prepacked {function.params[k].buffer.name} is read {layout}")
        notes += _strided(function, pattern, decisions)
        lines = [ExplainedLine(*at, listing.text(at), (*x,)) for at, x in decisions.notes().items()]
        listings = list(_after_each_pass(function, decisions)) if self._shows_ir else []
        if self._shows_assembly:
            listings.append(("assembly", llvm.assembly(generated.module.text(), target)))
        self._add(key, function, notes, lines, listings)

    def _scheduled(
        self, function: ir.Function, pattern: Pattern, traits: Traits, schedule: Schedule
    ) -> None:
        if not self._wants(function, key := (function, pattern, traits)):
            return
        notes = list(self._history.notes(function, pattern))
        if traits.sizes:
            notes.append(f"planned for dynamic axes of about {list(traits.sizes)}")
        listings = [("buffer IR", printer.text(schedule.program))] if self._shows_ir else []
        listings.append(("host", host.source(schedule)))
        for k, kernel in enumerate(schedule.kernels):
            place, code = listing.place(listing.line_of(kernel.position)), kernel.code
            listings.append((f"kernel{k}: {place}, {code.warps} warps", code.source))
        self._add(key, function, notes, (), listings)

    def _wants(self, function: ir.Function, key: Hashable) -> bool:
        return self._name in (None, function.name) and key not in self._explained

    def _add(
        self,
        key: Hashable,
        function: ir.Function,
        notes: Sequence[str],
        lines: Sequence[ExplainedLine],
        listings: Sequence[Listing],
    ) -> None:
        self._explained[key] = ExplainedKernel(
            function.name, listing.signature(function), (*notes,), (*lines,), (*listings,)
        )

    def _text(self, stream: TextIO | None) -> str:
        texts, latest = [], dict[str, object]()
        for kernel in self.kernels:
            is_repeated = bool(kernel.lines) and kernel.lines == latest.get(kernel.name)
            texts.append("\n".join(_report(kernel, is_repeated, stream)))
            latest[kernel.name] = kernel.lines
        named = f" named {self._name!r}" if self._name else ""
        return "\n\n".join(texts) or f"No kernel{named} ran on the CPU back end or a GPU."


def _strided(function: ir.Function, pattern: Pattern, decisions: Decisions) -> Iterator[str]:
    for ref, spacing in zip(function.params, pattern.spacings):
        if spacing:
            way = "is used in place"
            if spacing.steps[-1] is Step.GIVEN:
                way = "is copied, since its last axis is not dense"
            elif line := decisions.reshaped.get(ref.buffer.name):
                way = f"is copied, since no strides express its shape at {listing.place(line)}"
            yield f"{ref.buffer.name} is not contiguous, and {way}"


def _after_each_pass(function: ir.Function, decisions: Decisions) -> Iterator[Listing]:
    before = ""
    for module, result in [("tracing", function), *decisions.passes]:
        title, text = f"after {module.rpartition('.')[2]}", printer.text(result)
        yield (f"{title}: no change", "") if text == before else (title, text)
        before = text


def _report(kernel: ExplainedKernel, is_repeated: bool, stream: TextIO | None) -> Iterator[str]:
    yield terminal.paint(kernel.signature, "bold", stream)
    yield from (
        f"  {terminal.paint(terminal.printable(x), 'yellow', stream)}" for x in kernel.notes
    )
    yield from ["  its lines are as before"] * is_repeated
    for x in () if is_repeated else kernel.lines:
        place = terminal.paint(listing.place(ir.Position(x.file, x.line)), "cyan", stream)
        yield f"  {place}  {listing.shortened(x.source)}"
        yield from (f"      {terminal.printable(note)}" for note in x.notes)
    for title, code in kernel.listings:
        yield terminal.paint(f"\n--- {title}", "bold", stream)
        yield from [code.rstrip()] * bool(code)
