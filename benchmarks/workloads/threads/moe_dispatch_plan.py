"""Groups token-expert pairs by expert: a histogram, then each pair's rank within its expert."""

import torch
from common import Case, Output, size_of

import pypto

TILE_PAIRS = 256
Pairs = pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)


@pypto.frontend.jit
def moe_dispatch_plan(
    expert_ids: Pairs,
    counts: pypto.Tensor([1, pypto.STATIC], pypto.DT_INT32),
    slots: Pairs,
    sources: Pairs,
):
    pairs, experts = expert_ids.shape[0], counts.shape[1]
    pypto.set_vec_tile_shapes(TILE_PAIRS, experts)

    def hits(start):
        ids = pypto.view(expert_ids, [TILE_PAIRS], [start])
        return ids, pypto.cast(pypto.one_hot(ids, experts), pypto.DT_FP32)

    totals = pypto.full([1, experts], 0.0, pypto.DT_FP32)
    for p in pypto.loop(0, pairs, TILE_PAIRS, name="LOOP_COUNT", idx_name="p"):
        totals[:] = totals + pypto.sum(hits(p)[1], 0, True)
    counts[:] = pypto.cast(totals, pypto.DT_INT32)
    free = pypto.cumsum(totals, 1) - totals  # each expert's next slot
    for p in pypto.loop(0, pairs, TILE_PAIRS, name="LOOP_PLACE", idx_name="p"):
        ids, chosen = hits(p)
        ends = pypto.gather(pypto.cumsum(chosen, 0) + free, 1, pypto.unsqueeze(ids, 1))
        places = pypto.cast(ends - 1.0, pypto.DT_INT32)
        places = pypto.reshape(places, [TILE_PAIRS], valid_shape=ids.valid_shape)
        pypto.assemble(places, [p], slots)
        numbers = pypto.arange(TILE_PAIRS) + pypto.full([TILE_PAIRS], p, pypto.DT_INT32)
        pypto.index_put_(sources, (places,), numbers)
        free[:] = free + pypto.sum(chosen, 0, True)


def make(small: bool) -> Case:
    tokens, experts, k = (173, 21, 3) if small else (16384, 128, 8)
    ids = (torch.randn(tokens, experts) + torch.randn(experts) / 2).topk(k).indices.flatten().int()
    counts = torch.empty(1, experts, dtype=torch.int32)
    slots, sources = torch.empty_like(ids), torch.empty_like(ids)
    numbers = torch.arange(len(ids), dtype=torch.int32)

    def by_sorting(keys):
        order = keys.argsort(stable=True)
        inverse = torch.empty_like(ids).scatter_(0, order, numbers)
        return [torch.bincount(keys, minlength=experts)[None], inverse, order]

    def fusable():
        order = ids.to(torch.uint8).argsort(stable=True)
        totals = torch.zeros(experts, dtype=torch.int32).index_add(0, ids, torch.ones_like(ids))
        return [totals[None], torch.empty_like(ids).scatter(0, order, numbers), order]

    return Case(
        kind="memory",
        inputs=[ids],
        outputs=[Output(counts), Output(slots), Output(sources)],
        run=lambda: moe_dispatch_plan(ids, counts, slots, sources),
        reference=lambda: by_sorting(ids.long()),
        eager={
            "argsort": lambda: by_sorting(ids),
            "argsort of bytes": lambda: by_sorting(ids.to(torch.uint8)),
        },
        fusable=fusable,
        bytes_moved=size_of(ids, slots, sources),
    )
