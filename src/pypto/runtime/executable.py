"""A traced function, ready to run on raw memory with the chosen back end."""

import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence

import torch

from pypto import _switches
from pypto._locks import cached_property
from pypto.backends import interpreter
from pypto.backends.cpu import context, kernel, target
from pypto.error import PyptoRtError
from pypto.ir import scalar, verifier
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.faults import Fault
from pypto.ir.overflow import Limits
from pypto.ir.types import Type
from pypto.passes.tile import aliasing
from pypto.passes.tile.strides import Spacings
from pypto.runtime import bridge, hooks, host, linker, threads
from pypto.runtime.prepacked import Prepacked

Constants = Mapping[int, Prepacked]  # by the position of the parameter


@functools.cache
def warm_up() -> None:
    """Pays the back end's one-time costs, so that a kernel's first call pays only its own."""
    if _switches.backend() == "gpu":
        return
    builder, length = Builder(), scalar.extent("length").expr
    ref = builder.parameter("x", Type.F32, [length])
    with builder.loop(length) as i:
        builder.store(ref, [i], builder.map("abs", builder.load(ref, [i], [32], [length - i])))
    Executable(builder.finish("warm_up"))([0, 0])
    bridge.builtins()


def compile_seconds() -> float:
    """The time that this process has spent compiling."""
    return linker.statistics.seconds


def bits(*floats: float) -> tuple[int, ...]:
    return struct.unpack(f"{len(floats)}q", struct.pack(f"{len(floats)}d", *floats))


class Executable:
    def __init__(self, function: ir.Function, runner: ir.Runner | None = None) -> None:
        if _switches.verify_ir():
            verifier.verify(function)
        self.function = function
        self._target = target.current() if _switches.backend() == "cpu" and not runner else None
        self.wants_gpu = _switches.backend() == "gpu" and not runner
        self._interpret = runner or interpreter.run
        self._variants = Variants()

    def variants(self, session: hooks.Session | None) -> "Variants":
        return session.kept(self, Variants) if session else self._variants

    def __call__(
        self, arguments: Sequence[int], constants: Constants | None = None, spacings: Spacings = ()
    ) -> None:
        """Runs on the address of each parameter, followed by the value of each dynamic axis.

        The caller vouches that each address has as many bytes as its parameter's shape needs.
        Native code can take `constants` in place of some addresses, and chooses their layouts.
        Compiled code can take `spacings`, whose given strides follow the axes. The `bits` of any
        floats come last.
        """
        latest, constants = self.variants(hooks.session).latest, constants or {}
        with host.Launch():
            # Native code first checks the aliases and sizes that it was compiled for.
            if not (
                latest
                and (latest.pattern.constants, latest.pattern.spacings) == ((*constants,), spacings)
                and latest.run(arguments, constants)
            ):
                self._run_slowly(arguments, constants, spacings)

    @cached_property
    def on_gpu(self) -> Callable[[Sequence[int], tuple[int, ...], int, Spacings], None]:
        """Takes the addresses, the dynamic axes, the number of the device and the spacings."""
        if not (self.is_native or self.wants_gpu):
            text = "the interpreter, and the tools that use it, cannot take CUDA tensors"
            raise PyptoRtError(ValueError(f"{text}\nhelp: pass copies made with .cpu()"))
        from pypto.runtime import gpu

        return gpu.Executable(self.function)

    @property
    def is_native(self) -> bool:
        return self._target is not None

    @cached_property
    def _limits(self) -> Limits:
        return Limits(self.function)

    @cached_property
    def written(self) -> tuple[bool, ...]:
        return aliasing.written(self.function)

    def _run_slowly(
        self, arguments: Sequence[int], constants: Constants, spacings: Spacings
    ) -> None:
        function = self.function
        dims = arguments[len(function.params) :]
        values = dict(zip(function.dims, dims))
        spans = [
            (start, start + scalar.evaluate(ref.bytes, values))
            for ref, start in zip(function.params, arguments)
        ]
        if self.wants_gpu:
            self.on_gpu(arguments[: len(spans)], tuple(dims), -1, spacings)
            return
        if self._target is None:
            self._limits.check(dims)
            self._interpret(function, [host.bytes_at(a, b - a) for a, b in spans], dims)
            return
        spans = [(0, 0) if k in constants else span for k, span in enumerate(spans)]
        pattern = aliasing.find(function.params, self.written, spans, spacings)
        pattern = dataclasses.replace(pattern, constants=tuple(constants))
        variants = self.variants(session := hooks.session)
        if pattern not in variants:
            with linker.lock:
                if pattern not in variants:  # another thread may have been first
                    load = session.load_kernel if session else linker.kernel
                    loaded = load(function, pattern, self._target)
                    variants[pattern] = Variant(loaded, function, pattern)
        variants.latest = variant = variants[pattern]
        if not variant.run(arguments, constants):
            self._limits.check(dims)
            raise AssertionError("native code disagrees about which arguments overlap")


class Variant:
    """Native code for one pattern of aliases and strides."""

    def __init__(
        self, loaded: linker.Loaded, function: ir.Function, pattern: aliasing.Pattern
    ) -> None:
        self.loaded, self.pattern, self._sites = loaded, pattern, function.sites
        entry = loaded.library[kernel.ENTRY]
        self._host = host.Host(function.callbacks) if function.callbacks else None
        server = self._host.address if self._host else 0
        self.code = bridge.Code(entry, loaded.shared_bytes, loaded.thread_bytes, server)
        self._plan = bridge.plan(self.code)

    def run(self, words: Sequence[int], constants: Constants) -> bool:
        """False, with nothing done, if the arguments have another pattern or are too large."""
        words = list(words)
        for position, constant in constants.items():
            words[position] = constant._memory(self.loaded.layouts.get(position)).data_ptr()
        arguments = struct.pack(f"{len(words)}q", *words)
        count = torch.get_num_threads() if self.loaded.uses_threads else 1
        run = bridge.builtins().run
        while (status := run(self._plan, threads.idle, count, arguments)) == bridge.NOT_RUN:
            threads.provide(self.code.shared_bytes, self.code.thread_bytes, count)
        if self._host:
            host.launch().raise_failure()
        return has_run(status, self._sites)


class Variants(dict[aliasing.Pattern, Variant]):
    latest: Variant | None = None  # the one that has run last


def hosted(
    enter: Callable[..., bridge.Outcome], sites: Sequence[ir.Site]
) -> Callable[..., bridge.Outcome]:
    """The bridge's `enter`, for code that calls the host."""

    def run(*arguments: object) -> bridge.Outcome:
        with host.Launch():
            status = enter(*arguments)
            host.launch().raise_failure()
            has_run(status, sites)
        return status

    return run


def has_run(status: bridge.Outcome, sites: Sequence[ir.Site]) -> bool:
    if isinstance(status, bytes):
        raise Fault(*struct.unpack("3q", status)).error(sites)
    if status == context.OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory for a local tensor of run-time size")
    return status == context.DONE
