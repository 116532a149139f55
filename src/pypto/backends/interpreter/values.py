"""The meaning of each pure node, on the arrays of its operands' valid boxes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pypto.ir import primitives
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.types import Array, Type

Slices = tuple[slice, ...]

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def overlap(
    whole: Sequence[int], offsets: Sequence[int], box: Sequence[int]
) -> tuple[Slices, Slices]:
    """The part of a box that lies inside an array, as slices of the array and of the box."""
    there, here = [], []
    for size, offset, extent in zip(whole, offsets, box, strict=True):
        start, stop = max(offset, 0), min(offset + extent, size)
        there.append(slice(start, stop) if start < stop else slice(0))
        here.append(slice(start - offset, stop - offset) if start < stop else slice(0))
    return tuple(there), tuple(here)


def window(x: Array, offsets: Sequence[int], box: Sequence[int]) -> Array:
    """A box of `x`, with zeros where it sticks out."""
    there, here = overlap(x.shape, offsets, box)
    if x[there].shape == tuple(box):
        return x[there]
    result = np.zeros(box, x.dtype)
    result[here] = x[there]
    return result


def _resized(x: Array, box: Sequence[int]) -> Array:
    return window(x, [0] * x.ndim, box)


def _padded(shape: Sequence[int], valid: Sequence[int]) -> list[int]:
    """A capacity that fits into memory. An axis without a bound has no padding."""
    return [v if n == ir.UNBOUNDED else n for n, v in zip(shape, valid)]


def stretched(
    tiles: Sequence[ir.Tile], arrays: Sequence[Array], shape: Sequence[int], valid: Sequence[int]
) -> list[Array]:
    """Each operand over the box `valid` of a result with capacity `shape`."""
    return [
        np.broadcast_to(
            _resized(x, [v if a == b else 1 for a, b, v in zip(tile.shape, shape, valid)]), valid
        )
        for tile, x in zip(tiles, arrays, strict=True)
    ]


def addresses(shape: Sequence[int], indices: Sequence[Array]) -> tuple[Array, Array]:
    """Which index tuples lie inside `shape`, and the flat positions of those that do."""
    wide = [index.astype(np.int64) for index in indices]
    inside = np.logical_and.reduce([(i >= 0) & (i < size) for i, size in zip(wide, shape)])
    places: Any = 0
    for index, size in zip(wide, shape):
        places = places * size + index[inside]
    return inside, places


def scatter(flat: Array, places: Array, value: Array, combine: ir.Combine | None) -> None:
    """Applies the updates in order. Totals have the type of `value` until they are stored."""
    touched, from_end, slots = np.unique(places[::-1], return_index=True, return_inverse=True)
    if combine is None:
        flat[touched] = value[::-1][from_end]
        return
    totals = flat[touched].astype(value.dtype)
    _UFUNCS[combine].at(totals, slots[::-1], value)
    flat[touched] = totals


def compute(
    node: ir.Tile, inputs: Sequence[Array], ints: Callable[[Sequence[Expr]], tuple[int, ...]]
) -> Array:
    valid = ints(node.valid)
    return _resized(_compute(node, inputs, valid, ints), valid)


def _compute(
    node: ir.Tile,
    inputs: Sequence[Array],
    valid: tuple[int, ...],
    ints: Callable[[Sequence[Expr]], tuple[int, ...]],
) -> Array:
    dtype = node.dtype.numpy
    match node:
        case ir.Splat():
            value = ints([node.value])[0] if isinstance(node.value, Expr) else node.value
            if isinstance(node.value, Expr) and node.dtype.is_float:
                value = node.dtype.fit(np.int64(value).view(np.float64).item())
            return np.broadcast_to(np.array(value, dtype), valid)
        case ir.Iota():
            shape = [-1 if axis == node.axis else 1 for axis in range(len(valid))]
            return np.broadcast_to(np.arange(valid[node.axis], dtype=dtype).reshape(shape), valid)
        case ir.Map():
            operands = stretched(node.operands, inputs, node.shape, valid)
            return primitives.evaluate(node.op, node.dtype, *operands)
        case ir.Window():
            return window(inputs[0], ints(node.offsets), valid)
        case ir.Transpose():
            return inputs[0].transpose(node.axes)
        case ir.Concat():
            parts = [_resized(x, _padded(y.shape, valid)) for y, x in zip(node.operands, inputs)]
            return np.concatenate(parts, node.axis)
        case ir.Reshape():
            if node.packs and inputs[0].size == np.prod(valid):
                return inputs[0].reshape(valid)
            lengths = (v for n, v in zip(node.shape, valid) if n == ir.UNBOUNDED)
            whole = [next(lengths) if n == ir.UNBOUNDED else n for n in node.operands[0].shape]
            return _resized(inputs[0], whole).reshape(_padded(node.shape, valid))
        case ir.Reinterpret():
            length = valid[-1] * node.dtype.size // inputs[0].itemsize
            return _resized(inputs[0], (*valid[:-1], length)).flatten().view(dtype).reshape(valid)
        case ir.Reduce():
            return _reduce(node, inputs[0])
        case ir.Scan():
            return (
                _UFUNCS[node.op].accumulate(inputs[0], node.axis, _accumulator(node)).astype(dtype)
            )
        case ir.Sort():
            return np.argsort(~inputs[0], kind="stable").astype(dtype)
        case ir.Matmul():
            return _matmul(node, inputs, valid)
        case ir.Gather():
            indices = stretched(node.operands[1:], inputs[1:], node.shape, valid)
            inside, places = addresses(inputs[0].shape, indices)
            result = np.zeros(valid, dtype)
            result[inside] = inputs[0].reshape(-1)[places]
            return result
    raise AssertionError(f"unknown node {type(node).__name__}")


def _accumulator(node: ir.Reduce | ir.Scan) -> Any:
    """A wider sum stands nearest to every order of summation that a back end may choose."""
    return np.float64 if node.dtype.is_float and node.op == "add" else node.dtype.numpy


def _reduce(node: ir.Reduce, x: Array) -> Array:
    start = primitives.identity(node.op, node.dtype, empty=x.shape[node.axis] == 0)
    wide = _accumulator(node)
    result: Array = _UFUNCS[node.op].reduce(x, node.axis, wide, keepdims=True, initial=start)
    return result.astype(x.dtype)


def _matmul(node: ir.Matmul, inputs: Sequence[Array], valid: tuple[int, ...]) -> Array:
    k = min(inputs[0].shape[-1], inputs[1].shape[-2])
    a, b = (
        _resized(
            x, [*(v if n == m else 1 for n, m, v in zip(t.shape, node.shape, valid[:-2])), *last]
        )
        for t, x, last in zip(node.operands, inputs, [(valid[-2], k), (k, valid[-1])])
    )
    # Doubles hold these sums all but exactly, so the result does not depend on how rows are tiled.
    result: Array = a.astype(np.float64) @ b.astype(np.float64)
    return (result.astype(np.int64) if node.dtype is Type.I32 else result).astype(node.dtype.numpy)
