"""The compiled kernels of the process, and the conditions under which each may be used."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pypto._locks import cached_property
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.traced import Traced
from pypto.ir import printer
from pypto.ir import tile as ir
from pypto.language.interface import Parameter
from pypto.runtime.hooks import Tracing
from pypto.runtime.kernel import Kernel

_CAPACITY = 1024  # Beyond this many kernels the oldest are forgotten.

_numbers = itertools.count()


@dataclass(eq=False)
class Entry:
    number: int
    key: str  # It describes the call: the function's code, the tensors and the options.
    guards: Guards  # They cover all else that the trace read.
    kernel: Kernel
    tracing: Tracing  # for tools, which may ask about it at any later time

    @cached_property
    def program(self) -> bytes | None:
        return _program(self.kernel.traced)


class KernelCache(dict[int, Entry]):
    """One key may have several entries, so a flag that alternates compiles nothing again."""

    def find(
        self, key: str, roots: Sequence[object], parameters: Collection[Parameter]
    ) -> tuple[Entry, Sequence[float]] | None:
        """The entry whose guards hold for a kernel and its non-tensor arguments, and its floats."""
        for entry in self._entries(key):
            check = entry.kernel.traced.interface.suits(parameters) and entry.guards.check
            if check and (floats := check.passed(roots)) is not None:
                return entry, floats
        return None

    def add(self, key: str, tracing: Tracing) -> Entry:
        """Makes an entry for a new trace. It shares the code of any that gave the same program."""
        traced, guards, earlier = tracing.traced, tracing.guards, self._entries(key)
        program = _program(traced) if earlier else None
        twin = next((x for x in earlier if x.program == program), None) if program else None
        kernel = Kernel(traced, twin.kernel.executable if twin else None)
        entry = Entry(next(_numbers), key, guards, kernel, tracing)
        # Without guards, an entry is kept only for the sake of its code.
        if guards.check or (not twin and _is_shareable(traced)):
            self[entry.number] = entry
        while len(self) > _CAPACITY:
            del self[next(iter(self))]
        return entry

    def _entries(self, key: str) -> list[Entry]:
        return [entry for entry in reversed(self.values()) if entry.key == key]


def _is_shareable(traced: Traced) -> bool:
    """Whether the IR says all that the compiled code does, which it cannot of Python callbacks."""
    return traced.runs and not (traced.runner or traced.function.callbacks)


def _program(traced: Traced) -> bytes | None:
    """A hash of the IR. It covers the source lines and the messages too, for errors at run time."""
    if not _is_shareable(traced):
        return None
    positions = [node.position for node in ir.walk(traced.function.body)]
    text = f"{printer.text(traced.function)}{positions!a}{traced.function.sites!a}"
    return hashlib.sha256(text.encode()).digest()
