"""What `openpto profile` costs: each workload with probes over the same without, taking turns."""

import argparse
import math
import statistics

import pypto
from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from pypto.runtime import hooks

TOTAL_MS = 1000


def compare(path):
    """All three run on the same tensors."""
    run, sessions = loading.workload(path).make(False).run, [None]
    run()
    for timeline in False, True:
        with pypto.profile(timeline=timeline, quiet=True):
            run()
            sessions.append(hooks.session)  # It keeps its code, where a new block would compile.

    def install(number):
        hooks.session = sessions[number]

    rounds = max(math.ceil(TOTAL_MS / len(sessions) / timing.milliseconds(run)), 5)
    calls = dict.fromkeys(range(len(sessions)), run)
    plain, *profiled = timing.by_turns(calls, rounds=rounds, before=install).values()
    install(0)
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
