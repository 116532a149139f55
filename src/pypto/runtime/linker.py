"""Gets code into memory: from the disk cache, or else from the compiler."""

import ctypes
import functools
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pypto import _locks
from pypto.backends.cpu import compiler, llvm
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir import printer
from pypto.ir import tile as ir
from pypto.passes.tile import aliasing
from pypto.runtime import disk_cache

# One thread compiles or links at a time, and a child process must not inherit that in mid-flight.
lock = _locks.lock(delays_fork=True)


@dataclass
class Statistics:
    compilations: int = 0
    seconds: float = 0.0


statistics = Statistics()


@dataclass(frozen=True)
class Loaded:
    library: llvm.Library
    shared_bytes: int
    thread_bytes: int
    uses_threads: bool
    # The layout of each parameter that is not plain, by its position.
    layouts: dict[int, ir.Strips] = field(default_factory=dict)


def kernel(function: ir.Function, pattern: aliasing.Pattern, target: Target) -> Loaded:
    description = f"{pattern}\n{printer.text(function)}"
    return _load(description, target, lambda x: x.of_function(function, pattern))


@functools.cache
def routine(name: str, target: Target) -> Loaded:
    return resident(name, target, lambda: compiler.ROUTINES[name](target))


def resident(name: str, target: Target, build: Callable[[], Module]) -> Loaded:
    """Code that is never unloaded, even at exit, when workers may still be spinning in it."""
    loaded = _load(name, target, lambda x: x.of_module(build()))
    keep_for_ever(loaded)
    return loaded


def _load(
    description: str, target: Target, build: Callable[[compiler.Compilation], compiler.Binary]
) -> Loaded:
    def resolve(name: str) -> Loaded:
        return routine(name, target)

    found = binary(description, target, lambda: build(compiler.Compilation(target, resolve)))
    return link(found, resolve)


def keep_for_ever(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects that all stay alive, and each collection walks torch's too."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def binary(
    description: str, target: Target, build: Callable[[], compiler.Binary]
) -> compiler.Binary:
    with lock:
        key = disk_cache.key(description, target)
        if (found := disk_cache.load(key)) is None:
            # The time of a shared routine is part of that of the code which first needs it.
            before, start = statistics.seconds, time.perf_counter()
            with _collector_paused():
                found = build()
            statistics.compilations += 1
            statistics.seconds = before + time.perf_counter() - start
            disk_cache.save(key, found)
        return found


def link(found: compiler.Binary, resolve: Callable[[str], Loaded]) -> Loaded:
    """`resolve` gives each routine that the code calls, and keeps it alive."""
    with lock:
        used = {name: resolve(name) for name in found.routines}
        imports = {name: loaded.library[name] for name, loaded in used.items()}
        uses_threads = "fork_join" in used or any(x.uses_threads for x in used.values())
        library = llvm.Library(found.objects, found.exports, imports)
        layouts = {k: ir.Strips(*fields) for k, fields in enumerate(found.layouts) if fields}
        return Loaded(library, found.shared_bytes, found.thread_bytes, uses_threads, layouts)
