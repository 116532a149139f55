"""How the workloads grow: with threads, and at ten times the size.

tasks    the fewest that threads are offered in nine tenths of the time, were there 32 threads
time     at ten times the size, over the time at the usual size
scratch  the runtime's memory beside the arguments, in KiB for two threads, at the two sizes
"""

import argparse
import ctypes
import time
from unittest import mock

import torch

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from pypto.backends.cpu import context
from pypto.runtime import executable, linker, threads

LENGTHS = [2048, 129, 1290, 515, 1777, 1024, 300, 901]
# The usual sizes, with the batch times `n`. The cache update gets a larger cache instead.
SIZES = {
    "add_rms_norm": lambda n: (2048 * n, 4096),
    "flash_attention": lambda n: (8 * n, 1024, 64),
    "gated_mlp": lambda n: (512 * n, 1024, 2816),
    "kv_cache_update": lambda n: (32, 80 * n * n, 128, 512),
    "matmul_bf16": lambda n: (1024 * n, 1024, 1024),
    "matmul_fp32": lambda n: (1024 * n, 1024, 1024),
    "matmul_int8": lambda n: (1024 * n, 1024, 1024),
    "matmul_skinny": lambda n: (8, 2048, 8192 * n),
    "moe_router": lambda n: (8192 * n, 256, 8),
    "paged_attention": lambda n: LENGTHS * n,
    "quant_per_token": lambda n: (2048 * n, 4096),
    "rope": lambda n: (2048 * n, 32, 128),
    "scatter": lambda n: (4096 * n, 1024, 256),
    "softmax": lambda n: (4096 * n, 2048),
    "swiglu": lambda n: (2048 * n, 4096),
}
WORD = ctypes.c_int64
forks: list[tuple[int, float]] = []  # Each has its tasks, and the seconds outside deeper forks.
around = [1]  # So many tasks are on offer in each of the forks that are running.


@ctypes.CFUNCTYPE(WORD, *[WORD] * 6)
def counting_fork_join(own, task, environment, count, grain, width):
    """Stands in for the pool: runs all tasks here, and notes their number and time."""
    allowed = WORD.from_address(own + context.THREADS)
    before, earlier, start = allowed.value, len(forks), time.perf_counter()
    # As in the pool, the threads that a short loop leaves over go to the loops inside it.
    allowed.value = max(before // count, 1) if width > 1 and grain == 1 else 1
    around.append(around[-1] * -(-count // grain))
    ctypes.CFUNCTYPE(None, *[WORD] * 4)(task)(environment, own, 0, count)
    deeper = sum(spent for _, spent in forks[earlier:])
    forks.append((around.pop(), time.perf_counter() - start - deeper))
    allowed.value = before
    return 0


def make(name, times=1):
    return loading.workload(name).make(False, *SIZES[name](times))


def tasks(name):
    address = ctypes.cast(counting_fork_join, ctypes.c_void_p).value
    pool, routine = linker.Loaded({"fork_join": address}, 0, 0, True), linker.routine.__wrapped__
    torch.set_num_threads(32)
    with mock.patch.object(
        linker, "routine", lambda x, to: pool if x == "fork_join" else routine(x, to)
    ):
        run = make(name).run
        run()
        forks.clear()
        start = time.perf_counter()
        run()
        left = 0.9 * (time.perf_counter() - start)
    for count, spent in sorted(forks, reverse=True):
        if (left := left - spent) <= 0:
            return count
    return 1


def scratch(case):
    torch.set_num_threads(2)
    threads.idle.clear()
    case.run()
    return sum(x.shared + x.size * x.threads for x in threads.idle) // 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(SIZES), help="workloads (default: all)")
    names = parser.parse_args().names
    machine.prepare(threads=2)
    executable.warm_up()
    table = Table({"": 18, "tasks": "d", "time": ".1f", "scratch": "d", "at ten times": "d"})
    for name in names:
        cases = {times: make(name, times) for times in (1, 10)}
        memory = [scratch(case) for case in cases.values()]
        found = timing.by_turns({k: case.run for k, case in cases.items()}, rounds=1, samples=8)
        del cases
        table.row(name, tasks(name), min(found[10]) / min(found[1]), *memory)
