"""LLVM's two jobs for us: assembly to an object file, and an object file to callable code."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from pypto.backends.cpu.target import Target

_serial = itertools.count()


@functools.cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@functools.cache
def _machine(target: Target) -> Any:
    _initialise()
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(target.features), opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _parse(text: str, target: Target, context: Any = None) -> Any:
    module = llvm.parse_assembly(text, context or llvm.create_context())
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    return module


def object_code(text: str, target: Target) -> bytes:
    """Runs the code generator alone. IR passes would triple the time and gain nothing."""
    return bytes(_machine(target).emit_object(_parse(text, target)))


def linked_object_code(texts: Iterable[str], target: Target, exports: Mapping[str, str]) -> bytes:
    """One object in which only the functions in `exports` are visible, under their new names."""
    context = llvm.create_context()
    module, *others = (_parse(text, target, context) for text in texts)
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
    return bytes(_machine(target).emit_object(module))


def assembly(text: str, target: Target) -> str:
    return str(_machine(target).emit_assembly(_parse(text, target)))


class Library:
    """Code in memory, for as long as this object lives.

    Symbols that are not among `imports` come from the process: the C library and Python.
    """

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_linker(), f"library{next(_serial)}")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
