"""Verifies workloads, and times them against PyTorch."""

import argparse
import sys

import torch

from benchmarks.harness import comparison, loading, machine, timing
from benchmarks.workloads.common import verify


def need(text: str) -> tuple[str, float]:
    kind, _, ratio = text.partition("=")
    if kind not in comparison.CLASSES:
        raise argparse.ArgumentTypeError(f"CLASS must be one of {', '.join(comparison.CLASSES)}")
    return kind, float(ratio)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    loading.add_workloads(parser, "core")
    comparison.add_arguments(parser)
    add = parser.add_argument
    add("--check", action="store_true", help="only verify, with the eager peers, at small sizes")
    add("--full", action="store_true", help="check at the sizes that are timed")
    add("--need", type=need, action="append", default=[], metavar="CLASS=RATIO",
        help="the least mean speed-up over the best peer; may be repeated")  # fmt: skip
    add("--need-lowest", type=float, default=0, metavar="RATIO", help="the same for each workload")
    add("--seed", type=int, default=torch.seed() % 2**32, help="to repeat a failure")
    return parser.parse_intermixed_args()


def main() -> int:
    args, results = options(), comparison.Results()
    paths = loading.workloads(*args.names)

    def measure(name: str) -> comparison.Row | None:
        torch.manual_seed(args.seed)
        make, small = loading.workload(paths[name]).make, args.check and not args.full
        first_call, row = verify(case := make(small)), None
        peers = comparison.peers(case, compiles=not (args.check or args.no_compile_peer))
        if not args.check:
            meter = machine.LoadMeter()
            times = timing.best_times({"ours": case.run, **peers})
            row = comparison.row(case, first_call, times, meter.warning())
        verify(make(small))  # The compiled kernel must also be right on new data.
        return row

    machine.prepare()
    if args.check:
        for name, _ in results.each(paths, measure):
            print(f"{name:24}ok", flush=True)
    else:
        report = comparison.tabulate(results, paths, measure)
        for kind, ratio in args.need:
            if kind not in report["means"] or report["means"][kind]["over_best"] < ratio:
                results.failures.append(f"--need {kind}={ratio}")
        for row in report["workloads"]:
            if row["over_best"] < args.need_lowest:
                results.failures.append(f"{row['name']} (below {args.need_lowest})")
        comparison.save(report | {"machine": machine.description()}, args.json)
    if results.failures:
        print(f"--seed {args.seed} gives the same data again")
    return results.status()


if __name__ == "__main__":
    with machine.empty_cache():
        sys.exit(main())
