"""The form of an entry, and the operands that entries share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from ops.harness import box

import pypto

NARROW = ("FP32", "FP16", "BF16")
FLOAT = (*NARROW, "DOUBLE")
INT = ("INT16", "INT32")
UINT = ("UINT16", "UINT32")
BYTE = ("INT8", "UINT8")
SIGNED = (*FLOAT, *INT, "INT8")
NUMBER = FLOAT + INT + UINT + BYTE
FP8 = ("FP8E4M3", "FP8E5M2", "HF8")
ANY = (*NUMBER, "INT64", "UINT64", "BOOL", *FP8)

# Each axis has a capacity and a shorter valid extent. In capitals it is always fully valid.
AXES = {
    "1": (1, 1),
    "2": (2, 2),
    "3": (3, 3),
    "b": (3, 2),
    "m": (6, 4),
    "k": (20, 13),
    "n": (36, 22),
    "w": (128, 70),
}
M, K, N, W = (AXES[axis][0] for axis in "mknw")


class Operand(NamedTuple):
    """Values come from `[low, high]`. The dtype is the one under test unless it is given."""

    axes: str
    low: float = -9
    high: float = 9
    dtype: str | None = None


class Entry(NamedTuple):
    name: str
    dtypes: tuple
    operands: list
    oracle: Callable
    call: Callable | None = None  # by default the operation, on just the operands
    gives: tuple | str | None = None  # the dtypes of the results; None is the one under test
    error: float | dict = 0.0  # absolute, on top of rounding; perhaps by dtype
    exact: bool = False


X, ROW, COLUMN, CUBE = Operand("mn"), Operand("n"), Operand("m1"), Operand("bmn")
POSITIVE, UNIT, FEW = Operand("mn", 1, 9), Operand("mn", -0.98, 0.98), Operand("mn", -1, 1)
MASK = Operand("mn", 0, 1, "BOOL")


def index(axes, high, dtype="INT32"):
    return Operand(axes, 0, high - 1, dtype)


def padded(x, shape, value=0):
    whole = torch.full(shape, value, dtype=x.dtype)
    whole[box(x.shape)] = x
    return whole


def unary(names, dtypes, operand=X, gives=None):
    return [
        Entry(name, dtypes, [operand], getattr(torch, name), gives=gives) for name in names.split()
    ]


def binary(name, dtypes, oracle=None, a=X, b=X, scalar=3, either=False, gives=None):
    """With equal shapes, with both sides stretched, and with a scalar."""
    op, oracle = getattr(pypto, name), oracle or getattr(torch, name)
    stretched = [a._replace(axes="b1n"), b._replace(axes="m1")]
    forms = [([a, b], oracle, None), (stretched, oracle, None)]
    if scalar is not None:
        forms.append(([a], lambda x: oracle(x, x.new_tensor(scalar)), lambda x: op(x, scalar)))
    if either:
        forms.append(([b], lambda x: oracle(x.new_tensor(scalar), x), lambda x: op(scalar, x)))
    return [Entry(name, dtypes, *form, gives) for form in forms]


def given(name, dtypes, operands, *arguments, oracle=None, **settings):
    """The operation and its oracle take the same further arguments."""
    op, oracle = getattr(pypto, name), oracle or getattr(torch, name)
    pair = [lambda *x, f=f: f(*x, *arguments) for f in (oracle, op)]
    return Entry(name, dtypes, operands, *pair, **settings)


def moves(name, dtypes, operands, oracle, call=None, gives=None):
    return Entry(name, dtypes, operands, oracle, call, gives, exact=True)
