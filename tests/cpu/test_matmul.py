"""The matmul routines of every instruction set, including those that this machine lacks."""

import dataclasses

import pytest
import torch

import pypto
from pypto.backends.cpu import compiler, llvm, target
from pypto.backends.cpu.loop import fma
from pypto.backends.cpu.matmul import amx, dots, micro_kernel
from pypto.ir.types import Type
from pypto.runtime import disk_cache

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]
SHAPES = [(1, 1, 1), (7, 203, 37), (5, 1101, 70), (53, 1101, 275), (130, 64, 520), (15, 131, 99)]
SHAPES += [(1, 300, 150), (70, 45, 2)]
AVX512 = ("+avx2", "+fma", "+f16c", "+avx512f", "+avx512bw", "+avx512vl", "+avx512dq")
DOTS = ("+avx512vnni", "+avx512bf16")
AMX = ("+amx-tile", "+amx-bf16", "+amx-int8")


def product(a, b, transposed=False, rows=None):
    """`a @ b`, computed `rows` rows at a time."""
    result = pypto.DT_INT32 if a.dtype is torch.int8 else pypto.DT_FP32

    @pypto.jit
    def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor(), rows):
        for row in pypto.loop(0, a.shape[0], rows):
            tile = a[row : row + rows, :]
            out[row:, :] = pypto.matmul(tile, b, result, b_trans=transposed)

    out = torch.empty(len(a), b.shape[1], dtype=torch.int32 if a.dtype is torch.int8 else None)
    kernel(a, b.T.contiguous() if transposed else b, out, rows or len(a))
    return out


def check_exact(dtype, transposed):
    top = 128 if dtype is torch.int8 else 9
    for m, k, n in SHAPES:
        a, b = (torch.randint(-top, top, shape).to(dtype) for shape in [(m, k), (k, n)])
        assert torch.equal(product(a, b, transposed).double(), a.double() @ b.double())


@pytest.mark.sampled
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cpu", ["native", "baseline"])
def test_small_integers_multiply_exactly(monkeypatch, cpu, dtype, transposed):
    monkeypatch.setenv("PYPTO_CPU", cpu)
    check_exact(dtype, transposed)


def emulated_byte_dot(total, a, b):
    for shift in 0, 8, 16, 24:
        total += (a << shift >> 24) * (b << shift >> 24 & 255)
    return total


def emulated_bf16_dot(total, a, b):
    for half in (lambda x: x & 0xFFFF0000), (lambda x: x << 16):
        total = fma(*(half(x.bitcast(Type.U32)).bitcast(Type.F32) for x in (a, b)), total)
    return total


@pytest.mark.sampled
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_avx512_layouts_multiply_exactly(monkeypatch, dtype, transposed):
    """LLVM splits the wide vectors, and the two dot instructions are spelt out."""
    wide = dataclasses.replace(target.current(), lanes=16, registers=32)
    newest = dataclasses.replace(wide, features=DOTS)
    monkeypatch.setattr(target, "current", lambda: wide)
    monkeypatch.setattr(disk_cache, "save", lambda name, binary: None)
    choose = dots.in_registers
    monkeypatch.setattr(dots, "in_registers", lambda t, _, *bounds: choose(t, newest, *bounds))
    monkeypatch.setattr(dots, "byte_dot", emulated_byte_dot)
    monkeypatch.setattr(dots, "bf16_dot", emulated_bf16_dot)
    check_exact(dtype, transposed)


def emulated_tiles(r, name, tiles, *memory):
    """Intel's pseudo-code. Tiles live in the routine's frame, as no value outlives a call."""
    if not tiles:
        return
    if not hasattr(r, "tiles"):
        r.tiles = r.stack(8 * 1024)
    with r.loop(0, 16) as row:
        own, *others = (r.tiles + 1024 * tile for tile in tiles)
        own += 64 * row
        if name == "tilezero":
            r.store(r.const(0, Type.I32, 16), own)
        elif name.startswith("tileload"):
            r.store(r.load(Type.I32, 16, memory[0] + row * memory[1]), own)
        elif name == "tilestored64":
            r.store(r.load(Type.I32, 16, own), memory[0] + row * memory[1])
        else:
            dtype = {"tdpbf16ps": Type.F32, "tdpbssd": Type.I32}[name]
            with r.loop(0, 16) as k:
                total, b = r.load(dtype, 16, own), r.load(dtype, 16, others[1] + 64 * k)
                a = r.load(dtype, 1, others[0] + 64 * row + 4 * k).splat(16)
                if dtype is Type.F32:
                    total = emulated_bf16_dot(total, a, b)
                else:
                    total += sum((a << s >> 24) * (b << s >> 24) for s in (0, 8, 16, 24))
                r.store(total, own)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_the_amx_layouts_multiply_exactly(monkeypatch, dtype, transposed):
    # Another CPU name keeps these routines apart from those of other tests.
    wide = dataclasses.replace(target.current(), lanes=16, registers=32, cpu="x86-64-v2")
    newest = dataclasses.replace(wide, features=AMX)
    monkeypatch.setattr(target, "current", lambda: wide)
    monkeypatch.setattr(disk_cache, "save", lambda name, binary: None)
    monkeypatch.setattr(dots, "choose", lambda t, _, choose=dots.choose: choose(t, newest))
    monkeypatch.setattr(amx, "instruction", emulated_tiles)
    check_exact(dtype, transposed)


@pytest.mark.skipif(not target.current().is_x86, reason="needs LLVM's x86 target")
@pytest.mark.parametrize(
    ("features", "lanes", "dtype", "instruction"),
    [
        (AVX512, 16, Type.F32, "vfmadd231ps"),
        (AVX512, 16, Type.I8, "vpmaddwd"),
        (AVX512 + DOTS, 16, Type.I8, "vpdpbusd"),
        (AVX512 + DOTS, 16, Type.BF16, "vdpbf16ps"),
        (AVX512 + DOTS + AMX, 16, Type.BF16, "tdpbf16ps"),
        (AVX512 + DOTS + AMX, 16, Type.I8, "tdpbssd"),
        (("+avx2", "+avxvnni"), 8, Type.I8, "vpdpbusd"),
    ],
)
def test_newer_instructions_are_used(features, lanes, dtype, instruction):
    other = target.Target(target.current().triple, "x86-64", features, lanes, 2 * lanes)
    text = llvm.assembly(
        compiler.ROUTINES[micro_kernel.Kind(dtype, 2, False).name](other).text(), other
    )
    register = "%tmm" if "+amx-tile" in features else "%zmm" if lanes == 16 else "%ymm"
    assert any(instruction in line and register in line for line in text.splitlines())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(pypto.DT_FP32, torch.bfloat16), (pypto.DT_FP32, torch.float16), (pypto.DT_BF16, torch.int8)],
)
def test_weights_that_are_widened_on_the_way(dtype, stored, transposed):
    @pypto.jit
    def kernel(a: pypto.Tensor([pypto.DYNAMIC, 203]), b: pypto.Tensor(), out: pypto.Tensor()):
        left = pypto.cast(a[0:40, :], dtype)
        out[0:, :] = pypto.matmul(left, pypto.cast(b, dtype), pypto.DT_FP32, b_trans=transposed)

    b = torch.randint(-128, 128, (203, 77)).to(stored)
    for rows in 1, 11, 40:
        a, out = torch.randint(-9, 9, (rows, 203)).float(), torch.zeros(40, 77)
        kernel(a, b.T.contiguous() if transposed else b, out)
        assert torch.equal(out[:rows], a @ b.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_results_do_not_depend_on_how_rows_are_tiled(dtype):
    a, b = torch.randn(100, 1203).to(dtype), torch.randn(1203, 300).to(dtype)
    whole = product(a, b)
    torch.testing.assert_close(whole.double(), a.double() @ b.double(), rtol=1e-4, atol=1e-3)
    for rows in 1, 7, 32:
        for transposed in False, True:
            assert torch.equal(product(a, b, transposed, rows), whole)
    assert torch.equal(product(a, b[:, :19].contiguous()), whole[:, :19])
