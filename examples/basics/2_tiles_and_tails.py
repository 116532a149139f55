"""Dynamic axes: a run-time loop cuts them into tiles of a fixed shape.

The last tile is only partly filled. Its valid shape says how far, and the rest is neither
computed with nor stored.
"""

import torch

import pypto

TILE = 32


@pypto.frontend.jit
def subtract_row_max(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
):
    rows, columns = x.shape  # a symbolic scalar and a Python int
    pypto.set_vec_tile_shapes(8, 128)
    for row in pypto.loop(0, rows, TILE, name="LOOP_ROWS", idx_name="row"):
        live = (rows - row).min(TILE)
        tile = pypto.view(x, [TILE, columns], [row, 0], valid_shape=[live, columns])
        pypto.assemble(tile - pypto.amax(tile, -1, keepdim=True), [row, 0], out)


for rows in (1, 32, 100):  # one compilation serves them all
    x, out = torch.randn(rows, 200), torch.empty(rows, 200)
    subtract_row_max(x, out)
    torch.testing.assert_close(out, x - x.amax(-1, keepdim=True))
print("Every size agrees with PyTorch.")
