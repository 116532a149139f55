"""From a function, or the name of a shared routine, to an object file."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pypto.backends.cpu import kernel, llvm, pipeline
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import micro_kernel
from pypto.backends.cpu.routines import aliases, checkpoint, pool, sort, transpose
from pypto.backends.cpu.target import Target
from pypto.ir import tile as ir
from pypto.ir.overflow import Limits
from pypto.passes.tile import aliasing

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
    code: bytes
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
) -> kernel.Kernel:
    program = pipeline.lower(function, pattern, target)
    return kernel.generate(
        program, pattern, aliasing.written(function), Limits(function), target, probe
    )


def compile_kernel(function: ir.Function, pattern: aliasing.Pattern, target: Target) -> Binary:
    return compile_generated(generate(function, pattern, target), target)


def compile_generated(generated: kernel.Kernel, target: Target) -> Binary:
    binary = compile_module(
        generated.module, target, generated.shared_bytes, generated.thread_bytes
    )
    return dataclasses.replace(binary, layouts=generated.layouts)


def compile_routine(name: str, target: Target) -> Binary:
    return compile_module(ROUTINES[name](target), target)


def compile_module(module: Module, target: Target, *scratch: int) -> Binary:
    routines = [name for name in module.imports if name in ROUTINES]
    return Binary(llvm.object_code(module.text(), target), module.exports, routines, *scratch)
