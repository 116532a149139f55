"""The backward pass of RMSNorm in BF16: dx for each row, and dgamma summed over all rows."""

import torch
from common import BF16_RTOL, Case, Output, randn_bf16, size_of

import pypto

TILE_ROWS = 16
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def rms_norm_backward(
    dy: Rows,
    x: Rows,
    rstd: pypto.Tensor([pypto.DYNAMIC, 1], pypto.DT_FP32),
    gamma: pypto.Tensor([1, pypto.STATIC], pypto.DT_BF16),
    dx: Rows,
    d_gamma: pypto.Tensor([1, pypto.STATIC], pypto.DT_FP32),
):
    rows, hidden = x.shape
    pypto.set_vec_tile_shapes(4, hidden)
    total = pypto.full([1, hidden], 0.0, pypto.DT_FP32)
    for r in pypto.loop(0, rows, TILE_ROWS, name="LOOP_ROWS", idx_name="r"):
        live = (rows - r).min(TILE_ROWS)
        dy_tile = pypto.view(dy, [TILE_ROWS, hidden], [r, 0], valid_shape=[live, hidden])
        x_tile = pypto.view(x, [TILE_ROWS, hidden], [r, 0], valid_shape=[live, hidden])
        inverse = pypto.view(rstd, [TILE_ROWS, 1], [r, 0], valid_shape=[live, 1])
        grad = pypto.cast(dy_tile, pypto.DT_FP32)
        normed = pypto.cast(x_tile, pypto.DT_FP32) * inverse
        weighted = grad * pypto.cast(gamma, pypto.DT_FP32)
        mean = pypto.sum(weighted * normed, -1, True) * (1.0 / hidden)
        result = (weighted - normed * mean) * inverse
        pypto.assemble(pypto.cast(result, pypto.DT_BF16), [r, 0], dx)
        total[:] = total + pypto.sum(grad * normed, 0, True)
    d_gamma[:] = total


def make(small: bool) -> Case:
    rows, hidden = (77, 523) if small else (4096, 2048)
    dy, x, gamma = randn_bf16(rows, hidden), randn_bf16(rows, hidden), randn_bf16(1, hidden)
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    dx, d_gamma = torch.empty_like(x), torch.empty(1, hidden)

    def plain(dtype):
        grad, normed = dy.to(dtype), x.to(dtype) * rstd.to(dtype)
        weighted = grad * gamma
        mean = (weighted * normed).mean(-1, keepdim=True)
        return [(weighted - normed * mean) * rstd.to(dtype), (grad * normed).sum(0, keepdim=True)]

    def in_blocks(count):
        """Both sums are products of `dy * x` with a vector, and a block stays in the cache."""
        weights, total = gamma.float(), torch.zeros(1, hidden)
        for dy_, x_, inverse, dx_ in zip(*(t.split(count) for t in (dy, x, rstd, dx))):
            grad, wide = dy_.float(), x_.float()
            both = grad * wide
            total.addmm_(inverse.T, both)
            factor = (both @ weights.T).mul_(inverse.square()).div_(-hidden)
            dx_.copy_(grad.mul_(weights).addcmul_(wide, factor).mul_(inverse))
        return [dx, total]

    def layer_norm_kernel():
        """With a mean of zero it differs only by the mean of `dy * gamma`, which is put back."""
        grad, weights, zeros = dy.float(), gamma[0].float(), torch.zeros_like(rstd)
        d_input, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x.float(), [hidden], zeros, rstd, weights, None, [True, True, False]
        )
        return [dx.copy_(d_input.add_((grad @ weights)[:, None] * rstd / hidden)), d_weight[None]]

    def fusable():
        d_input, d_weight = plain(torch.float32)
        return [d_input.bfloat16(), d_weight]

    return Case(
        kind="memory",
        inputs=[dy, x, rstd, gamma],
        outputs=[Output(dx, rtol=BF16_RTOL, atol=1e-5), Output(d_gamma, rtol=1e-4, atol=2e-3)],
        run=lambda: rms_norm_backward(dy, x, rstd, gamma, dx, d_gamma),
        reference=lambda: plain(torch.float64),
        eager={
            "bf16": lambda: plain(torch.bfloat16),
            "fp32, blocks of 128": lambda: in_blocks(128),
            "fp32, blocks of 512": lambda: in_blocks(512),
            "layer norm's kernel": layer_norm_kernel,
        },
        fusable=fusable,
        bytes_moved=size_of(dy, x, dx),
    )
