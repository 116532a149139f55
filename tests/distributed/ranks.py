"""Runs a function as the ranks of a job, in forked processes."""

import multiprocessing
import os
import tempfile
import traceback

import children
import torch.distributed as dist

from pypto.distributed import groups


def run(function, count=2, *, backend="hccl", machines=None):
    """Gives what `function(rank, group name)` returned or raised on each rank, or its exit code.

    Ranks with different `machines` talk over the loopback interface, as if they were apart.
    """

    def main(rank, pipe, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if machines:
            groups.machine = lambda: [machines[rank]]
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count)
        try:
            pipe.send(function(rank, dist.group.WORLD.group_name))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)

    with tempfile.TemporaryDirectory() as folder:
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(count)]
        ranks = [children.start(main, k, pipes[k][1], folder) for k in range(count)]
        codes = list(map(children.status, ranks))
    return [code or (pipe.recv() if pipe.poll() else 0) for code, (pipe, _) in zip(codes, pipes)]


def passing(function, count=2, **settings):
    """The results, which must be no errors."""
    results = run(lambda rank, group: [function(rank, group)], count, **settings)
    for result in results:
        if not isinstance(result, list):
            raise result if isinstance(result, Exception) else AssertionError(f"exit code {result}")
    return [result for (result,) in results]
