"""What `openpto check` costs: each workload checked, over the plain interpreter, taking turns.

Times are of the processor, and include tracing, which the checker also watches.
"""

import argparse
import os
import time

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.checker import check


def compare(path, is_full):
    run = loading.workload(path).make(not is_full).run

    def checked():
        with check():
            run()

    found = timing.by_turns(
        {"plain": run, "checked": checked},
        rounds=2 if is_full else 5,
        before=lambda _: JitCallableWrapper._kernel_module_cache.clear(),
        clock=time.process_time,
    )
    return min(found["plain"]), min(found["checked"]) / min(found["plain"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    loading.add_workloads(parser, "core")
    parser.add_argument("--full", action="store_true", help="at full size, not small and ragged")
    options = parser.parse_args()
    os.environ["PYPTO_BACKEND"] = "interpreter"
    machine.prepare()
    table = Table({"workload": 20, "interpreter, ms": ".1f", "checked": ".2f"})
    for name, path in loading.workloads(*options.names).items():
        table.row(name, *compare(path, options.full))
