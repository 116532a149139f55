"""Samples a token for each request, with its own temperature, top-k and top-p, by a full sort."""

import torch
from common import Case, Output, size_of

import pypto

TILE_ROWS = 4
Floats = pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_FP32)
Ints = pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_INT32)


@pypto.frontend.jit
def nucleus_sampling(
    logits: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    temperature: Floats,
    top_k: Ints,
    top_p: Floats,
    uniform: Floats,
    token: Ints,
    chance: Floats,
):
    requests, words = logits.shape
    pypto.set_vec_tile_shapes(1, 4096)
    ranks = pypto.reshape(pypto.arange(words), [1, words])
    for r in pypto.loop(0, requests, TILE_ROWS, name="LOOP_REQUESTS", idx_name="r"):
        rows, heat, k, p, u = (
            t[r : r + TILE_ROWS, :] for t in (logits, temperature, top_k, top_p, uniform)
        )
        order = pypto.argsort(rows, -1, descending=True)
        ranked = pypto.gather(rows, 1, order) / heat
        probs = pypto.softmax(pypto.where(pypto.gt(k, ranks), ranked, -3e38), -1)
        running = pypto.cumsum(probs, 1)
        mass = pypto.sum(pypto.where(pypto.lt(running - probs, p), probs, 0.0), -1, True)
        passed = pypto.sum(pypto.where(pypto.lt(running, u * mass), 1.0, 0.0), -1, True)
        place = pypto.cast(passed, pypto.DT_INT32)
        pypto.assemble(pypto.gather(order, 1, place), [r, 0], token)
        pypto.assemble(pypto.gather(probs, 1, place) / mass, [r, 0], chance)


def make(small: bool) -> Case:
    requests, words = (7, 1003) if small else (32, 32000)
    logits, temperature = torch.randn(requests, words) * 4, torch.rand(requests, 1) * 0.4 + 0.6
    top_k = torch.randint(20, 200, (requests, 1), dtype=torch.int32)
    top_k[::2] = words  # these requests have no limit
    ranks = torch.arange(words, dtype=torch.int32)

    def distribution(dtype):
        ranked, order = logits.to(dtype).sort(dim=-1, descending=True, stable=True)
        probs = ranked.div_(temperature).masked_fill_(ranks >= top_k, -torch.inf).softmax(-1)
        return probs, probs.cumsum(-1), order

    # A threshold close to a step of the running sum has no single right answer: centre them.
    probs, running, _ = distribution(torch.float64)
    middles = running - probs / 2
    last = torch.searchsorted(running, torch.rand(requests, 1).double() * 0.15 + 0.8)
    mass = running.gather(1, last)
    drawn = torch.searchsorted(running, torch.rand(requests, 1) * mass)
    top_p, uniform = middles.gather(1, last).float(), (middles.gather(1, drawn) / mass).float()
    token, chance = torch.empty(requests, 1, dtype=torch.int32), torch.empty(requests, 1)

    def picked(probs, running, order):
        mass = running.gather(1, torch.searchsorted(running, top_p.to(running.dtype)))
        place = torch.searchsorted(running, uniform * mass)
        return [order.gather(1, place), probs.gather(1, place) / mass]

    def searched(dtype):
        return picked(*distribution(dtype))

    def masked():
        probs, running, order = distribution(torch.float32)
        mass = (probs * (running - probs < top_p)).sum(-1, keepdim=True)
        place = (running < uniform * mass).sum(-1, keepdim=True)
        return [order.gather(1, place), probs.gather(1, place) / mass]

    def shortlisted(count=1000):
        """Nuclei are usually small, so sort in full only if one goes beyond the best words."""
        scaled = logits / temperature
        ranked, order = scaled.topk(count)
        probs = (ranked - ranked[:, :1]).exp_().masked_fill_(ranks[:count] >= top_k, 0)
        everything = scaled.sub_(ranked[:, :1]).exp_().sum(-1, keepdim=True)
        probs /= torch.where(top_k > count, everything, probs.sum(-1, keepdim=True))
        running = probs.cumsum(-1)
        if (running[:, -1:] < top_p).any():
            return searched(torch.float32)
        return picked(probs, running, order)

    inputs = [logits, temperature, top_k, top_p, uniform]
    return Case(
        kind="memory",
        inputs=inputs,
        outputs=[Output(token), Output(chance, rtol=1e-4)],
        run=lambda: nucleus_sampling(*inputs, token, chance),
        reference=lambda: searched(torch.float64),
        eager={"full sort": lambda: searched(torch.float32), "topk first": shortlisted},
        fusable=masked,
        bytes_moved=size_of(logits),
    )
