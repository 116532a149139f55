"""What a generated program starts with. A reproducer quotes the definitions that it uses."""

# ruff: noqa: F401

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import heapq
import itertools
import operator
import os
import types

import numpy as np
import torch

import pypto


def call(kernel, numbers, *arguments):
    """Calls a kernel on data made from `numbers`, and returns the rows that it logged."""
    x = torch.arange(16, dtype=torch.int32).view(8, 2) + sum(numbers)
    log = torch.from_numpy(np.full((1024, 2), -1, np.int32))
    log[0, 0] = 1
    kernel(x, torch.tensor(numbers, dtype=torch.int32), log, *arguments)
    return log[1 : log[0, 0]].tolist()


def see(log, number):
    """Logs an integer. The log's first element counts its rows."""
    row = log[0, 0]
    log[row, 0] = number + 0
    log[0, 0] = row + 1


def see_tile(log, tile):
    """Logs the three rows of a tile. Those that are not valid stay at -1."""
    row = log[0, 0]
    log[row:, :] = tile
    log[0, 0] = row + 3


def recorded(body):
    """Makes a kernel that records `body` at each call."""

    def kernel(*tensors):
        handles = [pypto.from_torch(tensor) for tensor in tensors]
        with pypto.function("kernel", *handles):
            body(*handles)
        pypto.runtime._device_run_once_data_from_host(*handles)

    return kernel


class Plain:
    def __init__(self, a, b):
        self.a, self.b = a, b


class Slotted:
    __slots__ = ("a", "b")

    def __init__(self, a, b):
        self.a, self.b = a, b


@dataclasses.dataclass
class Record:
    a: object
    b: object


class WithProperty:
    def __init__(self, a, b):
        self._hidden, self.b = [a], b

    @property
    def a(self):
        return self._hidden[0]

    @a.setter
    def a(self, value):
        self._hidden[0] = value


class WithMethods:
    def __init__(self, a, b):
        self.__a, self.b = a, b

    def get(self):
        return self.__a

    def put(self, value):
        self.__a = value


class WithItems:
    def __init__(self, a, b):
        self.items = {0: a, 1: b}

    def __getitem__(self, key):
        return self.items[key]

    def __setitem__(self, key, value):
        self.items[key] = value


def new_class(first, second):
    class Shared:
        a, b = first, second

    return Shared


def new_module(a, b):
    module = types.ModuleType("settings")
    module.a, module.b = a, b
    return module


def new_closure(a, b):
    def get():
        return a

    def put(value):
        nonlocal a
        a = value

    return types.SimpleNamespace(get=get, put=put, b=b)


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


def store(container, key, value):
    container[key] = value
