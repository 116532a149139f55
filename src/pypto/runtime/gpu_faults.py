"""Learns of the checks that have failed on a GPU, without making any launch wait for the device.

Kernels write to a table in pinned host memory. Each launch looks at it before it returns, so a
fault is raised by its own call or by a later one, as CUDA's own errors are.
"""

import bisect
import functools
import threading
from collections.abc import Sequence

import torch

from pypto.backends.gpu.kernel import FAULT_SLOTS, fault_slot
from pypto.ir import tile as ir
from pypto.ir.faults import Fault


class Table:
    def __init__(self) -> None:
        self._is_pinned = torch.cuda.is_available()
        self._memory = torch.zeros(
            1 + 2 * FAULT_SLOTS, dtype=torch.int64, device="cpu", pin_memory=self._is_pinned
        )
        self.address, self.bytes = self._memory.data_ptr(), self._memory.nbytes
        self._words = self._memory.numpy().data
        self._lock = threading.Lock()
        # A fault may outlive its kernel, so the sites of all kernels stay, numbered from 1.
        self._sites: list[Sequence[ir.Site]] = []
        self._firsts = [1]

    def register(self, sites: Sequence[ir.Site]) -> int:
        """Gives the number of the first of a kernel's sites."""
        with self._lock:
            self._sites.append(sites)
            self._firsts.append(self._firsts[-1] + len(sites))
            return self._firsts[-2]

    def raise_fault(self) -> None:
        words = self._words
        if not words[0]:
            return
        if self._is_pinned:
            if torch.cuda.is_current_stream_capturing():
                return  # Waiting would end the capture, so a later call reports the fault.
            torch.cuda.synchronize()  # The launch that has failed must finish its record.
        with self._lock:
            number, words[0] = words[0], 0
        if number:
            kernel = bisect.bisect(self._firsts, number) - 1
            slot = fault_slot(site := number - self._firsts[kernel])
            raise Fault(site, words[slot], words[slot + 1]).error(self._sites[kernel])


@functools.cache
def table() -> Table:
    return Table()
