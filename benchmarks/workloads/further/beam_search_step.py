"""A step of beam search: log-probabilities, a repetition penalty, and each request's best words."""

import torch
from common import Case, Output, size_of

import pypto

BEAMS, KEPT, PENALTY = 4, 8, 1.3
Chosen = pypto.Tensor([pypto.DYNAMIC, KEPT], pypto.DT_INT32)


@pypto.frontend.jit
def beam_search_step(
    logits: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    history: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_INT32),
    beam_scores: pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_FP32),
    scores: pypto.Tensor([pypto.DYNAMIC, KEPT], pypto.DT_FP32),
    parents: Chosen,
    tokens: Chosen,
):
    words = logits.shape[1]
    pypto.set_vec_tile_shapes(1, 8192)
    for r in pypto.loop(scores.shape[0], name="LOOP_REQUESTS", idx_name="r"):
        rows, seen, so_far = (
            pypto.view(t, [BEAMS, t.shape[1]], [r * BEAMS, 0])
            for t in (logits, history, beam_scores)
        )
        shifted = rows - pypto.amax(rows, -1, True)
        logs = shifted - pypto.log(pypto.sum(pypto.exp(shifted), -1, True))
        logs = pypto.scatter(logs, 1, seen, pypto.gather(logs, 1, seen) * PENALTY)
        best, places = pypto.topk(pypto.reshape(logs + so_far, [1, BEAMS * words]), KEPT, -1)
        parent = pypto.floor_div(places, words)
        pypto.assemble(best, [r, 0], scores)
        pypto.assemble(parent, [r, 0], parents)
        pypto.assemble(places - parent * words, [r, 0], tokens)


def make(small: bool) -> Case:
    requests, words, length = (3, 1003, 9) if small else (16, 50257, 64)
    rows = requests * BEAMS
    logits, beam_scores = torch.randn(rows, words) * 3, torch.rand(rows, 1) * -3
    wide = logits.topk(4 * length).indices[:, torch.randperm(4 * length)[:length]]
    history, scores = wide.int(), torch.empty(requests, KEPT)
    parents, tokens = torch.empty(2, requests, KEPT, dtype=torch.int32)

    def penalised(dtype):
        logs = logits.to(dtype).log_softmax(-1)
        return logs.scatter_(1, wide, logs.gather(1, wide) * PENALTY)

    def at_once(dtype, count=KEPT):
        best, places = penalised(dtype).add_(beam_scores).view(requests, -1).topk(count)
        return [best, places // words, places % words]

    def beam_by_beam():
        """Each beam's best words are found first, so its score is added to only those."""
        logs, candidates = penalised(torch.float32).topk(KEPT)
        best, places = logs.add_(beam_scores).view(requests, -1).topk(KEPT)
        return [best, places // KEPT, candidates.view(requests, -1).gather(1, places)]

    # Scores within rounding of each other have no single right order, so they are moved apart.
    while at_once(torch.float64, KEPT + 1)[0].diff().max() > -1e-4:
        logits += torch.randn(rows, words) * 0.01

    return Case(
        kind="memory",
        inputs=[logits, history, beam_scores],
        outputs=[Output(scores, atol=3e-5), Output(parents), Output(tokens)],
        run=lambda: beam_search_step(logits, history, beam_scores, scores, parents, tokens),
        reference=lambda: at_once(torch.float64),
        eager={"one topk": lambda: at_once(torch.float32), "beam by beam": beam_by_beam},
        fusable=beam_by_beam,
        bytes_moved=size_of(logits),
    )
