"""The largest logit of each row. Wrong on purpose: see docs/debugging.md."""

import torch

import pypto


@pypto.jit
def row_max(logits: pypto.Tensor([2, pypto.DYNAMIC]), out: pypto.Tensor([2, 1])):
    best = pypto.full([2, 1], -1e30, pypto.DT_FP32)
    for start in pypto.loop(0, logits.shape[1], 4):
        tile = logits[:, start : start + 4]
        pairs = pypto.reshape(tile, [2, 2, 2])
        best = pypto.maximum(best, pypto.amax(pypto.amax(pairs, -1), -1, True))
    out[:] = best


logits, out = -torch.arange(1.0, 13.0).view(2, 6), torch.empty(2, 1)
row_max(logits, out)
print("got", out.flatten().tolist(), "wanted", logits.amax(-1).tolist())
