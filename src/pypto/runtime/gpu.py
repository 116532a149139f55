"""Runs a function with the GPU back end, as launches on torch's current stream.

Scratch memory comes from torch's allocator at each launch. That keeps it for the stream or for the
graph being captured, so launches share nothing, whatever their threads and streams.
"""

import functools
import importlib.util
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from pypto import _switches
from pypto.backends.gpu import compiler, host, lowering, tiling
from pypto.backends.gpu.kernel import ALIGNMENT, FAULT_TABLE, FIRST_SITE, Kernel
from pypto.error import PyptoRtError
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.overflow import Limits
from pypto.ir.types import Array, Type
from pypto.passes.tile import aliasing
from pypto.passes.tile.strides import Spacings
from pypto.runtime import gpu_faults, hooks, linker


class Executable:
    """Compiles a schedule for each kind of launch that it meets."""

    def __init__(self, function: ir.Function) -> None:
        if any(isinstance(x, ir.HostCall) and x.result for x in ir.walk(function.body)):
            raise PyptoRtError(NotImplementedError("pypto.distributed does not run on a GPU"))
        self.function, self._written = function, aliasing.written(function)
        self._scheduled = functools.cache(self._schedule)
        self._compiled = functools.cache(self._compile)
        self._limits, self._floats = Limits(function), len(function.floats)
        self._measured = functools.lru_cache(maxsize=1024)(self._measure)
        self._runs: dict[Hashable, Callable[..., None]] = {}
        with linker.lock:
            self._faults = gpu_faults.table()
        self._first_site = self._faults.register(function.sites)

    def __call__(
        self, addresses: Sequence[int], dims: tuple[int, ...], device: int, spacings: Spacings
    ) -> None:
        """`device` is the number of a GPU, or -1 for the host and Triton's interpreter.

        After the dynamic axes, `dims` has the strides that `spacings` leave open, and any floats.
        """
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(addresses, dims, device, spacings)
        (sizes, rough), at = self._measured(dims[: len(dims) - self._floats]), addresses
        # The usual launch, with aligned tensors that lie apart, is recognised quickly.
        key: tuple[Hashable, ...] = device, rough, spacings
        if functools.reduce(operator.or_, at, 0) % ALIGNMENT:
            key += (compiler.alignments(at),)
        spans = [(start, start + size) for start, size in zip(at, sizes)]
        if spacings:
            spans = [(0, 0) if spacing else span for spacing, span in zip(spacings, spans)]
        key += tuple((a, b, at[a] == at[b]) for a, b in aliasing.overlapping(spans))
        runs = session.kept(self, dict) if (session := hooks.session) else self._runs
        if (run := runs.get(key)) is None:
            pattern = aliasing.find(self.function.params, self._written, spans, spacings)
            traits = compiler.Traits(*rough, compiler.alignments(at))
            if session:
                schedule = self._scheduled(pattern, traits, device)
                with linker.lock:
                    session.on_schedule(self.function, pattern, traits, schedule)
            run = runs[key] = self._compiled(pattern, traits, device)
        run(*addresses, *dims)
        return self._faults.raise_fault()

    def _measure(self, dims: tuple[int, ...]) -> tuple[list[int], compiler.RoughDims]:
        self._limits.check(dims)
        values = dict(zip(self.function.dims, dims))
        sizes = [scalar.evaluate(ref.bytes, values) for ref in self.function.params]
        return sizes, compiler.rough(self.function, dims)

    def _schedule(
        self, pattern: aliasing.Pattern, traits: compiler.Traits, device: int
    ) -> compiler.Schedule:
        function = self.function
        for ref, alignment in zip(function.params, traits.alignments):
            if alignment < ref.buffer.dtype.size:
                text = f"the address of '{ref.buffer.name}' is no multiple of its element's size"
                raise PyptoRtError(ValueError(f"{text}\nhelp: pass a copy made with .clone()"))
        machine = _machine(device)
        with linker.lock:
            return compiler.schedule(lowering.lower(function, pattern), traits, machine)

    def _compile(
        self, pattern: aliasing.Pattern, traits: compiler.Traits, device: int
    ) -> Callable[..., None]:
        function, schedule = self.function, self._scheduled(pattern, traits, device)
        with linker.lock:
            launches = _loaded(schedule.kernels, _machine(device), device)
            text = host.source(schedule)
        where = torch.device("cuda", device) if device >= 0 else torch.device("cpu")
        names: dict[str, Any] = {f"kernel{k}": launch for k, launch in enumerate(launches)}
        names |= host.NAMES | {
            "callbacks": function.callbacks,
            "empty": functools.partial(_allocate, torch.empty, where),
            "zeros": functools.partial(_allocate, torch.zeros, where),
            "read": _read,
            FAULT_TABLE.name: self._faults.address,
            FIRST_SITE.name: self._first_site,
        }
        exec(compile(text, f"{__file__}:generated", "exec"), names)
        run: Callable[..., None] = names[host.ENTRY]
        return run


def _machine(device: int) -> tiling.Machine:
    if importlib.util.find_spec("triton") is None:
        text = "the GPU back end needs Triton\nhelp: install openpto with its extra 'gpu'"
        raise PyptoRtError(ImportError(text))
    if device < 0:
        if not _switches.triton_interprets():
            text = "PYPTO_BACKEND=gpu needs CUDA tensors, or TRITON_INTERPRET=1 for CPU tensors"
            raise PyptoRtError(ValueError(text))
        return tiling.H100
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or gpu.major < 8:  # the first with BF16
        text = f"kernels need an NVIDIA GPU of compute capability 8.0 or more, not {gpu.name}"
        raise PyptoRtError(RuntimeError(text))
    capability = 10 * gpu.major + gpu.minor
    return tiling.Machine(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def _loaded(
    kernels: Sequence[Kernel], machine: tiling.Machine, device: int
) -> list[Callable[..., None]]:
    """All are loaded now, so that a failure comes before any tensor is written."""
    if device >= 0:
        from pypto.backends.gpu import toolchain

        return toolchain.load(kernels, machine, device)
    from pypto.backends.gpu import emulation

    return list(map(emulation.load, kernels))


def _allocate(make: Callable[..., torch.Tensor], device: torch.device, size: int) -> torch.Tensor:
    try:
        return make(size, dtype=torch.uint8, device=device)
    except (RuntimeError, TypeError) as error:
        if device.type == "cuda" and size < 2**63 and type(error) is not torch.OutOfMemoryError:
            raise  # a fault of the device, which may come from any earlier work
        raise MemoryError(f"there is no room for {size} bytes of local tensors") from error


def _read(
    memory: torch.Tensor, offset: int, dtype: Type, shape: Sequence[int], valid: Sequence[int]
) -> Array:
    if memory.is_cuda and torch.cuda.is_current_stream_capturing():
        text = "a kernel that prints, or sizes a tensor by data, cannot be captured in a graph"
        raise PyptoRtError(RuntimeError(text))
    data = memory[offset : offset + math.prod(shape) * dtype.size].cpu().numpy()
    return np.array(data.view(dtype.numpy).reshape(shape)[tuple(map(slice, valid))])
