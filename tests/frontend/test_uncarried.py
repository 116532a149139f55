"""In the recording form and the older dialect, assignment carries nothing round a loop."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from forms import FORMS, run

import pypto
from pypto import loop
from pypto.error import PyptoError

total = None


def attribute(x, loop):
    state = SimpleNamespace(a=x * 1)
    for _ in loop():
        state.a = state.a + x
    return state.a


def item(x, loop):
    state = [x * 1, x * 2]
    for _ in loop():
        state[0] = x * 3
        state[1] += x
    return state[1]


def counter_in_an_item(x, loop):
    state = {"count": 1}
    for _ in loop():
        state["count"] += 1
    return x * state["count"]


def global_name(x, loop):
    global total
    total = x * 1
    for _ in loop():
        total = total + x
    return total


def generator(x, loop):
    def trips():
        yield from loop()

    a = x * 1
    for _ in trips():
        a = a + x
    return a


def two_names(x, loop):
    a, b = x * 1, x * 2
    for _ in loop():
        a, b = b, a + b
    return a


def numpy_counter(x, loop):
    count = np.int64(1)
    for _ in loop():
        count = count + 1
    return x * count


def through_memory(x, loop):
    a = x * 1
    for _ in loop():
        b = x * 0
        b[0:] = a + x
        a = b
    return a


def first_none(x, loop):
    a = None
    for _ in loop():
        a = x * 1 if a is None else a + x
    return a


def old_value_has_an_alias(x, loop):
    a, state = x, SimpleNamespace(b=x)
    for _ in loop():
        a = x * 2
        state.b = x * 3
    return a + state.b


def assigned_on_both_sides(x, loop):
    a = x
    for i in loop():
        if pypto.cond(i >= 0):
            a = x * 2
            a = a + x
        else:
            a = x * 4
    return a


def overwritten_afterwards(x, loop):
    a = x * 1
    for _ in loop():
        a = a + x
    a[:] = x * 5
    return a


def counts_its_traces(x, loop):
    state, a = SimpleNamespace(traces=0, seen=[]), x * 1
    for _ in loop():
        state.traces += 1
        state.seen.append("trace")
        a = x * 2
    return a


def attribute_replaced(x, loop):
    state = SimpleNamespace(a=x * 2)
    for _ in loop():
        state.a = x * 3
    return state.a


def global_replaced(x, loop):
    global total
    total = x * 2
    for _ in loop():
        total = x * 3
    return total


def replaced_by_a_helper(x, loop):
    def closure(a):
        def put(value):
            nonlocal a
            a = value

        return put, lambda: a

    put, get = closure(x * 2)
    for _ in loop():
        put(x * 3)
    return get()


def replaced_through_a_temporary(x, loop):
    a = x * 2
    for _ in loop():
        temporary = x * 3
        a = temporary
    return a


def replaced_by_an_older_tensor(x, loop):
    a, b = x * 2, x * 3
    for _ in loop():
        a = b
    a[:] = a + x
    return a + b


def replaced_on_the_first_path(x, loop):
    a = x * 2
    for i in loop():
        if not pypto.cond(i == 1):
            a = x * 3
    return a


def replaced_by_an_inner_loop(x, loop):
    a = x * 2
    for i in loop():
        for _ in loop(1 - i):
            a = x * 3
    return a


def replaced_and_listed(x, loop):
    a, state = x * 2, SimpleNamespace()
    for i in loop():
        if pypto.cond(i == 0):
            parts = [x * 3, x * 4]
            a = state.last = parts[0]
    return a


def given_its_old_tensor_again(x, loop):
    a = x
    for i in loop():
        a = x * 3 if pypto.cond(i == 0) else x
    return a


def aliased_in_an_inner_loop(x, loop):
    a, b = x * 2, x * 3
    for i in loop():
        a = x * 4
        for j in loop():
            a = x * 5 if pypto.cond(j == 1) else b
        if pypto.cond(i == 7):
            a = x * 6
    a[:] = a + x
    return a + b * 10


def tuple_replaced(x, loop):
    pair = x * 2, x * 3
    for _ in loop():
        pair = (x * 4,) * 2
    return pair[0] + pair[1] * 10


def rewritten_by_a_later_loop(x, loop):
    a = b = x * 2
    for _ in loop():
        a = x * 3
    for _ in loop(2):
        a[:] = a + x
    return a + b * 10


def first_bound_on_each_path(x, loop):
    for i in loop():
        a = x * 3 if pypto.cond(i == 0) else x
    return a


def scalar_of_each_path(x, loop):
    for i in loop():
        k = i + 1 if pypto.cond(i == 0) else i - 1
    return x * x[k : k + 1]


def item_of_a_long_list(x, loop):
    items = [None] * 300
    for i in loop():
        items[280] = x * 3 if pypto.cond(i == 0) else x * 4
    return items[280]


def updated_on_the_first_path(x, loop):
    a = x * 2
    for i in loop():
        if not pypto.cond(i == 5):
            a = a + x
    return a


def written_in_part_afterwards(x, loop):
    a = x * 1
    for _ in loop():
        a = a + x
    a[0:2] = x[0:2]
    return a


def written_on_no_path_afterwards(x, loop):
    a = x * 1
    for _ in loop():
        a = a + x
    for i in loop():
        if pypto.cond(i == 9):
            a[:] = x * 5
    return a


def check(form, function, trips):
    def body(x, count, out):
        out[:] = function(x, lambda n=count[0]: loop(n))

    x, out = torch.arange(1.0, 5.0), torch.zeros(4)
    run(form, body, x, torch.tensor([trips], dtype=torch.int32), out)
    assert torch.equal(out, function(x.clone(), lambda n=trips: range(n)))


REPLACEMENTS = [
    attribute_replaced,
    global_replaced,
    replaced_through_a_temporary,
    replaced_by_an_older_tensor,
    replaced_on_the_first_path,
    replaced_by_an_inner_loop,
    replaced_and_listed,
    aliased_in_an_inner_loop,
    given_its_old_tensor_again,
    rewritten_by_a_later_loop,
]


def replayed(function):
    """The older dialect replays only a kernel that would otherwise carry something."""

    def with_an_update(x, loop):
        updated_on_the_first_path(x, loop)
        return function(x, loop)

    return with_an_update


@pytest.mark.sampled
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("function", REPLACEMENTS)
def test_a_place_has_its_last_assignment_or_else_its_old_tensor(form, function, backend):
    for trips in 0, 1, 2:
        check(form, replayed(function), trips)


@pytest.mark.parametrize("form", ["old jit", "recording"])
@pytest.mark.parametrize(
    "function", [first_bound_on_each_path, scalar_of_each_path, item_of_a_long_list]
)
def test_a_new_place_has_the_value_of_the_last_trip(form, function):
    for trips in 1, 2:
        check(form, replayed(function), trips)


def test_an_empty_inner_loop_does_not_undo_an_earlier_trip():
    def body(x, n, out):
        a = x * 2
        for i in loop(2):
            if not pypto.cond(pypto.is_loop_end(i)):
                a = x * 3
            for _ in loop(n[0]):
                a = a + x
        out[:] = a

    run("recording", body, torch.ones(4), torch.tensor([0]), out := torch.zeros(4))
    assert out.tolist() == [3] * 4
    with pytest.raises(PyptoError, match="is read after this loop"):
        run("recording", body, torch.ones(4), torch.tensor([2]), out)


@pytest.mark.parametrize("trips", [0, 2])
def test_a_recording_keeps_the_items_of_a_tuple_apart(trips):
    check("recording", tuple_replaced, trips)


@pytest.mark.parametrize("trips", [0, 2])
def test_the_older_dialect_follows_a_place_that_no_frame_leads_to(trips):
    check("old jit", replayed(replaced_by_a_helper), trips)


@pytest.mark.parametrize("form", FORMS)
def test_an_update_in_the_last_trip_needs_no_carrying(form):
    def body(x, out):
        a = x * 0
        for i, k in pypto.loop_unroll(7, unroll_list=[2]):
            a[:] = a + x * k
            if pypto.cond(pypto.is_loop_end(i)):
                a = a / 2
        out[:] = a

    run(form, body, torch.ones(4), out := torch.zeros(4))
    assert out.tolist() == [3.5] * 4


@pytest.mark.parametrize("form", ["old jit", "recording"])
def test_a_counter_that_only_some_paths_update_is_refused(form):
    def function(x, loop):
        count = 1
        for i in loop():
            if not pypto.cond(i == 0):
                count += 1
            else:
                count += 2
        return x * count

    with pytest.raises(PyptoError, match="is read after this loop"):
        check(form, function, 1)


LATER = [updated_on_the_first_path, written_in_part_afterwards, written_on_no_path_afterwards]
UPDATES = [attribute, item, counter_in_an_item, global_name, generator, two_names, numpy_counter]


@pytest.mark.parametrize("form", ["old jit", "recording"])
@pytest.mark.parametrize("function", [*UPDATES, *LATER, through_memory, first_none])
def test_an_update_is_right_after_one_trip_and_refused_after_several(form, function):
    check(form, function, 1)
    with pytest.raises(PyptoError, match=r"is read after this loop(.|\n)*test_uncarried.py"):
        check(form, function, 3)


@pytest.mark.parametrize("form", ["old jit", "recording"])
def test_a_counter_is_refused_after_an_empty_loop(form):
    with pytest.raises(PyptoError, match="is read after this loop"):
        check(form, counter_in_an_item, 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "function",
    [old_value_has_an_alias, overwritten_afterwards, assigned_on_both_sides, counts_its_traces],
)
def test_an_assignment_that_needs_no_carrying_is_right(form, function):
    check(form, function, 3)


@pytest.mark.parametrize("form", ["old jit", "recording"])
def test_each_trip_starts_from_the_old_value(form):
    def body(x, cache, rows, out):
        state = SimpleNamespace(a=x * 1)
        for i in loop(3):
            state.a = state.a + x
            cache = pypto.scatter_update(cache, -2, rows[i : i + 1], state.a)
        out[:] = cache

    def kernel(x, cache, rows, out):
        body(x, cache, rows, out)

    out = torch.zeros(3, 4)
    run(form, kernel, torch.ones(1, 4), torch.zeros(3, 4), torch.arange(3).view(3, 1), out)
    assert torch.equal(out, torch.full((3, 4), 2.0))


def test_the_older_dialect_refuses_an_iterator_that_a_loop_advances():
    def body(x, out):
        factors = iter([1.0, 2.0, 3.0])
        for _ in loop(3):
            out[:] = out + x * next(factors)

    with pytest.raises(PyptoError, match="its next iteration reads it"):
        run("old jit", body, torch.ones(4), torch.zeros(4))


@pytest.mark.parametrize("form", ["old jit", "recording"])
@pytest.mark.parametrize("rows", [1, 3, 4, 9])
def test_each_factor_of_an_unrolled_loop_casts_the_first_value(form, rows):
    def body(x, gain, out):
        g = gain
        for i, k in pypto.loop_unroll(x.shape[0], unroll_list=[4, 2]):
            g = pypto.cast(pypto.reshape(g, [1, 8]), pypto.DT_FP32)
            out[i:, :] = x[i : i + k, :] * g

    x, gain, out = torch.randn(rows, 8), torch.randn(8).half(), torch.empty(rows, 8)
    run(form, body, x, gain, out, dynamic=[0, 2])
    assert torch.equal(out, x * gain)


@pytest.mark.parametrize("form", ["old jit", "recording"])
def test_what_an_empty_loop_would_have_converted_cannot_be_read(form):
    def body(n, x, out):
        g = x
        for _ in pypto.loop(n[0]):
            g = pypto.cast(g, pypto.DT_FP32)
        out[:] = g + 1.0

    x, out = torch.ones(4).half(), torch.empty(4)
    run(form, body, torch.tensor([2]), x, out)
    assert out.tolist() == [2] * 4
    with pytest.raises(PyptoError, match="has not run"):
        run(form, body, torch.tensor([0]), x, out)
