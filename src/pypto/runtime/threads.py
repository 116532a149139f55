"""The memory that launches work in: the thread pool's state, and the scratch that each borrows."""

import contextlib
import os

import numpy as np

from pypto.backends.cpu import context
from pypto.backends.cpu.routines import pool
from pypto.ir.types import Array
from pypto.runtime import bridge, libtorch, linker


def _aligned(size: int) -> Array:
    """I64 words that start on a pair of cache lines. Pages that are never touched cost nothing."""
    memory = np.empty(size // 8 + 16, np.int64)
    return memory[-memory.ctypes.data % 128 // 8 :][: size // 8]


# Workers are native threads that Python knows nothing of. They last as long as the process.
state = _aligned(pool.STATE_BYTES)
state.fill(0)
state[pool.OPENMP_PARALLEL // 8] = libtorch.OPENMP_PARALLEL
state[pool.OPENMP_NUMBER // 8] = libtorch.OPENMP_NUMBER
linker.keep_for_ever(state)


def _before_fork() -> None:
    """A child would wait for OpenMP's threads for ever, and a kernel may have started them."""
    if state[pool.BORROWED_AT // 8]:
        libtorch.end_openmp_threads()


def _after_fork() -> None:
    """A child borrows no threads, since torch may have left it a team that does not exist."""
    state.fill(0)
    bridge.note_main_thread()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def seated() -> int:
    """How many threads the pool has, the caller included."""
    return int(state[pool.SEATED // 8])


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
            context.POOL: state.ctypes.data,
            context.CALLER: self.address,
            context.SHARED: self.shared_words.ctypes.data,
            context.SHARED_BYTES: shared,
            context.CONTEXTS: threads,
        }
        self.words[:, : context.HEADER_BYTES // 8] = 0
        for offset, word in header.items():
            self.words[:, offset // 8] = word


# There are as many as launches have ever overlapped. A launch takes the last, and puts it back.
idle: list[Scratch] = []


def provide(shared: int, size: int, threads: int) -> None:
    """Makes the last idle scratch at least this large."""
    threads = min(threads, pool.MAX_THREADS)
    with contextlib.suppress(IndexError, MemoryError):
        old = idle.pop()
        needs = max(shared, old.shared), max(size, old.size), max(threads, old.threads)
        del old
        idle.append(Scratch(*needs))
        return
    try:
        idle.append(Scratch(shared, size, threads))
    except MemoryError:
        needed = f"{(shared + size * threads) / 2**20:,.0f} MiB of scratch on {threads} thread(s)"
        raise MemoryError(f"there is not enough memory for this kernel's {needed}") from None
