"""A few wide products of few rows, which are cut into strips of columns."""

import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, Tensor, _tuning

K, TILE = 512, 512
# What a kernel makes of a tile's product `y` and bias `b`, in both languages; whether it is cut.
EPILOGUES = {
    "plain": (lambda y, b, m: y, True),
    "bias": (lambda y, b, m: m.abs(y + b), True),
    "row sum": (lambda y, b, m: y + m.sum(y, -1, True), False),
    "first column": (lambda y, b, m: y + y[:, 0:1], False),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("rows", [1, 19])
def test_strips_give_the_whole_product(products, name, rows):
    epilogue, is_cut = EPILOGUES[name]

    @pypto.jit
    def project(x: Tensor([DYNAMIC, K]), w: Tensor(), bias: Tensor(), out: Tensor()):
        for i in pypto.loop(0, x.shape[0], 16):
            for j in pypto.loop(0, w.shape[0], TILE):
                y = pypto.matmul(x[i : i + 16], w[j : j + TILE], DT_FP32, b_trans=True)
                out[i:, j:] = epilogue(y, bias[:, j : j + TILE], pypto)

    x, w, bias = (torch.randint(-3, 4, x).float() for x in [(rows, K), (1024, K), (1, 1024)])
    with _tuning.tuned(merged_tile_bytes=0):
        project(x, w, bias, out := torch.empty(rows, 1024))
    tiles = zip((x @ w.T).split(TILE, 1), bias.split(TILE, 1))
    assert torch.equal(out, torch.cat([epilogue(y, b, torch) for y, b in tiles], 1))
    assert {node.n.value for node in products} == {128 if is_cut else TILE}
