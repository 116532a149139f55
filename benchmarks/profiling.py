"""What `openpto profile` costs: each workload with probes over the same without, taking turns."""

import argparse
import contextlib
import math
import statistics

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.performance.profiler import Profiler
from pypto.tools.performance.timeline import Timeline

TOTAL_MS = 1000


def compare(path):
    """All three run on the same tensors."""
    workload = loading.workload(path)
    run = workload.make(False).run
    kernels = [x for x in vars(workload).values() if isinstance(x, JitCallableWrapper)]
    cache, compiled = JitCallableWrapper._kernel_module_cache, []
    for profiler in None, Profiler(), Profiler(Timeline()):
        cache.clear()
        with profiler.installed() if profiler else contextlib.nullcontext():
            run()
        compiled.append((dict(cache), [kernel._latest for kernel in kernels]))

    def install(number):
        entries, launchers = compiled[number]
        cache.update(entries)
        for kernel, own in zip(kernels, launchers):
            kernel._latest = own

    rounds = max(math.ceil(TOTAL_MS / len(compiled) / timing.milliseconds(run)), 5)
    calls = dict.fromkeys(range(len(compiled)), run)
    plain, *profiled = timing.by_turns(calls, rounds=rounds, before=install).values()
    ratios = (statistics.median(b / a for a, b in zip(plain, times)) for times in profiled)
    return statistics.median(plain), *ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    loading.add_workloads(parser, "core")
    paths = loading.workloads(*parser.parse_args().names)
    machine.prepare()
    table = Table({"workload": 20} | dict.fromkeys(["plain, ms", "profiled", "with -o"], ".3f"))
    for name, path in paths.items():
        table.row(name, *compare(path))
