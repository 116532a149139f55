"""State that a library keeps, across run-time control flow. Plain Python is the oracle."""

# ruff: noqa: E501  (A table is easier to read with one line for each case.)
import argparse
import array
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import io
import operator
import threading
import weakref

import numpy as np
import pytest
import torch
from bodies import run

from pypto.error import FeError


def assert_as_in_python(body):
    assert [run(body, n) for n in range(4)] == [body(1, n, range) for n in range(4)]


class AttributeDict(dict):
    __getattr__, __setattr__, __delattr__ = dict.__getitem__, dict.__setitem__, dict.__delitem__


class LenientDict(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class OrderedAttributes(collections.OrderedDict):
    __getattr__ = collections.OrderedDict.__getitem__
    __setattr__ = collections.OrderedDict.__setitem__


class OwnDict(dict):
    def __init__(self):
        self.__dict__ = self


class PerThread(threading.local):
    pass


@pytest.mark.parametrize("is_weak", [False, True], ids=["direct", "proxy"])
@pytest.mark.parametrize("kind", [AttributeDict, LenientDict, OrderedAttributes, OwnDict, argparse.Namespace, threading.local, PerThread, torch.nn.Module])  # fmt: skip
def test_an_attribute_follows_the_path_wherever_it_is_kept(kind, is_weak):
    def body(x, n, loop):
        state = kind()
        state.total, state.steps = x, 1
        alias = weakref.proxy(state) if is_weak else state
        for i in loop(n):
            alias.total = alias.total * 2 + i
            alias.steps += 1
        if n > 1:
            alias.steps = 7
        return state.total * 10 + state.steps

    assert_as_in_python(body)


def test_a_callback_of_an_exit_stack_follows_the_path():
    def body(x, n, loop):
        state = argparse.Namespace(steps=1)
        for _ in loop(n):
            with contextlib.ExitStack() as stack:
                stack.callback(setattr, state, "steps", state.steps * 2)
        return x + state.steps

    assert_as_in_python(body)


def test_a_class_may_iterate_over_a_loop():
    class Rows:
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return iter(self.rows)

    def body(x, n, loop):
        for i in Rows(loop(n)):
            x = x * 2 + i
        for i in iter(loop(n)):
            x = x * 3 + i
        return x

    assert_as_in_python(body)


def with_buffer():
    module = torch.nn.Module()
    module.register_buffer("steps", torch.ones(1))
    return module


def for_inference():
    with torch.inference_mode():
        return torch.ones(1)


def increment(items):
    items[0] += 1


first = operator.itemgetter(0)
CHANGES = {
    "array": (lambda: array.array("i", [1]), increment, first),
    "memoryview": (lambda: bytearray(1), lambda s: increment(memoryview(s)), first),
    "ctypes": (ctypes.c_int, lambda s: setattr(s, "value", s.value + 1), lambda s: s.value),
    "context variable": (lambda: contextvars.ContextVar("v"), lambda s: s.set(s.get(0) + 1), lambda s: s.get(0)),
    "written text": (io.StringIO, lambda s: s.write("a"), lambda s: len(s.getvalue())),
    "read bytes": (lambda: io.BytesIO(b"abcdef"), lambda s: s.read(1), lambda s: s.read(1)[0]),
    "flat": (lambda: np.ones(1), lambda s: increment(s.flat), first),
    "data": (lambda: torch.ones(1), lambda s: s.data.mul_(2), first),
    "new data": (lambda: torch.ones(1), lambda s: setattr(s, "data", s * 2), first),
    "numpy()": (lambda: torch.ones(1), lambda s: increment(s.numpy()), first),
    "inference tensor": (for_inference, torch.inference_mode()(torch.Tensor.neg_), first),
    "buffer": (with_buffer, lambda s: setattr(s, "steps", s.steps + 1), lambda s: s.steps[0]),
    "torch's random": (list, lambda _: torch.rand(1), lambda _: torch.randint(9, ())),
    "torch's generator": (torch.Generator, lambda s: torch.rand(1, generator=s), lambda s: torch.randint(9, (), generator=s)),
}  # fmt: skip


@pytest.mark.parametrize("in_loop", [False, True], ids=["branch", "loop"])
@pytest.mark.parametrize(("make", "change", "read"), CHANGES.values(), ids=CHANGES)
def test_a_change_that_no_variable_can_follow_is_refused(make, change, read, in_loop):
    def body(x, n, loop):
        state = make()
        if in_loop:
            for _ in loop(n):
                change(state)
        elif n > 1:
            change(state)
        return x + int(read(state))

    with pytest.raises(FeError, match=r"(?s)Conflicted var.*test_library_state\.py"):
        run(body, 3)


@dataclasses.dataclass
class Steps:
    count: int


@pytest.mark.parametrize("read", [lambda k: Steps(k) == Steps(1), lambda k: +collections.Counter(a=k)])  # fmt: skip
def test_an_error_in_a_library_names_the_line_that_called_it(read):
    def body(x, n, loop):
        steps = 1
        for _ in loop(n):
            steps += 1
        return x + bool(read(steps - 2))

    with pytest.raises(FeError, match=r"(?s)needed as a constant.*test_library_state\.py"):
        run(body, 3)


def test_what_each_trip_makes_anew_or_nothing_reads_may_change():
    def body(x, n, loop):
        log = io.StringIO()
        for _ in loop(n):
            log.write("trip")
            scratch, numbers = torch.ones(1) * 2, array.array("i", [1])
            scratch.add_(1)
            increment(numbers)
            x = x + int(scratch[0]) * numbers[0]
        return x

    assert_as_in_python(body)
