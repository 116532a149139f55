"""Times the model examples at real sizes: cold compilation, and speed against eager PyTorch.

PyTorch multiplies BF16 and INT8 either as they are or as FP32, whichever is fastest on this CPU;
weights are converted beforehand. The two sides take turns, and times are medians.
"""

import argparse
import functools
import importlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
NAMES = ["mla_prolog", "sparse_attention", "lightning_indexer", "moe_w8a8", "gated_delta_rule"]
PAUSE = 0.02  # seconds for the other side's threads to stop spinning


def seconds(function):
    time.sleep(PAUSE)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@functools.cache
def contenders():
    """The sets of narrow dtypes worth a trial. One that the CPU lacks would take minutes."""

    def cost(multiply, dtype):
        a, b = torch.ones(64, 1024, dtype=dtype), torch.ones(1024, 1024, dtype=dtype)
        return min(seconds(lambda: multiply(a, b)) for _ in range(3))

    limit = 3 * cost(torch.mm, torch.float32)
    narrow = {torch.bfloat16: torch.mm, torch.int8: torch._int_mm}
    fast = [dtype for dtype, multiply in narrow.items() if cost(multiply, dtype) < limit]
    return [kept for n in range(len(fast) + 1) for kept in itertools.combinations(fast, n)]


def fastest_eager(problem):
    """The quickest form of the reference, and the narrow dtypes that it keeps."""

    def trial(native):
        eager = problem.reference(lambda t: t if t.dtype in native else t.float())
        return min(seconds(eager), seconds(eager)), eager, native

    return min(map(trial, contenders()), key=lambda result: result[0])[1:]


def measure(name, rounds):
    example = importlib.import_module(name)
    torch.manual_seed(0)
    problem = example.Problem(example.Config())
    first = seconds(problem.run)
    problem.check()
    eager, native = fastest_eager(problem)
    turns = [(seconds(problem.run), seconds(eager)) for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*turns))
    kept = ", ".join(str(dtype).removeprefix("torch.") for dtype in native) or "nothing"
    print(
        f"{name:18} {first - ours:9.2f} {ours * 1e3:9.1f} {theirs * 1e3:9.1f}"
        f" {theirs / ours:8.2f}  {kept}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of: {' '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(NAMES)):
        parser.error(f"no such example: {', '.join(unknown)}")
    sys.path.insert(0, str(EXAMPLES))
    print(f"{'example':18} compile s   ours ms  eager ms speed-up  eager keeps narrow")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PYPTO_CACHE_DIR"] = cache
        for name in arguments.names:
            measure(name, arguments.rounds)


if __name__ == "__main__":
    main()
