"""The Python half of the thread pool, and the scratch memory that launches borrow."""

import ctypes
import os

import numpy as np

from pypto.backends.cpu import context, target
from pypto.backends.cpu.routines import pool
from pypto.ir.types import Array
from pypto.runtime import linker

MAX_THREADS = 256

_word = ctypes.c_ssize_t
_new_lock = ctypes.PYFUNCTYPE(_word)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _word, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start = ctypes.PYFUNCTYPE(ctypes.c_long, _word, _word)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


def _aligned(size: int) -> Array:
    """I64 words that start on a cache line. Pages that are never touched cost nothing."""
    memory = np.empty(size // 8 + 8, np.int64)
    return memory[-memory.ctypes.data % 64 // 8 :][: size // 8]


class _Pool:
    """Workers are native threads that Python knows nothing of. They last as long as the process."""

    def __init__(self) -> None:
        self.state = _aligned(pool.SEATS + MAX_THREADS * pool.SEAT_BYTES)
        self.address: int = self.state.ctypes.data
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.state))
        self.forget_workers()

    def forget_workers(self) -> None:
        self.state[:] = 0
        self.seats = 0

    def grow(self, threads: int) -> None:
        with linker.lock:
            worker = linker.routine("fork_join", target.current()).library["pool_worker"]
            for number in range(self.seats, threads):
                seat, lock = pool.SEATS + number * pool.SEAT_BYTES, _new_lock()
                _acquire(lock, 1)
                words = {
                    pool.SEAT_POOL: self.address,
                    pool.SEAT_NUMBER: number,
                    pool.SEAT_LOCK: lock,
                }
                for offset, word in words.items():
                    self.state[(seat + offset) // 8] = word
                if number:
                    _start(worker, self.address + seat)  # if it fails, the others do its share
                self.seats = number + 1


workers = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.forget_workers)


class Scratch:
    """`shared` bytes, and a context of at least `size` bytes for each of `threads` threads."""

    def __init__(self, shared: int, size: int, threads: int) -> None:
        self.shared, self.shared_words = shared, _aligned(shared)
        self.size, self.threads = -(-size // 4096) * 4096, threads
        self.words = _aligned(self.size * threads).reshape(threads, -1)
        self.address: int = self.words.ctypes.data
        header = {
            context.THREADS: 1,
            context.STRIDE: self.size,
            context.POOL: workers.address,
            context.CALLER: self.address,
            context.SHARED: self.shared_words.ctypes.data,
        }
        for offset, word in header.items():
            self.words[:, offset // 8] = word


# There are as many as launches have ever overlapped.
idle: list[Scratch] = []


def borrow(shared: int, size: int, threads: int) -> Scratch:
    """The caller appends it to `idle` afterwards."""
    try:
        scratch = idle.pop()
    except IndexError:
        return Scratch(shared, size, threads)
    if scratch.shared >= shared and scratch.size >= size and scratch.threads >= threads:
        return scratch
    return Scratch(
        max(shared, scratch.shared), max(size, scratch.size), max(threads, scratch.threads)
    )
