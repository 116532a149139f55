"""Element-wise operations, reductions, sorting and creation."""

import math

import torch
from ops.catalogue.entries import (
    ANY,
    BYTE,
    COLUMN,
    CUBE,
    FEW,
    FLOAT,
    INT,
    MASK,
    NARROW,
    NUMBER,
    POSITIVE,
    ROW,
    SIGNED,
    UINT,
    UNIT,
    Entry,
    N,
    Operand,
    W,
    X,
    binary,
    given,
    moves,
    unary,
)
from ops.harness import dt
from torch.nn import functional

import pypto

ELEMENT_WISE = [
    *unary("abs neg relu sign ceil floor trunc round", SIGNED),
    *unary("exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid", FLOAT),
    *unary("log log2 log10 log1p sqrt rsqrt reciprocal acosh", FLOAT, POSITIVE),
    *unary("digamma", NARROW, POSITIVE),
    Entry("digamma", FLOAT, [X], torch.digamma, error=1e-6),
    *unary("asin acos atanh", FLOAT, UNIT),
    *unary("exp2 expm1", INT + BYTE, gives="FP32"),
    *unary("signbit isnan isfinite", SIGNED, gives="BOOL"),
    *unary("logical_not", (*NUMBER, "BOOL"), FEW, gives="BOOL"),
    *unary("bitwise_not", INT + UINT + BYTE),
    Entry("bitwise_not", ("BOOL",), [X], torch.logical_not),
    Entry("cbrt", FLOAT, [X], lambda x: x.sign() * x.abs() ** (1 / 3)),
    given("lrelu", FLOAT, [X], 0.2, oracle=functional.leaky_relu),
    *(
        given(
            "round",
            dtypes,
            [Operand("mn", -900, 900)],
            places,
            oracle=lambda x, places: x.float().round(decimals=places),
        )
        for dtypes, places in [(NARROW, 2), (FLOAT + INT, -1)]
    ),
    given("round", ("DOUBLE",), [X], 9, oracle=lambda x, places: x.round(decimals=places)),
    *(entry for name in ("add", "sub", "mul") for entry in binary(name, NUMBER)),
    *binary("div", FLOAT, b=POSITIVE),
    *binary("div", INT, b=POSITIVE, gives="FP32"),
    *binary("floor_div", (*FLOAT, "INT32", *BYTE), torch.floor_divide, b=POSITIVE),
    *binary("ceil_div", ("INT32",), lambda a, b: -(-a // b), b=POSITIVE),
    *binary("fmod", FLOAT, b=POSITIVE),
    *binary("remainder", FLOAT + INT, b=Operand("mn", -9, -1), either=True),
    *binary("pow", FLOAT, a=POSITIVE, b=Operand("mn", -3, 3), scalar=2.5),
    *binary("pow", INT + BYTE, b=Operand("mn", 0, 9), scalar=5),
    *(given("pow", FLOAT, [X], power) for power in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5)),
    *binary("maximum", NUMBER, either=True),
    *binary("minimum", NUMBER, either=True),
    *(
        given(name, NUMBER, [X, ROW], False, oracle=lambda a, b, _, pick=pick: pick(a, b))
        for name, pick in [("maximum", torch.fmax), ("minimum", torch.fmin)]
    ),
    *binary("hypot", FLOAT, scalar=None),
    *binary("atan2", FLOAT, scalar=None),
    *binary("copysign", FLOAT, scalar=None),
    *binary("copysign", INT, scalar=None, gives="FP32"),
    *binary("expand_exp_dif", FLOAT, lambda a, b: (a - b).exp(), UNIT, UNIT, scalar=None),
    *binary("gcd", INT + BYTE, a=Operand("mn", -99, 99), scalar=12),
    *(e for op in ("and", "or", "xor") for e in binary(f"bitwise_{op}", INT + UINT + BYTE)),
    *binary("bitwise_left_shift", INT + UINT + BYTE, b=Operand("mn", 0, 7), either=True),
    *binary("bitwise_right_shift", INT + UINT + BYTE, b=Operand("mn", 0, 7), either=True),
    *binary("logical_and", (*SIGNED, "UINT8", "BOOL"), a=FEW, b=MASK, scalar=None, gives="BOOL"),
    *(
        entry
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "greater")
        for entry in binary(name, FLOAT + INT, gives="BOOL")
    ),
    Entry("prelu", FLOAT, [CUBE, Operand("m")], functional.prelu),
    Entry("prelu", FLOAT, [ROW, Operand("1")], functional.prelu),
    given("clip", FLOAT + INT, [X], -2, 5),
    given("clip", FLOAT + INT, [X], None, 5),
    Entry("clip", FLOAT + INT, [X, ROW, COLUMN], torch.clip),
    moves("where", ANY, [MASK, ROW, COLUMN], lambda c, a, b: a.where(c.bool(), b)),
    given("where", NUMBER, [MASK, X], 2, oracle=lambda c, a, b: a.where(c.bool(), b)),
    given("where", ("FP32",), [MASK], 1, 0.5, oracle=lambda c, a, b: torch.where(c.bool(), a, b)),
    given("axpy_", FLOAT, [X, ROW], 0.5, oracle=lambda y, x, alpha: y + alpha * x),
    Entry("axpy_", ("FP32",), [X, X._replace(dtype="FP16")], torch.add),
    *(
        given(
            "cast",
            (*ANY, "INT4", "FP4_E2M1"),
            [Operand("mn", 0, 7)],
            dt(target),
            oracle=lambda x, _: x,
            gives=target,
            exact=True,
        )
        for target in (*NUMBER, "INT64", "UINT64", "BOOL")
    ),
]


def best(x, k, dim, largest):
    values, positions = x.sort(dim=dim, descending=largest, stable=True)
    return values[..., :k], positions[..., :k]


def as_pairs(values, positions):
    return torch.stack([values, positions.int().view(torch.float32).double()], -1).flatten(-2)


def sorted_runs(x, first):
    runs = [best(run, 32, -1, True) for run in x.split(32, -1)]
    return torch.cat([as_pairs(v, p + 32 * k + first) for k, (v, p) in enumerate(runs)], -1)


def rms_norm(x, gamma):
    return x / ((x * x).sum(-1, keepdim=True) / N + 1e-6).sqrt() * gamma


REDUCING = [
    *(
        given(name, dtypes, [operand], dim, keep, **settings)
        for name, dtypes, operand, settings in [
            ("sum", FLOAT + INT, CUBE, {"error": 1e-4}),
            ("prod", FLOAT + INT, Operand("bmk", 1, 2), {}),
            ("amax", FLOAT + INT + BYTE, CUBE, {"exact": True}),
            ("amin", FLOAT + INT + BYTE, CUBE, {"exact": True}),
            ("argmax", FLOAT + INT, CUBE, {"gives": "INT32"}),
            ("argmin", FLOAT + INT, CUBE, {"gives": "INT32"}),
        ]
        for dim, keep in [(0, False), (1, True), (-1, False), (-1, True)]
    ),
    given("sum", ("FP32",), [ROW], 0, oracle=lambda x, dim: x.sum(dim, True), error=1e-4),
    given(
        "var",
        FLOAT,
        [Operand("BmN")],
        [0, -1],
        0.5,
        oracle=lambda x, dim, correction: x.var(dim, correction=correction),
    ),
    Entry("var", FLOAT, [Operand("MN")], lambda x: x.var().reshape(1)),
    *(given("cumsum", FLOAT, [CUBE], dim, error=1e-4) for dim in (1, -1)),
    *(given("cumsum", INT, [CUBE], dim, gives="INT64") for dim in (0, -1)),
    *(given("cumprod", FLOAT, [Operand("mk", 0.5, 1.5)], dim) for dim in (0, -1)),
    *(given("softmax", FLOAT, [CUBE], dim) for dim in (1, -1)),
    Entry("rms_norm", FLOAT, [X, ROW._replace(dtype="FP32")], rms_norm),
    Entry("rms_norm", FLOAT, [CUBE], lambda x: rms_norm(x, 1)),
    *(
        given("topk", NUMBER, [CUBE], k, -1, largest, oracle=best, gives=(None, "INT32"))
        for k, largest in [(5, True), (22, False)]
    ),
    *(
        given(
            "argsort",
            FLOAT,
            [CUBE],
            dim,
            descending,
            oracle=lambda x, dim, descending: best(x, None, dim, descending)[1],
            gives="INT32",
        )
        for dim, descending in [(-1, False), (1, True)]
    ),
    given("sort32", ("FP32",), [Operand("mw")], 7, oracle=sorted_runs, exact=True),
    moves(
        "mrgsort",
        ("FP32",),
        [Operand("mw")],
        lambda x: as_pairs(*best(x, W, -1, True)),
        lambda x: pypto.mrgsort(pypto.sort32(x), 32),
    ),
]


def philox(count, key, stream):
    words, mask = [], 2**32 - 1
    for block in range(-(-count // 4)):
        x, k = [block, 0, stream & mask, stream >> 32], [key & mask, key >> 32]
        for _ in range(10):
            p, r = 0xD2511F53 * x[0], 0xCD9E8D57 * x[2]
            x = [r >> 32 ^ x[1] ^ k[0], r & mask, p >> 32 ^ x[3] ^ k[1], p & mask]
            k = [k[0] + 0x9E3779B9 & mask, k[1] + 0xBB67AE85 & mask]
        words += x
    return torch.tensor(words[:count])


KEY, STREAM = 2**64 - 12345, 2**40 + 9


def uniform(count, bits=23):
    return (philox(count, KEY, STREAM) % 2**bits).double() / 2**bits


def normal(count):
    u, v = uniform(count + 1).reshape(-1, 2).T
    radius, angle = (-2 * u.clamp(min=1e-7).log()).sqrt(), 2 * math.pi * v
    return torch.stack([radius * angle.sin(), radius * angle.cos()], -1).flatten()[:count]


def makes(name, dtype, expected, /, *arguments, error=0.0, **keywords):
    op = getattr(pypto, name)
    return Entry(name, (dtype,), [], expected, lambda: op(*arguments, **keywords), error=error)


CREATING = [
    *(
        makes("full", t, lambda: torch.full([2, 3], 3), [4, 5], 3, dt(t), valid_shape=[2, 3])
        for t in ANY
    ),
    makes("zeros", "FP32", lambda: torch.zeros(2, 3), 2, 3),
    makes("ones", "INT16", lambda: torch.ones(2, 3), [2, 3], dtype=pypto.DT_INT16),
    makes("arange", "INT32", lambda: torch.arange(37), 37),
    makes("arange", "INT32", lambda: torch.arange(9, -20, -3), 9, -20, -3),
    makes("arange", "FP32", lambda: torch.arange(1, 4.05, 0.1), 1, 4.05, 0.1),
    given(
        "one_hot",
        ("INT8", *INT, "INT64"),
        [Operand("mn", 0, 4)],
        5,
        oracle=functional.one_hot,
        gives="INT64",
    ),
    *(
        makes(name, t, oracle, [7, 9], [KEY], [5, STREAM], [1], dt(t), error=error)
        for t, bits in zip(NARROW, (23, 10, 7))
        for name, oracle, error in [
            ("uniform", lambda bits=bits: uniform(63, bits).reshape(7, 9), 0),
            ("normal", lambda: normal(63).reshape(7, 9), 1e-5),
        ]
    ),
]
