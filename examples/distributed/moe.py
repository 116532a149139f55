"""Expert parallelism: dispatch sends each token to its experts' ranks, and combine brings it back.

Where a token goes, and how many rows a rank gets, is known only at run time.
"""

import torch
import torch.distributed as dist

import pypto
from pypto import DT_FP32, DT_INT32, AtomicType
from pypto.distributed import (
    create_shmem_tensor,
    my_symbolic_pe,
    shmem_get,
    shmem_put,
    shmem_signal,
    shmem_wait_until,
)

Static = pypto.Tensor()
ADD = AtomicType.ADD


@pypto.frontend.jit
def dispatch(
    x: Static,
    choices: Static,
    rows: Static,
    origins: Static,
    counts: Static,
    group: str,
    ranks: int,
):
    """Packs the `rows` for this rank's experts, by expert and then by sender.

    `choices` has each token's experts, which differ, or -1. `origins` gets each row's sender, token
    and choice, and `counts` the number of rows of each expert.
    """
    (tokens, width), top_k, experts = x.shape, choices.shape[1], counts.shape[0]
    me, slots = my_symbolic_pe(group), experts * ranks  # one for each local expert and sender
    inbox = create_shmem_tensor(group, ranks, x.dtype, [slots * tokens, width])
    labels = create_shmem_tensor(group, ranks, DT_INT32, [slots * tokens, 3])
    sizes = create_shmem_tensor(group, ranks, DT_INT32, [slots, 1])

    sent, label = pypto.zeros(experts * ranks, dtype=DT_INT32), pypto.zeros(1, 3, dtype=DT_INT32)
    for token in pypto.loop(tokens):
        for k in pypto.loop(top_k):
            expert = choices[token, k]
            if expert >= 0:
                owner, slot = expert // experts, expert % experts * ranks + me
                place = [slot * tokens + sent[expert], 0]
                sent[expert] = sent[expert] + 1
                label[0, 0], label[0, 1], label[0, 2] = me, token, k
                shmem_put(x[token : token + 1, :], place, inbox, owner)
                shmem_put(label, place, labels, owner)
                shmem_put(pypto.ones(1, 1, dtype=DT_INT32), [slot, 0], sizes, owner, put_op=ADD)
    shmem_signal(sizes, 0, 1, target_pe=-1, sig_op=ADD)

    received = shmem_get(sizes, me, pred=[shmem_wait_until(sizes, 0, ranks)])
    counts[:] = pypto.sum(pypto.reshape(received, [experts, ranks]), -1)
    ends = pypto.cumsum(received, 0)
    for slot in pypto.loop(slots):
        size, place = received[slot, 0], [slot * tokens, 0]
        start = ends[slot, 0] - size
        rows[start:, :] = shmem_get(inbox, me, [tokens, width], place, valid_shape=[size, width])
        origins[start:, :] = shmem_get(labels, me, [tokens, 3], place, valid_shape=[size, 3])


@pypto.frontend.jit
def combine(
    rows: Static,
    origins: Static,
    counts: Static,
    choices: Static,
    weights: Static,
    out: Static,
    group: str,
    ranks: int,
):
    """Returns each row to its token, which becomes the weighted sum of its experts' rows."""
    (tokens, top_k), width = weights.shape, out.shape[1]
    box, inbox = (
        [top_k, width],
        create_shmem_tensor(group, ranks, rows.dtype, [tokens * top_k, width]),
    )
    for row in pypto.loop(pypto.sum(counts, 0)[0]):
        sender, first = origins[row, 0], origins[row, 1] * top_k
        back = shmem_put(rows[row : row + 1, :], [first + origins[row, 2], 0], inbox, sender)
        shmem_signal(inbox, 0, 1, box, [first, 0], target_pe=sender, sig_op=ADD, pred=[back])
    me = my_symbolic_pe(group)
    for token in pypto.loop(tokens):
        if choices[token, 0] >= 0:
            arrived = shmem_wait_until(inbox, 0, top_k, box, [token * top_k, 0])
            results = shmem_get(inbox, me, box, [token * top_k, 0], pred=[arrived])
            scales = pypto.reshape(weights[token : token + 1, :], [top_k, 1])
            total = pypto.sum(pypto.cast(results, DT_FP32) * scales, 0, keepdim=True)
            out[token:, :] = pypto.cast(total, out.dtype)


def check(group: dist.ProcessGroup, device: str, tokens: int = 24, width: int = 256):
    """Each of a rank's three experts multiplies by a number. Every fifth token is inactive."""
    name, me, ranks, experts, top_k = group.group_name, group.rank(), group.size(), 3, 2
    torch.manual_seed(0)
    inputs, weights = torch.randn(ranks, tokens, width).bfloat16(), torch.rand(tokens, top_k)
    all_choices = torch.rand(ranks, tokens, ranks * experts).topk(top_k).indices.int()
    all_choices[:, ::5] = -1
    factors = 2.0 ** torch.arange(ranks * experts).bfloat16()

    x, choices = inputs[me].to(device), all_choices[me].to(device)
    rows, out = x.new_zeros(ranks * tokens * top_k, width), torch.zeros_like(x)
    origins, counts = choices.new_zeros(len(rows), 3), choices.new_zeros(experts)
    dispatch(x, choices, rows, origins, counts, name, ranks)
    wanted = [(all_choices == me * experts + e).nonzero() for e in range(experts)]
    packed = torch.cat(wanted)
    assert counts.tolist() == list(map(len, wanted))
    assert origins[: len(packed)].tolist() == packed.tolist()
    assert torch.equal(rows[: len(packed)].cpu(), inputs[packed[:, 0], packed[:, 1]])

    own = factors.chunk(ranks)[me].repeat_interleave(counts.cpu())
    rows[: len(packed)] *= own[:, None].to(device)
    combine(rows, origins, counts, choices, weights.to(device), out, name, ranks)
    gains = (factors[all_choices[me]] * weights * (all_choices[me] >= 0)).sum(-1, keepdim=True)
    torch.testing.assert_close(out.cpu(), (inputs[me] * gains).bfloat16())
