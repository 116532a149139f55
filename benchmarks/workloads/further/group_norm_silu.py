"""The group norm and SiLU of a diffusion model's residual block, on FP16 images, channels first."""

import torch
import torch.nn.functional as F
from common import Case, Output, size_of

import pypto

GROUPS, EPSILON = 32, 1e-5
Images = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC, pypto.STATIC], pypto.DT_FP16)
Channels = pypto.Tensor([pypto.STATIC], pypto.DT_FP16)


@pypto.frontend.jit
def group_norm_silu(x: Images, gamma: Channels, beta: Channels, out: Images):
    batch, channels, height, width = x.shape
    size, pixels = channels // GROUPS, height * width
    x_2d, out_2d = (pypto.reshape(t, [batch * channels, pixels], inplace=True) for t in (x, out))
    pypto.set_vec_tile_shapes(2, 4096)

    def mean(tile):
        return pypto.sum(pypto.sum(tile, -1, True), 0, True) * (1.0 / (size * pixels))

    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        for c in pypto.loop(0, channels, size, name="LOOP_GROUPS", idx_name="c"):
            group = pypto.view(x_2d, [size, pixels], [b * channels + c, 0])
            group = pypto.cast(group, pypto.DT_FP32)
            centred = group - mean(group)
            normed = centred / pypto.sqrt(mean(centred * centred) + EPSILON)
            gain, shift = (
                pypto.cast(pypto.reshape(t[c : c + size], [size, 1]), pypto.DT_FP32)
                for t in (gamma, beta)
            )
            y = normed * gain + shift
            y = pypto.cast(y * pypto.sigmoid(y), pypto.DT_FP16)
            pypto.assemble(y, [b * channels + c, 0], out_2d)


def make(small: bool) -> Case:
    shape = (3, 96, 7, 11) if small else (4, 320, 64, 64)
    x = (torch.randn(shape) + torch.randn(shape[1], 1, 1)).half()
    gamma, beta, out = *torch.randn(2, shape[1]).half(), torch.empty_like(x)

    def library(images, dtype):
        wide = (t.to(dtype) for t in (gamma, beta))
        return F.silu(F.group_norm(images.to(dtype), GROUPS, *wide, EPSILON), inplace=True)

    def by_images():
        for image, y in zip(x.split(1), out.split(1)):
            y.copy_(library(image, torch.float32))
        return [out]

    return Case(
        kind="memory",
        inputs=[x, gamma, beta],
        outputs=[Output(out, rtol=1e-3, atol=1e-4)],
        run=lambda: group_norm_silu(x, gamma, beta, out),
        reference=lambda: [library(x, torch.float64)],
        eager={"fp16": lambda: [library(x, torch.float16)], "fp32, by images": by_images},
        fusable=lambda: [library(x, torch.float16)],
        bytes_moved=size_of(x, out),
    )
