"""An FP8 matmul with an FP32 scale for each 1 x 128 of the input and 128 x 128 of the weight."""

import torch
from common import BF16_RTOL, Case, Output

import pypto

BLOCK, TILE_M = 128, 64


@pypto.frontend.jit
def fp8_block_matmul(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP8E4M3),
    x_scales: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    w: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP8E4M3),
    w_scales: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
):
    m, (n, k) = x.shape[0], w.shape
    pypto.set_cube_tile_shapes([64, 64], [128, 128], [128, 128])
    pypto.set_vec_tile_shapes(TILE_M, BLOCK)
    for i in pypto.loop(0, m, TILE_M, name="LOOP_M", idx_name="i"):
        for j in pypto.loop(pypto.ceildiv(n, BLOCK), name="LOOP_N", idx_name="j"):
            acc = pypto.tensor([TILE_M, BLOCK], pypto.DT_FP32, "acc")
            for g in pypto.loop(pypto.ceildiv(k, BLOCK), name="LOOP_K", idx_name="g"):
                x_tile = pypto.view(x, [TILE_M, BLOCK], [i, g * BLOCK])
                w_tile = pypto.view(w, [BLOCK, BLOCK], [j * BLOCK, g * BLOCK])
                row_scales = pypto.view(x_scales, [TILE_M, 1], [i, g])
                scale = row_scales * pypto.view(w_scales, [1, 1], [j, g])
                part = pypto.matmul(x_tile, w_tile, pypto.DT_FP32, b_trans=True) * scale
                if pypto.is_loop_begin(g):
                    acc[:] = part
                else:
                    acc[:] = acc + part
            pypto.assemble(pypto.cast(acc, pypto.DT_BF16), [i, j * BLOCK], out)


def make(small: bool) -> Case:
    m, k, n = (75, 300, 203) if small else (256, 2048, 1536)
    x, w = ((torch.randn(rows, k) * 60).to(torch.float8_e4m3fn) for rows in (m, n))
    groups = -(-k // BLOCK)
    x_scales = (torch.rand(m, groups) + 0.5) / 60
    w_scales = (torch.rand(-(-n // BLOCK), groups) + 0.5) / 60 * k**-0.5
    out = torch.empty(m, n, dtype=torch.bfloat16)
    values = torch.arange(256, dtype=torch.uint8).view(x.dtype).float()
    row_scales = w_scales.repeat_interleave(BLOCK, 0)[:n]

    def dequantised(t, scales):
        """A table is quicker than torch's own cast."""
        wide = values.index_select(0, t.view(torch.uint8).flatten().int()).view(t.shape)
        return wide.mul_(scales.repeat_interleave(BLOCK, 1)[:, :k])

    weights = dequantised(w, row_scales)

    def fusable():
        wide = x.float() * x_scales.repeat_interleave(BLOCK, 1)[:, :k]
        return [(wide @ weights.T).bfloat16()]

    return Case(
        kind="matmul",
        inputs=[x, x_scales, w, w_scales],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-4)],
        run=lambda: fp8_block_matmul(x, x_scales, w, w_scales, out),
        reference=lambda: [dequantised(x, x_scales).double() @ weights.double().T],
        eager={
            "fp32": lambda: [out.copy_(dequantised(x, x_scales) @ dequantised(w, row_scales).T)],
            "fp32, weights dequantised beforehand": lambda: [
                out.copy_(dequantised(x, x_scales) @ weights.T)
            ],
        },
        fusable=fusable,
        flops=2 * m * k * n,
    )
