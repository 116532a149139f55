"""Exported kernels, linked into C programs that have no Python."""

import ctypes
import platform
import re
from pathlib import Path

import pytest
import torch

import pypto
from benchmarks.harness import loading
from pypto.backends.cpu import target as host
from pypto.export import export

HERE = Path(__file__).parent
KERNELS = ["softmax", "matmul_fp32", "paged_attention"]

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


def build(sh, folder, name, target, compiler):
    """Gives the workload's case, which the program `a.out` computes."""
    module = loading.workload(name)
    case, kernel = module.make(small=True), getattr(module, name)
    tensors = [*case.inputs, case.outputs[0].tensor.fill_(torch.nan)]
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
    return case


def compare(case, folder):
    (out,), (wanted,) = case.outputs, case.reference()
    got = torch.frombuffer(bytearray((folder / "result").read_bytes()), dtype=out.tensor.dtype)
    got = got.view(wanted.shape).to(wanted.dtype)
    torch.testing.assert_close(got, wanted, rtol=out.rtol, atol=out.atol)


@pytest.mark.parametrize("name", KERNELS)
def test_for_this_machine(sh, tmp_path, name):
    case = build(sh, tmp_path, name, "native", ["gcc"])
    sh("env", "-i", "./a.out")
    compare(case, tmp_path)
    assert not re.search(r"lib(python|torch)", sh("ldd", "a.out"))


@pytest.mark.parametrize("name", KERNELS)
def test_for_aarch64(sh, tmp_path, name):
    case = build(sh, tmp_path, name, "aarch64", ["aarch64-linux-gnu-gcc", "-static"])
    sh("qemu-aarch64", "-cpu", "cortex-a53", "./a.out")
    compare(case, tmp_path)
    assert re.search(r"v\d+\.4s", sh("aarch64-linux-gnu-objdump", "-d", "kernel.o"))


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
    compiler = ["aarch64-linux-gnu-gcc", "-static"] if is_arm else ["gcc"]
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
