"""The oracle: enough of `pypto` over NumPy to run a generated program as plain Python.

Nothing here is traced, and nothing is shared with the product. Whatever the language leaves
open raises, so that the shrinker cannot stray into a program that has no right answer.
"""

import operator

import numpy as np
import torch

DT_INT32 = np.int32


class UnspecifiedError(Exception):
    """The program did something on which Python and the language need not agree."""


def _require(condition):
    if not condition:
        raise UnspecifiedError


class Tensor:
    """A mutable handle to an array. Its first `rows` rows are valid, and the others are zero."""

    def __init__(self, data=None, rows=None):
        self.data = np.zeros(0, DT_INT32) if data is None else data
        self.rows = len(self.data) if rows is None else rows
        self.data[self.rows :] = 0

    @property
    def shape(self):
        return list(self.data.shape)

    def _combine(self, operation, other):
        _require(not isinstance(other, Tensor) or other.data.shape == self.data.shape)
        operand = other.data if isinstance(other, Tensor) else operator.index(other)
        return Tensor(operation(self.data, operand), self.rows)

    def __add__(self, other):
        return self._combine(operator.add, other)

    def __mul__(self, other):
        return self._combine(operator.mul, other)

    def __bool__(self):
        return self.data.size > 1 or bool(self.data.item())

    def _element(self, key):
        index = tuple(map(operator.index, key if isinstance(key, tuple) else [key]))
        _require(len(index) == self.data.ndim and min(index) >= 0 and index[0] < self.rows)
        return index

    def __getitem__(self, key):
        if isinstance(key, tuple) and isinstance(key[0], slice):
            rows, columns = key
            shape = [rows.stop - rows.start, columns.stop or self.data.shape[1]]
            return view(self, shape, [rows.start, 0])
        return int(self.data[self._element(key)])

    def __setitem__(self, key, value):
        if key == slice(None):
            self.move(value)
        elif isinstance(key, tuple) and isinstance(key[0], slice):
            self.assemble(value, [key[0].start, 0])
        else:
            self.data[self._element(key)] = operator.index(value)

    def move(self, value):
        self.data, self.rows = value.data.copy(), value.rows

    def assemble(self, value, offsets):
        start, stop = offsets[0], offsets[0] + value.rows
        _require(start >= 0 and stop <= len(self.data))
        if value.rows:
            self.data[start:stop] = value.data[: value.rows]
            self.rows = max(self.rows, stop)


def view(source, shape, offsets, valid_shape=None):
    start = offsets[0]
    _require(0 <= start < source.rows and shape[0] > 0)
    data, part = np.zeros(shape, DT_INT32), source.data[start : start + shape[0], : shape[1]]
    data[: len(part)] = part
    return Tensor(data, min(valid_shape[0] if valid_shape else source.rows - start, shape[0]))


def tensor(shape, dtype):
    return Tensor(np.zeros(shape, dtype))


def full(shape, value, dtype):
    return Tensor(np.full(shape, operator.index(value), dtype))


class _Index(int):
    """A loop's index, which knows the steps of its loop."""

    def __new__(cls, value, steps):
        index = super().__new__(cls, value)
        index.steps = steps
        return index


def loop(*bounds, **hints):
    steps = range(*bounds)
    return [_Index(value, steps) for value in steps]


def loop_unroll(stop, unroll_list):
    chunks, position = [], 0
    for factor in sorted({*unroll_list, 1}, reverse=True):
        while position + factor <= stop:
            chunks.append((position, factor))
            position += factor
    return chunks


def is_loop_begin(index):
    return index == index.steps[0]


def is_loop_end(index):
    return index == index.steps[-1]


def cond(condition):
    return condition


def jit(body):
    def kernel(*arguments):
        body(*(Tensor(a.numpy()) if isinstance(a, torch.Tensor) else a for a in arguments))

    return kernel
