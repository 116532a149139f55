"""What this machine can do at best: arithmetic with no memory, and memory with no arithmetic.

As a command, it gives the share of that which each workload reaches.
"""

import argparse
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from benchmarks.workloads.common import verify
from pypto.backends.cpu import llvm, target
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import amx, dots
from pypto.ir.types import Type

CHAINS = 12  # enough to hide the latency of any dot instruction
TRIPS = 2_000_000
STREAMS = 4


def _fastest(r: Routine, arguments: Callable[[int], tuple[int, ...]]) -> float:
    """The seconds in which every thread runs `r`, given its number's arguments."""
    module = Module()
    module.add(r, export=True)
    library = llvm.Library([llvm.object_code(module.text(), r.target)], [r.name], {})
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(r.params))(library[r.name])
    threads = range(torch.get_num_threads())
    cpus, together = sorted(os.sched_getaffinity(0)), threading.Barrier(len(threads))

    def run_one(number: int) -> None:
        # Two runs that shared a thread or a CPU would halve the limit.
        os.sched_setaffinity(0, [cpus[number % len(cpus)]])
        together.wait()
        call(*arguments(number))

    with ThreadPoolExecutor(len(threads)) as pool:
        times = (timing.milliseconds(lambda: list(pool.map(run_one, threads))) for _ in range(15))
        return min(times) / 1e3


@functools.cache
def arithmetic(dtype: Type) -> float:
    """GFLOP/s of the instruction that multiplies `dtype`."""
    r = Routine("arithmetic", target.current())
    memory, dot, lanes = r.param(), dots.choose(dtype, r.target), r.target.lanes
    if dot.is_tiled:
        with amx.configured(r), r.loop(0, TRIPS // 16):
            for chain in range(CHAINS):
                amx.instruction(r, amx.multiplication(dot), (chain % 4, 4, 6))
        lanes *= amx.SIDE
    else:
        totals = [r.cell(r.load(dot.total, lanes, memory, 64 * i)) for i in range(CHAINS)]
        factor = r.load(dot.total, lanes, memory)
        with r.loop(0, TRIPS):
            for total in totals:
                total.value = dot.step(total.value, total.value, factor)
        for i, total in enumerate(totals):
            r.store(total.value, memory, 64 * i)
    zeros = torch.zeros(torch.get_num_threads(), 64 * CHAINS)
    seconds = _fastest(r, lambda number: (zeros[number].data_ptr(),))
    return 2 * TRIPS * CHAINS * lanes * dot.group * len(zeros) / seconds / 1e9


def bandwidth(size: int) -> float:
    """GB/s over `size` bytes that are used again and again: the best of reading and two copies."""
    threads = torch.get_num_threads()
    part = size // threads // STREAMS // 4096 * 4096 + 576
    data, rounds = torch.ones(threads, STREAMS * part, dtype=torch.uint8), 2**28 // size + 1
    times = []
    for way in "read", "store", "stream":
        r = Routine("memory", target.current())
        start, lanes = r.param(), r.target.lanes
        total = r.cell(r.const(0, Type.I32, lanes))
        with r.loop(0, rounds), r.loop(0, part, 4 * lanes) as at:
            for source, other in (0, 2), (1, 3):
                x = r.load(Type.I32, lanes, start + source * part, at)
                if way == "read":
                    total.value ^= x ^ r.load(Type.I32, lanes, start + other * part, at)
                else:
                    getattr(r, way)(x, start + other * part, at)
        r.store(total.value, start)
        times.append(_fastest(r, lambda number: (data[number].data_ptr(),)))
    return data.nbytes * rounds / min(times) / 1e9


def of_workload(dtype: str, bytes_moved: int | None) -> float:
    """GB/s if it moves so many bytes, or else GFLOP/s for the torch dtype of its first input."""
    if bytes_moved:
        return bandwidth(bytes_moved)
    types = {"torch.float32": Type.F32, "torch.float16": Type.F16, "torch.int8": Type.I8}
    return arithmetic(types.get(dtype, Type.BF16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    loading.add_workloads(parser, "flash_attention")
    paths = loading.workloads(*parser.parse_args().names)
    machine.prepare()
    columns = {"ours, ms": ".3f", "rate": ".1f", "limit": ".1f", "unit": 7, "share": ".0%"}
    table = Table({"workload": 20} | columns)
    for name, path in paths.items():
        verify(case := loading.workload(path).make(False))
        meter = machine.LoadMeter()
        ms = timing.best_times({name: case.run})[name]
        rate, unit = (
            (case.flops or case.bytes_moved) / ms / 1e6,
            "GFLOP/s" if case.flops else "GB/s",
        )
        limit = of_workload(str(case.inputs[0].dtype), None if case.flops else case.bytes_moved)
        table.row(name + meter.warning(), ms, rate, limit, unit, rate / limit)


if __name__ == "__main__":
    main()
