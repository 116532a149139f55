"""Picks 8 of 256 experts for each token. Slow on purpose: see docs/debugging.md."""

import torch

import pypto


@pypto.jit
def route(x: pypto.Tensor([pypto.DYNAMIC, 64]), gate: pypto.Tensor(), out: pypto.Tensor([-1, 8])):
    for row in pypto.loop(0, x.shape[0], 32):
        logits = x[row : row + 32, :] @ gate
        scores = pypto.sigmoid(logits)
        order = pypto.argsort(scores, -1, descending=True)
        out[row:, :] = order[:, 0:8]


x, gate = torch.randn(4096, 64), torch.randn(64, 256) / 8
out = torch.empty(4096, 8, dtype=torch.int32)
for _ in range(20):
    route(x, gate, out)
scores = (x @ gate).sigmoid()
torch.testing.assert_close(scores.gather(1, out.long()), scores.topk(8).values)
