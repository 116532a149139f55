"""All-reduce, all-gather and reduce-scatter, from puts and signals."""

import torch
import torch.distributed as dist

import pypto
from pypto import DT_FP32, DYNAMIC, AtomicType
from pypto.distributed import (
    create_shmem_tensor,
    my_symbolic_pe,
    shmem_get,
    shmem_put,
    shmem_signal,
    shmem_wait_until,
)

Rows = pypto.Tensor([DYNAMIC, ...])
ADD = AtomicType.ADD


def summed(tile, group: str, ranks: int):
    """The FP32 sum of every rank's tile. Each call makes a new buffer, which starts as zeros."""
    total, me = create_shmem_tensor(group, ranks, DT_FP32, tile.shape), my_symbolic_pe(group)
    for step in range(1, ranks + 1):
        pe = (me + step) % ranks  # so that the ranks do not all start on the same buffer
        sent = shmem_put(tile, [0, 0], total, pe, put_op=ADD)
        shmem_signal(total, 0, 1, target_pe=pe, sig_op=ADD, pred=[sent])
    arrived = shmem_wait_until(total, 0, ranks, pred=[tile])
    return shmem_get(total, me, valid_shape=tile.valid_shape, pred=[arrived])


@pypto.frontend.jit
def all_reduce(x: Rows, out: Rows, group: str, ranks: int, block: int = 64):
    for row in pypto.loop(0, x.shape[0], block):
        out[row:, :] = pypto.cast(summed(x[row : row + block, :], group, ranks), out.dtype)


@pypto.frontend.jit
def all_gather(x: pypto.Tensor(), out: pypto.Tensor(), group: str, ranks: int):
    """`out` becomes the `x` of all ranks, one below the other."""
    rows, me = x.shape[0], my_symbolic_pe(group)
    slots = create_shmem_tensor(group, ranks, x.dtype, out.shape)
    for pe in range(ranks):
        sent = shmem_put(x, [me * rows, 0], slots, pe)
        shmem_signal(slots, 0, 1, x.shape, [me * rows, 0], target_pe=pe, pred=[sent])
    for pe in range(ranks):
        arrived = shmem_wait_until(slots, 0, 1, x.shape, [pe * rows, 0])
        out[pe * rows :, :] = shmem_get(slots, me, x.shape, [pe * rows, 0], pred=[arrived])


@pypto.frontend.jit
def reduce_scatter(x: pypto.Tensor(), out: pypto.Tensor(), group: str, ranks: int):
    """The `out` of rank r becomes the sum of every rank's rth share of the rows."""
    rows, total = out.shape[0], create_shmem_tensor(group, ranks, DT_FP32, out.shape)
    for pe in pypto.loop(ranks):
        sent = shmem_put(x[pe * rows : (pe + 1) * rows, :], [0, 0], total, pe, put_op=ADD)
        shmem_signal(total, 0, 1, target_pe=pe, sig_op=ADD, pred=[sent])
    arrived = shmem_wait_until(total, 0, ranks)
    out[:] = pypto.cast(shmem_get(total, my_symbolic_pe(group), pred=[arrived]), out.dtype)


def check(group: dist.ProcessGroup, device: str):
    """Every rank draws the inputs of all, so PyTorch's answer needs no communication."""
    name, me, ranks = group.group_name, group.rank(), group.size()
    torch.manual_seed(0)
    inputs = torch.randn(ranks, 50 * ranks, 256).bfloat16()
    x, total = inputs[me].to(device), inputs.float().sum(0).bfloat16()

    all_reduce(x, out := torch.empty_like(x), name, ranks)
    torch.testing.assert_close(out.cpu(), total)

    all_gather(x, out := x.new_empty(ranks * len(x), 256), name, ranks)
    assert torch.equal(out.cpu(), inputs.flatten(0, 1))

    reduce_scatter(x, out := x.new_empty(50, 256), name, ranks)
    torch.testing.assert_close(out.cpu(), total.chunk(ranks)[me])
