"""Times the model examples at real sizes: cold compilation, and speed against eager PyTorch.

PyTorch multiplies BF16 and INT8 either as they are or as FP32, whichever is fastest on this CPU;
weights are converted beforehand. The two sides take turns, and times are medians.
"""

import argparse
import functools
import itertools

import torch

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table

NAMES = ["mla_prolog", "sparse_attention", "lightning_indexer", "moe_w8a8", "gated_delta_rule"]


def least(call, rounds):
    return min(timing.by_turns({"only": call}, rounds=rounds, before=timing.rest)["only"])


@functools.cache
def contenders():
    """The sets of narrow dtypes worth a trial. One that the CPU lacks would take minutes."""

    def cost(multiply, dtype):
        a, b = torch.ones(64, 1024, dtype=dtype), torch.ones(1024, 1024, dtype=dtype)
        return least(lambda: multiply(a, b), 3)

    limit = 3 * cost(torch.mm, torch.float32)
    narrow = {torch.bfloat16: torch.mm, torch.int8: torch._int_mm}
    fast = [dtype for dtype, multiply in narrow.items() if cost(multiply, dtype) < limit]
    return [kept for n in range(len(fast) + 1) for kept in itertools.combinations(fast, n)]


def fastest_eager(problem):
    """The quickest form of the reference, and the narrow dtypes that it keeps."""

    def trial(native):
        eager = problem.reference(lambda t: t if t.dtype in native else t.float())
        return least(eager, 2), eager, native

    return min(map(trial, contenders()), key=lambda result: result[0])[1:]


def measure(name, rounds):
    loading.example("layers")
    example = loading.example(name)
    torch.manual_seed(0)
    problem = example.Problem(example.Config())
    first = timing.milliseconds(problem.run)
    problem.check()
    eager, native = fastest_eager(problem)
    calls = {"ours": problem.run, "eager": eager}
    ours, theirs = timing.medians(timing.by_turns(calls, rounds=rounds, before=timing.rest))
    kept = ", ".join(str(dtype).removeprefix("torch.") for dtype in native) or "nothing"
    return (first - ours) / 1e3, ours, theirs, theirs / ours, kept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of: {' '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(NAMES)):
        parser.error(f"no such example: {', '.join(unknown)}")
    machine.prepare()
    times = {"compile, s": ".2f", "ours, ms": ".1f", "eager, ms": ".1f", "ratio": ".2f"}
    table = Table({"example": 18, **times, "eager keeps narrow": 0})
    with machine.empty_cache():
        for name in arguments.names:
            table.row(name, *measure(name, arguments.rounds))


if __name__ == "__main__":
    main()
