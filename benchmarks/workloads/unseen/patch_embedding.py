"""The stem of a vision transformer: it normalises 8-bit pixels, projects each patch, and adds
a bias and the patch's position."""

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

PATCH = 14
Colours = pypto.Tensor([1, 1, 3], pypto.DT_FP32)
Matrix = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def patch_embedding(
    images: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC, 3], pypto.DT_UINT8),
    mean: Colours,
    inverse_std: Colours,
    w: Matrix,
    bias: pypto.Tensor([1, pypto.STATIC], pypto.DT_FP32),
    positions: Matrix,
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
):
    (batch, height, width, _), hidden = images.shape, w.shape[0]
    down, across = height // PATCH, width // PATCH
    lines = pypto.reshape(images, [batch * height, width, 3], inplace=True)
    out_2d = pypto.reshape(out, [batch * down * across, hidden], inplace=True)
    pypto.set_cube_tile_shapes([16, 16], [128, 256], [256, 256])
    for b in pypto.loop(batch, name="LOOP_IMAGES", idx_name="b"):
        for r in pypto.loop(down, name="LOOP_BANDS", idx_name="r"):
            pypto.set_vec_tile_shapes(2, width, 8)
            band = pypto.view(lines, [PATCH, width, 3], [b * height + r * PATCH, 0, 0])
            band = pypto.cast((pypto.cast(band, pypto.DT_FP32) - mean) * inverse_std, pypto.DT_BF16)
            patches = pypto.transpose(pypto.reshape(band, [PATCH, across, PATCH * 3]), 0, 1)
            patches = pypto.reshape(patches, [across, PATCH * PATCH * 3])
            extras = {"bias_tensor": bias}
            y = pypto.matmul(patches, w, pypto.DT_FP32, b_trans=True, extend_params=extras)
            pypto.set_vec_tile_shapes(16, 512)
            y = y + pypto.cast(
                pypto.view(positions, [across, hidden], [r * across, 0]), pypto.DT_FP32
            )
            pypto.assemble(pypto.cast(y, pypto.DT_BF16), [(b * down + r) * across, 0], out_2d)


def make(small: bool) -> Case:
    batch, down, across, hidden = (3, 2, 5, 75) if small else (4, 16, 16, 1024)
    images = torch.randint(256, (batch, down * PATCH, across * PATCH, 3), dtype=torch.uint8)
    mean, inverse_std = (
        torch.tensor([[[123.7, 116.3, 103.5]]]),
        1 / torch.tensor([[[58.4, 57.1, 57.4]]]),
    )
    w, bias = randn_bf16(hidden, PATCH * PATCH * 3, std=0.04), torch.randn(1, hidden)
    positions = randn_bf16(down * across, hidden)
    out = torch.empty(batch, *positions.shape, dtype=torch.bfloat16)
    dtypes = torch.bfloat16, torch.float32, torch.float64
    kept = {dtype: (w.to(dtype), (positions.double() + bias).to(dtype)) for dtype in dtypes}

    def pixels(dtype):
        return images.float().sub_(mean).mul_(inverse_std).bfloat16().to(dtype)

    def product(dtype):
        patches = pixels(dtype).view(batch, down, PATCH, across, -1).transpose(2, 3)
        weights, offsets = kept[dtype]
        return (patches.reshape(batch, down * across, -1) @ weights.T).add_(offsets)

    def convolution(dtype):
        weights, offsets = kept[dtype]
        filters = weights.view(hidden, PATCH, PATCH, 3).permute(0, 3, 1, 2)
        y = F.conv2d(pixels(dtype).permute(0, 3, 1, 2), filters, stride=PATCH)
        return [torch.add(y.flatten(2).mT, offsets, out=out)]

    inputs = [images, mean, inverse_std, w, bias, positions]
    return Case(
        kind="matmul",
        inputs=inputs,
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-4)],
        run=lambda: patch_embedding(*inputs, out),
        reference=lambda: [product(torch.float64)],
        eager={
            "product in bf16": lambda: [product(torch.bfloat16)],
            "product in fp32": lambda: [out.copy_(product(torch.float32))],
            "conv2d in bf16": lambda: convolution(torch.bfloat16),
            "conv2d in fp32": lambda: convolution(torch.float32),
        },
        fusable=lambda: [product(torch.bfloat16)],
        flops=2 * out.numel() * w.shape[1],
    )
