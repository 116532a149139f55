"""Tensors that are the same memory, or the same tensor, under several names."""

import pytest
import torch
from forms import FORMS, run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, Tensor, cond, loop

pytestmark = pytest.mark.usefixtures("backend")
forms = pytest.mark.parametrize("form", FORMS)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@forms
@pytest.mark.parametrize("viewed", [False, True])
def test_a_paged_gather_reads_past_the_end_of_a_short_alias(form, viewed):
    def body(cache, tokens, table, out):
        rows = pypto.reshape(cache, [4, 8], inplace=True)
        for _ in loop(2):
            base = pypto.view(rows, [2, 8], [0, 0]) if viewed else rows
            out[:] = pypto.experimental.gather_in_ub(base, tokens, table, 4, -2)

    cache, out = torch.randn(3, 4, 8), torch.empty(3, 8)
    run(form, body, cache, ints([1, 6, 4]), ints([2, 1]), out)
    assert_close(out, cache.view(12, 8)[[9, 6, 4]])


@forms
@pytest.mark.parametrize("trips", [1, 2])
@pytest.mark.parametrize("first", [0, 1])
def test_a_cache_update_reaches_through_a_view_only_where_that_is_whole(form, trips, first):
    def body(cache, slots, rows, out):
        for i in loop(first, first + trips):
            whole = pypto.view(cache, [4, 8], [-i, 0])
            out[0:, :] = pypto.scatter_update(whole, -2, slots, rows)

    cache, rows, out = torch.randn(4, 8), torch.randn(1, 8), torch.empty(4, 8)
    wanted = cache.clone()
    run(form, body, cache, ints([2]), rows, out)
    if first == 0:
        wanted[2] = rows
    assert_close(out[2], rows[0])
    assert_close(cache, wanted)


@pytest.mark.parametrize("rows", [2, pypto.DYNAMIC])
def test_one_tensor_serves_two_4_bit_parameters(rows):
    Codes = Tensor([rows, 4], pypto.DT_FP4_E2M1)

    @pypto.jit
    def shift(source: Codes, target: Codes, seen: Tensor([1, 4], pypto.DT_BF16)):
        target[1:, :] = source[0:1, :]
        source[0:, :] = pypto.cast(pypto.ones(1, 4), pypto.DT_FP4_E2M1)
        seen[:] = pypto.cast(source[1:2, :], pypto.DT_BF16)

    codes = torch.tensor([[0x54, 0x76], [0, 0]], dtype=torch.uint8)
    seen = torch.empty(1, 4, dtype=torch.bfloat16)
    shift(codes, codes, seen)
    assert codes.tolist() == [[0x22, 0x22], [0x54, 0x76]]
    assert seen.tolist() == [[2, 3, 4, 6]]
    memory = torch.tensor([[0x54, 0x76], [0, 0], [0, 0]], dtype=torch.uint8)
    shift(memory[:2], memory[1:], seen)
    assert memory.tolist() == [[0x22, 0x22], [0, 0], [0x54, 0x76]]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_name_that_is_written_and_then_rebound_leaves_its_first_tensor(trips):
    def body(count, x, first, last):
        kept = t = x + 0.0
        for _ in loop(count[0]):
            t[:] = t + 1.0
            t = t * 2.0
        first[:], last[:] = kept, t

    x, first, last = torch.randn(8), torch.empty(8), torch.empty(8)
    run("jit", body, ints(trips), x, first, last)
    kept = t = x.clone()
    for _ in range(trips):
        t += 1
        t = t * 2
    assert_close((first, last), (kept, t))


@pytest.mark.parametrize("flag", [0, 1])
def test_a_local_that_a_branch_picks_is_the_same_tensor(flag):
    def body(flags, x, out):
        a, b = x + 1.0, x + 2.0
        picked = a if flags[0] else b
        picked[:] = picked * 10.0
        a[0:] = pypto.zeros(1)
        out[0, :], out[1, :], out[2, :] = a, b, picked

    x, out = torch.randn(8), torch.empty(3, 8)
    run("jit", body, ints(flag), x, out)
    a, b = x + 1, x + 2
    picked = a if flag else b
    picked *= 10
    a[0] = 0
    assert_close(out, torch.stack([a, b, picked]))


@forms
def test_an_update_that_is_moved_back_leaves_earlier_values_alone(form):
    def body(slots, rows, cache, out, before):
        local = pypto.tensor([4, 8], DT_FP32)
        for i in loop(2):
            slot, row, old = slots[0:1, i : i + 1], rows[i : i + 1], cache + 0.0
            local.move(pypto.scatter_update(local, -2, slot, row))
            cache.scatter_(0, pypto.expand_clone(slot, [1, 8]), row)
            before[:] = old
        out[:] = local

    rows, (cache, out, before) = torch.randn(2, 8), torch.ones(3, 4, 8)
    run(form, body, ints([3, 1]), rows, cache, out, before)
    assert_close(out, torch.zeros(4, 8).index_put((ints(3, 1),), rows))
    assert_close(cache, torch.ones(4, 8).index_put((ints(3, 1),), rows))
    assert_close(before, torch.ones(4, 8).index_put((ints(3),), rows[:1]))


def test_items_and_attributes_are_carried_like_names():
    class State:
        pass

    def body(x, out):
        sums, state = [pypto.zeros(1, 8)] * 2, State()
        state.peak = x[0:1]
        for i in loop(x.shape[0]):
            row = x[i : i + 1]
            state.peak = pypto.maximum(state.peak, row)
            if i % 2 == 0:
                sums[0] = sums[0] + row
            else:
                sums[1] += row
        out[:] = pypto.concat([*sums, state.peak])

    x, out = torch.randn(5, 8), torch.empty(3, 8)
    run("jit", body, x, out, dynamic=[0])
    assert_close(out, torch.stack([x[::2].sum(0), x[1::2].sum(0), x.amax(0)]))


@pytest.mark.sampled(cases=1)
def test_a_name_passes_unread_through_hundreds_of_branches():
    def body(flags, out, last):
        t, n = pypto.zeros(1), -1
        for k in range(500):
            if flags[k]:
                t, n = pypto.full([1], k, DT_FP32), k
        out[:], last[0] = t, n

    flags, out, last = torch.zeros(500, dtype=torch.int32), torch.empty(1), ints(0)
    flags[[3, 412]] = 1
    run("jit", body, flags, out, last)
    assert out.item() == last.item() == 412


@forms
def test_a_condition_that_simplifies_to_a_constant_traces_one_side(form):
    def body(x, out):
        for i in loop(2):
            if cond(i + 2 - i == 2):
                out[:] = x
            else:
                raise AssertionError
            if cond((i < 1) & 0):
                raise AssertionError

    x, out = torch.randn(4), torch.empty(4)
    run(form, body, x, out)
    assert_close(out, x)


@forms
@pytest.mark.parametrize("flags", [(0, 1), (1, 0)])
def test_values_from_the_last_path_taken_outlive_a_loop(form, flags):
    def body(flags, x, out, number):
        for i in loop(2):
            if cond(flags[i]):
                t, n = x + 1.0, flags[i] + 5
            else:
                t, n = x * 2.0, i + 20
        out[:], number[0] = t, n

    x, out, number = torch.randn(4), torch.empty(4), ints(0)
    run(form, body, ints(*flags), x, out, number)
    assert_close(out, x + 1 if flags[1] else x * 2)
    assert number.item() == (6 if flags[1] else 21)
