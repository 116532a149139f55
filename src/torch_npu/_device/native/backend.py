"""Links the generated code, and registers it with torch."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pypto.backends.cpu import llvm, target
from pypto.backends.cpu.compiler import Binary
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.runtime import linker
from torch_npu._device import memory
from torch_npu._device.native import abi, calls, entries, tensors

_C: Any = torch._C
_Word = ctypes.c_int64
_NEVER_FREED = 1 << 28 | 1 << 32  # counts of strong and weak references
_HEADER = 2  # the words before a virtual table, which describe the class
_GUARD_METHODS, _ALLOCATOR_METHODS = 32, 6


def _kept(*words: int) -> int:
    """The address of words that are never freed, since torch uses them until the process ends."""
    linker.keep_for_ever(array := (_Word * len(words))(*words))
    return ctypes.addressof(array)


def _assembly(cpu: target.Target, variables: Iterable[str]) -> str:
    module = Module()
    for build in *tensors.ROUTINES, *calls.ROUTINES, *entries.ROUTINES:
        build(routine := Routine(build.__name__, cpu))
        module.add(routine, export=True)
    declared = "".join(f"@{name} = external global i8\n" for name in ("alias", *variables))
    return re.sub("declare i64 @call_for_object.*", "", module.text()) + entries.ASSEMBLY + declared


def _link(variables: Mapping[str, int]) -> llvm.Library:
    cpu = target.current()
    text = _assembly(cpu, variables)
    binary = linker.binary(text, cpu, lambda: Binary([llvm.object_code(text, cpu)], [], []))
    with linker.lock:
        code = llvm.Library(binary.objects, {*entries.EXPORTS}, {**abi.SYMBOLS, **variables})
    linker.keep_for_ever(code)
    return code


def _derived(base: int, count: int, methods: Mapping[int, int]) -> int:
    """The virtual table of the object at `base`, with other methods in some of its slots."""
    table = (_Word * (_HEADER + count)).from_address(abi.word(base) - 8 * _HEADER)
    words = (methods.get(slot, x) for slot, x in enumerate(table, -_HEADER))
    return _kept(*words) + 8 * _HEADER


class Backend:
    """Torch must have a guard for the device already, which lends the methods for streams."""

    def __init__(self) -> None:
        # The storages of each device have an allocator. One more follows the selected device.
        indices = *range(memory.DEVICE_COUNT), -1
        allocators = _kept(*(x for index in indices for x in (0, index)))
        texts = {
            name: ctypes.create_string_buffer(x.encode()) for name, x in calls.REFUSALS.items()
        }
        linker.keep_for_ever((texts, memory.shared))
        variables = {name: ctypes.addressof(x) for name, x in texts.items()}
        self._code = code = _link(
            {**variables, "shared": ctypes.addressof(memory.shared), "allocators": allocators}
        )

        methods = {abi.ALLOCATE: code["allocate"], abi.RAW_DELETER: code["no_deleter"]}
        table = _derived(abi.CPU_ALLOCATOR, _ALLOCATOR_METHODS, methods)
        for k in range(len(indices)):
            _Word.from_address(allocator := allocators + k * tensors.ALLOCATOR_BYTES).value = table
        abi.call("set_allocator", abi.NPU, allocator, 0)

        lender = abi.word(abi.SYMBOLS["guards"] + 8 * abi.NPU)
        table = _derived(lender, _GUARD_METHODS, dict(enumerate(code[x] for x in entries.GUARD)))
        abi.call("set_guard", _kept(0), abi.NPU, _kept(table))

        self._aten = abi.library("aten", "PrivateUse1")
        self._plan = functools.cache(lambda *plan: _kept(0, _NEVER_FREED, *plan))

    def takes(self, name: str, x: str) -> bool:
        return "Generator" in str(_find(name).schema())

    def run_on_host(self, name: str, key: str) -> None:
        """The aten operator will run its kernel for `key`, on aliases."""
        plan = self._plan(len(_find(name).schema().arguments), abi.key(key))
        self._register(name, plan, self._code["boxed"])

    def run_on_host_at(self, key: str) -> None:
        """Whatever is sent to `key` will run its CPU kernel on aliases, unless it has one there."""
        kernel = abi.function(0, self._code["boxed"])
        abi.call("register_fallback", abi.library("_", key), kernel)

    def share(self, name: str) -> None:
        """The aten operator's CPU kernel will get npu tensors as they are."""
        packet, _, overload = name.partition(".")
        names = f"aten::{packet}".encode(), overload.encode()
        finder, dispatcher = abi.SYMBOLS["find_operator"], abi.call("dispatcher")
        entry = abi.call(self._code["call_for_object"], finder, dispatcher, *names)
        kernel = abi.call("find_kernel", entry, dispatcher, abi.key("CPU"))
        functor, *functions = (abi.word(kernel + 8 * k) for k in range(abi.KERNEL_WORDS))
        if functor:
            _Word.from_address(functor + abi.COUNT).value += 1
        self._register(name, functor, *functions)

    def _register(self, name: str, *kernel: int) -> None:
        abi.call("register_kernel", self._aten, name.encode(), abi.function(*kernel), 0)


def _find(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return _C._dispatch_find_schema_or_throw(f"aten::{packet}", overload)
