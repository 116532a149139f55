"""Swin's BF16 attention in windows of 7 x 7, with a bias by relative position and a shift mask."""

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

SIDE, DIM = 7, 32
TOKENS = SIDE * SIDE
Windows = pypto.Tensor([pypto.DYNAMIC, TOKENS, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def swin_attention(
    qkv: Windows,
    bias_table: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),
    relative: pypto.Tensor([TOKENS * TOKENS], pypto.DT_INT32),
    masks: pypto.Tensor([pypto.STATIC, TOKENS, TOKENS], pypto.DT_FP32),
    out: Windows,
):
    heads, hidden = bias_table.shape[1], out.shape[2]
    pypto.set_cube_tile_shapes([64, 64], [64, 64], [64, 64])
    pypto.set_vec_tile_shapes(2, TOKENS, 64)
    bias = pypto.reshape(pypto.index_select(bias_table, 0, relative), [TOKENS, TOKENS, heads])
    bias = pypto.permute(bias, [2, 0, 1])
    for w in pypto.loop(qkv.shape[0], name="LOOP_WINDOWS", idx_name="w"):
        parts = (pypto.view(qkv, [1, TOKENS, hidden], [w, 0, k * hidden]) for k in range(3))
        q, k, v = (pypto.transpose(pypto.reshape(t, [TOKENS, heads, DIM]), 0, 1) for t in parts)
        mask = pypto.view(masks, [1, TOKENS, TOKENS], [w % masks.shape[0], 0, 0])
        scores = pypto.matmul(q, k, pypto.DT_FP32, b_trans=True) * DIM**-0.5 + bias + mask
        weights = pypto.cast(pypto.softmax(scores, -1), pypto.DT_BF16)
        mixed = pypto.transpose(pypto.matmul(weights, v, pypto.DT_BF16), 0, 1)
        pypto.assemble(pypto.reshape(mixed, [1, TOKENS, hidden]), [w, 0, 0], out)


def make(small: bool) -> Case:
    images, windows, heads = (2, 3, 2) if small else (12, 16, 6)
    qkv = randn_bf16(images * windows, TOKENS, 3 * heads * DIM)
    out = torch.empty(len(qkv), TOKENS, heads * DIM, dtype=torch.bfloat16)
    places = torch.arange(TOKENS) // SIDE * (2 * SIDE - 1) + torch.arange(TOKENS) % SIDE
    relative = (places[:, None] - places + places[-1]).flatten().int()
    bias_table, regions = (
        torch.randn((2 * SIDE - 1) ** 2, heads),
        torch.randint(2, (windows, TOKENS)),
    )
    masks = (regions[:, None] != regions[..., None]) * -100.0

    def split(dtype):
        q, k, v = qkv.to(dtype).view(-1, TOKENS, 3, heads, DIM).permute(2, 0, 3, 1, 4)
        bias = bias_table[relative].T.reshape(heads, TOKENS, TOKENS) + masks[:, None]
        return q, k, v, bias.to(dtype)

    def products(dtype):
        q, k, v, bias = split(dtype)
        scores = torch.add(bias, (q @ k.mT).unflatten(0, (images, windows)), alpha=DIM**-0.5)
        return (scores.flatten(0, 1).softmax(-1) @ v).transpose(1, 2).flatten(2)

    def sdpa(dtype):
        """It goes image by image, so that the bias need not be repeated."""
        *tensors, bias = split(dtype)
        for q, k, v, y in zip(*(t.split(windows) for t in (*tensors, out))):
            y.copy_(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))
        return [out]

    return Case(
        kind="attention",
        inputs=[qkv, bias_table, relative, masks],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1.2e-2)],  # The weights are rounded to BF16.
        run=lambda: swin_attention(qkv, bias_table, relative, masks, out),
        reference=lambda: [products(torch.float64)],
        eager={
            "sdpa in bf16": lambda: sdpa(torch.bfloat16),
            "sdpa in fp32": lambda: sdpa(torch.float32),
            "products in bf16": lambda: [products(torch.bfloat16)],
            "products in fp32": lambda: [out.copy_(products(torch.float32))],
        },
        fusable=lambda: [products(torch.bfloat16)],
        flops=4 * len(qkv) * heads * TOKENS * TOKENS * DIM,
    )
