"""Runs kernels that are given CPU tensors with the GPU back end, so that any test can try it.

With a GPU, each launch runs there on a copy of its memory. Without one, it runs in Triton's
interpreter, under the sanitizer.
"""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from pypto.backends.gpu import tiling
from pypto.ir import scalar
from pypto.passes.tile import strides
from pypto.runtime import gpu, host

GUARD = 4096  # bytes on each side of a copy, which must come back unchanged
MARK = 0xA5

also_compiles = False  # whether what the interpreter runs is compiled for an H100 too


@contextmanager
def gpu_back_end():
    way = on_copies() if torch.cuda.is_available() else _interpreted()
    with mock.patch.dict(os.environ, PYPTO_BACKEND="gpu"), way:
        yield


def processors(count):
    """A patch. With few multiprocessors to fill, small kernels get the blocks of large ones."""
    machine = gpu._machine
    return mock.patch.object(gpu, "_machine", lambda at: machine(at)._replace(processors=count))


@contextmanager
def _interpreted():
    from gpu.sanitizer import sanitizing

    from pypto.backends.gpu import emulation, toolchain

    def compile_and_load(kernel, load=emulation.load):
        try:
            assert toolchain.binary(kernel.code, tiling.H100).metadata.shared <= tiling.H100[-1]
        except Exception:
            print(kernel.code.source)
            raise
        return load(kernel)

    compiling = mock.patch.object(emulation, "load", compile_and_load)
    with (
        compiling if also_compiles else nullcontext(),
        sanitizing(),
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
    ):
        yield


def spans_of(executable, addresses, dims, spacings):
    params, syms = strides.signature(executable.function, spacings)
    values = dict(zip(syms + executable.function.floats, dims, strict=True))
    return [(at, at + scalar.evaluate(ref.span, values)) for at, ref in zip(addresses, params)]


def on_copies():
    call = gpu.Executable.__call__

    def mirrored(executable, addresses, dims, device, spacings):
        if device >= 0:
            return call(executable, addresses, dims, device, spacings)
        spans = spans_of(executable, addresses, dims, spacings)
        copies = {span: _Copy(*span) for span in _joined(spans)}
        owners = [next(x for (a, b), x in copies.items() if a <= at <= b) for at in addresses]
        moved = [copy.address + at - copy.start for copy, at in zip(owners, addresses)]
        try:
            return call(executable, moved, dims, torch.cuda.current_device(), spacings)
        finally:
            for copy in copies.values():
                copy.bring_back()

    return mock.patch.object(gpu.Executable, "__call__", mirrored)


def _joined(spans):
    """Tensors that overlap must do so on the device too."""
    found = []
    for start, stop in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(found[-1][1], stop)
        else:
            found.append((start, stop))
    return found


class _Copy:
    def __init__(self, start, stop):
        self.start, self.original = start, torch.from_numpy(host.bytes_at(start, stop - start))
        first = GUARD + start % 64  # equally aligned
        self.inside = slice(first, first + stop - start)
        self.memory = torch.empty(self.inside.stop + GUARD, dtype=torch.uint8, device="cuda")
        self.memory.fill_(MARK)[self.inside] = self.original.cuda()
        self.address = self.memory.data_ptr() + first

    def bring_back(self):
        memory = self.memory.cpu()
        guards = memory[: self.inside.start], memory[self.inside.stop :]
        assert all((guard == MARK).all() for guard in guards), "a store is out of range"
        if not torch.equal(memory[self.inside], self.original):  # or else it may be read-only
            self.original.copy_(memory[self.inside])
