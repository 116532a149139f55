"""What `openpto check` costs: each workload checked, over the plain interpreter, taking turns.

Times are of the processor, and include tracing, which the checker also watches.
"""

import argparse
import os
import runpy
import sys
import time
from pathlib import Path

from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.checker import check

WORKLOADS = Path(__file__).parent / "workloads"


def first_call(run):
    JitCallableWrapper._kernel_module_cache.clear()
    start = time.process_time()
    run()
    return time.process_time() - start


def compare(name, is_full):
    run = runpy.run_path(str(WORKLOADS / f"{name}.py"))["make"](not is_full).run
    plain, checked = [], []
    for _ in range(2 if is_full else 5):
        plain.append(first_call(run))
        with check():
            checked.append(first_call(run))
    print(f"{name:18}{min(plain) * 1e3:16.1f}{min(checked) / min(plain):10.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted({path.stem for path in WORKLOADS.glob("*.py")} - {"run", "common"})
    parser.add_argument("names", nargs="*", default=known, help="workloads (default: all)")
    parser.add_argument("--full", action="store_true", help="at full size, not small and ragged")
    options = parser.parse_args()
    os.environ["PYPTO_BACKEND"] = "interpreter"
    sys.path.insert(0, str(WORKLOADS))
    print(f"{'':18}{'interpreter ms':>16}{'checked':>10}")
    for name in options.names:
        compare(name, options.full)
