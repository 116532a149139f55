"""The recording form: the body of `with pypto.function` is the kernel, with no decorator.

This is plain Python, so a run-time condition needs `pypto.cond`, and only a write such as
`total[:] = ...` carries a value to the next iteration.
"""

import torch

import pypto

TILE, COLUMNS = 16, 64

x = pypto.tensor([-1, COLUMNS], pypto.DT_FP32, "x")  # -1 is a dynamic axis
sums = pypto.tensor([1, COLUMNS], pypto.DT_FP32, "sums")

with pypto.function("column_sums", x, sums):
    pypto.set_vec_tile_shapes(TILE, COLUMNS)
    total = pypto.tensor([1, COLUMNS], pypto.DT_FP32, "total")
    for i in pypto.loop(pypto.ceildiv(x.shape[0], TILE), name="LOOP_ROWS", idx_name="i"):
        part = pypto.sum(x[i * TILE : (i + 1) * TILE, :], 0, keepdim=True)
        if pypto.cond(pypto.is_loop_begin(i)):
            total[:] = part
        else:
            total[:] = total + part
    sums[:] = total

data, out = torch.randn(50, COLUMNS), torch.empty(1, COLUMNS)
pypto.runtime._device_init()
pypto.runtime._device_run_once_data_from_host(pypto.from_torch(data), pypto.from_torch(out))
pypto.runtime._device_fini()
torch.testing.assert_close(out, data.sum(0, keepdim=True))
print("The column sums agree with PyTorch.")
