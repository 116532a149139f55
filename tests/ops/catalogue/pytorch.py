"""The operations from torch. Most are called in the same words as their oracle."""

import math

import torch
from ops.catalogue.entries import (
    COLUMN,
    CUBE,
    FEW,
    FLOAT,
    INT,
    MASK,
    POSITIVE,
    ROW,
    UNIT,
    Entry,
    Operand,
    X,
    binary,
    given,
    index,
    moves,
    unary,
)
from torch.nn import functional

import pypto

SOME = (*FLOAT, "INT32", "INT8", "BOOL")
CLOSE = {"error": 1e-5}
# Products in a chain round what lies between them.
SUMS = {"FP16": 8e-3, "BF16": 6e-2, "FP32": 1e-5, "DOUBLE": 1e-5}


def layer(name, operands=(X,), *arguments, dtypes=FLOAT, error=1e-6):
    oracle = getattr(functional, name)
    return given(name, dtypes, list(operands), *arguments, oracle=oracle, error=error)


def alike(name, dtypes, operands, body, **settings):
    """`body` takes torch's tensors or ours. A result without axes has one in a kernel."""

    def oracle(*tensors):
        results = body(*tensors)
        return torch.atleast_1d(results)

    return Entry(name, dtypes, operands, oracle, body, **settings)


def shaped(name, operand, *bodies):
    return [alike(name, SOME, [operand], body, exact=True) for body in bodies]


def normalisation(name, rank, operands):
    def side(module):
        return lambda x, *rest: getattr(module, name)(x, x.shape[-rank:], *rest, eps=0.1)

    return Entry(name, FLOAT, operands, side(functional), side(pypto), **CLOSE)


def joining(name, operands, dim):
    def side(module):
        return lambda *tensors: getattr(module, name)(tensors, dim)

    return moves(name, SOME, operands, side(torch), side(pypto))


def product(name, axes, body):
    return alike(name, FLOAT, [*map(Operand, axes.split())], body, error=1e-3)


def einsum(equation, axes):
    def oracle(*tensors):
        return torch.atleast_1d(torch.einsum(equation, *tensors))

    operands = [Operand(each, -1, 1) for each in axes.split()]
    return Entry(
        "einsum", FLOAT, operands, oracle, lambda *x: pypto.einsum(equation, *x), None, SUMS
    )


def cross_entropy(axes, target, **options):
    def side(module):
        return lambda x, classes: module.cross_entropy(x, classes, **options)

    oracle = side(functional)
    sides = (lambda *x: torch.atleast_1d(oracle(*x))), side(pypto)
    return Entry("cross_entropy", FLOAT, [Operand(axes), target], *sides, **CLOSE)


def attention(operands, *masks, **options):
    def call(function, q, k, v, *mask):
        mask = [m.bool() if masks[0].dtype else m for m in mask]
        return function(q, k, v, *mask, **options)

    name = "scaled_dot_product_attention"
    sides = [lambda *x, m=m: call(getattr(m, name), *x) for m in (functional, pypto)]
    operands = [*(Operand(axes, -1, 1) for axes in operands.split()), *masks]
    return Entry(
        name,
        FLOAT,
        operands,
        *sides,
        error={"FP16": 1e-3, "BF16": 8e-3, "FP32": 1e-6, "DOUBLE": 1e-6},
    )


def unbounded(x):
    """Has infinities where `x` is 1 or -1, and NaN where it is 0."""
    return x / x * x / (x * x - 1)


ACTIVATIONS = [
    *map(layer, ["silu", "gelu", "softplus", "logsigmoid", "mish", "leaky_relu", "elu"]),
    *map(layer, ["relu6", "hardsigmoid", "hardswish"]),
    Entry(
        "gelu",
        FLOAT,
        [X],
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda x: x.gelu(approximate="tanh"),
        error=1e-6,
    ),
    layer("softplus", [X], 2.0, 5.0),
    layer("leaky_relu", [X], -0.3),
    layer("elu", [X], 0.7),
    layer("glu", [Operand("mN")]),
]

POINTWISE = [
    *unary("square", FLOAT + INT),
    alike("clamp", FLOAT + INT, [X], lambda x: x.clamp(min=-2, max=5)),
    alike("clamp", FLOAT, [ROW, X], lambda x, top: x.clamp(max=top)),
    given("clamp_min", FLOAT + INT, [X], 2),
    given("clamp_max", FLOAT + INT, [X], 2),
    given("lerp", FLOAT, [X, ROW], 0.25, **CLOSE),
    Entry("lerp", FLOAT, [X, ROW, UNIT], torch.lerp, **CLOSE),
    alike(
        "addcmul", FLOAT + INT, [X, ROW, COLUMN], lambda x, a, b: x.addcmul(a, b, value=2), **CLOSE
    ),
    alike(
        "addcdiv", FLOAT, [X, ROW, POSITIVE], lambda x, a, b: x.addcdiv(a, b, value=0.3), **CLOSE
    ),
    Entry("logaddexp", FLOAT, [X, ROW], torch.logaddexp, error=1e-6),
    alike("nan_to_num", FLOAT, [FEW], lambda x: unbounded(x.round()).nan_to_num(2, 3, -4)),
    alike("isinf", FLOAT, [FEW], lambda x: unbounded(x.round()).isinf(), gives="BOOL"),
    alike("masked_fill", FLOAT, [X, MASK], lambda x, m: x.masked_fill(m.bool(), -math.inf)),
    alike("masked_fill", INT, [CUBE, MASK], lambda x, m: x.masked_fill(m.bool(), 7)),
    *binary("logical_or", SOME, a=FEW, b=MASK, scalar=None, gives="BOOL"),
    *binary("logical_xor", SOME, a=FEW, b=MASK, scalar=None, gives="BOOL"),
    *unary("zeros_like ones_like", SOME),
    given("full_like", FLOAT + INT, [X], 3),
]

STATISTICS = [
    *(
        alike(name, FLOAT, [CUBE], lambda x, f=name, k=keywords: getattr(x, f)(**k), **CLOSE)
        for name in ("mean", "std", "norm")
        for keywords in ({}, {"dim": -1}, {"dim": (0, 2), "keepdim": True})
    ),
    alike("std", FLOAT, [X], lambda x: x.std(0, unbiased=False)),
    *(given("norm", FLOAT, [X], p, 1) for p in (0, 1, 3, math.inf, -math.inf)),
    *(given("logsumexp", FLOAT, [CUBE], dim, **CLOSE) for dim in (1, (0, -1))),
    *(given("log_softmax", FLOAT, [CUBE], dim, **CLOSE) for dim in (1, -1)),
    cross_entropy("mn", index("m", 4), ignore_index=2),
    cross_entropy("bnm", index("bm", 22), reduction="none"),
    cross_entropy("mn", index("m", 22), reduction="sum"),
    layer("normalize"),
    layer("normalize", [X], 1, 0, 20.0),
    normalisation("layer_norm", 1, [X, ROW, ROW._replace(dtype="FP32")]),
    normalisation("layer_norm", 2, [CUBE]),
    normalisation("rms_norm", 1, [X, ROW]),
    *(
        alike(name, SOME, [Operand("bm2", -1, 1)], body, gives="BOOL")
        for name, body in [
            ("any", lambda x: x.any(-1)),
            ("any", lambda x: x.any()),
            ("all", lambda x: x.all(0, keepdim=True)),
        ]
    ),
    alike("sum", FLOAT + INT, [CUBE], lambda x: x.sum(), error=1e-3),
    alike("amax", FLOAT + INT, [CUBE], lambda x: x.amax((0, 2), keepdim=True)),
    alike("argmin", FLOAT + INT, [CUBE], lambda x: x.argmin(), gives="INT32"),
    alike("amax", FLOAT + INT, [CUBE], lambda x: x.max(1)[:], gives=(None, "INT64")),
    alike("amin", FLOAT + INT, [CUBE], lambda x: x.min()),
    alike("argsort", FLOAT, [X], lambda x: x.sort(dim=0, stable=True)[:], gives=(None, "INT64")),
]

SHAPES = [
    *shaped("squeeze", Operand("1m1n"), lambda x: x.squeeze(), lambda x: x.squeeze(2)),
    *shaped("flatten", CUBE, lambda x: x.flatten(), lambda x: x.flatten(0, 1)),
    *shaped("unflatten", Operand("mN"), lambda x: x.unflatten(1, (-1, 2, 3))),
    *shaped("unflatten", Operand("bmN"), lambda x: x.view(-1, x.size(1), 4, 9)),
    *shaped("flatten", Operand("bMN"), lambda x: x.reshape(-1, 12)),
    *shaped("movedim", CUBE, lambda x: x.movedim(0, -1), lambda x: x.permute(0, 2, 1)),
    *shaped("transpose", CUBE, lambda x: x.mT, lambda x: x[1].T),
    *shaped("squeeze", CUBE, lambda x: x[None, 1, ..., None, :], lambda x: x[:, None]),
    *shaped(
        "broadcast_to",
        COLUMN,
        lambda x: x.broadcast_to((2, -1, 5)),
        lambda x: x.expand(x.size(0), 5),
    ),
    alike("broadcast_to", SOME, [ROW, CUBE], lambda x, y: x.expand_as(y), exact=True),
    *shaped("repeat_interleave", X, lambda x: x.repeat_interleave(3, 0)),
    *shaped("repeat_interleave", X, lambda x: x.repeat_interleave(2, dim=-1)),
    *shaped("tile", X, lambda x: x.tile((2,)), lambda x: x.repeat(2, 3, 1)),
    *shaped("narrow", X, lambda x: x.narrow(1, 3, 7)),
    *shaped("split", Operand("mN"), lambda x: x.split(10, 1), lambda x: x.split([30, 6], -1)),
    *shaped("chunk", Operand("mN"), lambda x: x.chunk(2, dim=-1), lambda x: x.chunk(5, 1)),
    *shaped("unbind", Operand("m3n"), lambda x: x.unbind(1)),
    *shaped("flip", CUBE, lambda x: x.flip((0, 2))),
    joining("cat", [X, Operand("mk"), X], -1),
    joining("cat", [Operand("Mn"), Operand("kn")], 0),
    joining("stack", [X, X], -1),
    joining("stack", [X, X, X], 0),
    moves("embedding", FLOAT, [index("bk", 6), Operand("Mn")], functional.embedding),
    alike("embedding", FLOAT, [Operand("Mn"), Operand("k", -6, 5, "INT32")], lambda x, i: x[i]),
]

PRODUCTS = [
    *(
        product("matmul", axes, lambda a, b: a @ b)
        for axes in ["bmk kn", "BMk kn", "mk bkn", "k kn", "k bkn", "bmk k", "k k", "22bmk bkn"]
    ),
    product("matmul", "bmk kn", lambda a, b: a.matmul(b)),
    *(
        layer("linear", map(Operand, axes.split()), error=1e-3)
        for axes in ["mk nk", "bmk nk n", "2BMk nk n", "k nk n"]
    ),
    product("dot", "k k", lambda a, b: a.dot(b)),
    product("mm", "mk kn", lambda a, b: a.mm(b)),
    product("bmm", "bmk bkn", lambda a, b: a.bmm(b)),
    product("outer", "m n", lambda a, b: a.outer(b)),
    einsum("bik,bjk->bij", "bmk bnk"),
    einsum("...ik,kj", "2bmk kn"),
    einsum("abk,cdk->dabc", "bmk 2nk"),
    einsum("ijk,jk->i", "bmk mk"),
    einsum("i,j->ji", "m n"),
    einsum("ij,ij->", "mk mk"),
    einsum("ijk->ki", "bmn"),
    einsum("ij,jk,lk->l", "bm mk nk"),
    attention("bmK bnK bnk"),
    attention("2MkK 23nK 23nk", is_causal=True, enable_gqa=True),
    attention("bmk bnk bnK", MASK, scale=0.3),
    attention("mK nK nk", X),
]

PYTORCH = [*ACTIVATIONS, *POINTWISE, *STATISTICS, *SHAPES, *PRODUCTS]
