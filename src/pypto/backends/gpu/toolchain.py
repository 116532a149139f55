"""Compiles kernels with Triton, and launches them on a GPU."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra.cuda import libdevice

from pypto.backends.gpu.kernel import Code, Kernel
from pypto.backends.gpu.tiling import Machine
from pypto.error import PyptoRtError

# Takes the number of programs, and then the kernel's arguments.
Launch = Callable[..., None]

_MAX_PROGRAMS = 2**31 - 1


def define(code: Code, names: dict[str, Any]) -> Any:
    """The kernel's function. Triton reads a function's text back, so that is kept for it."""
    file = f"<pypto kernel {hashlib.sha256(code.source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(code.source), None, code.source.splitlines(keepends=True), file
    namespace = {"__name__": "pypto_kernel", **names}
    exec(compile(code.source, file, "exec"), namespace)
    return namespace[code.name]


def binary(code: Code, machine: Machine) -> Any:
    """Triton's compiled kernel, with as deep a pipeline as fits. This needs no GPU."""
    names = {"triton": SimpleNamespace(jit=triton.JITFunction), "tl": tl, "libdevice": libdevice}
    function = define(code, names)
    source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
    for stages in range(code.stages, 0, -1):
        options = {
            "num_warps": code.warps,
            "num_stages": stages,
            "enable_fp_fusion": False,  # as on the CPU, so that fusion cannot change a value
            "enable_reflect_ftz": False,  # subnormals survive the maths functions
            "sanitize_overflow": False,  # integers wrap
        }
        compiled = triton.compile(source, GPUTarget("cuda", machine.capability, 32), options)
        if compiled.metadata.shared <= machine.shared_bytes:
            break
    return compiled


def load(kernels: Sequence[Kernel], machine: Machine, device: int) -> list[Launch]:
    """Launches go to torch's current stream. `device` must be current, also at each launch."""
    codes = list(dict.fromkeys(kernel.code for kernel in kernels))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        binaries = pool.map(functools.partial(binary, machine=machine), codes)
    launches = {code: _launch(compiled, device) for code, compiled in zip(codes, binaries)}
    return [launches[kernel.code] for kernel in kernels]


def _launch(compiled: Any, device: int) -> Launch:
    compiled[1, 1, 1]  # loads it into the device
    stream_of = triton.runtime.driver.active.get_current_stream

    def launch(programs: int, *arguments: int) -> None:
        if programs > _MAX_PROGRAMS:
            raise PyptoRtError(ValueError(f"a GPU cannot launch {programs} programs at once"))
        if programs > 0:
            compiled[programs, 1, 1](*arguments, stream=stream_of(device))

    return launch
