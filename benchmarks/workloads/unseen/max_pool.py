"""The 3 x 3 max pooling with stride 2 after a ResNet's stem, on FP16 images, channels last."""

import torch
import torch.nn.functional as F
from common import Case, Output, size_of

import pypto

Images = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC, pypto.STATIC], pypto.DT_FP16)


@pypto.frontend.jit
def max_pool(x: Images, out: Images):
    batch, height, width, channels = x.shape
    half = width // 2
    pypto.set_vec_tile_shapes(1, 1, 56, channels)
    for b in pypto.loop(batch, name="LOOP_IMAGES", idx_name="b"):
        for r in pypto.loop(height // 2, name="LOOP_ROWS", idx_name="r"):
            # At an edge, repeating the first row or column does what padding would.
            above, middle, below = (
                pypto.view(x, [1, 1, width, channels], [b, row, 0, 0])
                for row in ((2 * r - 1).max(0), 2 * r, 2 * r + 1)
            )
            tall = pypto.maximum(pypto.maximum(above, middle), below)
            pairs = pypto.reshape(tall, [1, half, 2, channels])
            even, odd = pairs[:, :, 0:1, :], pairs[:, :, 1:2, :]
            left = pypto.concat([even[:, 0:1, :, :], odd[:, 0 : half - 1, :, :]], 1)
            pooled = pypto.maximum(pypto.maximum(even, odd), left)
            pypto.assemble(pypto.reshape(pooled, [1, 1, half, channels]), [b, r, 0, 0], out)


def make(small: bool) -> Case:
    batch, height, width, channels = (3, 10, 14, 21) if small else (16, 112, 112, 64)
    x = torch.randn(batch, height, width, channels).half()
    out = torch.empty(batch, height // 2, width // 2, channels, dtype=x.dtype)

    def library(images):
        return [F.max_pool2d(images.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)]

    def sliced():
        for image, y in zip(x.split(2), out.split(2)):
            tall = torch.maximum(image[:, 0::2], image[:, 1::2])
            torch.maximum(tall[:, 1:], image[:, 1:-1:2], out=tall[:, 1:])
            torch.maximum(tall[:, :, 0::2], tall[:, :, 1::2], out=y)
            torch.maximum(y[:, :, 1:], tall[:, :, 1:-1:2], out=y[:, :, 1:])
        return [out]

    return Case(
        kind="memory",
        inputs=[x],
        outputs=[Output(out)],
        run=lambda: max_pool(x, out),
        reference=lambda: library(x.float()),
        eager={"max_pool2d": lambda: library(x), "maxima of slices": sliced},
        fusable=lambda: library(x),
        bytes_moved=size_of(x, out),
    )
