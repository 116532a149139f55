"""A step of k-means in FP32: it assigns points to centres, and sums and counts each centre's."""

import torch
from common import Case, Output

import pypto

TILE_POINTS = 128
Matrix = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32)


@pypto.frontend.jit
def kmeans_step(
    points: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    centres: Matrix,
    labels: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
    sums: Matrix,
    counts: pypto.Tensor([pypto.STATIC], pypto.DT_FP32),
):
    count, (k, dim) = points.shape[0], centres.shape
    pypto.set_cube_tile_shapes([128, 128], [64, 64], [256, 256])
    pypto.set_vec_tile_shapes(32, 256)
    norms = pypto.reshape(pypto.sum(centres * centres, -1, True), [1, k])
    sums[:] = pypto.full([k, dim], 0.0, pypto.DT_FP32)
    counts[:] = pypto.full([k], 0.0, pypto.DT_FP32)
    for i in pypto.loop(0, count, TILE_POINTS, name="LOOP_POINTS", idx_name="i"):
        live = (count - i).min(TILE_POINTS)
        tile = pypto.view(points, [TILE_POINTS, dim], [i, 0], valid_shape=[live, dim])
        distances = pypto.matmul(tile, centres, pypto.DT_FP32, b_trans=True) * -2.0 + norms
        nearest = pypto.argmin(distances, -1)
        pypto.assemble(nearest, [i], labels)
        pypto.index_add_(sums, 0, nearest, tile)
        ones = pypto.full([TILE_POINTS], 1.0, pypto.DT_FP32, valid_shape=[live])
        pypto.index_add_(counts, 0, nearest, ones)


def make(small: bool) -> Case:
    count, k, dim = (301, 21, 37) if small else (32768, 256, 64)
    centres = torch.randn(k, dim)
    # Each point lies well inside a cluster, so that rounding cannot change its label.
    points = centres[torch.randint(k, [count])] + torch.randn(count, dim) * 0.3
    labels, sums, counts = (
        torch.empty(count, dtype=torch.int32),
        torch.empty(k, dim),
        torch.empty(k),
    )

    def step(dtype, rows):
        x, c = points.to(dtype), centres.to(dtype)
        norms = c.square().sum(-1)
        parts = (torch.addmm(norms, part, c.T, alpha=-2).min(-1).indices for part in x.split(rows))
        nearest = torch.cat(list(parts))
        sizes = torch.zeros_like(norms).index_add_(0, nearest, torch.ones_like(x[:, 0]))
        return [nearest, torch.zeros_like(c).index_add_(0, nearest, x), sizes]

    return Case(
        kind="matmul",
        inputs=[points, centres],
        outputs=[Output(labels), Output(sums, rtol=1e-5, atol=1e-3), Output(counts)],
        run=lambda: kmeans_step(points, centres, labels, sums, counts),
        reference=lambda: step(torch.float64, count),
        eager={
            "at once": lambda: step(torch.float32, count),
            "blocks of 1024": lambda: step(torch.float32, 1024),
            "blocks of 4096": lambda: step(torch.float32, 4096),
        },
        fusable=lambda: step(torch.float32, count),
        flops=2 * count * k * dim,
    )
