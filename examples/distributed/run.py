"""Checks every example against PyTorch, on all ranks and then on pairs that overlap.

python examples/distributed/run.py --ranks 4
torchrun --nnodes 2 --nproc-per-node 2 ... examples/distributed/run.py
"""

import argparse
import os
import tempfile
import time

import collectives
import moe
import tensor_parallel
import torch
import torch.distributed as dist


def work(rank: int, ranks: int, address: str, stagger: float = 0):
    device = f"npu:{os.environ.get('LOCAL_RANK', rank)}"
    torch.npu.set_device(device)
    dist.init_process_group("hccl", init_method=address, rank=rank, world_size=ranks)
    pairs = [[0, 2], [1, 3], [0, 1], [2, 3]] if ranks == 4 else []
    groups = [dist.group.WORLD, *(dist.new_group(members) for members in pairs)]
    time.sleep(rank * stagger)
    # There is no barrier: each rank starts when it is ready, and exits when it is done.
    for group in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            for example in collectives, tensor_parallel, moe:
                example.check(group, device)
    print(f"rank {rank} agrees with PyTorch")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, help="to spawn, if not under torchrun")
    parser.add_argument("--stagger", type=float, default=0, help="seconds between their starts")
    options = parser.parse_args()
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", options.stagger)
        return
    with tempfile.TemporaryDirectory() as folder:
        settings = options.ranks, f"file://{folder}/rendezvous", options.stagger
        torch.multiprocessing.spawn(work, settings, options.ranks)


if __name__ == "__main__":
    main()
