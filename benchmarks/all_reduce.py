"""The example all-reduce against Gloo's, on two ranks of one machine, timed in turns."""

import tempfile

import torch
import torch.distributed as dist

from benchmarks.harness import loading, timing
from benchmarks.harness.table import Table

RANKS, WIDTH, ROUNDS = 2, 1024, 9
SIZES = {"4 KB": 1, "16 MB": 4096}  # in rows of FP32


def measure(rank, rows):
    torch.manual_seed(rank)
    x, group = torch.randn(rows, WIDTH), dist.group.WORLD.group_name
    ours, theirs, block = x.clone(), x.clone(), min(rows, 256)
    all_reduce = loading.example("distributed/collectives").all_reduce
    calls = {
        "gloo": lambda: dist.all_reduce(theirs),
        "kernel": lambda: all_reduce(ours, ours, group, RANKS, block),
    }
    for call in calls.values():
        call()
    assert torch.equal(ours, theirs)

    def begin(name):
        (ours if name == "kernel" else theirs).copy_(x)  # Each call doubles it.
        dist.barrier()

    # The ranks must make the same number of calls, so a turn is counted and not timed.
    found = timing.by_turns(calls, rounds=ROUNDS, samples=max(100 // rows, 5), before=begin)
    return timing.medians(found)


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    results = {name: measure(rank, rows) for name, rows in SIZES.items()}
    if rank == 0:
        table = Table({"": 5, "Gloo, µs": ".0f", "kernel, µs": ".0f", "ratio": ".1f"})
        for name, (gloo, kernel) in results.items():
            table.row(name, gloo * 1e3, kernel * 1e3, gloo / kernel)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(work, (temporary,), RANKS)
