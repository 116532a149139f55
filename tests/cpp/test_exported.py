"""Exported kernels, linked into C programs that have no Python."""

import ctypes
import platform
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from cpu.quantised import PACKINGS, PLAIN_BF16, Linear

import pypto
from benchmarks.harness import loading
from pypto.backends.cpu import target as host
from pypto.backends.cpu.compiler import ROUTINES
from pypto.backends.cpu.routines import transpose
from pypto.export import export

HERE = Path(__file__).parent
KERNELS = ["softmax", "matmul_fp32", "paged_attention"]
ARM_GCC = ["aarch64-linux-gnu-gcc", "-static"]

_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "kernel.h"

static void *load(const char *name, size_t size) {
    void *data = malloc(size);
    return fread(data, 1, size, fopen(name, "rb")) == size ? data : NULL;
}

int main(void) {
    void *t[] = {%(loads)s};
    int status = kernel(%(arguments)s, 3);
    fwrite(t[%(last)d], 1, %(size)d, fopen("result", "wb"));
    return status;
}
"""


def link(sh, folder, kernel, tensors, target, compiler):
    """Makes the program `a.out`, which runs the kernel and saves the last tensor."""
    _, header = export(kernel, folder / "kernel", tensors, target=target, name="kernel")
    loads, arguments = [], []
    lines = re.findall(r".*/\* \w+ \[.*", header.read_text())
    for k, (tensor, line) in enumerate(zip(tensors, lines, strict=True)):
        tensor.view(torch.uint8).numpy().tofile(folder / str(k))
        loads.append(f'load("{k}", {tensor.nbytes})')
        axes = re.findall(r"int64_t \w+_dim(\d)", line)
        arguments += [f"t[{k}]", *(str(tensor.shape[int(axis)]) for axis in axes)]
    parts = {"loads": ", ".join(loads), "arguments": ", ".join(arguments)}
    (folder / "main.c").write_text(_PROGRAM % (parts | {"last": k, "size": tensor.nbytes}))
    sh(*compiler, "-std=c99", "-Wall", "-Werror", "-pedantic", "main.c", "kernel.o", "-pthread")


def result(folder, like):
    data = bytearray((folder / "result").read_bytes())
    return torch.frombuffer(data, dtype=like.dtype).view(like.shape)


def build(sh, folder, name, target, compiler):
    """Gives the workload's case, which the program `a.out` computes."""
    module = loading.workload(name)
    case = module.make(small=True)
    tensors = [*case.inputs, case.outputs[0].tensor.fill_(torch.nan)]
    link(sh, folder, getattr(module, name), tensors, target, compiler)
    return case


def compare(case, folder):
    (out,), (wanted,) = case.outputs, case.reference()
    got = result(folder, out.tensor).view(wanted.shape).to(wanted.dtype)
    torch.testing.assert_close(got, wanted, rtol=out.rtol, atol=out.atol)


@pytest.mark.parametrize("name", KERNELS)
def test_for_this_machine(sh, tmp_path, name):
    case = build(sh, tmp_path, name, "native", ["gcc"])
    sh("env", "-i", "./a.out")
    compare(case, tmp_path)
    assert not re.search(r"lib(python|torch)", sh("ldd", "a.out"))


@pytest.mark.parametrize("name", KERNELS)
def test_for_aarch64(sh, tmp_path, name):
    case = build(sh, tmp_path, name, "aarch64", ARM_GCC)
    sh("qemu-aarch64", "-cpu", "cortex-a53", "./a.out")
    compare(case, tmp_path)
    assert re.search(r"v\d+\.4s", sh("aarch64-linux-gnu-objdump", "-d", "kernel.o"))


@pytest.fixture
def on_arm(sh, tmp_path):
    """Runs a kernel on a processor that has every feature, and gives its last tensor."""

    def run(kernel, tensors, target):
        link(sh, tmp_path, kernel, tensors, target, ARM_GCC)
        sh("qemu-aarch64", "-cpu", "max", "./a.out")
        return result(tmp_path, tensors[-1])

    return run


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 41])
@pytest.mark.parametrize(
    "dtype, packing, sizes",
    [
        (torch.int8, PACKINGS["INT8"], (203, 99)),
        (torch.int8, PACKINGS["adjacent nibbles"], (202, 99)),
        (torch.bfloat16, PLAIN_BF16, (203, 99)),
        (torch.bfloat16, PACKINGS["halves of a group"], (224, 99)),
    ],
    ids=["INT8", "INT8 of 4 bits", "BF16", "BF16 of 4 bits"],
)
def test_the_dot_products_of_aarch64(sh, on_arm, dtype, packing, sizes, rows, transposed):
    linear = Linear(packing, dtype, transposed)
    tensors, wanted = linear.case(rows, *sizes)
    target, instruction = ("dotprod", "sdot") if dtype is torch.int8 else ("bf16", "bfdot")
    assert torch.equal(on_arm(linear.kernel(), tensors, f"aarch64-{target}").double(), wanted)
    assert f"\t{instruction}\t" in sh("aarch64-linux-gnu-objdump", "-d", "kernel.o")


def test_bfdot_gives_the_same_bits_on_both_routes(on_arm):
    a, b = torch.randn(40, 1031).bfloat16(), torch.randn(1031, 70).bfloat16()

    def product(rows, transposed):
        linear = Linear(PLAIN_BF16, torch.bfloat16, transposed)
        (_, _, *others), _ = linear.case(rows, *b.shape)
        tensors = [a[:rows], b.T.contiguous() if transposed else b, *others]
        return on_arm(linear.kernel(), tensors, "aarch64-bf16")

    wanted = product(40, False)
    torch.testing.assert_close(wanted.double(), a.double() @ b.double(), rtol=1e-4, atol=1e-3)
    for rows, transposed in (1, False), (1, True), (6, True), (40, True):
        assert torch.equal(product(rows, transposed), wanted[:rows])


@pytest.mark.parametrize(
    "target, dtype, statuses",
    [("aarch64-dotprod", torch.int8, (3, 0, 0)), ("aarch64-bf16", torch.bfloat16, (3, 3, 0))],
)
def test_an_older_aarch64_is_refused(sh, tmp_path, target, dtype, statuses):
    linear = Linear(PACKINGS["INT8"], dtype, transposed=False)
    link(sh, tmp_path, linear.kernel(), linear.case(1, 32, 16)[0], target, ARM_GCC)
    for processor, status in zip(["cortex-a53", "neoverse-n1", "max"], statuses):
        sh("qemu-aarch64", "-cpu", processor, "./a.out", status=status)


@pytest.mark.parametrize("target", ["native", "aarch64"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_the_shared_transposes_are_linked_in(sh, tmp_path, monkeypatch, target, dtype):
    @pypto.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = pypto.transpose(x, 0, 1)

    spies = {x: mock.Mock(wraps=ROUTINES[x]) for x in map(transpose.name, transpose.ELEMENTS)}
    monkeypatch.setattr("pypto.backends.cpu.compiler.ROUTINES", ROUTINES | spies)
    x, is_arm = torch.randint(-99, 99, (301, 203)).to(dtype), target == "aarch64"
    out = torch.zeros(203, 301, dtype=dtype)
    link(sh, tmp_path, kernel, [x, out], target, ARM_GCC if is_arm else ["gcc"])
    sh(*["qemu-aarch64"] * is_arm, "./a.out")
    assert torch.equal(result(tmp_path, out), x.T)
    assert any(spy.called for spy in spies.values())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 targets are built on x86")
@pytest.mark.parametrize(
    "target, enough, too_old",
    [
        ("baseline", "qemu64", None),
        ("avx2", "Haswell", "IvyBridge"),
        ("avx512", "avx512vl", "Haswell"),
        ("avx512-bf16", "avx512bf16", "Haswell"),
    ],
)
def test_for_other_x86_processors(sh, tmp_path, target, enough, too_old):
    case = build(sh, tmp_path, "paged_attention", target, ["gcc"])
    if too_old:
        sh("qemu-x86_64", "-cpu", too_old, "./a.out", status=3)  # OPENPTO_UNSUPPORTED_CPU
    if not enough.startswith("avx512"):
        sh("qemu-x86_64", "-cpu", enough, "./a.out")
    elif host.current().has(enough):
        sh("./a.out")
    else:
        pytest.skip("neither this processor nor QEMU can run it")
    compare(case, tmp_path)


def test_axes_of_one_name_must_agree(sh, tmp_path):
    Rows = pypto.Tensor([pypto.frontend.dynamic("n"), 4], pypto.DT_FP32)

    @pypto.jit
    def kernel(x: Rows, out: Rows):
        for row in pypto.loop(x.shape[0]):
            out[row:, :] = x[row : row + 1, :]

    code, header = export(kernel, tmp_path)
    assert "unless x_dim0 equals out_dim0" in header.read_text()
    sh("gcc", "-shared", "-pthread", code, "-o", "kernel.so")
    x, out = torch.rand(5, 4), torch.zeros(5, 4)
    function = ctypes.CDLL(tmp_path / "kernel.so").kernel
    function.argtypes = [ctypes.c_int64] * 4 + [ctypes.c_int]
    assert function(x.data_ptr(), 5, out.data_ptr(), 3, 1) == 1 and not out.any()
    assert function(x.data_ptr(), 5, out.data_ptr(), 5, 1) == 0 and torch.equal(out, x)


@pytest.mark.parametrize("target", ["native", "aarch64"])
def test_statuses_threads_and_two_kernels_in_one_program(sh, tmp_path, target):

    @pypto.jit
    def scale(x: pypto.Tensor([-1, 64], pypto.DT_FP32), out: pypto.Tensor([-1, 64], pypto.DT_FP32)):
        for row in pypto.loop(0, x.shape[0], 16):
            out[row:, :] = x[row : row + 16, :] * 2.0

    export(scale, tmp_path, target=target)
    export(scale, tmp_path, target=target, name="scale_in_place", same=[("x", "out")])
    is_arm = target == "aarch64"
    compiler = ARM_GCC if is_arm else ["gcc"]
    sh(*compiler, "-I.", HERE / "calls.c", "scale.o", "scale_in_place.o", "-pthread")
    sh(*["qemu-aarch64"] * is_arm, "./a.out")


def test_sizes_whose_product_would_overflow_are_a_bad_argument(sh, tmp_path):
    @pypto.jit
    def area(x: pypto.Tensor([-1, -1, -1], pypto.DT_FP32), out: pypto.Tensor([1], pypto.DT_INT64)):
        out[0] = (x.shape[0] * x.shape[1]).min(5)

    export(area, tmp_path)
    (tmp_path / "main.c").write_text("""
        #include "area.h"
        int main(void) {
            int64_t n = 0, one = 1;
            int refused = area(0, one << 32, one << 31, 0, &n, 1) == OPENPTO_BAD_ARGUMENT && n == 0;
            return !(refused && area(0, one << 32, 9, 0, &n, 1) == OPENPTO_OK && n == 5);
        }
    """)
    sh("gcc", "main.c", "area.o", "-pthread")
    sh("./a.out")
