"""What `openpto profile` costs: each workload with probes over the same without, taking turns."""

import argparse
import runpy
import statistics
import sys
import time
from pathlib import Path

from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.performance.profiler import Profiler
from pypto.tools.performance.timeline import Timeline

WORKLOADS = Path(__file__).parent / "workloads"
SECONDS = 1.0


def compare(name):
    """All three run on the same tensors."""
    make = runpy.run_path(str(WORKLOADS / f"{name}.py"))["make"]
    run = make(False).run
    kernels = [x for x in make.__globals__.values() if isinstance(x, JitCallableWrapper)]
    cache, compiled = JitCallableWrapper._kernel_module_cache, []
    for profiler in None, Profiler(), Profiler(Timeline()):
        cache.clear()
        if profiler:
            with profiler.installed():
                run()
        else:
            run()
        compiled.append((dict(cache), [kernel._latest for kernel in kernels], []))
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end or len(compiled[0][2]) < 5:
        for entries, launchers, times in compiled:
            cache.update(entries)
            for kernel, own in zip(kernels, launchers):
                kernel._latest = own
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    plain, *profiled = (times for _, _, times in compiled)
    ratios = (statistics.median(b / a for a, b in zip(plain, times)) for times in profiled)
    print(f"{name:18}{statistics.median(plain) * 1e3:10.3f}", *(f"{x:9.3f}" for x in ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted({path.stem for path in WORKLOADS.glob("*.py")} - {"run", "common"})
    parser.add_argument("names", nargs="*", default=known, help="workloads (default: all)")
    sys.path.insert(0, str(WORKLOADS))
    print(f"{'':18}{'plain ms':>10}{'profiled':>10}{'with -o':>10}")
    for name in parser.parse_args().names:
        compare(name)
