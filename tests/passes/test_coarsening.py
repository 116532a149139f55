"""Loops over the tiles of a product, whose iterations the compiler merges."""

import dataclasses
import random

import pytest
import torch

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, Tensor, _tuning
from pypto.error import PyptoRtError
from pypto.ir import tile as ir
from pypto.passes.tile import coarsening

TILE = 8
IN_PLACE = ["atomic", "reload"]
SUMS = ["zeros", "swapped", "name", "begin", "begin name", "cleared", "end", "unrolled", *IN_PLACE]


@pytest.fixture
def coarsened(interpreted_after):
    return interpreted_after(coarsening)


def integers(*shape, dtype=torch.float32):
    """Every order of summation is exact on these."""
    return torch.randint(-4, 5, shape).to(dtype)


def matmuls(function):
    """The capacities m, n and k of each product."""
    found = (x for x in ir.walk(function.body) if isinstance(x, ir.Matmul))
    return [(*x.shape[-2:], x.operands[0].shape[-1]) for x in found]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One way to write `out[start:] += epilogue(a[start:] @ b)`, where `out` starts as zeros."""

    sizes: tuple[int, int, int] = (40, 50, 70)
    tiles: tuple[int, int, int] = (TILE, TILE, TILE)
    style: str = "zeros"
    order: str = "mn"
    start: int = 0
    dtype: torch.dtype = torch.float32
    dynamic: bool = False
    b_trans: bool = False
    views: bool = False
    group_scales: bool = False
    epilogue: str = "none"

    @staticmethod
    def draw(rng):
        style = rng.choice(SUMS)
        dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.int8])
        in_place, exact = style in IN_PLACE, dtype is torch.int8
        return Tiling(
            sizes=tuple(rng.randint(1, 40) for _ in range(3)),
            tiles=tuple(rng.choice([1, 4, 8, 8, 16][axis == 2 :]) for axis in range(3)),
            style=style,
            order=rng.choice(["mn", "nm", *["kmn", "nkm"] * in_place]),
            start=rng.choice([0, 0, 3]),
            dtype=dtype,
            dynamic=style != "unrolled" and rng.random() < 0.5,
            b_trans=rng.random() < 0.5,
            views=rng.random() < 0.5,
            group_scales=dtype is torch.float32 and rng.random() < 0.3,
            epilogue="none" if in_place or exact else rng.choice(["none", "scale", "mask"]),
        )

    def part(self, a, b, scales, i, j, p):
        (tm, tn, tk), (m, k) = self.tiles, a.shape
        if self.views:
            valid = [pypto.min(m - i, tm), pypto.min(p + tk, k) - p]
            left = pypto.view(a, [tm, tk], [i, p], valid_shape=valid)
        else:
            left = a[i : i + tm, p : p + tk]
        right = pypto.view(b, *(([tn, tk], [j, p]) if self.b_trans else ([tk, tn], [p, j])))
        if self.group_scales:
            row = pypto.view(scales, [1, tn], [p // tk, j])
            right = right * (pypto.transpose(row, 0, 1) if self.b_trans else row)
        total = DT_INT32 if self.dtype is torch.int8 else DT_FP32
        return pypto.matmul(left, right, total, b_trans=self.b_trans)

    def finish(self, acc, scales, out, i, j):
        tm, tn, _ = self.tiles
        if self.epilogue == "scale":
            acc = pypto.relu(acc * pypto.view(scales, [1, tn], [0, j]))
        elif self.epilogue == "mask":
            rows = pypto.reshape(pypto.cast(pypto.arange(tm) + i, DT_FP32), [tm, 1])
            acc = acc * rows
        out[i:, j:] = acc

    def tile(self, a, b, scales, out, i, j):
        (tm, tn, tk), k, style = self.tiles, a.shape[1], self.style
        acc = pypto.zeros(tm, tn, dtype=out.dtype)
        for p in range(0, k, tk) if style == "unrolled" else pypto.loop(0, k, tk):
            part = self.part(a, b, scales, i, j, p)
            if style == "atomic":
                pypto.atomic_add(part, [i, j], out)
            elif style == "reload":
                out[i:, j:] = pypto.view(out, [tm, tn], [i, j]) + part
            elif style == "swapped":
                acc[:] = part + acc
            elif style in ("name", "unrolled"):
                acc = acc + part
            elif style == "begin name":
                acc = part if pypto.is_loop_begin(p) else acc + part
            elif style == "cleared":
                if pypto.is_loop_begin(p):
                    acc[:] = pypto.zeros(tm, tn, dtype=out.dtype)
                acc[:] += part
            elif style != "zeros" and pypto.is_loop_begin(p):
                acc[:] = part
            else:
                acc[:] = acc + part
            if style == "end" and pypto.is_loop_end(p):
                self.finish(acc, scales, out, i, j)
        if style not in ("end", *IN_PLACE):
            self.finish(acc, scales, out, i, j)

    def loops(self, a, b, scales, out, order, at):
        if not order and "k" not in at:
            self.tile(a, b, scales, out, at["m"], at["n"])
        elif not order:
            part = self.part(a, b, scales, at["m"], at["n"], at["k"])
            if self.style == "reload":
                old = pypto.view(out, list(self.tiles[:2]), [at["m"], at["n"]])
                out[at["m"] :, at["n"] :] = old + part
            else:
                pypto.atomic_add(part, [at["m"], at["n"]], out)
        else:
            axis = "mnk".index(order[0])
            stop = (*out.shape, a.shape[1])[axis]
            for index in pypto.loop(self.start * (axis == 0), stop, self.tiles[axis]):
                self.loops(a, b, scales, out, order[1:], at | {order[0]: index})

    def check(self):
        matrix = Tensor([DYNAMIC, DYNAMIC]) if self.dynamic else Tensor()

        @pypto.jit
        def kernel(a: matrix, b: matrix, scales: matrix, out: matrix):
            self.loops(a, b, scales, out, self.order, {})

        (m, n, k), tk = self.sizes, self.tiles[2]
        a, b = integers(m, k, dtype=self.dtype), integers(k, n, dtype=self.dtype)
        scales = integers(-(-k // tk), n)
        weights = b * scales.repeat_interleave(tk, 0)[:k] if self.group_scales else b
        want = a.double() @ weights.double()
        if self.epilogue == "scale":
            want = (want * scales[0]).relu()
        elif self.epilogue == "mask":
            want *= torch.arange(m)[:, None]
        want[: self.start] = 0
        out = torch.zeros(m, n, dtype=torch.int32 if self.dtype is torch.int8 else torch.float32)
        kernel(a, b.T.contiguous() if self.b_trans else b, scales, out)
        assert torch.equal(out.double(), want), self


def check_random_tilings(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        names = "merged_rows", "merged_columns", "merged_depth"
        with _tuning.tuned(**{name: rng.choice([16, 24, 64]) for name in names}):
            Tiling.draw(rng).check()


def test_random_tilings_keep_their_values(coarsened, exhaustive):
    check_random_tilings(range(1000 if exhaustive else 40))


def test_random_tilings_compile(exhaustive):
    check_random_tilings(range(1000, 1100 if exhaustive else 1006))


@pytest.mark.parametrize(
    "changes",
    [
        *({"style": style} for style in SUMS),
        {"style": "end", "sizes": (40, 50, 11)},
        {"style": "atomic", "order": "kmn"},
        {"style": "reload", "order": "nkm", "b_trans": True},
        {"order": "nm", "start": 3, "views": True, "epilogue": "scale"},
        {"group_scales": True, "epilogue": "mask"},
        {"tiles": (1, 1, TILE), "dtype": torch.int8},
    ],
    ids=str,
)
def test_small_tiles_become_one_product(coarsened, changes):
    Tiling(**changes).check()
    (function,) = coarsened
    assert len(matmuls(function)) == 1
    assert not any(isinstance(x, ir.For | ir.Assign) for x in ir.walk(function.body))


@pytest.mark.parametrize("style", ["zeros", "swapped", "end"])
def test_dynamic_sizes_get_the_largest_tiles(coarsened, style):
    Tiling(style=style, dynamic=True).check()
    assert matmuls(*coarsened) == [(512, 1024, 4096)]


def test_known_counts_are_split_evenly_and_memory_is_bounded(coarsened):
    with _tuning.tuned(merged_rows=32, merged_depth=64, merged_tile_bytes=24 * 32 * 4):
        Tiling(sizes=(39, 50, 70)).check()
    assert matmuls(*coarsened) == [(24, 32, 40)]


def test_an_outermost_k_loop_may_start_by_storing(coarsened):
    matrix = Tensor([DYNAMIC, DYNAMIC])

    @pypto.jit
    def kernel(a: matrix, b: matrix, out: matrix):
        for p in pypto.loop(0, a.shape[1], TILE):
            for i in pypto.loop(0, a.shape[0], TILE):
                part = pypto.matmul(a[i : i + TILE, p : p + TILE], b[p : p + TILE, 0:4], DT_FP32)
                if pypto.is_loop_begin(p):
                    out[i:, 0:] = part
                else:
                    out[i:, 0:] = out[i : i + TILE, 0:4] + part

    for k in 0, 5, 70:
        a, b, out = integers(19, k), integers(k, 3), torch.ones(19, 3)
        kernel(a, b, out)
        assert torch.equal(out, a @ b if k else torch.ones(19, 3))
    assert matmuls(coarsened[0]) == [(512, 4, TILE), (512, 4, 4096)]


def test_rows_merge_through_a_softmax_and_a_local(coarsened):
    @pypto.jit
    def attention(q: Tensor(), r: Tensor(), k: Tensor(), v: Tensor(), out: Tensor()):
        for i in pypto.loop(0, q.shape[0], TILE):
            both = pypto.tensor([TILE, 12], DT_FP32)
            both[0:, 0:] = q[i : i + TILE, :]
            both[0:, 8:] = r[i : i + TILE, :]
            weights = pypto.softmax(pypto.matmul(both, k, DT_FP32, b_trans=True), -1)
            mixed = pypto.matmul(weights, v, DT_FP32)
            out[i:, 0:] = pypto.concat([mixed, pypto.cumsum(mixed, 1)], 1)

    q, r, k, v = (torch.randn(shape) for shape in [(29, 8), (29, 4), (20, 12), (20, 6)])
    attention(q, r, k, v, out := torch.empty(29, 12))
    want = (torch.cat([q, r], 1) @ k.T).softmax(-1) @ v
    torch.testing.assert_close(out, torch.cat([want, want.cumsum(1)], 1))
    assert matmuls(*coarsened) == [(32, 20, 12), (32, 6, 20)]


def test_one_loop_walks_rows_of_one_product_and_k_of_another(coarsened):
    @pypto.jit
    def backward(x: Tensor(), w: Tensor(), dy: Tensor(), dx: Tensor(), dw: Tensor(), db: Tensor()):
        for i in pypto.loop(0, x.shape[0], TILE):
            rows = dy[i : i + TILE, :]
            dx[i:, 0:] = pypto.matmul(rows, w, DT_FP32, b_trans=True)
            pypto.atomic_add(
                pypto.matmul(x[i : i + TILE, :], rows, DT_FP32, a_trans=True), [0, 0], dw
            )
            db[0:, 0:] = db + pypto.sum(rows, 0, True)

    x, w, dy = integers(29, 5), integers(5, 7), integers(29, 7)
    got = torch.empty_like(x), torch.zeros_like(w), torch.zeros(1, 7)
    backward(x, w, dy, *got)
    assert all(map(torch.equal, got, [dy @ w.T, x.T @ dy, dy.sum(0, True)]))
    assert matmuls(*coarsened) == [(32, 5, 7), (5, 7, 32)]


def test_tiny_batches_merge(coarsened):
    @pypto.jit
    def batched(a: Tensor(), b: Tensor(), out: Tensor()):
        for i in pypto.loop(a.shape[0]):
            out[i:, 0:, 0:] = pypto.matmul(a[i : i + 1, :, :], b[i : i + 1, :, :], DT_FP32)

    a, b = integers(9, 3, 4), integers(9, 4, 2)
    batched(a, b, out := torch.empty(9, 3, 2))
    assert torch.equal(out, a @ b)
    assert not any(isinstance(x, ir.For) for x in ir.walk(coarsened[0].body))


def test_block_scales_are_gathered_for_merged_tiles(coarsened):
    @pypto.jit
    def scaled(a: Tensor(), b: Tensor(), a_scale: Tensor(), b_scale: Tensor(), out: Tensor()):
        for i in pypto.loop(0, a.shape[0], TILE):
            for j in pypto.loop(0, b.shape[1], TILE):
                scales = a_scale[i : i + TILE, :, :], b_scale[:, j : j + TILE, :]
                out[i:, j:] = pypto.scaled_mm(
                    a[i : i + TILE, :], b[:, j : j + TILE], DT_FP32, *scales
                )

    a, b = (integers(*shape, dtype=torch.float8_e4m3fn) for shape in [(19, 64), (64, 13)])
    codes = (
        torch.randint(126, 129, shape, dtype=torch.uint8) for shape in [(19, 1, 2), (1, 13, 2)]
    )
    a_scale, b_scale = (x.view(torch.float8_e8m0fnu) for x in codes)
    scaled(a, b, a_scale, b_scale, out := torch.empty(19, 13))
    left = a.float() * a_scale.float()[:, 0].repeat_interleave(32, 1)
    assert torch.equal(out, left @ (b.float() * b_scale.float()[0].T.repeat_interleave(32, 0)))
    assert matmuls(*coarsened) == [(24, 16, 64)]


@pytest.mark.parametrize("twist", ["recurrence", "gaps", "short rows", "column sums"])
def test_rows_that_are_not_one_product_stay_apart(coarsened, twist):
    step, live = TILE + 2 * (twist == "gaps"), TILE - 3 * (twist == "short rows")

    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        for i in pypto.loop(0, 3 * step, step):
            source = out if twist == "recurrence" else x
            rows = pypto.view(source, [TILE, 4], [i, 0], valid_shape=[live, 4])
            y = pypto.matmul(rows, w, DT_FP32)
            out[i + TILE :, 0:] = y + pypto.sum(y, 0, True) if twist == "column sums" else y

    x, w, out = integers(40, 4), integers(4, 4), integers(40, 4)
    want = out.clone()
    for i in range(0, 3 * step, step):
        y = (want if twist == "recurrence" else x)[i : i + live] @ w
        want[i + TILE : i + TILE + live] = y + y.sum(0) if twist == "column sums" else y
    kernel(x, w, out)
    assert torch.equal(out, want)
    assert matmuls(*coarsened) == [(TILE, 4, 4)]


@pytest.mark.parametrize("twist", ["rounded", "decayed", "prefixes", "other start"])
def test_sums_that_do_more_than_add_keep_their_meaning(coarsened, twist):
    dtype = DT_BF16 if twist == "rounded" else DT_FP32

    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
        acc = pypto.tensor([4, 4], dtype)
        for p in pypto.loop(4):
            part = pypto.matmul(
                a[:, p * TILE : (p + 1) * TILE], b[p * TILE : (p + 1) * TILE, :], dtype
            )
            if pypto.is_loop_begin(p):
                acc[:] = part * 2.0 if twist == "other start" else part
            else:
                acc[:] = (acc * 0.5 if twist == "decayed" else acc) + part
            if twist == "prefixes" or pypto.is_loop_end(p):
                out[4 * p :, 0:] = pypto.cast(acc, DT_FP32)

    a, b = (7 * integers(*shape, dtype=torch.bfloat16) for shape in [(4, 32), (32, 4)])
    want = torch.zeros(4, 4, 4)
    for p, (left, right) in enumerate(zip(a.float().split(TILE, 1), b.float().split(TILE))):
        part = (left @ right).to(torch.bfloat16 if twist == "rounded" else torch.float32)
        if p == 0:
            acc = part * 2 if twist == "other start" else part
        else:
            acc = (acc * 0.5 if twist == "decayed" else acc) + part
        want[p] = acc if twist == "prefixes" or p == 3 else 0
    kernel(a, b, out := torch.zeros(16, 4))
    assert torch.equal(out, want.flatten(0, 1))


def test_a_store_past_the_end_is_still_a_fault(backend):
    @pypto.jit
    def kernel(a: Tensor([DYNAMIC, 4]), w: Tensor(), out: Tensor([DYNAMIC, 4])):
        for i in pypto.loop(0, a.shape[0], TILE):
            out[i:, 0:] = pypto.matmul(a[i : i + TILE, :], w, DT_FP32)

    a, w = integers(3 * TILE, 4), integers(4, 4)
    kernel(a, w, out := torch.empty(2 * TILE + 1, 4))
    assert torch.equal(out, (a @ w)[: len(out)])
    with pytest.raises(PyptoRtError, match=rf"\b{2 * TILE}\b"):
        kernel(a, w, torch.empty(2 * TILE - 1, 4))


def test_a_large_tile_with_two_users_does_not_grow_out_of_memory():
    depth = 2**26

    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, DYNAMIC]), w: Tensor([DYNAMIC, 8]), out: Tensor([DYNAMIC, 8])):
        for i in pypto.loop(x.shape[0]):
            d, b = pypto.exp(pypto.view(x, [1, depth], [i, 0])), pypto.view(w, [depth, 8], [0, 0])
            out[i:, 0:] = pypto.matmul(d, b, DT_FP32) + pypto.matmul(d * d, b, DT_FP32)

    x, w, out = torch.rand(3, 50), torch.rand(50, 8), torch.empty(3, 8)
    kernel(x, w, out)
    torch.testing.assert_close(out, (x.exp() + x.exp() ** 2) @ w)
