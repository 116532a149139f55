"""Finds in Triton's interpreter the faults that only a GPU would suffer from.

The interpreter runs programs one after another, each as a single thread. So every access of a
launch is recorded, and afterwards tested against the orders that a GPU may choose.
"""

import itertools
import threading
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
from gpu.running import spans_of
from triton.runtime.interpreter import interpreter_builder as builder

from pypto.backends.gpu import emulation
from pypto.runtime import gpu, gpu_faults

RUBBISH = 0x7B


class Fault(AssertionError):
    pass


class Access(NamedTuple):
    addresses: np.ndarray
    size: int
    is_store: bool
    program: int
    phase: int  # barriers passed
    pipeline: int  # the run of a loop whose loads may be moved ahead, or 0


class Sanitizer:
    def __init__(self):
        self.spans, self.accesses, self.lock = [], [], threading.RLock()
        self.phase, self.pipeline, self.pipelines = 0, 0, itertools.count(1)

    def note(self, pointers, mask, is_store):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        size = pointers.get_element_ty().primitive_bitwidth // 8
        first, last = int(addresses.min()), int(addresses.max())
        table = gpu_faults.table()
        if is_store and table.address <= first and last + size <= table.address + table.bytes:
            return  # programs may race to report their faults
        if not any(start <= first and last + size <= stop for start, stop in self.spans):
            raise Fault("an access is out of range")
        if (addresses % size).any():
            raise Fault("an access is misaligned")
        program = builder.grid_idx[0]
        self.accesses.append(Access(addresses, size, is_store, program, self.phase, self.pipeline))

    def check_order(self):
        accesses, self.accesses = self.accesses, []
        stored = np.sort(np.concatenate([[0], *(x.addresses for x in accesses if x.is_store)]))
        accesses = [
            x
            for x in accesses
            if np.ptp(np.searchsorted(stored, [x.addresses.min() - 7, x.addresses.max() + 8]))
        ]
        if not accesses:
            return
        unit = min(x.size for x in accesses)
        cells = [(x.addresses[:, None] + np.arange(0, x.size, unit)).ravel() for x in accesses]
        time = np.repeat(np.arange(len(cells)), list(map(len, cells)))
        order = np.argsort(cells := np.concatenate(cells), kind="stable")
        cells, time = cells[order], time[order]
        # Each pair of accesses to one cell that follow each other.
        same = cells[1:] == cells[:-1]
        a, b = time[:-1][same], time[1:][same]
        is_store, program, phase, pipeline = np.array([x[2:] for x in accesses]).T
        either = (is_store[a] | is_store[b]) == 1
        is_fed = (is_store[a] > is_store[b]) & (pipeline[a] == pipeline[b]) & (pipeline[a] > 0)
        shared = cells[1:][same][program[a] != program[b]]
        if np.isin(shared, cells[is_store[time] == 1]).any():
            raise Fault("two programs race")
        if (either & (a == b)).any():
            raise Fault("one store writes an address twice")
        if (either & (phase[a] == phase[b])).any():
            raise Fault("a barrier is missing")
        if is_fed.any():
            raise Fault("a pipelined loop loads what it has stored")

    # Each of these stands around the function that it is given.

    def call(self, inner, executable, addresses, dims, device, spacings):
        with self.lock:
            self.spans = spans_of(executable, addresses, dims, spacings)
            inner(executable, addresses, dims, device, spacings)

    def allocate(self, inner, make, device, size):
        memory = inner(make, device, size)
        self.spans.append((memory.data_ptr(), memory.data_ptr() + size))
        return memory.fill_(RUBBISH) if make.__name__ == "empty" else memory

    def load_kernel(self, inner, kernel):
        launch = inner(kernel)

        def checked(*arguments):
            self.accesses = []
            try:
                launch(*arguments)
                self.check_order()
            except Exception:
                print(kernel.code.source)
                raise

        return checked

    def load(self, inner, pointers, mask, *rest):
        self.note(pointers, mask, is_store=False)
        return inner(pointers, mask, *rest)

    def store(self, inner, pointers, value, mask, *rest):
        self.note(pointers, mask, is_store=True)
        return inner(pointers, value, mask, *rest)

    def barrier(self, inner):
        self.phase += 1

    def loop(self, inner, language, stop, num_stages=0):
        outer, self.pipeline = self.pipeline, next(self.pipelines) * (num_stages != 1)
        yield from inner(language, stop)
        self.pipeline = outer

    def promise(self, inner, language, x, divisor):
        if (x.handle.data % divisor).any():
            raise Fault("a promise of alignment is false")
        return inner(language, x, divisor)


sanitizer = Sanitizer()  # one for all, since compiled kernels outlive a test


def _around(owner, name, outer):
    inner = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **named: outer(inner, *args, **named))


@contextmanager
def sanitizing():
    with ExitStack() as patches:
        for place in [
            (gpu.Executable, "__call__", sanitizer.call),
            (gpu, "_allocate", sanitizer.allocate),
            (emulation, "load", sanitizer.load_kernel),
            (builder, "create_masked_load", sanitizer.load),
            (builder, "create_masked_store", sanitizer.store),
            (builder, "create_barrier", sanitizer.barrier),
            (emulation._Language, "range", sanitizer.loop),
            (emulation._Language, "multiple_of", sanitizer.promise),
        ]:
            patches.enter_context(_around(*place))
        yield
