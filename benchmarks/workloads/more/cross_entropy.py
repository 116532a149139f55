"""Cross-entropy of BF16 logits, with an online log-sum-exp over chunks of the vocabulary."""

import torch
import torch.nn.functional as F
from common import Case, Output, randn_bf16, size_of

import pypto

TILE_TOKENS, TILE_WORDS = 8, 4096


@pypto.frontend.jit
def cross_entropy(
    logits: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
    labels: pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_INT32),
    loss: pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_FP32),
):
    tokens, words = logits.shape
    pypto.set_vec_tile_shapes(TILE_TOKENS, 1024)
    for t in pypto.loop(0, tokens, TILE_TOKENS, name="LOOP_TOKENS", idx_name="t"):
        live = (tokens - t).min(TILE_TOKENS)
        peak = pypto.full([TILE_TOKENS, 1], -3e38, pypto.DT_FP32, valid_shape=[live, 1])
        total = pypto.full([TILE_TOKENS, 1], 0.0, pypto.DT_FP32, valid_shape=[live, 1])
        for w in pypto.loop(0, words, TILE_WORDS, name="LOOP_WORDS", idx_name="w"):
            valid = [live, pypto.min(words - w, TILE_WORDS)]
            chunk = pypto.view(logits, [TILE_TOKENS, TILE_WORDS], [t, w], valid_shape=valid)
            chunk = pypto.cast(chunk, pypto.DT_FP32)
            new_peak = pypto.maximum(peak, pypto.amax(chunk, -1, True))
            part = pypto.sum(pypto.exp(chunk - new_peak), -1, True)
            total[:] = total * pypto.exp(peak - new_peak) + part
            peak[:] = new_peak
        rows = pypto.view(logits, [TILE_TOKENS, words], [t, 0], valid_shape=[live, words])
        label = pypto.view(labels, [TILE_TOKENS, 1], [t, 0], valid_shape=[live, 1])
        picked = pypto.cast(pypto.gather(rows, 1, label), pypto.DT_FP32)
        pypto.assemble(pypto.log(total) + peak - picked, [t, 0], loss)


def make(small: bool, *sizes) -> Case:
    tokens, words = sizes or ((21, 9001) if small else (512, 32000))
    logits, labels = randn_bf16(tokens, words, std=3.0), torch.randint(words, (tokens, 1))
    narrow_labels, loss, scratch = labels.int(), torch.empty(tokens, 1), torch.empty(tokens, words)

    def library(x):
        return [F.cross_entropy(x, labels[:, 0], reduction="none")[:, None]]

    def buffered():
        peak = scratch.copy_(logits).amax(-1, keepdim=True)
        total = scratch.sub_(peak).exp_().sum(-1, keepdim=True)
        return [total.log_() + peak - logits.gather(1, labels)]

    return Case(
        kind="memory",
        inputs=[logits, narrow_labels],
        outputs=[Output(loss, rtol=1e-5, atol=1e-5)],
        run=lambda: cross_entropy(logits, narrow_labels, loss),
        reference=lambda: library(logits.double()),
        eager={"cross_entropy": lambda: library(logits), "buffered": buffered},
        fusable=lambda: library(logits.float()),
        bytes_moved=size_of(logits),
    )
