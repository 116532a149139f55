"""State in lists, dicts and objects across run-time control flow. Plain Python is the oracle."""

import collections
import dataclasses
import functools
import types

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.error import FeError

BODIES = []


def bump(state, key="a"):
    state[key] = state[key] * 2 + 1


class Running(torch.nn.Module):
    def __init__(self, x):
        super().__init__()
        self.total = x

    def forward(self, x, n):
        if n > 1:
            self.total = self.total + x


@BODIES.append
def helper_in_a_loop(x, n, loop):
    state = {"a": x + 0, "b": x + 5}
    for _ in loop(n):
        bump(state)
    return state["a"] + state["b"]


@BODIES.append
def helper_in_branches_in_loops(x, n, loop):
    state = [x + 0, x + 1]
    for i in loop(n):
        for j in loop(2):
            if i > j:
                bump(state, 0)
            else:
                bump(state, 1)
    return state[0] * 1000 + state[1]


@BODIES.append
def aliases(x, n, loop):
    heads = [{"a": x + 0}, {"a": x + 3}]
    for _ in loop(n):
        for head in heads:
            head.update(a=head["a"] + heads[0]["a"])
    return heads[0]["a"] + heads[1]["a"]


@BODIES.append
def closure(x, n, loop):
    state = types.SimpleNamespace(a=x + 0)

    def step():
        state.a = state.a * 3

    for _ in loop(n):
        step()
    return state.a


@BODIES.append
def module(x, n, loop):
    running = Running(x + 0)
    for i in loop(n):
        running(x, i)
    return running.total


@BODIES.append
def empty_at_first(x, n, loop):
    sums, more = [None], {}
    for i in loop(n + 1):
        if i == 0:
            sums[0], more["a"] = x + 0, x + 1
        else:
            sums[0] = sums[0] + 1
            bump(more)
    return sums[0] * 100 + more["a"]


@BODIES.append
def integers_in_a_list(x, n, loop):
    place = [0, 7]
    if n > 2:
        place[1] = n - 2
    for _ in loop(n):
        x = x + place[0]
        place[0] += place[1]
    return x + place[0]


@BODIES.append
def walrus_in_a_comprehension(x, n, loop):
    for _ in loop(n):
        [x := x + 1 for _ in range(2)]
    return x


@dataclasses.dataclass(slots=True)
class Slotted:
    total: object

    def add(self, x):
        self.total = self.total * 2 + x


@BODIES.append
def slots(x, n, loop):
    state = Slotted(x + 0)
    for _ in loop(n):
        state.add(x)
    if n > 2:
        state.total = state.total + 100
    return state.total


@BODIES.append
def sliding_window(x, n, loop):
    last = collections.deque([x + 0, x + 1], maxlen=2)
    for _ in loop(n):
        last.append(last[0] + last[1])
    return last[1]


STATE = {}


def bump_global():
    bump(STATE)


@BODIES.append
def through_a_global_a_partial_and_a_default(x, n, loop):
    STATE["a"], bound, default = x + 0, {"a": x + 1}, {"a": x + 2}
    steps = bump_global, functools.partial(bump, bound), lambda state=default: bump(state)
    for _ in loop(n):
        for step in steps:
            step()
    return STATE["a"] + bound["a"] * 100 + default["a"] * 10000


@BODIES.append
def scalars_in_a_dict(x, n, loop):
    sizes = {"left": n, "sum": 0}
    if n > 2:
        sizes["left"] = n - 2
    for i in loop(n):
        sizes["sum"] = sizes["sum"] + i
    return x + sizes["left"] * 100 + sizes["sum"]


@BODIES.append
def zero_keeps_a_place(x, n, loop):
    sums = [0]
    for i in loop(n + 1):
        if i == 0:
            sums[0] = x + 4
        else:
            sums[0] = sums[0] * 2
    return sums[0]


@BODIES.append
def items_as_temporaries(x, n, loop):
    pairs, sums, total = [None], [0.0], x + 0
    for _ in loop(n):
        pairs[0], sums[0] = (total + 1, total + 2), 0
        for part in pairs[0]:
            sums[0] = part + sums[0]
        total = sums[0]
    return total


@BODIES.append
def a_constant_made_at_its_first_use(x, n, loop):
    made, total = {}, x + 0

    def three():
        if 3 not in made:
            made[3] = x * 3
        return made[3]

    for i in loop(n):
        if i == 0:
            part = total + three()
        else:
            part = total * three()
            part = part + 1
        total = part
    return total


@BODIES.append
def set_by_inner_statements(x, n, loop):
    state, total = types.SimpleNamespace(first=None, last=None, early=None), x + 0
    for i in loop(n):
        for j in loop(3):
            if j == 0:
                state.first = x + i
            state.last = state.first + j
        if i == 0:
            state.early = x + 7
        else:
            total = total + state.early
        total = total + state.last
    return total


@BODIES.append
def sequence_of_modules(x, n, loop):
    class Clipped(torch.nn.Module):
        def forward(self, x):
            if n > 2:
                x = x + 1
            return x * 2

    return torch.nn.Sequential(Clipped(), Clipped())(x)


def run(body, n):
    @pypto.jit
    def kernel(x: Tensor(), count: Tensor(), out: Tensor()):
        out[:] = body(x + 0, count[0], pypto.loop)

    kernel(torch.ones(1, dtype=torch.int32), torch.tensor([n]), out := torch.zeros(1).int())
    return out.item()


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_the_result_is_that_of_python(backend, body):
    assert [run(body, n) for n in range(5)] == [body(1, n, range) for n in range(5)]


def appended_on_both_sides(x, n, loop):
    parts = []
    if n > 5:
        parts.append(x + 1)
    else:
        parts.append(x + 2)
    return parts[0]


def appended_and_carried(x, n, loop):
    parts = []
    for i in loop(n):
        if i == 0:
            parts.append(x + 1)
        else:
            bump(parts, 0)
    return parts[0]


@pytest.mark.parametrize(
    ("body", "text"),
    [(appended_on_both_sides, "each side"), (appended_and_carried, "before the loop")],
)
def test_a_list_whose_length_depends_on_the_path_is_refused(body, text):
    with pytest.raises(FeError, match=text):
        run(body, 3)


def pair_in_a_loop(x, n, loop):
    heads = [(x + 0, x + 1)]
    for _ in loop(4):
        a, b = heads[0]
        heads[0] = (b, a + b)
    return heads[0][0]


def pair_that_swaps(x, n, loop):
    buffers = [(x + 0, x + 1)]
    for _ in loop(4):
        buffers[0] = buffers[0][::-1]
    return buffers[0][0]


def pair_after_a_loop(x, n, loop):
    heads = [(x + 0, x + 1)]
    for _ in loop(n):
        heads[0] = (x + 2, x + 3)
    a, b = heads[0]
    return a + b


def object_in_a_branch(x, n, loop):
    heads = [Slotted(x + 0)]
    if n > 5:
        heads[0] = Slotted(x + 1)
    return heads[0].total


def number_in_a_branch(x, n, loop):
    scales = [2]
    if n > 5:
        scales[0] = x + 1
    return x * scales[0]


def sum_from_zero(x, n, loop):
    sums = [0]
    for _ in loop(n):
        sums[0] = x + sums[0]
    return sums[0]


def sum_from_zero_in_a_branch(x, n, loop):
    sums = [0]
    for i in loop(n):
        if i > 0:
            sums[0] = x + sums[0]
    return sums[0]


def sum_from_none(x, n, loop):
    state = Slotted(None)
    for _ in loop(n):
        state.total = x + 0 if state.total is None else state.total + x
    return state.total


def sum_from_nothing(x, n, loop):
    sums = {}
    for _ in loop(n):
        sums["a"] = x + sums.get("a", 0)
    return sums["a"]


@pytest.mark.parametrize(
    "body",
    [
        *(pair_in_a_loop, pair_that_swaps, pair_after_a_loop, object_in_a_branch),
        *(number_in_a_branch, sum_from_zero, sum_from_none, sum_from_nothing),
        sum_from_zero_in_a_branch,
    ],
)
def test_an_item_whose_form_depends_on_the_path_is_refused(body):
    with pytest.raises(FeError, match="Conflicted var"):
        run(body, 3)


def test_a_body_that_cannot_be_repeated_does_not_hide_what_it_carries():
    def body(x, n, loop):
        heads, steps = [(x + 0, x + 1)], [2]
        for _ in loop(n):
            step = steps.pop()
            a, b = heads[0]
            heads[0] = (a + step, b)
            x[:] = heads[0][0]
        return x

    with pytest.raises(FeError, match=r"(?s)in heads\[0\].*IndexError.*step = steps.pop"):
        run(body, 3)


def test_a_probe_lets_the_last_iteration_change_a_type(backend):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        total, kept = pypto.zeros(1, 8), {}
        for i in pypto.loop(3):
            kept["row"] = x[i : i + 1]
            total[:] = total + kept["row"]
            if pypto.is_loop_end(i):
                total[:] = pypto.cast(total, pypto.DT_FP16)
                out[:] = total

    kernel(x := torch.arange(24.0).view(3, 8), out := torch.empty(1, 8).half())
    assert torch.equal(out, x.sum(0, True).half())


def test_one_side_cannot_read_what_the_other_has_made():
    def body(x, n, loop):
        made = {}
        if n > 5:
            x = x + made.setdefault(3, x * 3)
        else:
            three = made.setdefault(3, x * 3)
            x = x * three
        return x

    with pytest.raises(FeError, match="made on one side"):
        run(body, 3)


class Lazy:
    is_ready = False

    def __call__(self, x):
        if not self.is_ready:
            self.ones, self.is_ready = pypto.ones(1), True
        return x * self.ones


def test_a_second_trace_starts_where_the_first_did_and_a_later_compilation_cannot():
    layer = Lazy()

    @pypto.jit
    def kernel(x: Tensor(), settings):
        state = {"a": layer(x) * settings.pop("scale", 1.0)}
        for _ in pypto.loop(3):
            bump(state)
        x[:] = state["a"]

    kernel(x := torch.ones(1), {"scale": 2.0})
    assert x.item() == 23
    with pytest.raises(FeError, match="during another compilation"):
        kernel(torch.ones(2), {})


RUNS = 0


def test_a_probe_does_not_leave_its_kernel_stale():
    @pypto.jit
    def kernel(x: Tensor()):
        global RUNS
        RUNS = RUNS + 1
        parts = [None]
        for _ in pypto.loop(2):
            parts[0] = x + 1.0
            x[:] = parts[0]

    kernel(x := torch.zeros(1))
    runs = RUNS
    kernel(x)
    assert (x.item(), RUNS) == (4, runs)


def test_a_counter_from_outside_the_kernel_counts_traces():
    traces = [0]

    def body(x, n, loop):
        for _ in loop(n):
            traces[0] += 1
            x = x + 1
        return x

    assert run(body, 3) == 4
    assert traces == [1] and type(traces[0]) is int
