"""Sorting. The IR sorts only I32 keys, so each operation maps its values to those."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.ir import scalar
from pypto.ir.expr import expr
from pypto.ir.types import Type
from pypto.language.dtypes import DataType
from pypto.language.enums import TopKAlgo
from pypto.language.ops import operands as check
from pypto.language.ops.minifloats import INFINITY, magnitude_bits
from pypto.language.ops.operands import NUMBERS
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, alternate, filled, splat, strided

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor

_LOWEST_KEY, _HIGHEST_KEY = -(2**31), 2**31 - 1
_RUN = 32


def _keys(x: Value, descending: bool = True) -> Value:
    """Keys that are largest for what comes first. Both zeros are equal, and NaN is above all."""
    if x.type.is_float:
        magnitude = magnitude_bits(x := x.widened())
        keys = (magnitude > INFINITY).select(_HIGHEST_KEY, (x < 0).select(-magnitude, magnitude))
    else:
        keys = x.to(Type.I32) ^ _LOWEST_KEY if x.type is Type.U32 else x.to(Type.I32)
    return keys if descending else ~keys


def _order(x: Value, count: int, descending: bool) -> Value:
    """The positions of the first `count` elements of the last axis, in a stable sort."""
    if x.type.size < 8:
        return _keys(x, descending).sort(count)
    if x.type.is_float:
        magnitude = x.eq(x).select(abs(x).bitcast(Type.I64), 2**63 - 1)
        x = (x < 0).select(-magnitude, magnitude)
    # By the low words, and then by the high ones.
    last, high = x.rank - 1, (x >> 32).to(Type.U32 if x.type is Type.U64 else Type.I32)
    first = _keys(x.to(Type.U32), descending).sort(x.shape[last])
    return first.take(last, _keys(high.take(last, first), descending).sort(count))


@operation
def topk(
    input: Tensor,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    algo: TopKAlgo = TopKAlgo.MERGE_SORT,
) -> list[Tensor]:
    """The `k` best valid elements of the last axis, best first, and their INT32 positions.

    Of equal elements the earlier wins. If there are too few, the worst value and 0 follow them.
    """
    x = check.read("topk", input, NUMBERS)
    last, count = x.rank - 1, check.integer("topk", k)
    if dim is not None and check.axis("topk", dim, x.rank) != last:
        raise RuntimeError(f"topk works only along the last axis, but got dim {dim}")
    if count < 0:
        raise RuntimeError(f"topk needs a k that is not negative, but got {count}")
    positions = _order(x, min(count, x.shape[last]), largest)
    low, high = (-math.inf, math.inf) if x.type.is_float else x.type.limits
    shape, valid = [*x.shape[:last], count], [*x.valid[:last], expr(count)]
    best = check.held("topk", input).take(last, positions)
    values = filled(best, shape, valid, low if largest else high)
    return [
        check.result(values, input.dtype),
        check.result(positions.window(shape, valid), DataType.DT_INT32),
    ]


@operation
def argsort(input: Tensor, dim: int | None = None, descending: bool = False) -> Tensor:
    """The INT32 positions that sort the valid elements along `dim`, stably."""
    x = check.read("argsort", input, NUMBERS)
    last = x.rank - 1
    axis = last if dim is None else check.axis("argsort", dim, x.rank)
    positions = _order(x.swap(axis, last), x.shape[axis], descending)
    return check.result(positions.swap(axis, last).window(x.shape, x.valid), DataType.DT_INT32)


@operation
def sort32(input: Tensor, index: SymInt | None = None) -> Tensor:
    """Sorts each run of 32 elements in descending order, into pairs of value and position.

    A position counts from `index` at the start of the row, and is stored as its INT32 bits.
    """
    x = check.read("sort32", input, [DataType.DT_FP32])
    last = x.rank - 1
    shape = [*x.shape[:last], -(-x.shape[last] // _RUN) * _RUN]
    valid = [*x.valid[:last], scalar.ceil_divide(x.valid[last], _RUN) * _RUN]
    runs = filled(_keys(x), shape, valid, _LOWEST_KEY).split(last, _RUN)
    positions = (runs.sort(_RUN) + runs.iota(last) * _RUN).merge(last).window(x.shape, x.valid)
    start = splat(0 if index is None else check.number("sort32", index), Type.I32, x.rank)
    pairs = alternate(x.take(last, positions), (positions + start).bitcast(Type.F32))
    return check.result(pairs, DataType.DT_FP32)


@operation
def mrgsort(input: Tensor, mergesize: int) -> Tensor:
    """Merges the sorted runs of pairs that `sort32` gives, so that each whole row is sorted."""
    x = check.read("mrgsort", input, [DataType.DT_FP32])
    if x.shape[-1] % 2 or check.integer("mrgsort", mergesize) < 1:
        raise RuntimeError(f"mrgsort: {input.shape} does not hold pairs in runs of {mergesize}")
    firsts = _keys(strided(x, 0, 2)).sort(x.shape[-1] // 2) * 2
    return check.result(x.take(x.rank - 1, alternate(firsts, firsts + 1)), DataType.DT_FP32)
