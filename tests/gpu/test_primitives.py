"""Every primitive and conversion, at the edges of its types, against NumPy."""

import itertools
import random

import numpy as np
import pytest
import torch
from cpu.lanewise import assert_same
from cpu.test_primitives import edges, noise
from gpu.running import processors

from pypto.backends.gpu import tiling, toolchain
from pypto.ir import primitives
from pypto.ir.builder import Builder
from pypto.ir.expr import exprs
from pypto.ir.types import Type
from pypto.runtime import hooks
from pypto.runtime.executable import Executable

LIBRARY_ULPS = 5  # CUDA's manual allows its FP32 functions up to 4, and the oracle is rounded
COUNT = 2**14


def cases(dtype):
    """Each is the name, the types of the operands and that of the result."""
    for op, primitive in primitives.PRIMITIVES.items():
        if dtype in primitive.types:
            yield op, [dtype] * primitive.arity, Type.BOOL if primitive.compares else dtype
    yield "select", [Type.BOOL, dtype, dtype], dtype
    for other in (other for other in Type if other is not dtype):
        if primitives.converts(dtype, other):
            yield "convert", [dtype], other
        if other.size == dtype.size and Type.BOOL not in (dtype, other):
            yield "bitcast", [dtype], other


def operands_of(types):
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*(rng.permutation(edges(t))[: 180 // len(types)] for t in types))
    parts = zip((grid.ravel() for grid in grids), (noise(rng, t, COUNT // 4) for t in types))
    return [np.resize(np.concatenate(pair), COUNT) for pair in parts]


def run(build, *arrays):
    """`build` gets the builder, and a tile and a reference for each (type, array)."""
    builder = Builder()
    refs = [builder.parameter("x", dtype, array.shape) for dtype, array in arrays]
    shapes = (array.shape for _, array in arrays)
    tiles = [builder.load(ref, [0] * len(n), n, exprs(n)) for ref, n in zip(refs, shapes)]
    build(builder, tiles, refs)
    Executable(builder.finish("case"))([array.ctypes.data for _, array in arrays])


@pytest.mark.parametrize("dtype", Type, ids=str)
def test_primitives(gpu, dtype, exhaustive):
    chosen = list(cases(dtype))
    if not (exhaustive or torch.cuda.is_available()):
        chosen = random.Random(str(dtype)).sample(chosen, 3)
    for op, types, result in chosen:
        operands, got = operands_of(types), np.zeros(COUNT, result.numpy)

        def build(builder, tiles, refs, op=op, result=result):
            if op in ("convert", "bitcast"):
                builder.store(refs[-1], [0], getattr(builder, op)(tiles[0], result))
            else:
                builder.store(refs[-1], [0], builder.map(op, *tiles[:-1]))

        run(build, *zip(types, operands), (result, got))
        is_library = op in primitives.PRIMITIVES and primitives.PRIMITIVES[op].is_library
        try:
            expected = primitives.evaluate(op, result, *operands)
            zero_sign = op not in ("min", "max")
            assert_same(
                got, expected, operands, ulps=LIBRARY_ULPS * is_library, zero_sign=zero_sign
            )
        except AssertionError as error:
            error.add_note(f"{op} of {dtype}, giving {result}")
            raise


def test_a_sum_of_products_keeps_full_precision(gpu, monkeypatch):
    """Triton turns this pattern into a matmul of its own accord."""
    shapes = (16, 16, 1), (1, 16, 16), (16, 1, 16)
    a, b, out = (np.random.default_rng(0).random(shape, np.float32) for shape in shapes)
    kernels = []
    session = hooks.Session(on_schedule=lambda *seen: kernels.extend(seen[-1].kernels))
    monkeypatch.setattr(hooks, "session", session)
    monkeypatch.setattr(tiling, "_START", 10**6)  # so that one program takes it all

    def build(builder, tiles, refs):
        builder.store(refs[2], [0] * 3, builder.reduce("add", builder.map("mul", *tiles[:2]), 1))

    with processors(1):
        run(build, *zip(itertools.repeat(Type.F32), (a, b, out)))
    np.testing.assert_allclose(out[:, 0], a[..., 0].astype(float) @ b[0], rtol=1e-6)
    (kernel,) = kernels
    assert kernel.programs.value == 1
    assert "tf32" not in toolchain.binary(kernel.code, tiling.H100).asm["ptx"]


def test_a_product_of_widened_fp64_factors_compiles(gpu, monkeypatch):
    a, b = np.arange(256.0).reshape(16, 16), np.arange(256, dtype=np.int16).reshape(16, 16)
    kernels, out = [], np.zeros((16, 16))
    session = hooks.Session(on_schedule=lambda *seen: kernels.extend(seen[-1].kernels))
    monkeypatch.setattr(hooks, "session", session)

    def build(builder, tiles, refs):
        builder.store(
            refs[2], [0, 0], builder.matmul(tiles[0], builder.convert(tiles[1], Type.F64))
        )

    run(build, (Type.F64, a), (Type.I16, b), (Type.F64, out))
    assert np.array_equal(out, a @ b)
    assert "mma" in toolchain.binary(kernels[-1].code, tiling.H100).asm["ptx"]
