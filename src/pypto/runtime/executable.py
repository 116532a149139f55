"""A traced function, ready to run on raw memory with the chosen back end."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import torch

from pypto import _switches
from pypto.backends import interpreter
from pypto.backends.cpu import context, kernel, target
from pypto.ir import scalar, verifier
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.types import Type
from pypto.passes import aliasing
from pypto.runtime import host, linker, threads

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)


@functools.cache
def warm_up() -> None:
    """Pays the back end's one-time costs, so that a kernel's first call pays only its own."""
    builder, length = Builder(), scalar.extent("length").expr
    ref = builder.parameter("x", Type.F32, [length])
    with builder.loop(length) as i:
        builder.store(ref, [i], builder.map("abs", builder.load(ref, [i], [32], [length - i])))
    Executable(builder.finish("warm_up"))([0, 0])


def compile_seconds() -> float:
    """The time that this process has spent compiling."""
    return linker.statistics.seconds


class Executable:
    def __init__(self, function: ir.Function) -> None:
        if _switches.verify_ir():
            verifier.verify(function)
        self._function = function
        self._target = target.current() if _switches.backend() == "cpu" else None
        self._pack = struct.Struct(f"{len(function.params) + len(function.dims)}q").pack
        self._variants: dict[aliasing.Pattern, _Variant] = {}
        self._latest: _Variant | None = None

    def __call__(self, arguments: Sequence[int]) -> None:
        """Runs on the address of each parameter, followed by the value of each dynamic axis.

        The caller vouches that each address has as many bytes as its parameter's shape needs.
        """
        # Native code checks the aliases that it was compiled for, before it does anything else.
        if self._latest is None or not self._latest.run(self._pack(*arguments)):
            self._run_slowly(arguments)

    @functools.cached_property
    def _written(self) -> tuple[bool, ...]:
        return aliasing.written(self._function)

    def _run_slowly(self, arguments: Sequence[int]) -> None:
        function = self._function
        dims = arguments[len(function.params) :]
        values = dict(zip(function.dims, dims))
        spans = [
            (start, start + scalar.evaluate(ref.bytes, values))
            for ref, start in zip(function.params, arguments)
        ]
        if self._target is None:
            interpreter.run(function, [host.bytes_at(a, b - a) for a, b in spans], dims)
            return
        pattern = aliasing.find(function.params, self._written, spans)
        if pattern not in self._variants:
            loaded = linker.kernel(function, pattern, self._target)
            self._variants[pattern] = _Variant(loaded, function.callbacks)
        self._latest = variant = self._variants[pattern]
        if not variant.run(self._pack(*arguments)):
            raise AssertionError("native code disagrees about which arguments overlap")


class _Variant:
    """Native code for one pattern of aliases."""

    def __init__(self, loaded: linker.Loaded, callbacks: Sequence[ir.Callback]) -> None:
        self._loaded, self._callbacks = loaded, callbacks
        self._entry: Callable[[int, bytes, int], int] = _Entry(loaded.library[kernel.ENTRY])

    def run(self, arguments: bytes) -> bool:
        """False, with nothing done, if the arguments have another pattern."""
        count = 1
        if self._loaded.uses_threads:
            count = min(torch.get_num_threads(), threads.MAX_THREADS)
            if count > threads.workers.seats:
                threads.workers.grow(count)
        scratch = threads.borrow(self._loaded.shared_bytes, self._loaded.thread_bytes, count)
        server = host.Host(self._callbacks) if self._callbacks else None
        if server:
            scratch.words[0, context.HOST // 8] = server.address
        status = self._entry(scratch.address, arguments, count)
        threads.idle.append(scratch)
        if server and server.failure:
            raise server.failure
        if status == context.OUT_OF_MEMORY:
            raise MemoryError("there is not enough memory for a local tensor of run-time size")
        return status == context.DONE
