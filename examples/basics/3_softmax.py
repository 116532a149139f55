"""Softmax in BF16: a helper function, casts, and `loop_unroll` in place of a partial tile."""

import torch

import pypto


def softmax(x: pypto.Tensor) -> pypto.Tensor:
    """Plain functions are traced into the kernel that calls them."""
    powers = pypto.exp(x - pypto.amax(x, -1, keepdim=True))
    return powers / pypto.sum(powers, -1, keepdim=True)


@pypto.frontend.jit
def softmax_rows(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
):
    pypto.set_vec_tile_shapes(4, 1024)
    # 16 rows at a time while that many are left, then 4, then 1. `count` is a Python int.
    for row, count in pypto.loop_unroll(x.shape[0], name="LOOP_ROWS", unroll_list=[16, 4, 1]):
        tile = pypto.cast(x[row : row + count, :], pypto.DT_FP32)
        out[row:, :] = pypto.cast(softmax(tile), pypto.DT_BF16)


x = torch.randn(75, 1000).bfloat16()
out = torch.empty_like(x)
softmax_rows(x, out)
torch.testing.assert_close(out, x.softmax(-1))
print("Softmax agrees with PyTorch.")
