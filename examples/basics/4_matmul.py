"""A tiled matmul. An FP32 accumulator is carried along K, and all three axes have tails."""

import torch

import pypto

TILE_M, TILE_N, TILE_K = 64, 128, 256


@pypto.frontend.jit
def matmul(
    a: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_BF16),
    b: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_BF16),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], pypto.DT_BF16),
):
    pypto.set_cube_tile_shapes([64, 64], [128, 256], [128, 128])
    pypto.set_vec_tile_shapes(TILE_M, TILE_N)
    for m in pypto.loop(0, a.shape[0], TILE_M, name="LOOP_M", idx_name="m"):
        for n in pypto.loop(0, b.shape[1], TILE_N, name="LOOP_N", idx_name="n"):
            acc = pypto.tensor([TILE_M, TILE_N], pypto.DT_FP32, "acc")
            for k in pypto.loop(0, a.shape[1], TILE_K, name="LOOP_K", idx_name="k"):
                # A slice that overhangs its tensor is valid only where the tensor is.
                a_tile = a[m : m + TILE_M, k : k + TILE_K]
                b_tile = b[k : k + TILE_K, n : n + TILE_N]
                part = pypto.matmul(a_tile, b_tile, pypto.DT_FP32)
                if pypto.is_loop_begin(k):
                    acc[:] = part
                else:
                    acc[:] = acc + part
            out[m:, n:] = pypto.cast(acc, pypto.DT_BF16)


a, b = torch.randn(100, 600).bfloat16(), torch.randn(600, 300).bfloat16()
out = torch.empty(100, 300, dtype=torch.bfloat16)
matmul(a, b, out)
torch.testing.assert_close(out.float(), a.float() @ b.float(), rtol=5e-3, atol=1e-3)
print("The product agrees with PyTorch.")
