"""The end of a tensor-parallel attention block: matmul, all-reduce, residual and RMSNorm.

Each rank has a share of the weight's input columns, and so computes a partial sum.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from collectives import Rows, summed

import pypto
from pypto import DT_BF16, DT_FP32

BLOCK, EPSILON = 32, 1e-6


@pypto.frontend.jit
def project_and_normalise(
    x: Rows,
    weight: pypto.Tensor(),
    residual: Rows,
    gamma: pypto.Tensor(),
    out: Rows,
    group: str,
    ranks: int,
):
    """Adds the product to `residual`, and writes the norm of that to `out`."""
    pypto.set_cube_tile_shapes([BLOCK, BLOCK], [128, 256], [256, 256])
    pypto.set_vec_tile_shapes(8, out.shape[1])
    for row in pypto.loop(0, x.shape[0], BLOCK):
        partial = pypto.matmul(x[row : row + BLOCK, :], weight, DT_FP32, b_trans=True)
        hidden = summed(partial, group, ranks) + pypto.cast(residual[row : row + BLOCK, :], DT_FP32)
        mean = pypto.sum(hidden * hidden, -1, keepdim=True) / out.shape[1]
        residual[row:, :] = pypto.cast(hidden, DT_BF16)
        scaled = hidden * pypto.rsqrt(mean + EPSILON) * pypto.cast(gamma, DT_FP32)
        out[row:, :] = pypto.cast(scaled, DT_BF16)


def check(group: dist.ProcessGroup, device: str, tokens: int = 70, width: int = 512):
    me, ranks = group.rank(), group.size()
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, 128 * ranks).bfloat16(), torch.randn(width, 128 * ranks)
    weight, gamma = (weight / 16).bfloat16(), torch.randn(1, width).bfloat16()
    residual = torch.randn(tokens, width).bfloat16()
    hidden = F.linear(x.float(), weight.float()) + residual
    expected = F.rms_norm(hidden, [width], gamma[0].float(), EPSILON)

    shares = [whole.chunk(ranks, 1)[me].contiguous().to(device) for whole in (x, weight)]
    residual, gamma = residual.to(device), gamma.to(device)
    out = torch.empty_like(residual)
    project_and_normalise(*shares, residual, gamma, out, group.group_name, ranks)
    torch.testing.assert_close(residual.cpu(), hidden.bfloat16())
    torch.testing.assert_close(out.cpu(), expected.bfloat16())
