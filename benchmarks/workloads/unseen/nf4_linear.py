"""A few BF16 tokens against QLoRA's NF4 weights: a table of 16 values, and a scale for each 64."""

import torch
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

BLOCK, TILE_M, TILE_N = 64, 16, 32
NF4 = [-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0]
NF4 += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0]
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def nf4_linear(
    x: Rows,
    packed: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_UINT8),
    absmax: pypto.Tensor([pypto.STATIC, pypto.STATIC, 1], pypto.DT_FP32),
    table: pypto.Tensor([16], pypto.DT_FP32),
    out: Rows,
):
    (m, k), n = x.shape, packed.shape[0]
    pypto.set_cube_tile_shapes([16, 16], [128, 512], [32, 32])
    for j in pypto.loop(0, n, TILE_N, name="LOOP_N", idx_name="j"):
        pypto.set_vec_tile_shapes(8, 512, 2)
        pairs = pypto.cast(pypto.unsqueeze(packed[j : j + TILE_N, :], 2), pypto.DT_INT32)
        # The first weight of a pair is in the high half of the byte.
        halves = [pypto.bitwise_right_shift(pairs, 4), pypto.bitwise_and(pairs, 15)]
        codes = pypto.reshape(pypto.concat(halves, 2), [TILE_N, k])
        values = pypto.reshape(pypto.index_select(table, 0, codes), [TILE_N, k // BLOCK, BLOCK])
        weights = pypto.cast(values * absmax[j : j + TILE_N, :, :], pypto.DT_BF16)
        weights = pypto.reshape(weights, [TILE_N, k])
        for i in pypto.loop(0, m, TILE_M, name="LOOP_M", idx_name="i"):
            rows = pypto.view(x, [TILE_M, k], [i, 0], valid_shape=[(m - i).min(TILE_M), k])
            pypto.assemble(pypto.matmul(rows, weights, pypto.DT_BF16, b_trans=True), [i, j], out)


def make(small: bool) -> Case:
    m, k, n = (19, 192, 96) if small else (8, 2048, 5632)
    x, out = randn_bf16(m, k), torch.empty(m, n, dtype=torch.bfloat16)
    packed, table = torch.randint(256, (n, k // 2), dtype=torch.uint8), torch.tensor(NF4)
    absmax = (torch.rand(n, k // BLOCK, 1) + 0.5) * 2 * k**-0.5

    def dequantised():
        codes = torch.stack([packed >> 4, packed & 15], -1).view(n, -1, BLOCK)
        return (table[codes.int()] * absmax).bfloat16().view(n, k)

    # Torch has no kernel for NF4, so the eager peers are allowed their weights dequantised.
    weights = dequantised()
    wide = weights.float()
    return Case(
        kind="matmul",
        inputs=[x, packed, absmax, table],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-4)],
        run=lambda: nf4_linear(x, packed, absmax, table, out),
        reference=lambda: [x.double() @ weights.double().T],
        eager={
            "bf16, dequantised beforehand": lambda: [torch.mm(x, weights.T, out=out)],
            "fp32, dequantised beforehand": lambda: [out.copy_(x.float() @ wide.T)],
        },
        fusable=lambda: [x @ dequantised().T],
        flops=2 * m * k * n,
    )
