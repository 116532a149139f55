"""A BF16 output layer fused with soft-capping and cross entropy, so that no logits are stored."""

import torch
import torch.nn.functional as F
from common import Case, Output, randn_bf16

import pypto

CAP, TILE_TOKENS, TILE_WORDS = 30.0, 64, 512


@pypto.frontend.jit
def softcap_loss(
    hidden: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
    embeddings: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
    targets: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
    losses: pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_FP32),
):
    tokens, words = hidden.shape[0], embeddings.shape[0]
    pypto.set_cube_tile_shapes([64, 64], [128, 256], [256, 256])
    pypto.set_vec_tile_shapes(16, TILE_WORDS)

    def capped(logits):
        return pypto.tanh(logits * (1.0 / CAP)) * CAP

    for t in pypto.loop(0, tokens, TILE_TOKENS, name="LOOP_TOKENS", idx_name="t"):
        rows = hidden[t : t + TILE_TOKENS, :]
        row_max = pypto.full([TILE_TOKENS, 1], -CAP, pypto.DT_FP32)
        row_sum = pypto.full([TILE_TOKENS, 1], 0.0, pypto.DT_FP32)
        for w in pypto.loop(0, words, TILE_WORDS, name="LOOP_WORDS", idx_name="w"):
            block = embeddings[w : w + TILE_WORDS, :]
            logits = capped(pypto.matmul(rows, block, pypto.DT_FP32, b_trans=True))
            new_max = pypto.maximum(row_max, pypto.amax(logits, -1, True))
            added = pypto.sum(pypto.exp(logits - new_max), -1, True)
            row_sum[:] = row_sum * pypto.exp(row_max - new_max) + added
            row_max[:] = new_max
        wanted = pypto.index_select(embeddings, 0, targets[t : t + TILE_TOKENS])
        products = pypto.cast(rows, pypto.DT_FP32) * pypto.cast(wanted, pypto.DT_FP32)
        loss = pypto.log(row_sum) + row_max - capped(pypto.sum(products, -1, True))
        pypto.assemble(loss, [t, 0], losses)


def make(small: bool) -> Case:
    tokens, dim, words = (75, 90, 1103) if small else (128, 384, 16384)
    hidden, embeddings = randn_bf16(tokens, dim), randn_bf16(words, dim, std=6 * dim**-0.5)
    indices, losses = torch.randint(words, [tokens]), torch.empty(tokens, 1)
    targets, wide = indices.int(), embeddings.float()

    def loss(logits):
        logits = logits.div_(CAP).tanh_().mul_(CAP)
        return [F.cross_entropy(logits, indices, reduction="none")[:, None]]

    def in_blocks(weights):
        """Capped logits need no maximum taken off, and a block stays in the cache."""
        x, total = hidden.to(weights.dtype), torch.zeros(tokens, 1)
        for block in weights.split(2048):
            total += (x @ block.T).float().div_(CAP).tanh_().mul_(CAP).exp_().sum(-1, True)
        wanted = (hidden.float() * weights[indices]).sum(-1, True)
        return [total.log_() - wanted.div_(CAP).tanh_().mul_(CAP)]

    return Case(
        kind="matmul",
        inputs=[hidden, embeddings, targets],
        outputs=[Output(losses, rtol=1e-5, atol=1e-4)],
        run=lambda: softcap_loss(hidden, embeddings, targets, losses),
        reference=lambda: loss(hidden.double() @ embeddings.double().T),
        eager={
            "bf16": lambda: loss((hidden @ embeddings.T).float()),
            "fp32": lambda: loss(hidden.float() @ wide.T),
            "bf16, in blocks": lambda: in_blocks(embeddings),
            "fp32, in blocks": lambda: in_blocks(wide),
        },
        fusable=lambda: loss((hidden @ embeddings.T).float()),
        flops=2 * tokens * dim * words,
    )
