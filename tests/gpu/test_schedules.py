"""Each way of spreading a program over a GPU is chosen where it should be, and keeps the result."""

import pytest
import torch
from gpu.running import processors

import pypto
from pypto import DYNAMIC, Tensor
from pypto.backends.gpu import compiler, loops, scratch, staging, tiling
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.runtime import hooks

FP32 = pypto.DT_FP32


@pytest.fixture
def schedules(gpu, monkeypatch):
    """Launches count as cheap and a few programs as many, so small kernels plan as large do."""
    found = []
    monkeypatch.setattr(tiling, "LAUNCH", 100)
    session = hooks.Session(on_schedule=lambda *seen: found.append(seen[-1]))
    monkeypatch.setattr(hooks, "session", session)
    with processors(8):
        yield found


def whole(*shape):
    """Sums of these are exact in any order."""
    return torch.randint(-2, 3, shape).float()


def host_loops(schedule):
    return [step for step in ir.walk(schedule.steps) if isinstance(step, compiler.Repeat)]


def test_one_large_tile_is_cut_into_stages_of_many_programs(schedules):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
        product = pypto.matmul(a, b, FP32)
        out[:] = product - pypto.amax(product, 0, True) - pypto.amax(product, 1, True)

    a, b, out = whole(200, 70), whole(70, 300), torch.empty(200, 300)
    kernel(a.half(), b.half(), out)
    c = a @ b
    assert torch.equal(out, c - c.amax(0, True) - c.amax(1, True))
    first, *_, last = schedules[0].kernels
    assert min(first.programs.value, last.programs.value) >= 4


def test_an_activation_is_not_computed_again_in_the_next_product(schedules):
    @pypto.jit
    def kernel(x: Tensor(), up: Tensor(), down: Tensor(), out: Tensor()):
        hidden = pypto.cast(pypto.abs(pypto.matmul(x, up, FP32)), pypto.DT_FP16)
        out[:] = pypto.matmul(hidden, down, FP32)

    x, up, down, out = whole(200, 70), whole(70, 300), whole(300, 260), torch.empty(200, 260)
    kernel(x.half(), up.half(), down.half(), out)
    assert torch.equal(out, (x @ up).abs() @ down)
    first, last = (kernel.code.source for kernel in schedules[0].kernels)
    assert "abs" in first and "abs" not in last


def test_a_loop_whose_length_is_data_runs_in_stages(schedules, monkeypatch):
    monkeypatch.setattr(loops, "AHEAD", 4)
    monkeypatch.setattr(staging, "_LIKELY_BLIND_TRIPS", 1)

    @pypto.jit
    def kernel(n: Tensor(), x: Tensor(), w: Tensor(), out: Tensor()):
        for i in pypto.loop(n[0]):
            hidden = pypto.matmul(x[2 * i : 2 * i + 2, :], w, FP32)
            out[2 * i :, :] = hidden - pypto.amax(hidden, 1, True)

    x, w = whole(50, 256), whole(256, 128)
    for count in -1, 3, 23:
        kernel(torch.tensor([count], dtype=torch.int32), x, w, out := torch.zeros(50, 128))
        wanted = x @ w - (x @ w).amax(1, True)
        wanted[2 * max(count, 0) :] = 0
        assert torch.equal(out, wanted)
    assert len(schedules[0].kernels) == 3  # two stages, and one for iterations past the fourth


def test_the_independent_part_of_a_dependent_loop_runs_ahead(schedules, monkeypatch):
    monkeypatch.setattr(loops, "AHEAD", 4)

    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, 512]), w: Tensor(), rows: Tensor([DYNAMIC]), out: Tensor()):
        for i in pypto.loop(rows.shape[0]):
            row = rows[i]
            product = pypto.matmul(x[4 * i : 4 * i + 4, :], w, FP32)
            out[row:, :] = out[row : row + 4, :] * -1.0 + product

    for count in 11, 16:
        x, w, out = whole(4 * count, 512), whole(512, 16), whole(12, 16)
        rows, wanted = torch.randint(9, (count,)), out.clone()
        for row, part in zip(rows, x.split(4)):
            wanted[row : row + 4] = part @ w - wanted[row : row + 4]
        kernel(x, w, rows, out)
        assert torch.equal(out, wanted)
    schedule = schedules[0]
    rounds = host_loops(schedule)[0].count
    assert scalar.evaluate(rounds, dict(zip(schedule.program.dims, [44, 11]))) == 3


def test_a_loop_with_large_locals_runs_in_waves(schedules, monkeypatch):
    monkeypatch.setattr(scratch, "WAVE_BYTES", 4 * 4 * 24 * 8)

    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, 8]), index: Tensor(), out: Tensor([DYNAMIC, 8])):
        for i in pypto.loop(0, x.shape[0], 24):
            out[i:, :] = pypto.gather(pypto.cumsum(x[i : i + 24, :], 0), 0, index)

    x, index, out = whole(7 * 24, 8), torch.randint(24, (24, 8)), torch.empty(7 * 24, 8)
    kernel(x, index, out)
    assert torch.equal(out, torch.cat([part.cumsum(0).gather(0, index) for part in x.split(24)]))
    assert [loop.step for loop in host_loops(schedules[0])] == [3]
    assert schedules[0].scratch.hi <= scratch.WAVE_BYTES


def test_a_branch_for_the_last_iteration_leaves_the_loop(schedules):
    @pypto.jit
    def kernel(n: Tensor(), w: Tensor(), bias: Tensor(), x: Tensor()):
        for i in pypto.loop(n[0]):
            state = x[:, :]
            if pypto.is_loop_end(i):
                state = state + bias
            x[:] = pypto.matmul(state, w, FP32)

    for count in 0, 1, 2, 3:
        w, bias, x = whole(3, 16, 16)
        wanted = x.clone()
        for i in range(count):
            wanted = (wanted + bias * (i == count - 1)) @ w
        kernel(torch.tensor([count], dtype=torch.int32), w, bias, x)
        assert torch.equal(x, wanted)
    (loop,) = (node for node in ir.walk(schedules[0].program.body) if isinstance(node, ir.For))
    assert not any(isinstance(node, ir.If) for node in loop.body)


def test_products_added_to_a_tensor_are_one_pipeline(schedules):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
        for k in pypto.loop(0, a.shape[1], 128):
            out[:] = out + pypto.matmul(a[:, k : k + 128], b[k : k + 128, :], FP32)

    a, b, out = whole(20, 300), whole(300, 24), whole(20, 24)
    wanted = out + a @ b
    kernel(a.half(), b.half(), out)
    assert torch.equal(out, wanted)
    (source,) = (kernel.code.source for kernel in schedules[0].kernels)
    assert (source.count("tl.range"), source.count("num_stages=1")) == (1, 0)
