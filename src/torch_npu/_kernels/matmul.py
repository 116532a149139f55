"""The matrix product, by the routine of `pypto.matmul` and so with its bits."""

import pypto
from torch_npu._kernels import Box, kernel

_ROWS, _COLUMNS = 512, 1024


@kernel
def matmul(a: Box, b: Box, out: Box, depth: int, a_trans: bool, b_trans: bool) -> None:
    """`depth` is at least K, which is summed in one piece."""
    batches, rows, columns = out.shape
    for batch in pypto.loop(batches):
        for i in pypto.loop(0, rows, _ROWS):
            for j in pypto.loop(0, columns, _COLUMNS):
                if a_trans:
                    left = pypto.view(a, [1, depth, _ROWS], [batch, 0, i])
                else:
                    left = pypto.view(a, [1, _ROWS, depth], [batch, i, 0])
                if b_trans:
                    right = pypto.view(b, [1, _COLUMNS, depth], [batch, j, 0])
                else:
                    right = pypto.view(b, [1, depth, _COLUMNS], [batch, 0, j])
                product = pypto.matmul(left, right, out.dtype, a_trans=a_trans, b_trans=b_trans)
                pypto.assemble(product, [batch, i, j], out)
