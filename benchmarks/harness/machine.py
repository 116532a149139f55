"""Describes the machine, and gives every contender the same conditions on it."""

import ctypes
import os
import platform
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from pypto.backends.cpu import target

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def cpus() -> int:
    return len(os.sched_getaffinity(0))


def description() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    ours = target.current()
    return (
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} of {cpus()} CPUs; "
        f"our code is for {ours.cpu} ({32 * ours.lanes} bits); "
        f"torch {torch.__version__} uses {torch.backends.cpu.get_cpu_capability()}"
    )


def prepare(threads: int | None = None) -> None:
    """Sets the threads, which are all by default, and prints what the figures are from."""
    torch.set_num_threads(threads or cpus())
    # Peers that allocate their result should not pay for page faults on every call.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    print(description(), end="\n\n", flush=True)


@contextmanager
def empty_cache() -> Iterator[Path]:
    """Makes every first call compile, in this process and in those that it starts."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, PYPTO_CACHE_DIR=cache):
        yield Path(cache)


class LoadMeter:
    """Watches how much other processes use our CPUs, from the moment that it is made."""

    def __init__(self) -> None:
        self._start, self._foreign = time.perf_counter(), self._foreign_seconds()

    @staticmethod
    def _foreign_seconds() -> float:
        ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        ticks = sum(int(field) for line in lines if line[0] in ours for field in line[1:4])
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()

    def warning(self) -> str:
        share = (self._foreign_seconds() - self._foreign) / (time.perf_counter() - self._start)
        return " (BUSY MACHINE: do not trust this row)" if share > 0.25 else ""
