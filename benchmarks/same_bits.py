"""Checks that workloads give the same bits, at full size, however many threads there are."""

import argparse
import sys

import torch

from benchmarks.harness import comparison, loading, machine
from benchmarks.workloads.common import Case, poison


def bits(case: Case, threads: int) -> list[torch.Tensor]:
    """Runs the kernel, and then puts back what it updates in place."""
    outputs = [out.tensor for out in case.outputs]
    before, usual = [x.clone() for x in outputs], torch.get_num_threads()
    poison(case)
    torch.set_num_threads(threads)
    try:
        case.run()
    finally:
        torch.set_num_threads(usual)
    found = [x.clone().view(torch.uint8) for x in outputs]
    for x, old in zip(outputs, before):
        x.copy_(old)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    loading.add_workloads(parser, "all")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 64], help="to compare with 1")
    args, results = parser.parse_args(), comparison.Results()
    paths = loading.workloads(*args.names)

    def check(name: str) -> None:
        torch.manual_seed(0)
        case = loading.workload(paths[name]).make(False)
        wanted = bits(case, 1)
        for threads in args.threads:
            if not all(map(torch.equal, bits(case, threads), wanted)):
                raise AssertionError(f"{name} gives other bits on {threads} threads than on 1")

    machine.prepare()
    for name, _ in results.each(paths, check):
        print(f"{name:24}the same on 1, {', '.join(map(str, args.threads))} threads", flush=True)
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
