"""Batch norm in training, with a residual and ReLU, on BF16 pixels with their channels last."""

import torch
from common import BF16_RTOL, Case, Output, randn_bf16, size_of

import pypto

TILE_PIXELS, EPSILON = 128, 1e-5
Pixels = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16)
Channels = pypto.Tensor([1, pypto.STATIC], pypto.DT_FP32)


@pypto.frontend.jit
def batch_norm_train(
    x: Pixels,
    residual: Pixels,
    gamma: Channels,
    beta: Channels,
    out: Pixels,
    mean: Channels,
    inverse_std: Channels,
):
    pixels, channels = x.shape
    pypto.set_vec_tile_shapes(32, channels)

    def tile(t, first):
        return pypto.cast(t[first : first + TILE_PIXELS, :], pypto.DT_FP32)

    sums, squares = (pypto.full([1, channels], 0.0, pypto.DT_FP32) for _ in range(2))
    for i in pypto.loop(0, pixels, TILE_PIXELS, name="LOOP_STATISTICS", idx_name="i"):
        values = tile(x, i)
        sums[:] = sums + pypto.sum(values, 0, True)
        squares[:] = squares + pypto.sum(values * values, 0, True)
    count = pypto.cast(pypto.full([1, 1], pixels, pypto.DT_INT32), pypto.DT_FP32)
    centre = sums / count
    inverse = pypto.rsqrt(squares / count - centre * centre + EPSILON)
    mean[:], inverse_std[:] = centre, inverse
    gain = gamma * inverse
    shift = beta - centre * gain
    for i in pypto.loop(0, pixels, TILE_PIXELS, name="LOOP_NORMALISE", idx_name="i"):
        y = pypto.relu(tile(x, i) * gain + shift + tile(residual, i))
        pypto.assemble(pypto.cast(y, pypto.DT_BF16), [i, 0], out)


def make(small: bool) -> Case:
    pixels, channels = (301, 45) if small else (8 * 56 * 56, 256)
    x = (torch.randn(pixels, channels) + torch.randn(channels) * 0.5).bfloat16()
    residual, out = randn_bf16(pixels, channels), torch.empty_like(x)
    (gamma, beta), (mean, inverse_std) = torch.randn(2, 1, channels), torch.empty(2, 1, channels)

    def library(dtype):
        wide = torch.promote_types(dtype, torch.float32)
        affine = gamma[0].to(wide), beta[0].to(wide)
        y, *saved = torch.native_batch_norm(x.to(dtype), *affine, None, None, True, 0.1, EPSILON)
        return [y.add_(residual).relu_(), *(t[None] for t in saved)]

    def fusable():
        wide = x.float()
        centre = wide.mean(0, keepdim=True)
        inverse = (wide.square().mean(0, keepdim=True) - centre * centre + EPSILON).rsqrt()
        y = (wide - centre) * (inverse * gamma) + beta + residual
        return [y.relu().bfloat16(), centre, inverse]

    return Case(
        kind="memory",
        inputs=[x, residual, gamma, beta],
        outputs=[Output(out, BF16_RTOL, 1e-4), Output(mean, 1e-4, 1e-5), Output(inverse_std, 1e-4)],
        run=lambda: batch_norm_train(x, residual, gamma, beta, out, mean, inverse_std),
        reference=lambda: library(torch.float64),
        eager={"bf16": lambda: library(torch.bfloat16), "fp32": lambda: library(torch.float32)},
        fusable=fusable,
        bytes_moved=size_of(x, residual, out),
    )
