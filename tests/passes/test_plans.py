"""What the passes decide. That their results are right is the program generator's business."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.backends.cpu import pipeline
from pypto.ir import nests, printer
from pypto.ir import tile as ir
from pypto.runtime import disk_cache

FP32 = pypto.DT_FP32


@pytest.fixture
def plan(monkeypatch):
    """Runs a kernel and gives its buffer IR."""
    programs, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *a: programs.append(lower(*a)) or programs[-1])
    monkeypatch.setattr(disk_cache, "load", lambda name: None)

    def run(function, *tensors):
        pypto.jit(function)(*tensors)
        return programs[-1]

    return run


def of_kind(program, kind):
    return [node for node in ir.walk(program.body) if isinstance(node, kind)]


def scratch(program):
    used = {buffer for node in ir.walk(program.body) for buffer in nests.buffers(node)}
    return sum(buffer.size for buffer in used - {ref.buffer for ref in program.params})


def zero_fills(program):
    outputs = (out for nest in of_kind(program, nests.Nest) for out in nest.outputs)
    return [out for out in outputs if isinstance(out.value, nests.Const)]


def test_16_bit_totals_take_room_for_the_rows_that_are_touched(plan):
    def kernel(x: Tensor(), index: Tensor(), rows: Tensor()):
        pypto.index_add_(x, 0, index, rows)

    x, rows = torch.zeros(4096, 16).half(), torch.ones(4, 16).half()
    assert scratch(plan(kernel, x, torch.tensor([9, 7, 9, 9]), rows)) < 4 * rows.numel()
    assert x[:, 0].nonzero().flatten().tolist() == [7, 9] and x[9, 0] == 3


def test_a_flattened_table_is_gathered_from_in_place(plan):
    def kernel(x: Tensor([DYNAMIC] * 3), index: Tensor(), out: Tensor()):
        flat = pypto.reshape(x, [x.shape[0] * x.shape[1] * x.shape[2]], inplace=True)
        out[:] = pypto.index_select(flat, 0, index)

    x, out = torch.randn(2, 3, 4), torch.empty(3)
    assert not of_kind(plan(kernel, x, torch.tensor([23, -1, 5]), out), nests.Allocate)
    assert out.tolist() == [x[1, 2, 3], 0, x[0, 1, 1]]


@pytest.mark.parametrize("shape", [[2**16], [256, 256]])
def test_checking_its_indices_leaves_a_gather_parallel(plan, shape):
    def kernel(x: Tensor(), index: Tensor(), out: Tensor()):
        out[:] = pypto.index_select(x, 0, index)

    x, index, out = torch.randn(9), torch.randint(9, shape), torch.empty(shape)
    (loop,) = of_kind(plan(kernel, x, index, out), nests.For)
    assert torch.equal(out, x[index])
    assert loop.parallel
    assert any(access.lookups for nest in loop.body for access in nests.fetches(nest))


def test_checked_stores_still_merge_and_their_loops_collapse(plan):
    def kernel(x: Tensor([DYNAMIC, 16]), a: Tensor([DYNAMIC, 16]), b: Tensor([DYNAMIC, 16])):
        for i in pypto.loop(0, x.shape[0], 4):
            for j in pypto.loop(0, 16, 8):
                tile = pypto.exp(x[i : i + 4, j : j + 8])
                a[i:, j:], b[i:, j:] = tile, -tile

    x, a, b = torch.randn(3, 10, 16)
    program = plan(kernel, x, a, b)
    torch.testing.assert_close([a, b], [x.exp(), -x.exp()])
    assert [loop.parallel for loop in of_kind(program, nests.For)] == [True]
    assert (len(of_kind(program, ir.Check)), len(of_kind(program, nests.Nest))) == (2, 1)


def test_a_chain_of_maps_and_views_is_one_nest_without_temporaries(plan):
    def kernel(x: Tensor(), out: Tensor()):
        y = pypto.exp(pypto.transpose(x, 0, 1)[2:10, :])
        out[:] = y * y + pypto.reshape(x[0:1, :], [16])

    x, out = torch.randn(16, 16), torch.empty(8, 16)
    program = plan(kernel, x, out)
    torch.testing.assert_close(out, x.T[2:10].exp() ** 2 + x[0])
    assert (len(of_kind(program, nests.Nest)), scratch(program)) == (1, 0)
    assert "apply(f32, exp" in printer.text(program)


def test_a_softmax_runs_a_few_rows_at_a_time_on_all_threads(plan):
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = pypto.softmax(x, -1)

    program = plan(kernel, torch.randn(512, 1024), torch.empty(512, 1024))
    assert [loop.parallel for loop in of_kind(program, nests.For)] == [True]
    assert len(of_kind(program, nests.Nest)) == 3
    assert scratch(program) < 8 * 1024


def test_state_set_in_the_first_iteration_leaves_outer_loops_parallel(plan):
    def kernel(x: Tensor([DYNAMIC, DYNAMIC]), out: Tensor([DYNAMIC, 8])):
        total = pypto.tensor([4, 8], FP32)
        for row in pypto.loop(0, x.shape[0], 4):
            for column in pypto.loop(0, x.shape[1], 8):
                part = pypto.view(x, [4, 8], [row, column])
                if pypto.is_loop_begin(column):
                    total[:] = part
                else:
                    total[:] = total + part
                if pypto.is_loop_end(column):
                    out[row:, :] = total

    program = plan(kernel, torch.randn(10, 24), torch.empty(10, 8))
    assert [loop.parallel for loop in of_kind(program, nests.For)] == [True, False]
    assert not zero_fills(program)


@pytest.mark.parametrize(("step", "parallel"), [(4, True), (5, True), (3, False), (-4, True)])
def test_tiles_are_independent_unless_they_overlap(plan, step, parallel):
    def kernel(x: Tensor(), out: Tensor()):
        for i in pypto.loop(4):
            out[16 + i * step :, :] = x + 1.0

    program = plan(kernel, torch.randn(4, 8), torch.empty(40, 8))
    assert [loop.parallel for loop in of_kind(program, nests.For)] == [parallel]


def test_nested_independent_loops_become_one(plan):
    def kernel(x: Tensor([DYNAMIC, DYNAMIC, 8]), out: Tensor([DYNAMIC, DYNAMIC, 8])):
        batch, length, _ = x.shape
        flat = pypto.reshape(out, [batch * length, 8], inplace=True)
        for b in pypto.loop(batch):
            for s in pypto.loop(0, length, 4):
                tile = pypto.view(x, [1, 4, 8], [b, s, 0])
                live = [(length - s).min(4), 8]
                flat[b * length + s :, :] = pypto.reshape(tile, [4, 8], valid_shape=live)

    x, out = torch.randn(3, 10, 8), torch.empty(3, 10, 8)
    assert [loop.parallel for loop in of_kind(plan(kernel, x, out), nests.For)] == [True]
    assert torch.equal(out, x)


@pytest.mark.parametrize("length", [64, DYNAMIC])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_cache_is_never_copied_inside_the_loop_that_updates_it(plan, in_place, length):
    def kernel(cache: Tensor([length, 8]), at: Tensor(), rows: Tensor(), out: Tensor([length, 8])):
        for i in pypto.loop(0, 8, 2):
            out.move(pypto.scatter_update(cache, -2, at[i : i + 2, :], rows[i : i + 2, :]))

    cache, at, rows = torch.zeros(64, 8), torch.randperm(64)[:8, None], torch.randn(8, 8)
    out = cache if in_place else torch.zeros(64, 8)
    program = plan(kernel, cache, at, rows, out)
    assert torch.equal(out, torch.zeros(64, 8).index_copy(0, at[:, 0], rows))
    copies = [x for x in of_kind(program, nests.Nest) if x.axes and x.axes[0].capacity >= 64]
    assert len(copies) == (not in_place)
    assert not set(copies) & set(ir.walk(of_kind(program, nests.For)[:1]))


@pytest.mark.parametrize(("pages", "zeroed"), [(4, False), (3, True)])
def test_a_local_is_zeroed_only_if_an_unwritten_part_may_be_read(plan, pages, zeroed):
    def kernel(x: Tensor(), out: Tensor()):
        staged = pypto.tensor([16, 8], FP32)
        for page in pypto.loop(pages):
            staged[page * 4 :, :] = x
        out[:] = staged + 1.0

    x, out = torch.randn(4, 8), torch.empty(16, 8)
    assert bool(zero_fills(plan(kernel, x, out))) == zeroed
    assert torch.equal(out, torch.cat([x] * pages + [0 * x] * (4 - pages)) + 1)


def test_a_large_local_is_zeroed_where_it_is_read_and_can_be_filled_in_parallel(plan):
    def kernel(x: Tensor([DYNAMIC, 256]), at: Tensor(), out: Tensor([2, DYNAMIC, 256])):
        for layer in pypto.loop(2):
            staged = pypto.tensor([1024, 256], FP32)
            for i in pypto.loop(2, parallel=True):
                staged[0:, at[layer, i] :] = pypto.view(x, [1024, 64], [0, 0])
            out[layer, 0:, :] = pypto.view(
                staged, [1024, 256], [0, 0], valid_shape=[x.shape[0], 256]
            )

    x, at = torch.randn(5, 256), torch.tensor([[0, 128], [64, 192]], dtype=torch.int32)
    with pypto.options(runtime_options={"device_sched_parallelism": 2}):
        program = plan(kernel, x, at, out := torch.empty(2, 5, 256))
    part, zeros = x[:, :64], torch.zeros(5, 64)
    assert torch.equal(out[0], torch.cat([part, zeros] * 2, 1))
    assert torch.equal(out[1], torch.cat([zeros, part] * 2, 1))
    assert all(loop.parallel for loop in of_kind(program, nests.For))
    (fill,) = (x for x in of_kind(program, nests.Nest) if x.outputs[0] in zero_fills(program))
    assert set(program.dims) & fill.axes[0].hi.syms


def test_an_unused_placeholder_costs_nothing(plan):
    def kernel(x: Tensor([DYNAMIC, 8]), out: Tensor()):
        t = pypto.tensor([x.shape[0] * 8, 8], FP32)
        t = x[0:4, :] * 2.0
        out[:] = t

    program = plan(kernel, torch.randn(4, 8), torch.empty(4, 8))
    assert [type(node) for node in program.body] == [nests.Nest]


def test_a_scatter_that_is_moved_back_copies_nothing(plan):
    def kernel(slots: Tensor(), rows: Tensor(), cache: Tensor(), out: Tensor()):
        local = Tensor([512, 8], FP32)
        for i in pypto.loop(3):
            local.move(pypto.scatter_update(local, -2, slots + i, rows))
            cache.scatter_(0, pypto.full([1, 8], i, pypto.DT_INT32), rows)
        out[:] = local

    slots = torch.zeros(1, 1, dtype=torch.int32)
    program = plan(kernel, slots, torch.ones(1, 8), *torch.zeros(2, 512, 8))
    assert scratch(program) < 2 * 512 * 8


@pytest.mark.parametrize("form", ["assemble", "scatter_update"])
def test_a_launch_checks_whether_writes_at_computed_rows_meet(plan, form):
    def kernel(x: Tensor([DYNAMIC, 512]), slots: Tensor([DYNAMIC, 1]), out: Tensor([DYNAMIC, 512])):
        for i in pypto.loop(x.shape[0]):
            if form == "assemble":
                pypto.assemble(x[i : i + 1, :] * 2, [slots[i, 0], 0], out)
            else:
                pypto.scatter_update(out, -2, slots[i : i + 1, :], x[i : i + 1, :] * 2)

    x, out = torch.randn(4000, 512), torch.zeros(5000, 512)
    slots = torch.randperm(5000, dtype=torch.int32)[:4000, None].clone()
    for _ in range(2):
        wanted = out.clone()
        for row, slot in zip(x, slots):
            wanted[slot] = 2 * row
        program = plan(kernel, x, slots, out)
        assert torch.equal(out, wanted)
        slots[2000] = slots[1999]  # a second thread would be the first to reach this row
    assert [bool(loop.apart.terms) for loop in of_kind(program, nests.For)] == [False, True]


def test_a_whole_transpose_is_cut_into_blocks_of_whole_cache_lines(plan):
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = pypto.transpose(x, 0, 1)

    x, out = torch.randn(4096, 160), torch.empty(160, 4096)
    (blocks,) = of_kind(plan(kernel, x, out), nests.For)
    assert torch.equal(out, x.T)
    assert blocks.count.value == 160 // 16


def test_threads_share_the_part_of_a_loop_that_does_not_accumulate(plan):
    def kernel(x: Tensor([DYNAMIC, 512]), out: Tensor()):
        total = pypto.zeros([1, 512], dtype=FP32)
        for row in pypto.loop(0, x.shape[0], 32):
            total[:] = total * 0.5 + pypto.amax(x[row : row + 32, :] * 3, 0, keepdim=True)
        out[:] = total

    x, out, wanted = torch.randn(5000, 512), torch.empty(1, 512), torch.zeros(1, 512)
    for tile in x.split(32):
        wanted = wanted * 0.5 + (tile * 3).amax(0)
    (outer,) = (node for node in plan(kernel, x, out).body if isinstance(node, nests.For))
    assert torch.equal(out, wanted)
    assert [loop.parallel for loop in (outer, *outer.body)] == [False, True, False]


@pytest.mark.parametrize("looks_up", [False, True])
def test_threads_share_a_loop_that_scatters_its_sums(plan, looks_up):
    """The rows are loaded again where they are needed, unless the loop computes their place."""

    @pypto.jit
    def kernel(x: Tensor(), rows: Tensor(), order: Tensor(), out: Tensor()):
        for i in pypto.loop(64):
            own = pypto.view(rows, [2], [2 * (order[i] if looks_up else i)], valid_shape=[2])
            tile = pypto.view(x, [2, 32, 512], [2 * i, 0, 0])
            pypto.index_add_(out, 0, own, pypto.amax(pypto.abs(tile * 3.0 + 1.0), 1))

    x, rows = torch.randint(-9, 9, (128, 32, 512)).float(), torch.randint(0, 9, (128,)).int()
    order, out = torch.randperm(64).int(), torch.zeros(9, 512)
    program = plan(kernel, x, rows, order, out)
    places = rows.view(64, 2)[order].flatten() if looks_up else rows
    assert torch.equal(out, torch.zeros(9, 512).index_add_(0, places, (x * 3 + 1).abs().amax(1)))
    (outer,) = (node for node in program.body if isinstance(node, nests.For))
    assert [x.parallel for x in outer.body if isinstance(x, nests.For)] == [True, False]


def test_sums_that_do_not_need_each_other_keep_no_rows_of_a_product(plan):
    def kernel(x: Tensor([DYNAMIC, 4]), w: Tensor(), bias: Tensor(), peak: Tensor()):
        y = x @ w
        bias[:] = y.mean(0)
        w.sub_(x.T @ y)
        peak[:] = y.amax()

    x, w, bias, peak = torch.ones(3, 4), torch.ones(4, 8), torch.empty(8), torch.empty(1)
    assert all(x.ref.buffer.size for x in of_kind(plan(kernel, x, w, bias, peak), ir.Alloc))
    assert (bias == 4).all() and (w == -11).all() and peak == 4


def test_a_long_chain_is_not_merged_into_one_expression(plan):
    def kernel(x: Tensor()):
        y = x
        for _ in range(400):
            y = y * 0.5 + x
        x[:] = y

    plan(kernel, x := torch.ones(8))
    torch.testing.assert_close(x, torch.full([8], 2.0))
