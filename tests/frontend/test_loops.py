"""Loops, and the handles that they change, in every front end."""

import pytest
import torch
from forms import FORMS, run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DT_INT32, cond, is_loop_begin, is_loop_end, loop, view
from pypto.error import FeError, PyptoError

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("form", FORMS)]

RANGES = [(0, 5, 1), (2, 11, 3), (7, 0, -2), (3, 3, 1), (5, 2, 1), (4, 5, 7), (-3, 2, 2)]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_bounds_from_data_count_like_range(form):
    def body(bounds, count, log):
        for r in loop(len(RANGES)):
            for i in loop(bounds[r, 0], bounds[r, 1], bounds[r, 2], name="rows"):
                log[r, count[r]] = i * 100 + is_loop_begin(i) * 10 + is_loop_end(i)
                count[r] = count[r] + 1

    count, log = ints(*[0] * len(RANGES)), torch.zeros(len(RANGES), 8, dtype=torch.int32)
    run(form, body, ints(*RANGES), count, log)
    for row, n, bounds in zip(log.tolist(), count, RANGES):
        steps = range(*bounds)
        assert row[:n] == [i * 100 + (i == steps[0]) * 10 + (i == steps[-1]) for i in steps]


@pytest.mark.parametrize(
    ("stop", "chunks"),
    [(8, [(1, 4), (5, 2), (7, 1)]), (9, [(1, 4), (5, 4)]), (3, [(1, 2)]), (0, [])],
)
def test_loop_unroll_takes_the_largest_factors_first(form, stop, chunks):
    def body(limit, count, log):
        for i, k in pypto.loop_unroll(1, limit[0], unroll_list={2, 4}):
            for column, value in enumerate([i, k, is_loop_begin(i), is_loop_end(i)]):
                log[count[0], column] = value
            count[0] = count[0] + 1

    count, log = ints(0), torch.zeros(4, 4, dtype=torch.int32)
    run(form, body, ints(stop), count, log)
    wanted = [[i, k, i == 1, i + k == stop] for i, k in chunks]
    assert log[: count.item()].tolist() == wanted


@pytest.mark.sampled
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("step", [-2, 3])
def test_loop_unroll_covers_the_range_of_any_step(form, step, is_constant):
    def body(bounds, count, log):
        by = step if is_constant else bounds[2]
        for i, _ in pypto.loop_unroll(bounds[0], bounds[1], by, unroll_list=[5, 3]):
            for column, value in enumerate([i, is_loop_end(i)]):
                log[count[0], column] = value
            count[0] = count[0] + 1

    for stop in -26, -16, -9, -1, 1, 2, 16, 26, 33:
        count, log = ints(0), torch.zeros(9, 2, dtype=torch.int32)
        run(form, body, ints(1, stop, step), count, log)
        wanted, i = [], 1
        for k in 5 * step, 3 * step, step:
            while range(i, stop, step) if k == step else (stop - i) / k >= 1:
                wanted.append([i, not range(i + k, stop, step)])
                i += k
        assert log[: count.item()].tolist() == wanted


def test_a_chunk_counts_steps_except_under_the_default_jit(form):
    seen = []

    def body(out):
        for _, k in pypto.loop_unroll(0, 12, 2, unroll_list=[4]):
            seen.append(k)

    run(form, body, torch.zeros(1))
    assert seen == ([8, 2] if form == "jit" else [4, 1])


def test_conditions_pick_their_branch_in_each_iteration(form):
    def body(x, acc):
        for k in loop(1, 10, 2):
            if cond(k < 4):
                acc.move(acc + x)
            elif cond(k == 7):
                acc.move(acc * x)
            else:
                acc.move(acc - x)
            if cond(k % 3):
                acc.move(acc * 2.0)

    x, acc = torch.randn(8), torch.randn(8)
    wanted = acc.clone()
    for k in range(1, 10, 2):
        wanted = wanted + x if k < 4 else wanted * x if k == 7 else wanted - x
        wanted = wanted * 2 if k % 3 else wanted
    run(form, body, x, acc)
    assert_close(acc, wanted)


def test_a_condition_sees_what_its_iteration_has_written(form):
    def body(x, out):
        total = pypto.zeros(1, dtype=DT_INT32)
        for i in loop(6):
            staged = pypto.tensor([2], DT_INT32)
            for j in loop(2):
                if cond(j == 0):
                    staged[j] = x[i]
                else:
                    staged[j] = total[0]
            total[:] = pypto.sum(staged, 0, True)
            if cond(total[0] > 5):
                out[i] = staged[0] + staged[1]
                total[:] = total - total
                if cond(total[0] > 5):
                    out[i] = -1

    out = ints(*[0] * 6)
    run(form, body, ints(2, 3, 4, 1, 7, 2), out)
    assert out.tolist() == [0, 0, 9, 0, 8, 0]


def test_a_condition_on_an_outer_index_works_in_an_inner_loop(form):
    def body(out):
        for i in loop(3):
            for j in loop(2):
                if cond(is_loop_end(i) & is_loop_begin(j)):
                    out[i, j] = 7

    out = torch.zeros(3, 2, dtype=torch.int32)
    run(form, body, out)
    assert out.tolist() == [[0, 0], [0, 0], [7, 0]]


@pytest.mark.parametrize("trips", [0, 2])
def test_the_valid_shape_travels_with_a_moved_value(form, trips):
    def body(x, count, out):
        state = x[0:4] + 0.0
        for i in loop(count[0]):
            state[:] = view(x, [4, 8], [4, 0], valid_shape=[i + 1, 8])
        out[:] = state

    x, out = torch.randn(8, 8), torch.zeros(4, 8)
    run(form, body, x, ints(trips), out)
    assert_close(out, torch.cat([x[4:6], torch.zeros(2, 8)]) if trips else x[:4])


def test_values_computed_earlier_do_not_follow_a_move(form):
    def body(x, out):
        a, b = x[0:1] + 0.0, x[1:2] + 0.0
        for _ in loop(3):
            earlier = a[0:1]
            a[:] = b
            b[:] = earlier + b
        out[:] = pypto.concat([a, b], 0)

    x, out = torch.randn(2, 8), torch.empty(2, 8)
    run(form, body, x, out)
    assert_close(out, torch.stack([x[0] + 2 * x[1], 2 * x[0] + 3 * x[1]]))


@pytest.mark.parametrize("rows", [3, 4])
def test_a_tensor_made_in_a_loop_keeps_its_last_value(form, rows):
    def body(x, out):
        for i in loop(x.shape[0]):
            row = x[i : i + 1]
            if cond(i % 2):
                row = row * 2.0
            row = row + 1.0
        out[:] = row

    x, out = torch.randn(rows, 8), torch.empty(1, 8)
    run(form, body, x, out, dynamic=[0])
    assert_close(out, x[-1:] * (1 if rows % 2 else 2) + 1)


def test_a_scalar_made_in_a_loop_keeps_its_last_value(form):
    def body(x, out):
        for i in loop(x.shape[0]):
            latest = x[i] + i
        out[0] = latest

    out = ints(0)
    run(form, body, ints(5, 6, 70), out, dynamic=[0])
    assert out.item() == 72


def test_a_dynamic_local_outlives_the_loop_that_declares_it(form):
    def body(x, out):
        for i in loop(2):
            scratch = pypto.tensor([x.shape[0], 8], DT_FP32)
            scratch[i:, :] = x[i : i + 1]
        out[:] = scratch

    x, out = torch.randn(3, 8), torch.empty(3, 8)
    run(form, body, x, out, dynamic=[0, 1])
    assert_close(out, x * torch.tensor([[0], [1], [0]]))


def test_a_holder_takes_a_new_type_in_each_loop(form):
    def body(x, wide, narrow):
        holder = pypto.tensor()
        for i in loop(2):
            holder.move(x[i : i + 1])
            wide[i:, :] = holder
            holder.move(pypto.cast(holder, pypto.DT_BF16))
        for i in loop(2):
            holder.move(pypto.cast(x[i : i + 1, 0:4], pypto.DT_FP16))
        narrow[:] = holder

    x, wide, narrow = torch.randn(2, 8), torch.empty(2, 8), torch.empty(1, 4).half()
    run(form, body, x, wide, narrow)
    assert torch.equal(wide, x) and torch.equal(narrow, x[1:, :4].half())


def test_the_last_iteration_may_change_the_type_of_its_state(form):
    def body(x, out):
        acc = pypto.zeros(1, 8)
        for i in loop(3):
            acc[:] = acc + x[i : i + 1]
            if cond(is_loop_end(i)):
                acc[:] = pypto.cast(acc, pypto.DT_FP16)
                out[:] = acc

    x, out = torch.randn(3, 8), torch.empty(1, 8).half()
    run(form, body, x, out)
    assert_close(out, x.sum(0, True).half())


@pytest.mark.parametrize("trips", [0, 3])
def test_state_may_change_its_shape_but_not_its_count(form, trips):
    def body(x, count, out):
        state = x + 0.0
        for _ in loop(count[0]):
            state[:] = pypto.reshape(state * 2.0, [2, 4])
        out[:] = state

    x, out = torch.randn(8), torch.empty(2, 4)
    run(form, body, x, ints(trips), out)
    assert_close(out, x.view(2, 4) * 2**trips)


def test_state_that_changes_its_type_between_iterations_is_refused(form):
    def body(x, out):
        state = x + 0.0
        for _ in loop(3):
            state[:] = pypto.concat([state, state], 0)

    with pytest.raises(PyptoError, match="next iteration"):
        run(form, body, torch.zeros(4), torch.zeros(4))


def test_a_valid_extent_is_a_constant_in_a_loop_that_leaves_it_alone(form):
    def body(x, out):
        acc = view(x, [8], [0], valid_shape=[5])
        for _ in loop(2):
            acc[:] = acc + acc
            assert acc.valid_shape[0].concrete() == 5
            out[0:] = acc[0 : acc.valid_shape[0]]

    x, out = torch.randn(8), torch.zeros(8)
    run(form, body, x, out)
    assert_close(out, torch.cat([4 * x[:5], torch.zeros(3)]))


def test_a_valid_extent_that_a_loop_changes_is_no_constant(form):
    def body(x, out):
        acc = x + 0.0
        for i in loop(2):
            out[0:] = acc[0 : acc.valid_shape[0]]
            acc[:] = view(x, [8], [0], valid_shape=[i])

    with pytest.raises(PyptoError, match="needed as a constant"):
        run(form, body, torch.zeros(8), torch.zeros(8))


def test_assembling_grows_a_valid_box_that_a_later_move_has_shrunk(form):
    def body(x, out):
        state = pypto.zeros(8)
        for i in loop(2):
            state[4:] = x[0:2]
            out[i, 0] = state.valid_shape[0]
            state[:] = view(x, [8], [0], valid_shape=[1])

    out = torch.zeros(2, 1, dtype=torch.int32)
    run(form, body, torch.zeros(8), out)
    assert out.flatten().tolist() == [8, 6]


def test_each_loop_is_a_scope_for_options(form):
    def body(out):
        pypto.set_vec_tile_shapes(1, 2)
        for trips in (1, 2):
            for _ in loop(trips):
                assert pypto.get_vec_tile_shapes() == [1, 2]
                pypto.set_vec_tile_shapes(3)
        assert pypto.get_vec_tile_shapes() == [1, 2]

    with pypto.options():
        run(form, body, torch.zeros(1))


def test_is_loop_begin_needs_the_index_itself(form):
    def body(out):
        for i in loop(2):
            is_loop_begin(i + 1)

    with pytest.raises(PyptoError if form == "old jit" else FeError, match="index"):
        run(form, body, torch.zeros(1))


def test_break_is_refused_and_leaves_no_trace(form):
    def body(out):
        out[:] = pypto.ones(1)
        for _ in loop(2):
            pypto.set_vec_tile_shapes(7)
            break

    out, tile = torch.zeros(1), pypto.get_vec_tile_shapes()
    with pytest.raises(PyptoError, match=r"[Bb]reak"):
        run(form, body, out)
    assert out.item() == 0 and pypto.get_vec_tile_shapes() == tile


@pytest.mark.parametrize(
    ("bounds", "keywords"),
    [((1, 9), {"step": 3}), ((9,), {"step": 3, "start": 1}), ((1,), {"stop": 9, "step": 3})],
)
def test_bounds_may_be_keywords(form, bounds, keywords):
    def body(out):
        for i in loop(*bounds, **keywords):
            out[i] = 1

    run(form, body, out := ints(*[0] * 9))
    assert out.nonzero().flatten().tolist() == [1, 4, 7]


def test_an_unknown_keyword_is_a_warning(form):
    def body(out):
        for i in loop(2, idx_nmae="i"):
            out[i] = 1

    with pytest.warns(UserWarning, match="did you mean 'idx_name'"):
        run(form, body, out := ints(0, 0))
    assert out.tolist() == [1, 1]


@pytest.mark.parametrize("trips", [1, 3])
@pytest.mark.parametrize("kind", ["tensor", "scalar", "int"])
def test_a_total_that_assignment_does_not_carry_is_refused(form, kind, trips):
    def body(count, out):
        total, n, k = pypto.zeros(1, dtype=DT_INT32), 0, 0
        for i in loop(count[0]):
            total = total + 2
            n = n + i + 2
            k += 2
        if kind == "tensor":
            out[:] = total
        else:
            out[0] = n if kind == "scalar" else k

    if form == "jit" or trips == 1:
        run(form, body, ints(trips), out := ints(0))
        assert out.item() == 2 * trips + (sum(range(trips)) if kind == "scalar" else 0)
    else:
        with pytest.raises(PyptoError, match=r"is read after this loop(.|\n)*\[:\] = "):
            run(form, body, ints(trips), ints(0))


@pytest.mark.parametrize("use", ["last", "read again", "partly valid"])
def test_a_whole_store_of_another_size_must_not_be_the_last_use(form, use):
    def body(x, out, seen):
        out[:] = view(x, [1, 4], [0, 0], valid_shape=[1, 3 if use == "partly valid" else 4])
        if use == "read again":
            seen[:] = out[0:1]

    tensors = torch.ones(1, 4), torch.zeros(5, 4), torch.zeros(1, 4)
    if use == "last":
        with pytest.raises(PyptoError, match="does not fit the parameter"):
            run(form, body, *tensors)
    else:
        run(form, body, *tensors)
        assert tensors[1].sum() == (3 if use == "partly valid" else 0)
        assert tensors[2].sum() == (4 if use == "read again" else 0)
