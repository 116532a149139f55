"""Nests that only move data, at every awkward size, against the same indexing in NumPy."""

import ctypes
import itertools
import mmap
import random

import numpy as np
import pytest
from cpu.lanewise import machine

from pypto.backends.cpu import compiler, llvm, nest, schedule
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Sym, expr
from pypto.ir.types import Type

CPUS = ["native", "avx2"]
TYPES = [Type.U8, Type.U16, Type.U32, Type.U64]
_routines = {}


def routine(name, target):
    if (name, target) not in _routines:
        binary = compiler.compile_routine(name, target)
        _routines[name, target] = llvm.Library(binary.objects, binary.exports, {})
    return _routines[name, target][name]


def guarded(array, at_end):
    """A copy that touches an inaccessible page at one of its ends."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for edge in 0, page + inner:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + edge), page, 0)
    start = page + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Copy:
    """`out[*point, j] = x[place(*point, j)]` for `j` below `outputs`, with zeros outside `x`.

    `capacities` bound the extents if those are `dynamic`, and are the extents otherwise.
    """

    def __init__(self, cpu, types, capacities, place, *, dynamic, checked, outputs=1):
        self.types, self.place, self.outputs = types, place, outputs
        source, result = types
        x, out = ir.Buffer("x", source, None), ir.Buffer("out", result, None)
        counts = [Sym("count", 1, n) for n in capacities]
        extents = [c.expr if dynamic else expr(n) for c, n in zip(counts, capacities)]
        indices = [Sym("i", 0, n - 1) for n in capacities]
        point = [index.expr for index in indices]
        dims = [Sym("dim", 1, 2**12) for _ in place(*point, 0)]
        shape, stores = [dim.expr for dim in dims], []
        for j in range(outputs):
            at = [ZERO + i for i in place(*point, j)]
            limits = tuple(map(nests.Limit, at, shape)) * checked
            value = nests.Access(source, x, self.flat(at, shape) * source.size, limits)
            if result is not source:
                value = nests.Apply(result, "convert", (value,))
            offset = self.flat([*point, j], [*extents, outputs]) * result.size
            stores.append(nests.Output(nests.Access(result, out, offset), value))
        axes = tuple(nests.Axis(i, ZERO, n) for i, n in zip(indices, extents))
        r, module = Routine("run", machine(cpu)), Module()
        frame = Frame(r, r.const(0), r.const(0))
        frame.defined = {thing: r.param() for thing in (x, out, *counts, *dims)}
        hints = nest.Hints(sizes={x: ir.Ref(x, tuple(shape)).bytes})
        callee = nest.generate(nests.Nest(axes, tuple(stores)), frame, hints)
        r.call(module.add(callee.routine), *callee.arguments)
        module.add(r, export=True)
        self.text = module.text()
        imports = {name: routine(name, r.target) for name in module.imports}
        self.library = llvm.Library([llvm.object_code(self.text, r.target)], ["run"], imports)
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(r.params))(self.library["run"])

    @staticmethod
    def flat(point, shape):
        offset = ZERO
        for i, n in zip(point, shape):
            offset = offset * n + i
        return offset

    def check(self, extents, shape):
        source, result = (dtype.numpy for dtype in self.types)
        x = np.random.default_rng(0).integers(1, 256, shape).astype(source)
        at = np.broadcast_arrays(*self.place(*np.indices([*extents, self.outputs])))
        inside = np.all([(i >= 0) & (i < n) for i, n in zip(at, shape)], 0)
        expected = np.where(inside, x[tuple(i * inside for i in at)], 0).astype(result)
        for at_end in False, True:
            given, out = guarded(x, at_end), guarded(np.full_like(expected, 7), at_end)
            self.run(given.ctypes.data, out.ctypes.data, *extents, *shape)
            np.testing.assert_array_equal(out, expected, f"{extents} of {shape}")
        assert "masked.gather" not in self.text and "masked.scatter" not in self.text


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", TYPES)
def test_transposes_of_any_size(cpu, dtype):
    def turned(i, k, j):
        return k, i

    def shifted(i, k, j):
        return k - 2, i - 3

    plain = Copy(cpu, (dtype, dtype), (300, 300), turned, dynamic=True, checked=False)
    padded = Copy(cpu, (dtype, Type.F32), (300, 300), shifted, dynamic=True, checked=True)
    for rows, columns in itertools.product([1, 5, 17, 64, 131], repeat=2):
        plain.check((rows, columns), (columns, rows))
        padded.check((rows, columns), (max(columns - 6, 1), max(rows - 4, 1)))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("outputs", [2, 4, 8])
def test_outputs_that_interleave(cpu, outputs):
    draw = random.Random(f"{cpu}{outputs}")
    places = [lambda i, k, j: (i * outputs + j, k), lambda i, k, j: (k, i * outputs + j)]
    for (turned, place), checked in itertools.product(enumerate(places), [False, True]):
        if turned and outputs > 4:
            continue
        dtype = draw.choice(TYPES[:3])
        copy = Copy(
            cpu, (dtype, dtype), (99, 300), place, dynamic=True, checked=checked, outputs=outputs
        )
        for rows, columns in (1, 3), (9, 64), (70, 157):
            shape = rows * outputs - checked, columns - 2 * checked
            copy.check((rows, columns), shape[::-1] if turned else shape)


def test_outputs_interleave_in_several_groups():
    x, out = ir.Buffer("x", Type.U16, 400), ir.Buffer("out", Type.U16, 400)
    i = Sym("i", 0, 99)

    def groups(*starts):
        value = nests.Access(Type.U16, x, 2 * i.expr)
        targets = (nests.Access(Type.U16, out, 4 * i.expr + start) for start in starts)
        outputs = tuple(nests.Output(target, value) for target in targets)
        node = nests.Nest((nests.Axis(i, ZERO, expr(100)),), outputs)
        found = schedule.interleaved(node, schedule.choose(node, 16))
        return [[member.target.offset.const for member in group] for group in found]

    assert groups(402, 0, 400, 2) == [[0, 2], [400, 402]]
    assert groups(0, 2, 400) == groups(0, 402) == []


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("stride", [0, 1, 2, 3, 4])
def test_windows_with_padding(cpu, stride):
    def window(ky, kx, y, x, j):
        return y + ky - 1, x * stride + kx - 1

    draw = random.Random(f"{cpu}{stride}")
    for dtype, dynamic in zip(draw.sample(TYPES, 4), [False, True] * 2):
        width = draw.choice([14, 56, 100, 300])
        copy = Copy(cpu, (dtype, dtype), (3, 3, 37, width), window, dynamic=dynamic, checked=True)
        for length in [1, 7, width - 1, width] if dynamic else [width]:
            for room in 1, length * stride + 1:
                copy.check((3, 3, 37, length), (36, room))
