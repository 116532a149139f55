"""Names that refer to one tensor or another, as run-time control flow decides.

The oracle is the same body on torch tensors, whose names are references too.
"""

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DYNAMIC, Tensor
from pypto.backends.interpreter.machine import Machine
from pypto.ir import tile as ir
from pypto.language import choices

BODIES = []
WIDTH = 8


def listed(body):
    BODIES.append(body)
    return body


@listed
def chosen_to_read_a_row(x, y, out, n, loop):
    other = x * 2.0
    for i in loop(n):
        table = x if i % 2 else other
        out[i : i + 1, :] = table[i : i + 1, :]


@listed
def chosen_to_write_a_row(x, y, out, n, loop):
    other = x * 2.0
    for i in loop(n):
        table = y if i % 3 else other
        table[i : i + 1, :] = x[i : i + 1, :] + 1.0
    out[:] = other + y


@listed
def swapped(x, y, out, n, loop):
    source, target = x + 0.0, y + 0.0
    for i in loop(n):
        target[i : i + 1, :] = source[i : i + 1, :] + target[0:1, :]
        source, target = target, source
    out[:] = source * 2.0 + target


@listed
def parameters_that_rotate(x, y, out, n, loop):
    held = {"a": x, "b": y, "c": out}
    for i in loop(n):
        held["a"][i : i + 1, :] = held["b"][i : i + 1, :] + 1.0
        held["a"], held["b"], held["c"] = held["b"], held["c"], held["a"]


@listed
def seldom_replaced(x, y, out, n, loop):
    table = x + 0.0
    for i in loop(n):
        if i == 2:
            table = table * 3.0
        out[i : i + 1, :] = table[i : i + 1, :]


@listed
def seldom_replaced_and_read_afterwards(x, y, out, n, loop):
    for i in loop(n):
        if i == 1:
            best = x * 2.0
        if i == 2:
            y = y + 1.0
    if n > 1:
        out[:] = best + y


@listed
def seldom_made_in_a_trip(x, y, out, n, loop):
    for i in loop(n):
        table = x
        if i == 1:
            table = y * 2.0
        out[i : i + 1, :] = table[i : i + 1, :]


@listed
def two_names_for_a_tensor_that_a_trip_has_made(x, y, out, n, loop):
    a, b = x + 0.0, y + 0.0
    for i in loop(n):
        a[0:1, :] = a[0:1, :] + b[i : i + 1, :]
        if i == 1:
            a = b = a * 2.0
        if i == 3:
            b = b + 1.0
    b[1:2, :] = x[0:1, :]
    out[:] = a * 3.0 + b


@listed
def written_after_a_loop_that_may_not_run(x, y, out, n, loop):
    first = last = x + 0.0
    for _ in loop(n - 1):
        last = last * 1.0
    last[0:1, :] = y[0:1, :]
    out[:] = first - last


@listed
def an_option_is_written_after_the_choice_is_read(x, y, out, n, loop):
    a, b = x + 0.0, y + 0.0
    chosen = a if n > 2 else b
    for i in loop(n):
        out[i : i + 1, :] = chosen[0:1, :]
        a[0:1, :] = a[0:1, :] + 1.0


@listed
def compared_by_identity(x, y, out, n, loop):
    table = x
    for i in loop(n):
        table = y if table is x else x
        out[i : i + 1, :] = table[i : i + 1, :]


@listed
def shared_with_a_name_that_is_read_later(x, y, out, n, loop):
    total, held = x * 1.0, [x * 1.0]
    for i in loop(n):
        if i == 3:
            held[0][0:1, :] = held[0][0:1, :] + 3.0
        else:
            total = total + held[0]
            for _ in loop(n):
                late = total
            out[i : i + 1, :] = late[0:1, :]
        held[0], total = total, held[0]


@listed
def made_by_an_earlier_loop(x, y, out, n, loop):
    a, b = y * 2.0, x + 1.0
    for _ in loop(n):
        b = b + x
    for _ in loop(n):
        a, b = b, a
        for _ in loop(2):
            a = a + a
        a[1:2, :] = y[0:1, :]
    out[:] = a


@listed
def taken_from_a_name_that_had_no_value(x, y, out, n, loop):
    held, table = [x + y], x
    for _ in loop(n):
        for i in loop(n):
            out[i : i + 1, :] = table[i : i + 1, :]
            late = held[0]
        table = late


@listed
def assigned_in_nested_loops_and_read_after_them(x, y, out, n, loop):
    latest = x + 1.0
    for i in loop(3):
        for _ in loop(n):
            if i == 1:
                latest = y + 1.0
    out[:] = latest


WORK_ON_WHOLE_TENSORS = (
    assigned_in_nested_loops_and_read_after_them,
    written_after_a_loop_that_may_not_run,
    shared_with_a_name_that_is_read_later,
    made_by_an_earlier_loop,
)


def run(body, rows, trips, annotation=Tensor()):  # noqa: B008
    @pypto.jit
    def kernel(x: annotation, y: annotation, out: annotation, n: Tensor()):
        body(x, y, out, n[0], pypto.loop)

    tensors = torch.randint(-4, 5, (3, rows, WIDTH)).float()
    wanted = tensors.clone()
    body(*wanted, trips, range)
    kernel(*tensors, torch.tensor([trips]))
    assert_close(tensors, wanted)


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [6, 2 * choices.SMALL // WIDTH])
@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_a_name_is_the_tensor_that_was_chosen(backend, body, rows):
    for trips in 0, 1, 2, 5:
        run(body, rows, trips)


@pytest.mark.parametrize("body", [parameters_that_rotate, compared_by_identity])
def test_the_options_may_have_dynamic_axes(backend, body):
    run(body, 6, 5, Tensor([DYNAMIC, WIDTH]))


@pytest.mark.parametrize(
    "body",
    [x for x in BODIES if x not in WORK_ON_WHOLE_TENSORS],
    ids=lambda body: body.__name__,
)
def test_a_trip_moves_no_more_data_when_the_tensors_are_larger(body, monkeypatch):
    execute, moved = Machine.execute, [0]

    def counting(machine, node):
        execute(machine, node)
        if isinstance(node, ir.Tile):
            moved[0] += machine.tiles[node].size
        elif isinstance(node, ir.Declare):
            moved[0] += node.ref.buffer.size or 0

    def work(rows, trips):
        moved[0] = 0
        run(body, rows, trips)
        return moved[0]

    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setattr(Machine, "execute", counting)
    small, large = (work(rows, 22) - work(rows, 10) for rows in (200, 2000))
    assert small == large and work(200, 10) > 0


@pytest.mark.parametrize("flag", [0, 1])
def test_operations_that_address_memory_reach_the_chosen_tensor(backend, flag):
    @pypto.jit
    def kernel(flags: Tensor(), a: Tensor(), b: Tensor(), at: Tensor(), rows: Tensor()):
        cache = a if flags[0] else b
        pypto.scatter_update(pypto.view(cache, [4, 8], [0, 0]), -2, at[0:1, :], rows)
        pypto.index_add_(pypto.reshape(cache, [2, 16], inplace=True), 0, at[1], pypto.ones(1, 16))
        rows[:] = pypto.index_select(cache, 0, at[0])

    caches, rows = torch.zeros(2, 4, 8), torch.full((1, 8), 5.0)
    kernel(torch.tensor([flag]), *caches, torch.tensor([[3], [1]], dtype=torch.int32), rows)
    assert caches[1 - flag, :, 0].tolist() == [0, 0, 1, 6] and not caches[flag].any()
    assert rows[0, 0] == 6


@pytest.mark.parametrize("flag", [0, 1])
def test_a_move_through_a_choice_may_change_its_type(backend, flag):
    @pypto.jit
    def kernel(flags: Tensor(), x: Tensor(), out: Tensor()):
        t = x + 1.0 if flags[0] else x + 2.0
        t[:] = pypto.cast(t, pypto.DT_FP16)
        t[:] = t * 2.0
        out[:] = t

    kernel(torch.tensor([flag]), torch.zeros(4), out := torch.zeros(4).half())
    assert out.tolist() == [4 - 2 * flag] * 4


@pytest.mark.parametrize("ends_as_parameter", [False, True])
def test_a_carried_cache_is_updated_where_it_lies(backend, ends_as_parameter):
    @pypto.jit
    def kernel(cache: Tensor(), rows: Tensor(), slots: Tensor(), out: Tensor()):
        table = cache * 1.0
        for i in pypto.loop(3):
            table = pypto.scatter_update(table, -2, slots[i : i + 1, :], rows[i : i + 1, :])
            if ends_as_parameter:
                table = cache
        out[:] = table

    cache, rows, out = torch.zeros(3, 2), torch.rand(3, 2), torch.ones(3, 2)
    kernel(cache, rows, torch.arange(3)[:, None], out)
    written = rows * torch.tensor([[0], [1], [1]])
    assert_close(cache, written if ends_as_parameter else torch.zeros(3, 2))
    assert_close(out, written if ends_as_parameter else rows)
