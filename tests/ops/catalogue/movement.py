"""Rearranging, gathering and scattering."""

import numpy as np
import torch
from ops import formats
from ops.catalogue.entries import (
    ANY,
    CUBE,
    FEW,
    FLOAT,
    INT,
    NUMBER,
    ROW,
    SIGNED,
    UINT,
    Entry,
    K,
    M,
    N,
    Operand,
    X,
    given,
    index,
    moves,
    padded,
)
from ops.harness import box, dt
from torch.nn import functional

import pypto
from pypto import experimental


def interleave(a, b):
    both = torch.stack([padded(x, (M, N)) for x in (a, b)], -1).flatten(-2)
    return [half[box(a.shape)] for half in both.chunk(2, -1)]


def deinterleave(a, b):
    both = torch.cat([padded(x, (M, N)) for x in (a, b)], -1)
    return [both[:, start::2][box(a.shape)] for start in (0, 1)]


def every(x, mode):
    start, step = (0, 1) if mode == 7 else (mode - 1, 2) if mode < 3 else (mode - 3, 4)
    return x[..., start::step][..., : x.shape[-1] // step]


REARRANGING = [
    *(given("transpose", ANY, [CUBE], *dims, exact=True) for dims in [(0, 1), (-1, 1), (1, -2)]),
    given("permute", ANY, [CUBE], [-1, 0, 1], exact=True),
    given(
        "expand_clone",
        ANY,
        [Operand("b1n")],
        [3, M, N],
        oracle=lambda x, shape: padded(x, (3, 1, N)).expand(shape),
        exact=True,
    ),
    *(
        moves(
            "concat",
            ANY,
            [X, Operand(axes)],
            lambda a, b, dim=dim, shape=shape: torch.cat(
                [padded(a, (M, N)), padded(b, shape)], dim
            ),
            lambda a, b, dim=dim: pypto.concat([a, b], dim),
        )
        for dim, axes, shape in [(0, "kn", (K, N)), (-1, "mk", (M, K))]
    ),
    *(
        given("pad", NUMBER, [operand], widths, "constant", value, oracle=functional.pad)
        for operand, widths, value in [(CUBE, (0, 3, 0, 2), 7), (ROW, (0, 5), 0), (X, (0, 0), 1)]
    ),
    *(
        given(
            "fillpad", NUMBER, [X], "constant", value, oracle=lambda x, _, v: padded(x, (M, N), v)
        )
        for value in (0, 7)
    ),
    *(given(op, SIGNED + UINT, [CUBE], k) for op in ("triu", "tril") for k in (0, 3, -2, 2**40)),
    *(given("gathermask", FLOAT + INT + UINT, [X], mode, oracle=every) for mode in range(1, 8)),
    moves("interleave", NUMBER, [X, X], interleave),
    moves("deinterleave", NUMBER, [X, X], deinterleave),
    moves("deinterleave", NUMBER, [X], lambda x: [x[:, 0::2], x[:, 1::2]]),
    *(
        entry
        for t in (*NUMBER, "INT64")
        for entry in [
            moves(
                "pack",
                (t,),
                [X],
                lambda x, t=t: formats.to_bytes(padded(x, (M, N)), t),
                None,
                "UINT8",
            ),
            given(
                "unpack",
                (t,),
                [Operand("w", 0, 60, "UINT8")],
                dt(t),
                oracle=lambda x, _, t=t: formats.from_bytes(
                    x[: len(x) - len(x) % formats.TORCH[t].itemsize].byte(), t, [-1]
                ),
                exact=True,
            ),
        ]
    ),
]


def at_dim(name, dtypes, operands, dim, oracle=None, error=0.0, **keywords):
    """An operation whose second argument is `dim`."""
    op, oracle = getattr(pypto, name), oracle or getattr(torch, name)
    pair = [lambda x, *rest, f=f: f(x, dim, *rest, **keywords) for f in (oracle, op)]
    return Entry(name, dtypes, operands, *pair, error=error)


def select(x, dim, positions):
    return x[(slice(None),) * (dim % x.dim()) + (positions,)]


def index_put(x, rows, values, accumulate):
    for row, value in zip(rows, values):
        x[row] = x[row] * accumulate + value
    return x


def scatter_update(cache, dim, slots, src):
    rows = cache.flatten(0, -3) if cache.dim() == 4 else cache
    src = src if cache.dim() == 4 else src.unflatten(0, (-1, 2))
    for i, j in np.ndindex(*slots.shape):
        if slots[i, j] >= 0:
            rows[slots[i, j]] = src[i, j]
    return cache


def take(x, offsets):
    return x.flatten()[offsets.long()]


def paged_rows(table, tokens, pages):
    return table[pages[0, tokens[0] // 4] * 4 + tokens[0] % 4]


WHOLE = ("FP32", *INT, "INT8")
PAGED = [Operand("Kn"), index("1n", 12, "INT64"), index("13", 5)]
INDEXING = [
    at_dim("gather", ANY, [X, index("bk", 22, "INT64")], 1),
    at_dim("gather", ANY, [CUBE, index("bkk", 4)], -2),
    *(at_dim("index_select", ANY, [CUBE, index("k", 4)], dim, select) for dim in (1, -1)),
    at_dim("index_select", ANY, [X, index("bk", 4, "INT64")], 0, select),
    *(
        at_dim(name, ANY, [X, index("bk", 22, "INT64"), X], 1, torch.scatter)
        for name in ("scatter", "scatter_")
    ),
    at_dim(
        "scatter",
        SIGNED,
        [X, index("kk", 4, "INT64")],
        0,
        lambda x, d, i, src: x.scatter(d, i, src),
        src=5,
    ),
    *(
        Entry(
            "scatter",
            SIGNED,
            [X, index("kk", 4, "INT64"), Operand("kn", -2, 2)],
            lambda x, i, src, theirs=theirs: x.scatter_reduce(0, i, src, theirs),
            lambda x, i, src, ours=ours: pypto.scatter(x, 0, i, src, reduce=ours),
            error=1e-5,
        )
        for ours, theirs in [("add", "sum"), ("multiply", "prod")]
    ),
    *(
        at_dim(name, dtypes, operands, dim, torch.index_add, error, alpha=2)
        for name in ("index_add", "index_add_", "index_add_ub", "index_add__ub")
        for dtypes, error in [(WHOLE, 1e-5), (("FP16", "BF16"), 0.2)]
        for dim, operands in [
            (0, [FEW, index("k", 4), Operand("kn", -1, 1)]),
            (-1, [FEW, index("k", 22, "INT64"), Operand("mk", -1, 1)]),
        ]
    ),
    *(
        Entry(
            "index_put_",
            dtypes,
            [X, index("k", 4, "UINT8"), Operand("kn")],
            lambda *x, add=add: index_put(*x, add),
            lambda x, i, v, add=add: pypto.index_put_(x, (i,), v, add) or x,
            error=1e-5,
        )
        for dtypes, add in [((*NUMBER, "INT64"), False), (WHOLE, True)]
    ),
    at_dim(
        "scatter_update",
        ANY,
        [Operand("kn"), Operand("b2", -1, 12, "INT16"), X],
        -2,
        scatter_update,
    ),
    at_dim(
        "scatter_update",
        ANY,
        [Operand("KM1n"), Operand("bm", -9, 119, "INT64"), Operand("bm1n")],
        -2,
        scatter_update,
    ),
    *(
        moves("load", ANY, [Operand("BMN"), index("mk", 3 * M * N, d)], take, experimental.load)
        for d in ("INT32", "INT64")
    ),
    moves("gather_in_ub", ANY, PAGED, paged_rows, lambda *x: experimental.gather_in_ub(*x, 4, -2)),
    moves(
        "gather_in_l1",
        ANY,
        PAGED,
        lambda *x: paged_rows(*x)[:, :30],
        lambda *x: experimental.gather_in_l1(*x, 4, 30, True, True),
    ),
]
