"""The rows of the sweep: each family of operations in a small tiled kernel, with its torch peer."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import pypto

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
I8, U8, I32, I64 = torch.int8, torch.uint8, torch.int32, torch.int64
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
NAMES = {F32: "f32", BF16: "bf16", F16: "f16", I8: "i8", I32: "i32", E4M3: "e4m3", E5M2: "e5m2"}
DTYPES = {
    F32: pypto.DT_FP32,
    BF16: pypto.DT_BF16,
    F16: pypto.DT_FP16,
    I8: pypto.DT_INT8,
    I32: pypto.DT_INT32,
    E4M3: pypto.DT_FP8E4M3,
    E5M2: pypto.DT_FP8E5M2,
}
TOLERANCES = {F32: 1e-4, BF16: 2e-2, F16: 3e-3}  # other dtypes must be exact
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SQUARE = 2048, 1024


@dataclass(frozen=True)
class Trial:
    """`ours` fills `out`. `peer` returns the same values, unless `check` says what is right."""

    ours: Callable[[], None]
    out: torch.Tensor
    peer: Callable[[], torch.Tensor]
    check: Callable[[], None] | None = None


ROWS: dict[str, Callable[[], Trial]] = {}


def row(name: str, build: Callable[..., Trial], *args: object, **named: object) -> None:
    assert name not in ROWS, name
    ROWS[name] = lambda: build(*args, **named)


def sample(shape: Sequence[int], dtype: torch.dtype = F32, low=None, high=None) -> torch.Tensor:
    if not dtype.is_floating_point:
        return torch.randint(-100 if low is None else low, high or 100, shape, dtype=dtype)
    values = torch.randn(shape) if low is None else torch.empty(shape).uniform_(low, high)
    return values.to(dtype)


def compare(got: torch.Tensor, want: torch.Tensor) -> None:
    tolerance = TOLERANCES.get(got.dtype, 0)
    got, want = got.double(), want.double().reshape(got.shape)
    scale = want.abs().nanmedian().item()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale)


# Kernels that walk down the first axis.


def slab(x, index, count):
    return pypto.view(x, [count, *x.shape[1:]], [index * count] + [0] * (x.dim - 1))


def store(tile, index, out):
    pypto.assemble(tile, [index * tile.shape[0]] + [0] * (out.dim - 1), out)


def by_rows(op, peer, inputs, tile, out_dtype=None, reference=None) -> Trial:
    """`op` on `tile` rows of each input at a time."""

    @pypto.jit
    def one(x: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(pypto.ceildiv(x.shape[0], tile)):
            store(op(slab(x, i, tile)), i, out)

    @pypto.jit
    def two(x: pypto.Tensor(), y: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(pypto.ceildiv(x.shape[0], tile)):
            store(op(slab(x, i, tile), slab(y, i, tile)), i, out)

    want = (reference or peer)(*inputs)
    out, kernel = (
        torch.empty(want.shape, dtype=out_dtype or want.dtype),
        (one, two)[len(inputs) - 1],
    )
    return Trial(
        lambda: kernel(*inputs, out), out, lambda: peer(*inputs), lambda: compare(out, want)
    )


def unary(op, peer, dtype=F32, shape=SQUARE, tile=16, span=(), **named) -> Trial:
    return by_rows(op, peer, [sample(shape, dtype, *span)], tile, **named)


def binary(op, peer, dtype=F32, shape=SQUARE, tile=16, span=(), other=None) -> Trial:
    inputs = [sample(shape, dtype, *span), sample(other or shape, dtype, *span)]
    return by_rows(op, peer, inputs, tile)


# Element-wise functions and arithmetic.

for function, interval in {
    "exp": (),
    "log": (0.01, 9),
    "tanh": (),
    "erf": (),
    "sin": (-50, 50),
    "tan": (-1.5, 1.5),
    "atan": (),
    "asin": (-1, 1),
    "log1p": (0, 9),
    "rsqrt": (0.01, 9),
    "digamma": (0.01, 9),
}.items():
    pair = getattr(pypto, function), getattr(torch, function)
    row(f"{function} f32", unary, *pair, span=interval)
row("sigmoid bf16", unary, pypto.sigmoid, torch.sigmoid, BF16)
row("exp f16", unary, pypto.exp, torch.exp, F16)
row("add bf16", binary, pypto.add, torch.add, BF16)
row("add i8", binary, pypto.add, torch.add, I8, (8192, 1024))
row("mul f32 [n,3] by [n,1]", binary, pypto.mul, torch.mul, F32, (2**19, 3), 512, (), (2**19, 1))
row("pow f32", binary, pypto.pow, torch.pow, span=(0.1, 4))
row("pow f32, exponent 3", unary, lambda x: pypto.pow(x, 3.0), lambda x: x**3)
row("atan2 f32", binary, pypto.atan2, torch.atan2)
row("fmod f32", binary, pypto.fmod, torch.fmod, span=(0.1, 50))
row("floor_div i32", binary, pypto.floor_div, torch.floor_divide, I32, span=(1, 10000))
row("gcd i32", binary, pypto.gcd, torch.gcd, I32, (256, 1024), span=(1, 10000))
row("where f16", binary, lambda x, y: pypto.where(x > y, x, y), lambda x, y: x.where(x > y, y), F16)
row(
    "shift u8",
    unary,
    lambda x: pypto.bitwise_right_shift(x, 4),
    lambda x: x >> 4,
    U8,
    (8192, 1024),
    span=(0, 256),
)


# Casts and quantisation.


def cast(source: torch.dtype, target: torch.dtype) -> Trial:
    x = (sample(SQUARE) * 20).to(source)
    return by_rows(lambda t: pypto.cast(t, DTYPES[target]), lambda t: t.to(target), [x], 16)


def from_nibbles(dtype: pypto.DataType, values: torch.Tensor) -> Trial:
    """Torch has no 4-bit casts, so it looks each byte up in a table of pairs."""
    pairs = torch.cartesian_prod(values, values).flip(1).to(BF16).view(I32)[:, 0]
    return by_rows(
        lambda t: pypto.cast(pypto.view(t, dtype=dtype), pypto.DT_BF16),
        lambda t: pairs.index_select(0, t.flatten().int()).view(BF16).view(len(t), -1),
        [sample(SQUARE, U8, 0, 256)],
        16,
    )


def to_nibbles(dtype: pypto.DataType, x: torch.Tensor, encode) -> Trial:
    def peer(t):
        codes = encode(t)
        return codes[:, 0::2] | codes[:, 1::2] << 4

    return by_rows(lambda t: pypto.view(pypto.cast(t, dtype), dtype=pypto.DT_UINT8), peer, [x], 16)


def fp4_codes(x: torch.Tensor) -> torch.Tensor:
    edges = (FP4_VALUES[:7] + FP4_VALUES[1:8]) / 2
    return torch.bucketize(x.abs(), edges, out_int32=True).to(U8) | x.signbit().to(U8) << 3


def mx_quotients(x: torch.Tensor) -> torch.Tensor:
    runs = x.float().unflatten(-1, (-1, 32))
    exponent = (runs.abs().amax(-1, keepdim=True).view(I32) >> 23) - 8
    return runs.mul_((254 - exponent << 23).view(F32)).clamp_(-448, 448).to(E4M3).flatten(-2)


for pair in (F32, BF16), (F16, F32), (F32, I8), (I32, BF16), (F32, E4M3), (E4M3, BF16), (E5M2, F16):
    row("cast {} to {}".format(*map(NAMES.get, pair)), cast, *pair)
row("cast fp4 to bf16", from_nibbles, pypto.DT_FP4_E2M1, FP4_VALUES)
row("cast int4 to bf16", from_nibbles, pypto.DT_INT4, torch.arange(-8.0, 8).roll(8))
row("cast f32 to fp4", lambda: to_nibbles(pypto.DT_FP4_E2M1, sample((1024, 1024)), fp4_codes))
row(
    "cast i8 to int4",
    lambda: to_nibbles(pypto.DT_INT4, sample((4096, 1024), I8, -8, 8), lambda t: t.view(U8) & 15),
)
row("quant_mx bf16 to e4m3", unary, lambda x: pypto.quant_mx(x)[0], mx_quotients, BF16)


# Reductions and scans.


def along(name, dim, shape, tile, dtype=F32, **named) -> Trial:
    keep = {} if name in ("cumsum", "softmax") else {"keepdim": True}
    ours, theirs = getattr(pypto, name), getattr(torch, name)
    return unary(
        lambda x: ours(x, dim, **keep),
        lambda x: theirs(x, dim, **keep),
        dtype,
        shape,
        tile,
        **named,
    )


def down_columns(name, shape, width, out_dtype=F32) -> Trial:
    """Along the first axis, whole, for `width` columns at a time."""
    keep = {} if name == "cumsum" else {"keepdim": True}

    @pypto.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        for j in pypto.loop(0, x.shape[1], width):
            out[0:, j:] = getattr(pypto, name)(x[:, j : j + width], 0, **keep)

    x = sample(shape)

    def peer():
        return getattr(torch, name)(x, 0, **keep)

    out = torch.empty(peer().shape, dtype=out_dtype)
    return Trial(lambda: kernel(x, out), out, peer)


def running_column_sums(shape, tile) -> Trial:
    @pypto.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        total = pypto.zeros(out.shape)
        for i in pypto.loop(pypto.ceildiv(x.shape[0], tile)):
            total[:] = total + pypto.sum(slab(x, i, tile), 0, True)
        out[:] = total

    x, out = sample(shape), torch.empty(1, shape[1])
    return Trial(lambda: kernel(x, out), out, lambda: x.sum(0))


row("sum last, rows of 4096", along, "sum", -1, (1024, 4096), 8)
row("sum last, rows of 3", along, "sum", -1, (2**19, 3), 512)
row("amax last, rows of 4096 bf16", along, "amax", -1, (2048, 4096), 8, BF16)
row("amax last, rows of 12", along, "amax", -1, (2**17, 12), 256)
row("amax last, rows of 4096 i8", along, "amax", -1, (4096, 4096), 8, I8)
row("sum middle [n,64,128]", along, "sum", 1, (512, 64, 128), 2)
row("sum middle [n,256,3]", along, "sum", 1, (2048, 256, 3), 16)
row("sum first, strips of 128", down_columns, "sum", (1024, 4096), 128)
row("sum first, running total", running_column_sums, (1024, 4096), 32)
row("argmax first, strips of 128", down_columns, "argmax", (512, 2048), 128, I32)
row("argmax last, rows of 32000", along, "argmax", -1, (64, 32000), 4, out_dtype=I32)
row("argmax last, rows of 8", along, "argmax", -1, (2**17, 8), 256, out_dtype=I32)
row("var last, rows of 1024", along, "var", -1, SQUARE, 16)
row("softmax last, rows of 5", along, "softmax", -1, (2**17, 5), 256)
row("softmax middle [n,64,64]", along, "softmax", 1, (512, 64, 64), 4)
row("cumsum last, rows of 4096", along, "cumsum", -1, (512, 4096), 8)
row("cumsum last, rows of 6", along, "cumsum", -1, (2**17, 6), 256)
row("cumsum last, i32", along, "cumsum", -1, (512, 4096), 8, I32)
row("cumsum first, strips of 128", down_columns, "cumsum", (512, 2048), 128)


# Sorting.


def argsort(shape, tile, dtype=F32, span=()) -> Trial:
    return unary(
        lambda x: pypto.argsort(x, -1, True),
        lambda x: x.argsort(dim=-1, descending=True, stable=True),
        *(dtype, shape, tile, span),
        out_dtype=I32,
    )


def topk(k, shape, tile, dtype=F32) -> Trial:
    return unary(lambda x: pypto.topk(x, k)[0], lambda x: x.topk(k).values, dtype, shape, tile)


def merge_sort(x):
    return pypto.gathermask(pypto.mrgsort(pypto.sort32(x), 32), 1)


row("argsort rows of 8", argsort, (2**15, 8), 128)
row("argsort rows of 128", argsort, (2048, 128), 32)
row("argsort rows of 32000", argsort, (8, 32000), 1)
row("argsort rows of 4096 i64", argsort, (32, 4096), 2, I64, (0, 2**40))
row("topk 2 of 8", topk, 2, (2**15, 8), 128)
row("topk 50 of 32000 bf16", topk, 50, (64, 32000), 4, BF16)
row("topk 2048 of 16384", topk, 2048, (32, 16384), 2)
row("sort32 and mrgsort, 1024", unary, merge_sort, lambda x: x.sort(-1, True)[0], F32, (128, 1024))


# Rearranging.


def permuted(shape, dims, tile, dtype=F32) -> Trial:
    """The first axis of the input is cut, wherever it ends up."""

    @pypto.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(pypto.ceildiv(x.shape[0], tile)):
            corner = [i * tile if axis == 0 else 0 for axis in dims]
            pypto.assemble(pypto.permute(slab(x, i, tile), list(dims)), corner, out)

    x = sample(shape, dtype)
    out, theirs = (torch.empty(x.permute(dims).shape, dtype=dtype) for _ in range(2))
    return Trial(lambda: kernel(x, out), out, lambda: theirs.copy_(x.permute(dims)))


row("transpose 2-D f32", permuted, SQUARE, (1, 0), 32)
row("transpose 2-D i8", permuted, (2048, 2048), (1, 0), 64, I8)
row("permute BSHD to BHSD bf16", permuted, (8, 512, 16, 64), (0, 2, 1, 3), 1, BF16)
row("permute NCHW to NHWC f16", permuted, (16, 64, 56, 56), (0, 2, 3, 1), 1, F16)
row("permute NHWC to NCHW, C=3", permuted, (16, 224, 224, 3), (0, 3, 1, 2), 1)
row("permute NCHW to NHWC, C=3", permuted, (16, 3, 224, 224), (0, 2, 3, 1), 1)
row("permute 5-D, pixel shuffle", permuted, (256, 2, 2, 48, 48), (0, 3, 1, 4, 2), 4)
row("concat last", binary, lambda x, y: pypto.concat([x, y], -1), lambda *t: torch.cat(t, -1), BF16)
row(
    "concat last, 3 and 1",
    binary,
    *(lambda x, y: pypto.concat([x, y], -1), lambda *t: torch.cat(t, -1)),
    *(F32, (2**18, 3), 512, (), (2**18, 1)),
)
row("pad last", unary, lambda x: pypto.pad(x, (0, 24)), lambda x: F.pad(x, (0, 24)))
row("tril [n,64,64]", unary, pypto.tril, torch.tril, F32, (512, 64, 64), 4)
row(
    "interleave bf16",
    binary,
    lambda x, y: pypto.concat(pypto.interleave(x, y), -1),
    lambda x, y: torch.stack([x, y], -1).flatten(-2),
    BF16,
)


# Gathers and scatters.


def gathered(dtype) -> Trial:
    x, index = sample((1024, 4096), dtype), sample((1024, 1024), I32, 0, 4096)
    wide = index.long()
    return by_rows(
        lambda t, i: pypto.gather(t, 1, i), lambda t, _: t.gather(1, wide), [x, index], 8
    )


def selected_rows(shape, count, tile, dtype) -> Trial:
    @pypto.jit
    def kernel(table: pypto.Tensor(), index: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(pypto.ceildiv(count, tile)):
            store(pypto.index_select(table, 0, slab(index, i, tile)), i, out)

    table, index = sample(shape, dtype), sample([count], I32, 0, shape[0])
    out = torch.empty(count, shape[1], dtype=dtype)
    return Trial(lambda: kernel(table, index, out), out, lambda: table.index_select(0, index))


def selected_columns() -> Trial:
    @pypto.jit
    def kernel(x: pypto.Tensor(), index: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(x.shape[0] // 16):
            store(pypto.index_select(slab(x, i, 16), 1, index), i, out)

    x, index, out = sample(SQUARE), torch.randperm(SQUARE[1], dtype=I32), torch.empty(SQUARE)
    return Trial(lambda: kernel(x, index, out), out, lambda: x.index_select(1, index))


def added_rows(shape, count, tile) -> Trial:
    @pypto.jit
    def kernel(source: pypto.Tensor(), index: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(pypto.ceildiv(count, tile)):
            pypto.index_add_(out, 0, slab(index, i, tile), slab(source, i, tile))

    source, index = sample((count, *shape[1:])), sample([count], I32, 0, shape[0])
    out, theirs, wide = torch.zeros(shape), torch.zeros(shape), index.long()
    return Trial(
        lambda: kernel(source, index, out), out, lambda: theirs.index_add_(0, wide, source)
    )


def scattered(reduce, width) -> Trial:
    source = sample((1024, 1024))
    wide = torch.rand(1024, 1024).argsort() % width
    theirs = torch.Tensor.scatter_add_ if reduce else torch.Tensor.scatter_
    return by_rows(
        lambda s, i: pypto.scatter(pypto.zeros(8, width), 1, i, s, reduce=reduce),
        lambda s, _: theirs(torch.zeros(1024, width), 1, wide, s),
        [source, wide.int()],
        8,
    )


row("gather last f32", gathered, F32)
row("gather last bf16", gathered, BF16)
row("index_select rows of 1024 bf16", selected_rows, (8192, 1024), 4096, 32, BF16)
row("index_select rows of 4", selected_rows, (8192, 4), 2**18, 512, F32)
row("index_select columns", selected_columns)
row("index_add_ rows of 512", added_rows, (1024, 512), 8192, 64)
row("index_add_ 1-D", added_rows, (256,), 2**20, 4096)
row("scatter last", scattered, None, 1024)
row("scatter add, 64 bins", scattered, "add", 64)
row(
    "one_hot 256",
    unary,
    *(lambda x: pypto.one_hot(x, 256), lambda x: F.one_hot(x, 256), I64, (8192,), 64, (0, 256)),
)


# Matrix products. Torch multiplies narrower types as FP32 copies, made beforehand.


def product(sizes, tiles, dtype=F32, a_trans=False, b_trans=False) -> Trial:
    """With a third tile size, the kernel sums over K in a loop of its own."""
    (m, n, k), (tm, tn, tk) = sizes, (*tiles, sizes[2])[:3]
    total = I32 if dtype == I8 else F32

    def part(a, b, i, j, p):
        left = a[p : p + tk, i : i + tm] if a_trans else a[i : i + tm, p : p + tk]
        right = b[j : j + tn, p : p + tk] if b_trans else b[p : p + tk, j : j + tn]
        return pypto.matmul(left, right, DTYPES[total], a_trans=a_trans, b_trans=b_trans)

    @pypto.jit
    def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(0, m, tm):
            for j in pypto.loop(0, n, tn):
                if tk == k:
                    out[i:, j:] = part(a, b, i, j, 0)
                else:
                    acc = pypto.zeros(tm, tn, dtype=DTYPES[total])
                    for p in pypto.loop(0, k, tk):
                        acc[:] = acc + part(a, b, i, j, p)
                    out[i:, j:] = acc

    a, b = (
        sample((k, m) if a_trans else (m, k), dtype),
        sample((n, k) if b_trans else (k, n), dtype),
    )
    left, right = a.float().T if a_trans else a.float(), b.float().T if b_trans else b.float()
    out = torch.empty(m, n, dtype=total)
    return Trial(lambda: kernel(a, b, out), out, lambda: left @ right)


def batched(count, m, n, k, tile) -> Trial:
    inputs = [sample((count, m, k)), sample((count, k, n))]
    return by_rows(lambda a, b: pypto.matmul(a, b, pypto.DT_FP32), torch.bmm, inputs, tile)


def scaled_product(m, n, k, tm, tn) -> Trial:
    @pypto.jit
    def kernel(
        a: pypto.Tensor(),
        b: pypto.Tensor(),
        a_scale: pypto.Tensor(),
        b_scale: pypto.Tensor(),
        out: pypto.Tensor(),
    ):
        for i in pypto.loop(0, m, tm):
            for j in pypto.loop(0, n, tn):
                scales = a_scale[i : i + tm, :, :], b_scale[:, j : j + tn, :]
                tiles = a[i : i + tm, :], b[:, j : j + tn]
                out[i:, j:] = pypto.scaled_mm(*tiles, pypto.DT_FP32, *scales)

    a, b, out = sample((m, k), E4M3), sample((k, n), E4M3), torch.empty(m, n)
    shapes = (m, k // 64, 2), (k // 64, n, 2)
    a_scale, b_scale = (sample(shape, U8, 125, 130).view(E8M0) for shape in shapes)
    left = a.float() * a_scale.float().flatten(1).repeat_interleave(32, 1)
    right = b.float() * b_scale.float().transpose(1, 2).flatten(0, 1).repeat_interleave(32, 0)
    return Trial(lambda: kernel(a, b, a_scale, b_scale, out), out, lambda: left @ right)


CUBE = 512, 512, 512
row("matmul f32", product, CUBE, (128, 128))
row("matmul f32 a_trans", product, CUBE, (128, 128), a_trans=True)
row("matmul f32 b_trans", product, CUBE, (128, 128), b_trans=True)
row("matmul bf16 a_trans b_trans", product, CUBE, (128, 128), BF16, True, True)
row("matmul f16", product, CUBE, (128, 128), F16)
row("matmul i8 b_trans", product, CUBE, (128, 128), I8, b_trans=True)
row("matmul e4m3 b_trans", product, CUBE, (128, 128), E4M3, b_trans=True)
row("matmul K=4", product, (2048, 1024, 4), (128, 256))
row("matmul N=1", product, (4096, 1, 1024), (128, 1))
row("matmul N=8", product, (4096, 8, 1024), (128, 8))
row("matmul a_trans, 16x16 over K=65536", product, (16, 16, 65536), (16, 16, 512), a_trans=True)
for few in 1, 4, 16:
    row(f"matmul M={few} f32", product, (few, 2048, 2048), (few, 256))
    row(f"matmul M={few} bf16 b_trans", product, (few, 2048, 2048), (few, 256), BF16, b_trans=True)
row("matmul M=1 e4m3 b_trans", product, (1, 2048, 2048), (1, 256), E4M3, b_trans=True)
for side in 16, 32, 64, 128:
    row(f"matmul split-K, tiles of {side}", product, CUBE, (side, side, side))
row("matmul split-K, 32, bf16 b_trans", product, CUBE, (32, 32, 32), BF16, b_trans=True)
row("matmul batched 4x4x4", batched, 2**15, 4, 4, 4, 256)
row("matmul batched 16x16x16", batched, 4096, 16, 16, 16, 32)
row("matmul batched 64x64x64", batched, 256, 64, 64, 64, 4)
row("matmul batched 1x64x64", batched, 1024, 1, 64, 64, 8)
row("scaled_mm e4m3", scaled_product, *CUBE, 128, 128)
row("scaled_mm e4m3 M=4", scaled_product, 4, 2048, 2048, 4, 256)


# Convolution, an image at a time.


def convolved(shape, filters, stride=1, padding=0, groups=1, dtype=F32) -> Trial:
    axes = len(shape) - 2
    settings = [stride] * axes, [padding] * 2 * axes, [1] * axes

    @pypto.jit
    def kernel(x: pypto.Tensor(), w: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(x.shape[0]):
            store(pypto.conv(slab(x, i, 1), w, x.dtype, *settings, groups=groups), i, out)

    x, w = sample(shape, dtype), sample(filters, dtype)
    wide, theirs = (x.float(), w.float()), (F.conv1d, F.conv2d, F.conv3d)[axes - 1]

    def peer():
        return theirs(*wide, None, stride, padding, 1, groups)

    out = torch.empty(peer().shape, dtype=dtype)
    return Trial(lambda: kernel(x, w, out), out, peer)


row("conv2d 3x3", convolved, (2, 64, 56, 56), (64, 64, 3, 3), padding=1)
row("conv2d 3x3 on 14x14 bf16", convolved, (2, 256, 14, 14), (256, 256, 3, 3), 1, 1, 1, BF16)
row("conv2d 1x1", convolved, (4, 256, 28, 28), (128, 256, 1, 1))
row("conv2d 7x7 stride 2", convolved, (2, 3, 224, 224), (64, 3, 7, 7), 2, 3)
row("conv2d 16x16 patches", convolved, (2, 3, 224, 224), (384, 3, 16, 16), 16)
row("conv2d depthwise 3x3", convolved, (4, 128, 56, 56), (128, 1, 3, 3), 1, 1, 128)
row("conv1d k=3", convolved, (2, 128, 1500), (256, 128, 3), padding=1)
row("conv1d depthwise k=4", convolved, (2, 1024, 1024), (1024, 1, 4), 1, 3, 1024)
row("conv3d 3x3x3", convolved, (1, 16, 16, 32, 32), (32, 16, 3, 3, 3), padding=1)


def gradient(wanted, shape, filters, stride=1, padding=0, groups=1, dtype=F32) -> Trial:
    """For the "input" or the "filter", of a whole batch."""
    settings = DTYPES[dtype], [stride] * 2, [padding] * 4, [1, 1]

    @pypto.jit
    def kernel(g: pypto.Tensor(), x: pypto.Tensor(), w: pypto.Tensor(), out: pypto.Tensor()):
        if wanted == "input":
            out[:] = pypto.conv_backward_input(g, shape, w, *settings, groups=groups)
        else:
            out[:] = pypto.conv_backward_filter(g, x, filters, *settings, groups=groups)

    x, w, theirs = sample(shape, dtype), sample(filters, dtype), (stride, padding, 1, groups)
    g = sample(F.conv2d(x.float(), w.float(), None, *theirs).shape, dtype)

    def peer(operands=(g, x, w)):
        g, x, w = operands
        if wanted == "input":
            return torch.nn.grad.conv2d_input(shape, w, g, *theirs)
        return torch.nn.grad.conv2d_weight(x, filters, g, *theirs)

    want = peer([y.double() for y in (g, x, w)])
    out = torch.empty(want.shape, dtype=dtype)
    return Trial(lambda: kernel(g, x, w, out), out, peer, lambda: compare(out, want))


for side, kind in itertools.product(("input", "filter"), (F32, BF16)):
    for layer, geometry in {
        "3x3": ((4, 64, 56, 56), (64, 64, 3, 3), 1, 1),
        "3x3 on 7x7": ((8, 512, 7, 7), (512, 512, 3, 3), 1, 1),
        "3x3 stride 2": ((4, 128, 56, 56), (128, 128, 3, 3), 2, 1),
        "1x1": ((4, 256, 28, 28), (128, 256, 1, 1)),
        "depthwise 3x3": ((4, 128, 56, 56), (128, 1, 3, 3), 1, 1, 128),
    }.items():
        row(f"{side} gradient {layer} {NAMES[kind]}", gradient, side, *geometry, dtype=kind)


# Random numbers: the generators differ, so only the moments are checked.


def drawn(op, peer, mean, deviation) -> Trial:
    @pypto.jit
    def kernel(out: pypto.Tensor()):
        out[:] = op(out.shape, [2024], [0, 0], [1], pypto.DT_FP32)

    out = torch.empty(1024, 1024)

    def check():
        assert abs(out.mean() - mean) < 0.01 and abs(out.std() - deviation) < 0.01

    return Trial(lambda: kernel(out), out, lambda: peer(out.shape), check)


row("uniform", drawn, pypto.uniform, torch.rand, 0.5, math.sqrt(1 / 12))
row("normal", drawn, pypto.normal, torch.randn, 0, 1)
