"""An FP16 product with a small result and a long K, in small tiles: K is split among the cores."""

import torch
from common import Case, Output

import pypto

TILE_M, TILE_N, TILE_K, SPLITS = 32, 32, 64, 4


@pypto.frontend.jit
def split_k_gemm(
    a: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP16),
    b: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP16),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
):
    m, (n, k) = a.shape[0], b.shape
    share = -(-k // (SPLITS * TILE_K)) * TILE_K
    pypto.set_cube_tile_shapes([32, 32], [64, 64], [32, 32])
    pypto.set_vec_tile_shapes(TILE_M, TILE_N)
    for i in pypto.loop(0, m, TILE_M, name="LOOP_CLEAR", idx_name="i"):
        pypto.assemble(pypto.full([TILE_M, n], 0.0, pypto.DT_FP32), [i, 0], out)
    for s in pypto.loop(0, k, share, name="LOOP_SPLITS", idx_name="s"):
        for i in pypto.loop(0, m, TILE_M, name="LOOP_M", idx_name="i"):
            for j in pypto.loop(0, n, TILE_N, name="LOOP_N", idx_name="j"):
                acc = pypto.tensor([TILE_M, TILE_N], pypto.DT_FP32, "acc")
                for p in pypto.loop(s, (s + share).min(k), TILE_K, name="LOOP_K", idx_name="p"):
                    a_tile = a[i : i + TILE_M, p : p + TILE_K]
                    b_tile = b[j : j + TILE_N, p : p + TILE_K]
                    part = pypto.matmul(a_tile, b_tile, pypto.DT_FP32, b_trans=True)
                    if pypto.is_loop_begin(p):
                        acc[:] = part
                    else:
                        acc[:] = acc + part
                pypto.atomic_add(acc, [i, j], out)


def make(small: bool) -> Case:
    m, k, n = (45, 715, 71) if small else (256, 7168, 256)
    a, b = torch.randn(m, k).half(), (torch.randn(n, k) * k**-0.5).half()
    out, wide = torch.empty(m, n), b.float()
    turned = wide.T.contiguous()
    return Case(
        kind="matmul",
        inputs=[a, b],
        outputs=[Output(out, rtol=1e-5, atol=5e-5)],
        run=lambda: split_k_gemm(a, b, out),
        reference=lambda: [a.double() @ b.double().T],
        eager={
            "fp32 [N, K]": lambda: [torch.mm(a.float(), wide.T, out=out)],
            "fp32 [K, N]": lambda: [torch.mm(a.float(), turned, out=out)],
        },
        fusable=lambda: [a.float() @ turned],
        flops=2 * m * k * n,
    )
