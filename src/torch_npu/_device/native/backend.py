"""Links the generated code, and registers it with torch."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterable, Mapping

from pypto.backends.cpu import llvm, target
from pypto.backends.cpu.compiler import Binary
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.runtime import linker
from torch_npu._device import memory
from torch_npu._device.native import abi, calls, entries, tensors

_Word = ctypes.c_int64
_NEVER_FREED = 1 << 28 | 1 << 32  # counts of strong and weak references
_HEADER = 2  # the words before a virtual table, which describe the class
_MOST_METHODS = 40


def _kept(*words: int) -> int:
    """The address of words that are never freed, since torch uses them until the process ends."""
    linker.keep_for_ever(array := (_Word * len(words))(*words))
    return ctypes.addressof(array)


def _assembly(cpu: target.Target, variables: Iterable[str]) -> str:
    module = Module()
    for build in *tensors.ROUTINES, *calls.ROUTINES, *entries.ROUTINES:
        build(routine := Routine(build.__name__, cpu))
        module.add(routine, export=True)
    declared = "".join(
        f"@{name} = external global i8\n" for name in ("alias", "undefined", *variables)
    )
    return re.sub("declare i64 @call_for_object.*", "", module.text()) + entries.ASSEMBLY + declared


def _link(variables: Mapping[str, int]) -> llvm.Library:
    cpu = target.current()
    text = _assembly(cpu, variables)
    binary = linker.binary(text, cpu, lambda: Binary([llvm.object_code(text, cpu)], [], []))
    with linker.lock:
        code = llvm.Library(binary.objects, entries.EXPORTS, {**abi.SYMBOLS, **variables})
    linker.keep_for_ever(code)
    return code


def _override(instance: int, methods: Mapping[int, int]) -> None:
    """Gives an object a copy of its virtual table, with other methods in some slots."""
    table = (_Word * (_HEADER + _MOST_METHODS)).from_address(abi.word(instance) - 8 * _HEADER)
    words = (methods.get(slot, x) for slot, x in enumerate(table, -_HEADER))
    _Word.from_address(instance).value = _kept(*words) + 8 * _HEADER


class Backend:
    """Torch must have a guard and hooks for the device already. These become native."""

    def __init__(self) -> None:
        # The storages of each device have an allocator. The last one follows the selected device.
        indices, table = (*range(memory.DEVICE_COUNT), -1), abi.word(abi.CPU_ALLOCATOR)
        first = _kept(*(word for index in indices for word in (table, index)))
        allocators = [first + k * tensors.ALLOCATOR_BYTES for k in range(len(indices))]
        texts = {name: ctypes.create_string_buffer(x) for name, x in calls.REFUSALS.items()}
        linker.keep_for_ever(variables := {**texts, "shared": memory.shared})
        addresses = {name: ctypes.addressof(x) for name, x in variables.items()}
        self._code = _link({**addresses, "allocators": first, "pinned": _kept(table)})

        guard, hooks = abi.word(abi.SYMBOLS["guards"] + 8 * abi.NPU), abi.call("hooks")
        objects = dict.fromkeys(allocators, entries.ALLOCATOR)
        for instance, methods in (objects | {guard: entries.GUARD, hooks: entries.HOOKS}).items():
            _override(instance, {slot: self._code[name] for slot, name in methods.items()})
        abi.call("set_allocator", abi.NPU, allocators[-1], 0)

        self._aten = abi.library("aten", "PrivateUse1")
        self._plan = functools.cache(lambda *plan: _kept(0, _NEVER_FREED, *plan))

    def run_on_host(self, name: str, arguments: int, key: str) -> None:
        """The aten operator will run its kernel for `key`, on aliases."""
        self._register(name, self._plan(arguments, abi.key(key)), self._code["boxed"])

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
