"""A first kernel. It returns nothing: it writes into one of its arguments."""

import torch

import pypto


@pypto.frontend.jit
def add(
    x: pypto.Tensor([64, 128], pypto.DT_FP32),
    y: pypto.Tensor([64, 128], pypto.DT_FP32),
    out: pypto.Tensor([64, 128], pypto.DT_FP32),
):
    pypto.set_vec_tile_shapes(16, 128)  # how Ascend cuts up the work; it never changes a result
    out[:] = x + y


x, y, out = torch.randn(64, 128), torch.randn(64, 128), torch.empty(64, 128)
add(x, y, out)  # the first call compiles
torch.testing.assert_close(out, x + y)
print("The sum agrees with PyTorch.")
