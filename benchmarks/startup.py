"""What a program waits for before its kernels run: the import, compiling, and the disk cache.

Each sample is from a new process, and each figure is the median of `--repeat`, in milliseconds.

    compile  the first call with an empty cache, tracing included, less the time of the second
    cached   the same with the cache that this left
    define   running the workload's file, in which a process's first `jit` sets up the back end
"""

import argparse
import json
import statistics
import subprocess
import sys

from benchmarks.harness import loading
from benchmarks.harness.table import Table
from benchmarks.harness.timing import milliseconds


def measure(path: str) -> dict[str, float]:
    __import__("torch")
    imported, loaded = milliseconds(lambda: __import__("pypto")), []
    define = milliseconds(lambda: loaded.append(loading.workload(path)))
    run = loaded[0].make(False).run
    return {"import": imported, "start": milliseconds(run) - milliseconds(run), "define": define}


def sample(path: object) -> dict[str, float]:
    """It is not a fork, which would pay to copy each page of torch's objects that it touches."""
    command = [sys.executable, "-m", "benchmarks.startup", "--measure", str(path)]
    return json.loads(subprocess.check_output(command))


def median(samples: list[dict[str, float]], key: str) -> float:
    return statistics.median(each[key] for each in samples)


def main(args: argparse.Namespace) -> None:
    # This imports pypto, which the measuring processes must not have yet.
    from benchmarks.harness import machine

    machine.prepare()
    titles = ["compile", "define", *["cached", "define, cached"] * (not args.no_cached)]
    table, every, times = Table({"workload": 20} | dict.fromkeys(titles, ".0f")), [], {}
    for name, path in loading.workloads(*args.names).items():
        runs = [[] for _ in range(len(titles) // 2)]
        for _ in range(args.repeat):
            with machine.empty_cache():
                for samples in runs:
                    samples.append(sample(path))
        table.row(name, *(median(samples, key) for samples in runs for key in ("start", "define")))
        times[name] = median(runs[0], "start")
        every += runs[0]
    worst = max(times, key=times.__getitem__)
    print(f"\nCompiling takes a median of {statistics.median(times.values()):.0f} ms", end=", ")
    print(f"and at worst {times[worst]:.0f} ms, for {worst}.")
    print(f"Importing pypto adds {median(every, 'import'):.0f} ms to importing torch.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    loading.add_workloads(parser, "all")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--no-cached", action="store_true", help="only start with an empty cache")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
    else:
        main(options)
