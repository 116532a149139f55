"""Locals that only collect pages for a matmul, which reads the pages where they lie instead."""

import dataclasses
import random

import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, Tensor
from pypto.error import PyptoRtError
from pypto.ir import tile as ir
from pypto.passes.tile import store_forwarding

WIDE, NARROW, SLOTS = 6, 3, 5


@pytest.fixture
def forwarded(interpreted_after):
    return interpreted_after(store_forwarding)


def integers(*shape):
    return torch.randint(-4, 5, shape).float()


def count(function, kind):
    return sum(isinstance(node, kind) for node in ir.walk(function.body))


@dataclasses.dataclass(frozen=True)
class Paging:
    """One way to collect pages of `cache` and `extra`, side by side, and multiply by them."""

    page: int = 4
    pages: int = 3
    loop: str = "fixed"
    clamped: bool = False
    ragged: bool = False  # The last page has a shorter valid shape.
    by_block: bool = False  # The cache has an axis of blocks and one of heads.
    turned: bool = False  # The local holds the pages as columns.
    joined: bool = False
    dynamic: bool = False

    @staticmethod
    def draw(rng):
        loop = rng.choice(["fixed", "counted", "guarded", "unrolled"])
        flags = (rng.random() < 0.4 for _ in range(6))
        return Paging(rng.choice([1, 2, 4]), rng.choice([2, 3, 7]), loop, *flags)

    def view(self, cache, block, live, width):
        rows = {"valid_shape": [live, width]} if self.ragged else {}
        if not self.by_block:
            return pypto.view(cache, [self.page, width], [block * self.page, 0], **rows)
        valid = {"valid_shape": [1, live, 1, width]} if self.ragged else {}
        heads = pypto.view(cache, [1, self.page, 1, width], [block, 0, 1, 0], **valid)
        return pypto.reshape(heads, [self.page, width], **rows)

    def copy(self, cache, extra, local, table, length, i):
        block = table[1, i].max(0) if self.clamped else table[1, i]
        live = (length - i * self.page).min(self.page)
        for source, start, width in [(cache, 0, WIDE), (extra, WIDE, NARROW)][: 1 + self.joined]:
            page = self.view(source, block, live, width)
            if self.turned:
                pypto.assemble(pypto.transpose(page, 0, 1), [start, i * self.page], local)
            else:
                pypto.assemble(page, [i * self.page, start], local)

    def collect(self, cache, extra, table, length):
        shape = [self.pages * self.page, WIDE + NARROW]
        local = pypto.tensor(shape[::-1] if self.turned else shape, DT_FP32)
        used = pypto.ceildiv(length, self.page)
        stop = used if self.loop == "counted" else self.pages
        for i in range(stop) if self.loop == "unrolled" else pypto.loop(stop):
            if self.loop != "guarded" or i < used:
                self.copy(cache, extra, local, table, length, i)
        return local

    def expected(self, cache, extra, table, length):
        both = torch.cat([cache, extra * self.joined], -1)
        blocks = both[:, :, 1] if self.by_block else both.unflatten(0, (SLOTS, self.page))
        keys = torch.zeros(self.pages, self.page, WIDE + NARROW)
        used = -(-length // self.page) if self.loop in ("counted", "guarded") else self.pages
        for i, block in enumerate(table[1, :used].tolist()):
            if self.clamped or block >= 0:
                keys[i] = blocks[max(block, 0)]
        keys = keys.flatten(0, 1)
        keys[length if self.ragged else len(keys) :] = 0
        return keys

    def check(self, rng):
        paged = Tensor([DYNAMIC, ...]) if self.dynamic else Tensor()

        @pypto.jit
        def kernel(
            q: Tensor(),
            cache: paged,
            extra: paged,
            table: Tensor(),
            length: Tensor(),
            out: Tensor(),
        ):
            keys = self.collect(cache, extra, table, length[0]) * 2.0
            out[0:, 0:] = pypto.matmul(q, keys, DT_FP32, b_trans=not self.turned)

        rows = (SLOTS, self.page, 2) if self.by_block else (SLOTS * self.page,)
        q, cache, extra = integers(2, WIDE + NARROW), integers(*rows, WIDE), integers(*rows, NARROW)
        table = torch.randint(-1, SLOTS, (2, self.pages), dtype=torch.int32)
        length, out = rng.randint(0, self.pages * self.page), torch.ones(2, self.pages * self.page)
        kernel(q, cache, extra, table, torch.tensor([length], dtype=torch.int32), out)
        assert torch.equal(out, 2 * q @ self.expected(cache, extra, table, length).T), self


def test_random_pagings_keep_their_values_and_lose_their_local(forwarded, exhaustive):
    for rng in map(random.Random, range(500 if exhaustive else 25)):
        (paging := Paging.draw(rng)).check(rng)
        assert not count(forwarded[-1], ir.Declare), paging


def test_random_pagings_compile(exhaustive):
    for rng in map(random.Random, range(1000, 1060 if exhaustive else 1004)):
        Paging.draw(rng).check(rng)


@pytest.mark.parametrize("loop", ["counted", "unrolled"])
def test_any_number_of_pages_is_one_gather(forwarded, loop):
    Paging(pages=40, loop=loop, clamped=True).check(random.Random(0))
    gathers = [x for x in ir.walk(forwarded[0].body) if isinstance(x, ir.Gather)]
    assert [x.shape for x in gathers] == [(40, 1, 1), (40, 4, WIDE)]


@pytest.mark.parametrize(
    ("twist", "stays"),
    [
        ("none", False),
        ("gap", False),
        ("source changes", False),
        ("overlap", True),
        ("added", True),
        ("computed", True),
        ("later store", True),
        ("also summed", True),
    ],
)
def test_a_grid_of_unrelated_views(forwarded, twist, stays):
    @pypto.jit
    def kernel(p: Tensor(), a: Tensor(), b: Tensor(), out: Tensor()):
        local = pypto.tensor([12, 4], DT_FP32)
        for at, source, start in [(0, a, 4), (4, b, 0), (8, a, 0)][twist == "gap" :]:
            page = source[start : start + 4, :]
            local[at:, 0:] = -page if twist == "computed" else page
        if twist == "overlap":
            local[2:, 0:] = b[4:8, :]
        if twist == "added":
            pypto.atomic_add(b[4:8, :], [0, 0], local)
        if twist == "source changes":
            a[0:, 0:] = b
        for row in pypto.loop(2):
            y = pypto.matmul(p[row : row + 1, :], local, DT_FP32)
            out[row:, 0:] = y + pypto.sum(local, 0, True) if twist == "also summed" else y
            if twist == "later store":
                local[0:, 0:] = b[4:8, :]

    p, a, b = integers(2, 12), integers(8, 4), integers(8, 4)
    local = torch.cat([a[4:] * (twist != "gap"), b[:4], a[:4]]) * (-1 if twist == "computed" else 1)
    if twist == "overlap":
        local[2:6] = b[4:]
    if twist == "added":
        local[:4] += b[4:]
    want = p @ local + local.sum(0) * (twist == "also summed")
    if twist == "later store":
        want[1] = p[1] @ torch.cat([b[4:], local[4:]])
    kernel(p, a, b, out := torch.empty(2, 4))
    assert torch.equal(out, want)
    assert count(forwarded[0], ir.Declare) == stays


@pytest.mark.parametrize("changed", ["cache", "table"])
def test_pages_keep_the_values_that_they_had_when_they_were_collected(forwarded, changed):
    @pypto.jit
    def kernel(p: Tensor(), cache: Tensor(), table: Tensor(), out: Tensor()):
        local = pypto.tensor([8, 4], DT_FP32)
        for i in pypto.loop(2):
            local[4 * i :, 0:] = pypto.view(cache, [4, 4], [4 * table[i], 0])
        target = cache if changed == "cache" else table
        target[:] = pypto.full(target.shape, 0, target.dtype)
        out[:] = pypto.matmul(p, local, DT_FP32)

    p, cache = integers(2, 8), integers(8, 4)
    want = p @ cache.roll(4, 0)
    kernel(p, cache, torch.tensor([1, 0], dtype=torch.int32), out := torch.empty(2, 4))
    assert torch.equal(out, want)


def test_a_page_past_the_end_is_still_a_fault(backend):
    @pypto.jit
    def kernel(p: Tensor(), cache: Tensor(), table: Tensor(), out: Tensor()):
        local = pypto.tensor([8, 4], DT_FP32)
        for i in pypto.loop(2):
            local[4 * i :, 0:] = pypto.view(cache, [4, 4], [4 * table[i], 0], valid_shape=[4, 4])
        out[:] = pypto.matmul(p, local, DT_FP32)

    with pytest.raises(PyptoRtError, match="out of range"):
        kernel(integers(2, 8), integers(8, 4), torch.tensor([1, 2]), torch.empty(2, 4))
