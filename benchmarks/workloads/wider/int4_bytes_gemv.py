"""Decoding one token against 4-bit weights: [N, K / 2] bytes, with group scales and zero points."""

import torch
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

GROUP, TILE_M, TILE_N = 128, 16, 64


@pypto.frontend.jit
def int4_bytes_gemv(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
    packed: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_UINT8),
    scales: pypto.Tensor([pypto.STATIC, pypto.STATIC, 1], pypto.DT_BF16),
    zeros: pypto.Tensor([pypto.STATIC, pypto.STATIC, 1], pypto.DT_UINT8),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
):
    (m, k), n = x.shape, packed.shape[0]
    groups = k // GROUP
    pypto.set_cube_tile_shapes([16, 16], [128, 512], [64, 64])
    pypto.set_vec_tile_shapes(8, 8, GROUP)
    for j in pypto.loop(0, n, TILE_N, name="LOOP_N", idx_name="j"):
        live = pypto.min(n - j, TILE_N)
        pairs = pypto.view(packed, [TILE_N, k // 2], [j, 0], valid_shape=[live, k // 2])
        pairs = pypto.reshape(pairs, [TILE_N, groups, 64], valid_shape=[live, groups, 64])
        # Byte b of a group holds its weights b and b + 64.
        low, high = pypto.bitwise_and(pairs, 15), pypto.bitwise_right_shift(pairs, 4)
        codes = pypto.cast(pypto.concat([low, high], -1), pypto.DT_FP32)
        zero = pypto.cast(zeros[j : j + TILE_N, :, :], pypto.DT_FP32)
        scale = pypto.cast(scales[j : j + TILE_N, :, :], pypto.DT_FP32)
        weights = pypto.cast((codes - zero) * scale, pypto.DT_BF16)
        weights = pypto.reshape(weights, [TILE_N, k], valid_shape=[live, k])
        for i in pypto.loop(0, m, TILE_M, name="LOOP_M", idx_name="i"):
            rows = pypto.view(x, [TILE_M, k], [i, 0], valid_shape=[(m - i).min(TILE_M), k])
            pypto.assemble(pypto.matmul(rows, weights, pypto.DT_BF16, b_trans=True), [i, j], out)


def make(small: bool) -> Case:
    m, k, n = (19, 384, 208) if small else (1, 4096, 8192)
    x, out = randn_bf16(m, k), torch.empty(m, n, dtype=torch.bfloat16)
    codes = torch.randint(16, (n, k // GROUP, GROUP), dtype=torch.uint8)
    zeros = torch.randint(6, 10, (n, k // GROUP, 1), dtype=torch.uint8)
    scales = ((torch.rand(zeros.shape) + 0.5) * 0.2 * k**-0.5).bfloat16()
    packed = (codes[..., :64] | codes[..., 64:] << 4).flatten(1)
    weights = codes.float().sub_(zeros).mul_(scales).flatten(1)

    # Torch's own format, in which a weight is `(code - 8) * scale + offset`.
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes.flatten(1).int(), 1)
    affine = torch.cat([scales.float(), (8.0 - zeros) * scales.float()], -1).transpose(0, 1)
    affine = affine.bfloat16().contiguous()

    def int4pack():
        return [torch._weight_int4pack_mm_for_cpu(x, theirs, GROUP, affine)]

    return Case(
        kind="matmul",
        inputs=[x, packed, scales, zeros],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-4)],
        run=lambda: int4_bytes_gemv(x, packed, scales, zeros, out),
        reference=lambda: [x.double() @ weights.bfloat16().double().T],
        eager={
            "int4pack": int4pack,
            "fp32, dequantised beforehand": lambda: [out.copy_(x.float() @ weights.T)],
        },
        fusable=int4pack,
        flops=2 * m * k * n,
    )
