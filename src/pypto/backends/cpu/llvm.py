"""LLVM's two jobs for us: assembly to an object file, and an object file to callable code."""

import functools
import itertools
import os
import subprocess
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import llvmlite.binding as llvm

from pypto.backends.cpu import assembler
from pypto.backends.cpu.target import Target

# Nothing interrupts LLVM, so what would take it seconds goes to a process that Ctrl-C can end.
LONG_TEXT = 4 * 2**20
_LIBRARIES_PER_LINKER = 64

_serial = itertools.count()
# The collector runs on any thread and outside our lock, where a fork could catch it inside LLVM.
# So it only lists each library, with its linker, and the next one to be loaded unloads them.
_unused: list[tuple[Any, Any]] = []
_idle_machines: dict[Target, list[assembler.Machine]] = defaultdict(list)


def _described(target: Target) -> tuple[str, str, str]:
    return target.triple, target.cpu, ",".join(target.features)


@functools.cache
def _machine(target: Target) -> assembler.Machine:
    return assembler.Machine(*_described(target))


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps some 10 kB of every library that it ever had, so each serves only so many."""
    assembler.initialise()
    return llvm.create_lljit_compiler(use_jit_link=True)


def object_code(text: str, target: Target) -> bytes:
    return start_object_code(text, target).result()


def start_object_code(text: str, target: Target) -> Future[bytes]:
    """Runs the code generator alone. IR passes would triple the time and gain nothing."""
    code = Future[bytes]()
    if len(text) >= LONG_TEXT:
        code.set_result(_in_another_process(text, target))
        return code
    worker = _Worker(text, target, code)
    try:
        worker.start()
    except RuntimeError:  # The process may have no more threads, or is shutting down.
        worker.run()
    return code


class _Worker(threading.Thread):
    """Makes one object file, without the GIL.

    Its creator parses the text, since the thread would wait for the GIL after each call of LLVM.
    """

    def __init__(self, text: str, target: Target, code: Future[bytes]) -> None:
        super().__init__(name="pypto-llvm", daemon=False)
        self._idle, self._code = _idle_machines[target], code
        try:
            self._machine = self._idle.pop()
        except IndexError:
            self._machine = assembler.Machine(*_described(target))
        self._module = self._machine.parse(text)

    def run(self) -> None:
        try:
            with self._module:
                code = self._machine.object_code(self._module)
        except Exception as error:
            self._code.set_exception(error)
        else:
            self._idle.append(self._machine)
            self._code.set_result(code)


def _join_workers() -> None:
    """Workers outlive an interrupted compilation, and a child must not inherit their locks."""
    for thread in threading.enumerate():
        if isinstance(thread, _Worker) and thread.is_alive():
            thread.join()


os.register_at_fork(before=_join_workers)


def _in_another_process(text: str, target: Target) -> bytes:
    command = [sys.executable, "-P", assembler.__file__, *_described(target)]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=settings)
    if done.returncode:
        raise RuntimeError(f"LLVM ended with status {done.returncode}\n{done.stderr.decode()}")
    return done.stdout


def linked_object_code(texts: Iterable[str], target: Target, exports: Mapping[str, str]) -> bytes:
    """One object in which only the functions in `exports` are visible, under their new names."""
    context = llvm.create_context()
    module, *others = (_machine(target).parse(text, context) for text in texts)
    for other in others:
        module.link_in(other)
    for function in module.functions:
        if not function.is_declaration and function.name not in exports:
            function.linkage, function.name = "internal", f"openpto.{function.name}"
    for old, new in exports.items():
        for variable in module.global_variables:
            variable.name += "." * (variable.name == new)
        module.get_function(old).name = new
    llvm.initialize_native_asmparser()  # for inline assembly
    return _machine(target).object_code(module)


def assembly(text: str, target: Target) -> str:
    machine = _machine(target)
    return str(machine.generator.emit_assembly(machine.parse(text)))


def _unload_unused() -> None:
    while _unused:
        tracker, _linker_outlives_it = _unused.pop()
        tracker.close()


class Library:
    """Code in memory, for as long as this object lives.

    Symbols that are not among `imports` come from the process: the C library and Python.
    """

    def __init__(
        self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]
    ) -> None:
        _unload_unused()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        linker = _linker((number := next(_serial)) // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(linker, f"library{number}")
        weakref.finalize(self, _unused.append, (self._tracker, linker)).atexit = False

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
