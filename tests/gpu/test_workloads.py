"""The benchmark's workloads: right at small sizes, and fit for an H100 at full size."""

import re
import subprocess

import pytest
import torch
import triton
from gpu.running import processors

from benchmarks import on_gpu
from benchmarks.harness import loading
from benchmarks.workloads.common import verify
from pypto.backends.gpu import tiling, toolchain
from pypto.runtime import gpu as runtime

NAMES = list(on_gpu.SIZES)
SAMPLE = ("matmul_int8", "paged_attention", "moe_router")
SLIGHT_SPILL = 256  # bytes for each thread, beside its 1020 of registers


@pytest.fixture(params=NAMES)
def name(request, exhaustive):
    if not (exhaustive or torch.cuda.is_available() or request.param in SAMPLE):
        pytest.skip("runs with --all")
    return request.param


def test_the_core_workloads_and_more_have_sizes():
    assert set(loading.workloads("core", "more")) == set(NAMES)


def test_small_sizes_are_right(gpu, name):
    with processors(2):
        verify(loading.workload(name).make(True))


def test_full_sizes_fit_an_h100(name, exhaustive, monkeypatch, tmp_path):
    codes = []

    def collect(kernels, machine, device):
        codes.extend(dict.fromkeys(kernel.code for kernel in kernels))
        return [lambda *arguments: None] * len(kernels)

    monkeypatch.setenv("PYPTO_BACKEND", "gpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(runtime, "_loaded", collect)
    if not exhaustive:
        monkeypatch.setitem(on_gpu.SIZES, name, ())  # the CPU's take less time to make
    (case := on_gpu.make(name, "cpu")).run()
    assert codes
    multiplies = False
    for code in codes:
        binary = toolchain.binary(code, tiling.H100)
        (path := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert binary.metadata.shared <= tiling.H100.shared_bytes
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= SLIGHT_SPILL, code.source
        ptx = binary.asm["ptx"]
        multiplies |= bool(re.search(r"\bwgmma\.mma_async|\bmma\.sync", ptx))
        assert "tf32" not in ptx
    is_narrow = any(x.element_size() < 4 for x in case.inputs)
    assert multiplies == (is_narrow and any("tl.dot" in code.source for code in codes))
    assert multiplies or not (is_narrow and case.flops)


def test_the_benchmark_runs(monkeypatch, capsys):
    for variable in "PYPTO_BACKEND", "TRITON_INTERPRET":
        monkeypatch.setenv(variable, "")  # so that they are put back
    monkeypatch.setattr("sys.argv", ["", "--rehearse", "--no-compile-peer", "kv_cache_update"])
    assert on_gpu.main() == 0
    assert re.search(r"geometric mean +\| launch", capsys.readouterr().out)
