"""Sequential loops of small stages: which of them reach threads, and what they give."""

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.analysis import cost
from pypto.backends.cpu import imbalance, sharing
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.types import Type
from pypto.runtime import disk_cache

FP32 = pypto.DT_FP32
Steps = Tensor([DYNAMIC, STATIC])


@pytest.fixture
def planned(monkeypatch):
    """Runs a kernel, and gives its buffer IR and the decisions for the loops that may be shared."""
    found, plan = [], sharing.plan

    def spy(program, costs):
        found.append((program, plan(program, costs)))
        return found[-1][1]

    monkeypatch.setattr(sharing, "plan", spy)
    monkeypatch.setattr(disk_cache, "load", lambda name: None)

    def run(function, *tensors):
        pypto.jit(function)(*tensors)
        return found[-1]

    return run


def shared_stages(program, decisions):
    steps = (x for x in ir.walk(program.body) if isinstance(x, nests.For) and not x.parallel)
    return [node for loop in steps for node in ir.walk(loop.body) if node in decisions]


def holds_the_steps(loop):
    return any(isinstance(x, nests.For) and not x.parallel for x in loop.body)


@pytest.mark.parametrize("width", [1000, 1024])
def test_threads_keep_their_columns_of_a_recurrence_through_all_steps(planned, width):
    def kernel(x: Steps, decay: Tensor(), y: Steps):
        state = pypto.full(decay.shape, 0.0, FP32)
        for t in pypto.loop(x.shape[0]):
            state[:] = state * decay + x[t : t + 1, :]
            y[t : t + 1, :] = pypto.sum(state, 0, True)

    x, decay, y = torch.randn(40, width), torch.rand(16, width), torch.empty(40, width)
    program, decisions = planned(kernel, x, decay, y)
    assert any(map(holds_the_steps, decisions)) and not shared_stages(program, decisions)
    state = 0
    assert_close(y, torch.stack([(state := state * decay + row).sum(0) for row in x]))


def test_steps_that_read_other_columns_stay_in_order(planned):
    def kernel(y: Tensor()):
        for t in pypto.loop(1, 20):
            for j in pypto.loop(0, 4096, 1024):
                y[t : t + 1, j : j + 1024] = y[t - 1 : t, j + 1024 : j + 2048] + 1.0

    y = torch.randn(20, 5120)
    wanted = y.clone()
    for t in range(1, 20):
        wanted[t, :4096] = wanted[t - 1, 1024:] + 1
    planned(kernel, y)
    assert torch.equal(y, wanted)


def test_stages_that_would_exchange_their_data_stay_on_one_thread(planned):
    def kernel(p: Tensor()):
        for _ in pypto.loop(10):
            p[:] = p / pypto.sum(p, 1, True)
            p[:] = p / pypto.sum(p, 0, True)

    p = torch.rand(384, 384)
    assert not shared_stages(*planned(kernel, p))
    assert_close(p.sum(0), torch.ones(384))


def test_a_stage_that_only_reads_its_large_operand_is_shared(planned):
    def kernel(moves: Tensor(), scores: Tensor()):
        for _ in pypto.loop(3):
            scores[:] = pypto.amax(moves + pypto.reshape(scores, [512, 1]), 0, True) * 0.5

    moves, scores = torch.randn(512, 512), torch.randn(1, 512)
    wanted = scores.clone()
    for _ in range(3):
        wanted = (moves + wanted.T).amax(0, keepdim=True) / 2
    assert shared_stages(*planned(kernel, moves, scores))
    assert torch.equal(scores, wanted)


def test_the_decision_follows_the_rows_that_a_tile_has_at_launch(planned):
    def kernel(x: Steps):
        for i in pypto.loop(0, x.shape[0], 512):
            x[i:, :] = pypto.exp(x[i : i + 512, :])

    program, decisions = planned(kernel, torch.zeros(1, 256))
    (outer,) = (decisions[x] for x in program.body if x in decisions)
    one, full, more = (scalar.evaluate(outer.cycles, {program.dims[0]: n}) for n in (1, 512, 5000))
    assert 100 * one < full == more


def test_only_a_batch_with_one_long_sequence_runs_in_turn(monkeypatch, set_threads):
    answer, is_lopsided = torch.tensor(-1), imbalance.Inspector.is_lopsided

    def spy(self, frame, *rest):
        r, found = frame.routine, is_lopsided(self, frame, *rest)
        r.store(found.to(Type.I64), r.const(answer.data_ptr()))
        return found

    @pypto.jit
    def kernel(lengths: Tensor([DYNAMIC]), on: Tensor([DYNAMIC]), x: Steps, w: Tensor()):
        for b in pypto.loop(lengths.shape[0]):
            state = pypto.matmul(x[256 * b : 256 * b + 256, :], w, FP32)
            if on[b] > 0:
                for _ in pypto.loop(lengths[b]):
                    state[:] = pypto.matmul(state, w, FP32)
            x[256 * b :, :] = state

    monkeypatch.setattr(imbalance.Inspector, "is_lopsided", spy)
    monkeypatch.setattr(disk_cache, "load", lambda name: None)
    set_threads(2)
    for lengths, on, in_turn in [
        ([20, 0, 1], [1, 1, 1], True),
        ([4, 4], [1, 1], False),
        ([1, -5, 30, 1], [1, 1, 1, 1], True),
        ([1, 0, 0, 0], [1, 1, 1, 1], False),
        ([1000, 3, 3], [0, 1, 1], False),
        ([20, 20, 20], [0, 1, 0], True),
    ]:
        x, steps = torch.randn(256 * len(on), 512), [1 + max(n, 0) * k for n, k in zip(lengths, on)]
        wanted = torch.cat([rows.roll(n, 1) for rows, n in zip(x.split(256), steps)])
        kernel(torch.tensor(lengths).int(), torch.tensor(on).int(), x, torch.eye(512).roll(1, 1))
        assert answer == in_turn and torch.equal(x, wanted)


def test_a_running_count_and_its_total_take_one_pass(planned):
    def kernel(ids: Tensor([DYNAMIC]), ranks: Steps):
        before = pypto.full([1, 40], 0.0, FP32)
        for i in pypto.loop(0, ids.shape[0], 256):
            hits = pypto.cast(pypto.one_hot(pypto.view(ids, [256], [i]), 40), FP32)
            ranks[i:, :] = pypto.cumsum(hits, 0) + before
            before[:] = before + pypto.sum(hits, 0, True)

    ids, ranks = torch.randint(40, [700], dtype=torch.int32), torch.empty(700, 40)
    program, _ = planned(kernel, ids, ranks)
    modes = [{x.mode for x in n.outputs} for n in ir.walk(program.body) if type(n) is nests.Nest]
    assert any({"scan", "reduce"} <= found for found in modes)
    assert torch.equal(ranks, torch.nn.functional.one_hot(ids.long(), 40).cumsum(0).float())


@pytest.mark.parametrize("stride", [0, 1], ids=["sequential", "independent"])
def test_a_fault_is_reported_although_the_loop_after_it_is_empty(stride):
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, 8192]), y: Tensor([DYNAMIC, DYNAMIC])):
        for t in pypto.loop(4):
            row = pypto.view(x, [1, 8192], [t, 0], valid_shape=[1, 8192])
            pypto.assemble(row, [t * stride, 0], y)

    with pytest.raises(pypto.error.PyptoError, match="out of range"):
        kernel(torch.ones(4, 8192), torch.ones(4, 0))


def test_a_branch_costs_the_side_that_the_launch_takes():
    rows, builder = scalar.extent("rows"), Builder()
    x = builder.parameter("x", Type.F32, [4096])
    builder.store(x, [0], builder.map("abs", builder.load(x, [0], [4096], [4096])))
    work, costs = builder.finish("work").body, cost.Costs()
    is_few = scalar.less_equal(rows.expr, 16)
    routes = [ir.If(is_few, work, []), ir.If(1 - is_few, 3 * work, [])]
    known, unknown = (costs.at_launch(routes, syms) for syms in (set(), {rows}))
    found = [scalar.evaluate(known, {rows: 16}), scalar.evaluate(known, {rows: 17}), unknown.value]
    assert found == [costs.of_block(times * work) for times in (1, 3, 4)]
