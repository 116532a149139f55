"""Compiling takes work in proportion to the kernel. Work is counted here, and never timed."""

import collections
import linecache

import pytest
import torch

import pypto
from pypto.backends.cpu import compiler
from pypto.backends.gpu import staging
from pypto.ir import prover
from pypto.runtime import disk_cache, executable
from pypto.runtime.kernel import Kernel


@pytest.fixture
def compiled(monkeypatch):
    """Runs the kernel with this text, and gives its prover steps and lines of LLVM assembly."""
    counts, step = collections.Counter(), prover._Search.non_negative
    assemble = compiler.Compilation.of_kernel

    def counted_step(search, e):
        counts["steps"] += 1
        return step(search, e)

    def counted_assembly(compilation, generated):
        counts["lines"] += generated.module.text().count("\n")
        return assemble(compilation, generated)

    executable.warm_up()
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setattr(prover._Search, "non_negative", counted_step)
    monkeypatch.setattr(compiler.Compilation, "of_kernel", counted_assembly)
    monkeypatch.setattr(disk_cache, "load", lambda name: None)

    def run(lines, *tensors, calls=1):
        text, names = "\n".join(lines) + "\n", {"pypto": pypto, "Rows": pypto.Tensor([-1, 8])}
        file = f"<kernel {hash(text)}>"
        monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(True), file))
        exec(compile(text, file, "exec"), names)
        counts.clear()
        kernel = pypto.jit(names["kernel"])
        for _ in range(calls):
            kernel(*tensors)
        return dict(counts)

    return run


@pytest.mark.sampled(cases=1)
@pytest.mark.parametrize("rows", [1, 64])  # Only large tiles are prefetched.
def test_work_grows_as_the_number_of_arguments(compiled, rows):
    def work(count):
        names, tensors = [f"a{k}" for k in range(count)], torch.ones(count, 3, 8)
        loop = " for i in pypto.loop(0, {a}.shape[0], {rows}): {a}[i:, :] = -{a}[i:i+{rows}, :]"
        lines = [f"def kernel({', '.join(f'{a}: Rows' for a in names)}):"]
        lines += [loop.format(a=a, rows=rows) for a in names]
        counts = compiled(lines, *tensors)
        assert tensors.eq(-1).all()
        return counts

    small, large = work(16), work(64)
    assert all(large[kind] <= 4.2 * small[kind] for kind in ("steps", "lines"))


@pytest.mark.sampled
@pytest.mark.parametrize("factors", [[8, 4, 2], [5, 3]])
@pytest.mark.parametrize("bounds", ["n[{}]", "n[2] - 1, n[{}]"])
def test_each_body_of_nested_unrolled_loops_takes_few_proof_steps(compiled, bounds, factors):
    lines = [
        "def kernel(x: Rows, n: pypto.Tensor(), out: Rows):",
        f" for a, rows in pypto.loop_unroll({bounds.format(0)}, unroll_list={factors}):",
        f"  for b, _ in pypto.loop_unroll({bounds.format(1)}, unroll_list={factors}):",
        "   out[a + 15 * b :, :] = x[a + 15 * b : a + 15 * b + rows, :] * 2.0",
    ]
    x, out = torch.randn(30, 8), torch.zeros(30, 8)
    counts = compiled(lines, x, torch.tensor([15, 1, 1], dtype=torch.int32), out)
    assert torch.equal(out[:15], 2 * x[:15]) and not out[15:].any()
    assert counts["steps"] < 400 * (len(factors) + 1) ** 2


def test_a_repeated_call_of_very_many_arguments_is_launched_directly(compiled, monkeypatch):
    launches, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda *a: launches.append(launch(*a)))
    names, tensors = [f"a{k}" for k in range(600)], torch.ones(600, 1, 8)
    lines = [f"def kernel({', '.join(f'{a}: Rows' for a in names)}):"]
    compiled([*lines, " a599[0:, :] = a599[0:1, :] + a0[0:1, :]"], *tensors, calls=4)
    assert tensors[-1].eq(5).all() and len(launches) <= 2


def test_planning_for_the_gpu_grows_as_the_number_of_statements(compiled, gpu, monkeypatch):
    planned, region = [], staging.Region
    monkeypatch.setenv("PYPTO_BACKEND", "gpu")
    monkeypatch.setattr(staging, "_MAX_JOINED", 4)
    monkeypatch.setattr(staging, "Region", lambda *a: planned.append(len(a[0])) or region(*a))

    def work(count):
        planned.clear()
        lines, x = [f" x[{k}:, :] = -x[{k}:{k + 1}, :]" for k in range(count)], torch.ones(count, 8)
        compiled(["def kernel(x: pypto.Tensor()):", *lines], x)
        assert x.eq(-1).all()
        return sum(planned)

    assert work(64) <= 4.2 * work(16)
