"""From a function, or the name of a shared routine, to object files."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from pypto._tuning import options
from pypto.backends.cpu import kernel, llvm, pipeline
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import micro_kernel
from pypto.backends.cpu.routines import aliases, checkpoint, pool, sort, transpose
from pypto.backends.cpu.target import Target
from pypto.ir import tile as ir
from pypto.ir.overflow import Limits
from pypto.passes.tile import aliasing

_MAX_THREADS = 8  # Python generates code no faster than a few threads compile it.

# Each by the symbol that other code calls.
ROUTINES: dict[str, Callable[[Target], Module]] = {
    aliases.NAME: aliases.build,
    "checkpoint": checkpoint.build,
    "fork_join": pool.build,
    "sort_keys": sort.build,
    **{transpose.name(x): functools.partial(transpose.build, x) for x in transpose.ELEMENTS},
    **micro_kernel.routines(),
}


@dataclass(frozen=True)
class Binary:
    objects: Sequence[bytes]
    exports: list[str]
    routines: list[str]  # that it calls
    shared_bytes: int = 0
    thread_bytes: int = 0
    # For each parameter, the fields of its `Strips`, if it has that layout.
    layouts: Sequence[Sequence[Any] | None] = dataclasses.field(default=(), kw_only=True)


def generate(
    function: ir.Function,
    pattern: aliasing.Pattern,
    target: Target,
    probe: kernel.Probe = kernel.no_probe,
    progress: Callable[[Module], None] = lambda module: None,
) -> kernel.Kernel:
    program, written = pipeline.lower(function, pattern, target), aliasing.written(function)
    return kernel.generate(program, pattern, written, Limits(function), target, probe, progress)


class Compilation:
    """Gives a module to LLVM in parts, which other threads compile while this one goes on.

    It calls `prepare` with the name of each shared routine that the module needs, before it waits.
    """

    def __init__(
        self, target: Target, prepare: Callable[[str], object] = lambda name: None
    ) -> None:
        self._target, self._prepare = target, prepare
        self._objects: list[Future[bytes]] = []

    def of_function(self, function: ir.Function, pattern: aliasing.Pattern) -> Binary:
        return self.of_kernel(generate(function, pattern, self._target, progress=self._start))

    def of_kernel(self, generated: kernel.Kernel) -> Binary:
        binary = self.of_module(generated.module, generated.shared_bytes, generated.thread_bytes)
        return dataclasses.replace(binary, layouts=generated.layouts)

    def of_module(self, module: Module, *scratch: int) -> Binary:
        self._start(module, is_complete=True)
        routines = [name for name in module.imports if name in ROUTINES]
        for name in routines:
            self._prepare(name)
        return Binary([x.result() for x in self._objects], module.exports, routines, *scratch)

    def _start(self, module: Module, *, is_complete: bool = False) -> None:
        for text in module.take_parts(options().part_length, is_complete=is_complete):
            if len(self._objects) >= _MAX_THREADS:
                self._objects[-_MAX_THREADS].result()
            self._objects.append(llvm.start_object_code(text, self._target))


def compile_routine(name: str, target: Target) -> Binary:
    return Compilation(target).of_module(ROUTINES[name](target))
