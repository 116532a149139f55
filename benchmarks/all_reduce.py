"""The example all-reduce against Gloo's, on two ranks of one machine, timed in turns."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "distributed"))
from collectives import all_reduce

RANKS, WIDTH, ROUNDS = 2, 1024, 9
SIZES = {"4 KB": 1, "16 MB": 4096}  # in rows of FP32


def timed(call, count):
    dist.barrier()
    for _ in range(count):
        start = time.perf_counter()
        call()
        yield time.perf_counter() - start


def measure(rank, rows):
    torch.manual_seed(rank)
    x, group = torch.randn(rows, WIDTH), dist.group.WORLD.group_name
    ours, theirs, block = x.clone(), x.clone(), min(rows, 256)
    calls = lambda: dist.all_reduce(theirs), lambda: all_reduce(ours, ours, group, RANKS, block)
    for call in calls:
        call()
    assert torch.equal(ours, theirs)
    times = [], []
    for _ in range(ROUNDS):
        for call, tensor, found in zip(calls, (theirs, ours), times):
            tensor.copy_(x)  # each call doubles it
            found += timed(call, max(100 // rows, 5))
    return map(statistics.median, times)


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    lines = [f"{'':8}{'Gloo, us':>12}{'kernel, us':>12}{'ratio':>8}"]
    for name, rows in SIZES.items():
        gloo, kernel = measure(rank, rows)
        lines.append(f"{name:8}{gloo * 1e6:12.0f}{kernel * 1e6:12.0f}{gloo / kernel:8.1f}")
    if rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        torch.multiprocessing.spawn(work, (temporary,), RANKS)
