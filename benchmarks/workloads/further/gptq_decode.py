"""A few tokens against GPTQ weights: words of 8 codes along K, and of 8 zero points along N."""

import torch
from common import Case, Output

import pypto

GROUP, TILE_M, TILE_N = 128, 16, 256
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP16)
Words = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_INT32)


def unpacked(words: pypto.Tensor, axis: int) -> pypto.Tensor:
    """The eight codes of each word, one after another along `axis`, as FP16."""
    shape = [n * 8 if k == axis else n for k, n in enumerate(words.shape)]
    words = pypto.unsqueeze(words, axis + 1)
    codes = [pypto.bitwise_and(pypto.bitwise_right_shift(words, 4 * k), 15) for k in range(8)]
    return pypto.cast(pypto.reshape(pypto.concat(codes, axis + 1), shape), pypto.DT_FP16)


@pypto.frontend.jit
def gptq_decode(
    x: Rows,
    qweight: Words,
    qzeros: Words,
    scales: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP16),
    out: Rows,
):
    m, (groups, n) = x.shape[0], scales.shape
    pypto.set_cube_tile_shapes([16, 16], [128, 128], [256, 256])
    for i in pypto.loop(0, m, TILE_M, name="LOOP_M", idx_name="i"):
        live = (m - i).min(TILE_M)
        for j in pypto.loop(n // TILE_N, name="LOOP_N", idx_name="j"):
            acc = pypto.tensor([TILE_M, TILE_N], pypto.DT_FP32, "acc")
            for g in pypto.loop(groups, name="LOOP_GROUPS", idx_name="g"):
                pypto.set_vec_tile_shapes(16, 8, TILE_N)
                words = pypto.view(qweight, [GROUP // 8, TILE_N], [g * GROUP // 8, j * TILE_N])
                zeros = pypto.view(qzeros, [1, TILE_N // 8], [g, j * TILE_N // 8])
                codes, zeros = unpacked(words, 0), unpacked(zeros, 1)
                pypto.set_vec_tile_shapes(64, TILE_N)
                weights = (codes - (zeros + 1.0)) * pypto.view(scales, [1, TILE_N], [g, j * TILE_N])
                rows = pypto.view(x, [TILE_M, GROUP], [i, g * GROUP], valid_shape=[live, GROUP])
                part = pypto.matmul(rows, weights, pypto.DT_FP32)
                if pypto.is_loop_begin(g):
                    acc[:] = part
                else:
                    acc[:] = acc + part
            pypto.assemble(pypto.cast(acc, pypto.DT_FP16), [i, j * TILE_N], out)


def make(small: bool) -> Case:
    m, k, n = (19, 384, 512) if small else (4, 4096, 4096)
    x, out = torch.randn(m, k).half(), torch.empty(m, n, dtype=torch.float16)
    codes = torch.randint(16, (k, n), dtype=torch.int32)
    zeros = torch.randint(6, 10, (k // GROUP, n), dtype=torch.int32)
    scales = ((torch.rand(zeros.shape) + 0.5) * 0.2 * k**-0.5).half()
    qweight = sum(codes[i::8] << 4 * i for i in range(8))
    qzeros = sum((zeros[:, i::8] - 1) << 4 * i for i in range(8))  # GPTQ stores them less one.
    weights = (codes.view(-1, GROUP, n) - zeros[:, None]).half().mul_(scales[:, None]).view(k, n)
    wide = weights.float()

    # Torch's own format, in which a weight is `(code - 8) * scale + offset`.
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes.T.contiguous(), 1)
    affine = torch.stack([scales.float(), (8.0 - zeros) * scales.float()], -1)
    affine = affine.bfloat16()

    def int4pack():
        return [torch._weight_int4pack_mm_for_cpu(x.bfloat16(), theirs, GROUP, affine).half()]

    return Case(
        kind="matmul",
        inputs=[x, qweight, qzeros, scales],
        outputs=[Output(out, rtol=1e-3, atol=1e-4)],
        run=lambda: gptq_decode(x, qweight, qzeros, scales, out),
        reference=lambda: [x.double() @ weights.double()],
        eager={
            "int4pack in bf16": int4pack,
            "fp32, dequantised beforehand": lambda: [out.copy_(x.float() @ wide)],
        },
        fusable=int4pack,
        flops=2 * m * k * n,
    )
