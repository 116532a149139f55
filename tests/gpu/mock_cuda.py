"""Two H100s that do not exist.

Triton really compiles, loads and launches each kernel, but through `libcuda.c`, which passes the
packed arguments to Triton's interpreter. CUDA tensors are CPU tensors that say otherwise.
"""

import ctypes
import functools
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver

from pypto.backends.gpu import emulation, tiling, toolchain

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_ARGUMENTS = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))


class Launch(NamedTuple):
    device: int
    stream: int
    programs: int


class CudaTensor(torch.Tensor):
    is_cuda, is_cpu, index = True, False, 0

    @property
    def device(self):
        return torch.device("cuda", self.index)

    def get_device(self):
        return self.index

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


class Cuda:
    def __init__(self):
        self.binaries = []  # with their code and the device that was current
        self.reset()
        self.folder = tempfile.TemporaryDirectory()
        path, source = Path(self.folder.name, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
        flags = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", "-I", *driver.include_dirs]
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        self.hook = ctypes.CFUNCTYPE(None, _POINTER, _INT, _INT, _POINTER, _ARGUMENTS)(self.launch)
        hook = _POINTER.in_dll(ctypes.CDLL(path), "on_launch")
        hook.value = ctypes.cast(self.hook, _POINTER).value

    def reset(self):
        self.current, self.streams, self.is_capturing = 0, [0, 0], False
        self.launches, self.failures = [], []
        self.properties = SimpleNamespace(
            name="H100",
            major=9,
            minor=0,
            multi_processor_count=tiling.H100.processors,
            shared_memory_per_block_optin=tiling.H100.shared_bytes,
        )

    def launch(self, function, programs, threads, stream, arguments):
        try:
            binary, code, device = next(x for x in self.binaries if x[0].function == function)
            assert (threads, device) == (32 * code.warps, self.current)
            self.launches.append(Launch(device, stream or 0, programs))
            values = (arguments[k][0] for k in range(len(binary.src.signature)))
            emulation.load(SimpleNamespace(code=code))(programs, *values)
        except Exception as error:  # it cannot pass through C
            self.failures.append(error)

    def compile(self, code, machine, inner=toolchain.binary):
        self.binaries.append((binary := inner(code, machine), code, self.current))
        return binary

    @contextmanager
    def device(self, index):
        with mock.patch.object(self, "current", index):
            yield

    def placed(self, tensor, index=None):
        tensor = tensor.as_subclass(CudaTensor)
        tensor.index = self.current if index is None else index
        return tensor

    def make(self, inner, *sizes, device=None, **options):
        if device is None or (device := torch.device(device)).type != "cuda":
            return inner(*sizes, device=device, **options)
        return self.placed(inner(*sizes, **options), device.index)

    @functools.cached_property
    def driver(self):
        with mock.patch.object(driver, "libcuda_dirs", lambda: [self.folder.name]):
            real = driver.CudaDriver()
        real.get_current_device = lambda: self.current
        real.get_current_stream = lambda index: self.streams[index]
        real.get_device_capability = lambda index: (9, 0)
        return real

    @contextmanager
    def installed(self):
        self.reset()
        with ExitStack() as patches:
            for place in [
                (triton.runtime.driver, "_active", self.driver),
                (toolchain, "binary", self.compile),
                (torch, "empty", functools.partial(self.make, torch.empty)),
                (torch, "zeros", functools.partial(self.make, torch.zeros)),
                (torch.Tensor, "cuda", lambda x, index=None: self.placed(x.clone(), index)),
                (torch.cuda, "current_device", lambda: self.current),
                (torch.cuda, "device", self.device),
                (torch.cuda, "get_device_properties", lambda index: self.properties),
                (torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing),
            ]:
                patches.enter_context(mock.patch.object(*place))
            yield self
        if self.failures:
            raise self.failures[0]


@functools.cache
def machine():
    return Cuda()
