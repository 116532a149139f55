"""One rank's buffers and counters, in memory that all ranks on its machine have mapped.

Whoever first touches a buffer allocates it, as zeros, so nobody waits for the rank that holds it.
It is freed when every rank has released it. The memory is a file without a name, which the
system removes with its last user, however that ends.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import time
from collections.abc import Sequence

import numpy as np

from pypto.backends.interpreter.values import overlap
from pypto.distributed import posix
from pypto.ir.types import Array, Type

BARRIER = 1  # the key of a counter that `clear_counters` leaves alone; programs' keys are even
MISMATCH = (
    "with another shape or dtype, or in another launch\n"
    "help: in each launch all ranks must create the same buffers, in one order"
)
_ENTRY = 3  # the key of a buffer's own node

# The memory is addressed in I64 words. First come two mutexes and the bell, and then these.
_PROGRESS, _ASLEEP, _TOP = 48, 64, 80
_FREE = 96  # for each power of two, a list of free blocks, linked through their first words
_BUCKETS, _BUCKET_COUNT = 160, 2**13  # a hash table of nodes, by buffer and key
_START = _BUCKETS + _BUCKET_COUNT

# A node. A buffer's own one begins the chain of its counters, through `_SIBLING`.
_NEXT, _NUMBER, _KEY, _SIBLING = range(4)
_VALUE, _SIGNALS = 4, 5  # of a counter
_DATA, _ORDER, _USERS, _SIGNATURE = range(4, 8)  # of a buffer
_NODE_ORDER = 3

_KEPT_ORDER = 22  # the pages of a larger block, above 32 MiB, go back to the system
_SPIN = 300e-6  # seconds


class Buffer:
    """The `number`th symmetric buffer of its group. The `first` was the first of its launch."""

    def __init__(self, number: int, first: int, dtype: Type, shape: tuple[int, ...]) -> None:
        self.number, self.first, self.dtype, self.shape = number, first, dtype, shape
        # Ranks whose launches make different numbers of buffers would mix the data of two launches.
        self.signature = hash((first, dtype.size, dtype.is_float, dtype is Type.BF16, shape))
        self.arrays: dict[Heap, Array] = {}


def new_file() -> int:
    """As large as the machine's memory. Pages that are never touched cost nothing."""
    file = posix.nameless_file()
    os.fchmod(file, 0o600)
    os.ftruncate(file, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    return file


class Heap:
    def __init__(self, file: int, users: int, *, is_new: bool) -> None:
        self._memory, self._users = mmap.mmap(file, 0), users
        self._words = memoryview(self._memory).cast("q")
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._lock = posix.Mutex(self._address, is_new=is_new)
        self._adding = posix.Mutex(self._address + posix.BYTES, is_new=is_new)
        self._bell = posix.Bell(self._address + 2 * posix.BYTES, is_new=is_new)
        if is_new:
            self._words[_TOP] = _START

    @property
    def progress(self) -> int:
        """What the rank that holds this heap has announced: see `Group.finish`."""
        return self._words[_PROGRESS]

    @progress.setter
    def progress(self, value: int) -> None:
        self._words[_PROGRESS] = value

    # Data. What lies outside a buffer is not written, and reads as zero.

    def put(self, buffer: Buffer, offsets: Sequence[int], data: Array, adds: bool) -> None:
        target = self._array(buffer)
        if data.shape != buffer.shape or any(offsets):
            there, here = overlap(buffer.shape, offsets, data.shape)
            target, data = target[there], data[here]
        if adds:
            with self._adding, np.errstate(all="ignore"):
                target += data
        else:
            target[...] = data

    def get(self, buffer: Buffer, offsets: Sequence[int], out: Array) -> None:
        source = self._array(buffer)
        if out.shape != buffer.shape or any(offsets):
            there, here = overlap(buffer.shape, offsets, out.shape)
            if (source := source[there]).shape != out.shape:
                out[...] = 0
            out = out[here]
        out[...] = source

    def _array(self, buffer: Buffer) -> Array:
        if (array := buffer.arrays.get(self)) is None:
            with self._lock:
                words, entry = self._words, self._entry(buffer)
                if not words[entry + _DATA]:
                    size = max(math.prod(buffer.shape) * buffer.dtype.size, 64)
                    order = ((size - 1) // 8).bit_length()
                    words[entry + _DATA], words[entry + _ORDER] = self._zeros(order, size), order
            start = 8 * words[entry + _DATA]
            array = np.ndarray(buffer.shape, buffer.dtype.numpy, self._memory, start)
            buffer.arrays[self] = array
        return array

    # Counters. The lock also makes earlier puts visible to whoever sees a signal.

    def signal(self, buffer: Buffer, key: int, value: int, adds: bool) -> int:
        """Gives how many signals the counter has now had."""
        words = self._words
        with self._lock:
            node = self._counter(buffer, key)
            words[node + _VALUE] = value + adds * words[node + _VALUE]
            words[node + _SIGNALS] = signals = words[node + _SIGNALS] + 1
            if words[_ASLEEP]:
                words[_ASLEEP] = 0
                self._bell.ring()
        return signals

    def counter(self, buffer: Buffer, key: int) -> int:
        """A counter's node, for the next two methods."""
        with self._lock:
            return self._counter(buffer, key)

    def watch(self, node: int, wanted: range, seconds: float) -> None:
        """Spins briefly and then sleeps, until the counter may have a wanted value."""
        words, patience = self._words, time.monotonic() + _SPIN
        while words[node + _VALUE] not in wanted:
            if time.monotonic() > patience:
                with self._lock:
                    words[_ASLEEP] = sleeps = words[node + _VALUE] not in wanted
                if sleeps:
                    self._bell.sleep(seconds)
                return
            posix.give_way()

    def take(self, node: int, wanted: range, clears: bool) -> tuple[int, int]:
        """The value, which is then cleared only if it is wanted, and the count of signals."""
        words = self._words
        with self._lock:
            if (value := words[node + _VALUE]) in wanted and clears:
                words[node + _VALUE] = 0
            return value, words[node + _SIGNALS]

    def clear_counters(self, buffer: Buffer) -> None:
        words = self._words
        with self._lock:
            node = self._entry(buffer)
            while node := words[node + _SIBLING]:
                if words[node + _KEY] != BARRIER:
                    words[node + _VALUE] = 0

    def release(self, buffer: Buffer) -> None:
        """One rank has done with the buffer."""
        words = self._words
        with self._lock:
            node = self._entry(buffer)
            words[node + _USERS] -= 1
            if words[node + _USERS]:
                return
            if words[node + _DATA]:
                self._free(words[node + _DATA], words[node + _ORDER])
            while node:
                link = _bucket(buffer.number, words[node + _KEY])
                while words[link] != node:
                    link = words[link] + _NEXT
                words[link] = words[node + _NEXT]
                self._free(node, _NODE_ORDER)
                node = words[node + _SIBLING]

    # The rest needs the lock.

    def _node(self, number: int, key: int) -> tuple[int, bool]:
        """A node, and whether it is new."""
        words, bucket = self._words, _bucket(number, key)
        node = words[bucket]
        while node:
            if words[node + _NUMBER] == number and words[node + _KEY] == key:
                return node, False
            node = words[node + _NEXT]
        node = self._zeros(_NODE_ORDER, 64)
        words[node + _NEXT], words[node + _NUMBER], words[node + _KEY] = words[bucket], number, key
        words[bucket] = node
        return node, True

    def _entry(self, buffer: Buffer) -> int:
        words, (node, is_new) = self._words, self._node(buffer.number, _ENTRY)
        if is_new:
            words[node + _USERS], words[node + _SIGNATURE] = self._users, buffer.signature
        elif words[node + _SIGNATURE] != buffer.signature:
            raise RuntimeError(f"another rank has created buffer {buffer.number} {MISMATCH}")
        return node

    def _counter(self, buffer: Buffer, key: int) -> int:
        words, (node, is_new) = self._words, self._node(buffer.number, key)
        if is_new:
            entry = self._entry(buffer)
            words[node + _SIBLING], words[entry + _SIBLING] = words[entry + _SIBLING], node
        return node

    def _zeros(self, order: int, size: int) -> int:
        """A block of `2**order` words, whose first `size` bytes are zero."""
        words = self._words
        if block := words[_FREE + order]:
            words[_FREE + order] = words[block]
            ctypes.memset(self._address + 8 * block, 0, size if order <= _KEPT_ORDER else 8)
            return block
        block = words[_TOP] + -words[_TOP] % min(2**order, mmap.PAGESIZE // 8)
        if block + 2**order > len(words):
            raise RuntimeError(f"there is no memory for a symmetric buffer of {size:,} bytes")
        words[_TOP] = block + 2**order
        return block

    def _free(self, block: int, order: int) -> None:
        if order > _KEPT_ORDER:
            self._memory.madvise(mmap.MADV_REMOVE, 8 * block, 8 * 2**order)
        self._words[block], self._words[_FREE + order] = self._words[_FREE + order], block


def _bucket(number: int, key: int) -> int:
    return _BUCKETS + (number * 61 + (key >> 1)) % _BUCKET_COUNT
