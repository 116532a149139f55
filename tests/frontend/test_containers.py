"""State in lists, dicts and objects across run-time control flow. Plain Python is the oracle."""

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


def test_a_counter_from_outside_the_kernel_counts_traces():
    traces = [0]

    def body(x, n, loop):
        for _ in loop(n):
            traces[0] += 1
            x = x + 1
        return x

    assert run(body, 3) == 4
    assert traces == [1] and type(traces[0]) is int
