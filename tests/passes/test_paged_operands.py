"""Matmuls over pages that a kernel first gathers into a local."""

import pytest
import torch

import pypto
from pypto import DT_BF16, DT_FP32, Tensor

PAGE, PAGES, WIDE, NARROW, ROWS = 32, 3, 64, 32, 5
LONG = PAGE * PAGES


def gathered(cache, table):
    """Rows past the end of the cache are zeros."""
    padded = torch.cat([cache, cache.new_zeros(8 * PAGE, cache.shape[1])])
    return torch.cat([padded[page * PAGE :][:PAGE] for page in table.tolist()])


def attend(q, p, wide, narrow, table, live, scores, mixed, loop):
    keys = pypto.tensor([LONG, WIDE + NARROW], DT_BF16)
    for i in loop(PAGES):
        keys[i * PAGE :, 0:] = pypto.view(wide, [PAGE, WIDE], [table[i] * PAGE, 0])
        keys[i * PAGE :, WIDE:] = pypto.view(narrow, [PAGE, NARROW], [table[i] * PAGE, 0])
    k = pypto.view(keys, keys.shape, [0, 0], valid_shape=[live[0], WIDE + NARROW])
    v = pypto.view(keys, [LONG, WIDE], [0, 0], valid_shape=[live[0], WIDE])
    scores[0:, 0:] = pypto.matmul(q, k, DT_FP32, b_trans=True)
    mixed[0:, 0:] = pypto.matmul(p, v, DT_FP32)


@pytest.mark.parametrize("loop", [range, pypto.loop])
def test_pages_are_read_in_place_to_the_bits_of_the_whole_product(loop):
    @pypto.jit
    def paged(
        q: Tensor(), p: Tensor(), wide: Tensor(), narrow: Tensor(), table: Tensor(),
        live: Tensor(), scores: Tensor(), mixed: Tensor(),
    ):  # fmt: skip
        attend(q, p, wide, narrow, table, live, scores, mixed, loop)

    @pypto.jit
    def whole(q: Tensor(), p: Tensor(), keys: Tensor(), scores: Tensor(), mixed: Tensor()):
        scores[:] = pypto.matmul(q, keys, DT_FP32, b_trans=True)
        mixed[:] = pypto.matmul(p, keys[:, :WIDE], DT_FP32)

    q, p = torch.randn(ROWS, WIDE + NARROW).bfloat16(), torch.randn(ROWS, LONG).bfloat16()
    wide, narrow = (torch.randn(4 * PAGE + 9, n).bfloat16() for n in (WIDE, NARROW))
    for pages, live in [([2, 0, 3], LONG), ([1, 4, 7], LONG), ([3, 1, 0], 41), ([0, 1, 2], 0)]:
        table = torch.tensor(pages, dtype=torch.int32)
        keys = torch.cat([gathered(wide, table), gathered(narrow, table)], 1)
        keys[live:] = 0
        got, want = ([torch.zeros(ROWS, n) for n in (LONG, WIDE)] for _ in range(2))
        paged(q, p, wide, narrow, table, torch.tensor([live], dtype=torch.int32), *got)
        whole(q, p, keys, *want)
        torch.testing.assert_close(got[0], q.float() @ keys.float().T, rtol=1e-4, atol=1e-4)
        assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("twist", ["gap", "overlap", "source changes", "later store", "concat"])
def test_other_ways_to_fill_the_local(twist):
    @pypto.jit
    def kernel(p: Tensor(), cache: Tensor(), out: Tensor(), twist):
        local = pypto.tensor([LONG, WIDE], DT_FP32)
        for i in range(PAGES - (twist == "gap")):
            local[i * PAGE :, 0:] = cache[(2 - i) * PAGE : (3 - i) * PAGE, :]
        if twist == "overlap":
            local[PAGE:, 0:] = cache[0:PAGE, :]
        if twist == "source changes":
            cache[0:, 0:] = pypto.full([LONG, WIDE], 1.0, DT_FP32)
        if twist == "concat":
            local = pypto.concat([cache[2 * PAGE :, :], cache[PAGE : 2 * PAGE, :], cache[:PAGE, :]])
        for row in pypto.loop(ROWS):
            out[row:, 0:] = pypto.matmul(p[row : row + 1, :], local, DT_FP32)
            if twist == "later store":
                local[0:, 0:] = cache[0:PAGE, :]

    p, cache = (torch.randint(-9, 9, shape).float() for shape in [(ROWS, LONG), (LONG, WIDE)])
    a, b, c = cache.clone().split(PAGE)
    want = p @ torch.cat({"gap": [c, b, 0 * a], "overlap": [c, a, a]}.get(twist, [c, b, a]))
    if twist == "later store":
        want[1:] = p[1:] @ torch.cat([a, b, a])
    kernel(p, cache, out := torch.empty(ROWS, WIDE), twist)
    assert torch.equal(out, want)
