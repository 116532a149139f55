"""State in lists, dicts and objects across run-time control flow. Plain Python is the oracle."""

import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import types

import numpy as np
import pytest
import torch
from bodies import run

import pypto
from pypto import Tensor
from pypto.error import FeError, PyptoRtError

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


@BODIES.append
def counters_in_a_dict_an_object_and_a_class(x, n, loop):
    class Counted:
        calls = steps = 0

    sizes, counted = {"row": 0}, Counted()
    for i in loop(n):
        sizes["row"] += 2
        Counted.calls += 1
        if i > 1:
            counted.steps += sizes["row"]
    return x + sizes["row"] + counted.steps * 100 + Counted.calls * 10000


TOTAL = None


@BODIES.append
def a_global(x, n, loop):
    global TOTAL
    TOTAL = x + 0
    for i in loop(n):
        TOTAL = TOTAL * 2 + i
    return TOTAL


@BODIES.append
def deep_in_large_containers(x, n, loop):
    layers = [types.SimpleNamespace(sums=[0] * 5000) for _ in range(300)]
    for i in loop(n):
        layers[290].sums[4500] += i
    return x + layers[290].sums[4500]


@BODIES.append
def a_false_constant_that_would_raise(x, n, loop):
    state = {"seen": 0}
    for i in loop(n):
        state["seen"] += i
        if i > 0:
            x = x + 12 // (state["seen"] - i + 1)
            x = x + (0 if i == 1 else 12 // (state["seen"] - i))
    return x


@BODIES.append
def objects_that_each_trip_makes(x, n, loop):
    model = {"count": [1]}
    for i in loop(n):
        own = copy.deepcopy(model)
        if i % 2:
            own["count"][0] += i
        own["count"].append(5)
        x = x + sum(own["count"])
    return x


@BODIES.append
def keys_that_come_at_run_time(x, n, loop):
    sums, counts = {}, collections.defaultdict(int)
    for i in loop(n):
        if i > 1:
            sums["late"] = sums.get("late", 5) + i
        counts["all"] += 1
    return x + sums.get("late", 7) + ("late" in sums) * 100 + counts["all"] * 1000


@BODIES.append
def appended_on_both_sides(x, n, loop):
    parts = []
    if n > 2:
        parts.append(x + 1)
    else:
        parts.append(x + 2)
    return parts[0]


@BODIES.append
def made_anew_on_each_side(x, n, loop):
    made = {}
    y = x + made.setdefault(3, x * 3) if n > 2 else x * made.setdefault(3, x * 5)
    return y + made[3]


@BODIES.append
def a_stack_and_a_buffer_that_each_trip_leaves_as_it_needs(x, n, loop):
    stack, buffer = [1], []
    for i in loop(n):
        stack.append(i)
        buffer.clear()
        buffer += [x + stack[-1], x * 2]
        x = buffer[0] + buffer[1] + stack.pop()
    return x + len(stack)


@BODIES.append
def changes_that_nothing_reads(x, n, loop):
    log, seen, stats, flops = [], set(), {"seconds": 0.0}, 0.0
    for i in loop(n):
        if i > 1:
            log.append("late")
            seen.add(1)
        stats["seconds"] += 0.5
        flops += 2.0
        x = x + 1
    return x


class Window:
    """Python calls these methods without a call in the text."""

    def __init__(self):
        self._start, self.depth = 0, 0

    @property
    def start(self):
        return self._start

    @start.setter
    def start(self, value):
        self._start = value if value < 5 else 0

    def __getitem__(self, offset):
        return self._start + offset

    def __iadd__(self, step):
        self.start = self.start + step
        return self

    def __enter__(self):
        self.depth += 1

    def __exit__(self, *raised):
        pass


@BODIES.append
def special_methods(x, n, loop):
    window = Window()
    for _ in loop(n):
        with window:
            window += 2
        x = x * 2 + window[1]
    return x + window.depth * 1000


@BODIES.append
def generators(x, n, loop):
    def odd():
        for i in loop(n):
            if i % 2:
                yield i

    def twice():
        yield from odd()
        yield from odd()

    for count, i in enumerate(twice(), 1):
        x = x * 2 + count * i
    return x


@BODIES.append
def a_loop_that_is_run_twice(x, n, loop):
    rows = loop(n)
    for _ in range(2):
        for i in rows:
            x = x * 2 + i
    return x


@BODIES.append
def short_circuits(x, n, loop):
    calls = [0]

    def called(value):
        calls[0] += 1
        return value

    last = -1
    first, second = n or called(8), n - 1 and called(n * 3)
    if n > 2 and (last := n * 2) > 6:
        x = x + 1
    return x + first * 10 + second * 100 + calls[0] * 10000 + last * 100000


@pytest.mark.sampled
@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_the_result_is_that_of_python(backend, body):
    assert [run(body, n) for n in range(5)] == [body(1, n, range) for n in range(5)]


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


def a_growing_list(x, n, loop):
    parts = []
    for _ in loop(n):
        parts.append(x)
    return x + len(parts)


def a_float_in_an_object(x, n, loop):
    state = types.SimpleNamespace(scale=1.0)
    for _ in loop(n):
        state.scale *= 2
    return x + int(state.scale)


def an_array(x, n, loop):
    counts = np.zeros(5000, int)
    for _ in loop(n):
        np.add(counts[4990:], 1, out=counts[4990:])
    return x + int(counts[-1])


def a_heap(x, n, loop):
    heap = [3, 4]
    if n > 2:
        heapq.heappush(heap, 1)
    return x + heap[0]


def an_iterator(x, n, loop):
    numbers = itertools.count()
    for _ in loop(n):
        x = x + next(numbers)
    return x


def equal_lists_of_which_one_is_changed(x, n, loop):
    a, b = [0], [0]
    (a if n > 2 else b)[0] = 1
    return x + a[0]


def a_zipped_loop(x, n, loop):
    for _, k in zip(loop(n), [1, 2, 3]):
        x = x + k
    return x


def a_generator_that_is_listed(x, n, loop):
    return x + len(list(i for i in loop(n)))  # noqa: C400


def a_cached_tensor_from_the_other_side(x, n, loop):
    three = functools.cache(lambda: x * 3)
    return x + three() if n > 5 else x * three()


def a_tensor_of_one_element_as_a_condition(x, n, loop):
    return x + 1 if x else x


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (a_growing_list, "the length of this list"),
        (a_float_in_an_object, "Conflicted var scale"),
        (an_array, "the state of this ndarray"),
        (a_heap, "the length of this list"),
        (an_iterator, "the state of this count"),
        (equal_lists_of_which_one_is_changed, "stands for another"),
        (a_zipped_loop, "must be run by a `for` statement"),
        (a_generator_that_is_listed, "must be run by a `for` statement"),
        (a_cached_tensor_from_the_other_side, "cached function"),
        (a_tensor_of_one_element_as_a_condition, "cannot be a condition"),
    ],
)
def test_what_no_variable_can_follow_is_refused(body, text):
    with pytest.raises(FeError, match=text):
        run(body, 3)


@pytest.mark.parametrize("body", [a_growing_list, a_float_in_an_object, an_iterator])
def test_the_debugger_gives_pythons_result_and_says_that_the_compiler_refuses(body, monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    with pytest.warns(UserWarning, match="would refuse this kernel.*Conflicted var"):
        assert run(body, 3) == body(1, 3, range)


def test_a_launch_fails_only_if_it_reads_none_as_a_tensor(backend):
    def body(x, n, loop):
        gain = None
        if n > 0:
            gain = x * 3
        return (lambda given: x if given is None else x * given)(gain)

    assert run(body, 1) == 3
    with pytest.raises(PyptoRtError, match="Conflicted var gain"):
        run(body, 0)


def test_a_later_call_cannot_use_a_count_that_a_loop_has_left_outside():
    position = types.SimpleNamespace(row=0)

    def body(x, n, loop):
        for _ in loop(n):
            position.row += 1
        return x + position.row

    assert run(body, 3) == 4
    with pytest.raises(FeError, match="an earlier call has changed row"):
        run(body, 3)
    position.row = 10
    assert run(body, 3) == 14


def test_a_log_gets_one_item_from_each_side_and_each_body():
    log = []

    def body(x, n, loop):
        state = [0]
        for i in loop(n):
            state[0] += 1
            if i > 0:
                log.append("then")
            else:
                log.append("else")
        return x + state[0]

    assert run(body, 3) == 4
    assert log == ["then", "else"]


def test_nested_loops_find_a_counter_in_a_number_of_tracings_that_is_linear(capsys):
    def body(x, n, loop):
        state = {"count": 0}

        def nest(depth):
            if depth:
                for _ in loop(n):
                    nest(depth - 1)
            else:
                print("traced")
                state["count"] += 1

        nest(6)
        return x + state["count"]

    assert run(body, 2) == 65
    assert capsys.readouterr().out.count("traced") <= 7


def test_a_second_tracing_lets_the_last_iteration_change_a_type(backend):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        total, kept = pypto.zeros(1, 8), {"row": 0}
        for i in pypto.loop(3):
            total[:] = total + x[kept["row"] : kept["row"] + 1]
            kept["row"] += 1
            if pypto.is_loop_end(i):
                total[:] = pypto.cast(total, pypto.DT_FP16)
                out[:] = total

    kernel(x := torch.arange(24.0).view(3, 8), out := torch.empty(1, 8).half())
    assert torch.equal(out, x.sum(0, True).half())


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


def test_counting_its_runs_does_not_make_a_kernel_stale():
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
    assert traces == [1]
