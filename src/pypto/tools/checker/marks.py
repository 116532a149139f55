"""The shadow of a tile: for each valid element, the fault that it stems from, if any.

Nodes that only move data move marks by the interpreter's own code, in which what lies outside
reads as 0. So `NOTHING` in a result shows where padding has been made valid.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pypto.backends.interpreter import values
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.types import Array

NOTHING = 0  # in a buffer: never written
CLEAN = 1
# A variable's unwritten elements and padding, until the user reads them and so makes a fault.
UNWRITTEN, PADDING = 2, 3
FIRST_FAULT = 4

Marks = Array | None  # None if all is clean
_CLEAN = np.int32(CLEAN)


def dense(marks: Marks, shape: Sequence[int]) -> Array:
    return np.broadcast_to(_CLEAN, shape) if marks is None else marks


def stretches_past(
    tiles: Sequence[ir.Tile], arrays: Sequence[Array], shape: Sequence[int], valid: Sequence[int]
) -> bool:
    """Whether a box of `valid` elements reads an operand outside its valid box."""
    return any(
        have < (need if size == full else min(need, 1))
        for tile, x in zip(tiles, arrays)
        if x.shape != valid
        for have, need, size, full in zip(x.shape, valid, tile.shape, shape)
    )


def sizes(tile: ir.Tile, valid: Sequence[int]) -> list[int]:
    """Its shape as the user knows it: a dynamic axis is as long as it is valid."""
    return [n if size == ir.UNBOUNDED else size for n, size in zip(valid, tile.shape)]


def sticks_out(whole: Sequence[int], offsets: Sequence[int], box: Sequence[int]) -> bool:
    return any(at < 0 or at + n > size for size, at, n in zip(whole, offsets, box))


def propagate(
    node: ir.Tile,
    inputs: Sequence[Array],
    marks: Sequence[Marks],
    valid: tuple[int, ...],
    ints: Callable[[Sequence[Expr]], tuple[int, ...]],
    settle: Callable[[Array, Array], Array],
) -> Marks:
    """The marks of a non-empty pure node, other than a gather.

    `settle` takes marks and the operand that they come from, and replaces `NOTHING` in them.
    """
    if all(m is None for m in marks) and not _exposes(node, inputs, valid, ints):
        return None
    full = [dense(m, x.shape) for m, x in zip(marks, inputs)]
    match node:
        case ir.Map():
            operands = values.stretched(node.operands, full, node.shape, valid)
            data = values.stretched(node.operands, inputs, node.shape, valid)
            if node.op == "select":  # padding on the side that is not chosen is not read
                chosen = np.where(data[0], operands[1], operands[2])
                return np.maximum(settle(operands[0], inputs[0]), settle(chosen, inputs[1]))
            settled = list(map(settle, operands, inputs))
            result: Array = functools.reduce(np.maximum, settled)
            if node.op in ("and", "mul") and not node.dtype.is_float:  # zero absorbs anything
                zeros = [(x == 0) & (m == CLEAN) for x, m in zip(data, settled)]
                return np.where(zeros[0] | zeros[1], _CLEAN, result)
            return result
        case ir.Reduce() | ir.Sort():
            axis = node.axis if isinstance(node, ir.Reduce) else -1
            return np.broadcast_to(full[0].max(axis, keepdims=True, initial=CLEAN), valid)
        case ir.Scan():
            return np.maximum.accumulate(full[0], node.axis)
        case ir.Reinterpret():
            each_byte = np.repeat(full[0], inputs[0].itemsize, -1)
            kept = values.window(
                each_byte, [0] * len(valid), [*valid[:-1], valid[-1] * node.dtype.size]
            )
            return settle(kept.reshape(*valid, -1).max(-1), inputs[0])
        case ir.Matmul():
            return _product(node, inputs, full, valid, settle)
    tails = (x for x, tile in zip(inputs, node.operands) if _has_padding(tile, x))
    return settle(values.compute(node, full, ints), next(tails, inputs[0]))


def _has_padding(tile: ir.Tile, value: Array) -> bool:
    return sizes(tile, value.shape) != list(value.shape)


def _exposes(
    node: ir.Tile,
    inputs: Sequence[Array],
    valid: tuple[int, ...],
    ints: Callable[[Sequence[Expr]], tuple[int, ...]],
) -> bool:
    """False only if the node surely reads no padding."""
    match node:
        case ir.Map():
            return stretches_past(node.operands, inputs, node.shape, valid)
        case ir.Window():
            return sticks_out(inputs[0].shape, ints(node.offsets), valid)
        case ir.Reshape() if node.packs and inputs[0].size == math.prod(valid):
            return False
        case ir.Reshape() | ir.Concat():
            return any(map(_has_padding, node.operands, inputs))
        case ir.Matmul():
            a, b = inputs
            return a.shape[-1] > b.shape[-2] or a.shape[:-2] != b.shape[:-2]
    return False


def _product(
    node: ir.Matmul,
    inputs: Sequence[Array],
    marks: Sequence[Array],
    valid: tuple[int, ...],
    settle: Callable[[Array, Array], Array],
) -> Array:
    (a, b), k = inputs, min(inputs[0].shape[-1], inputs[1].shape[-2])
    rows = marks[0].max(-1, keepdims=True, initial=CLEAN)
    columns = marks[1][..., :k, :].max(-2, keepdims=True, initial=CLEAN)
    # A's K counts. Where B's is shorter, its padding meets the rest of A.
    rows = np.where((a[..., k:] != 0).any(-1, keepdims=True), NOTHING, rows)
    sides = []
    for tile, side in zip(node.operands, (rows, columns)):
        batch = [v if n == m else 1 for n, m, v in zip(tile.shape, node.shape, valid[:-2])]
        sides.append(settle(values.window(side, [0] * side.ndim, [*batch, *side.shape[-2:]]), b))
    return np.broadcast_to(np.maximum(*sides), valid)


def box(mask: Array, origin: Sequence[int] = ()) -> str:
    """The bounds of the true elements, as a subscript."""
    parts = []
    for axis, start in zip(range(mask.ndim), origin or [0] * mask.ndim):
        hits = np.flatnonzero(mask.any(tuple(k for k in range(mask.ndim) if k != axis)))
        low, high = start + int(hits[0]), start + int(hits[-1]) + 1
        parts.append(str(low) if high == low + 1 else f"{low}:{high}")
    return f"[{', '.join(parts)}]"


def subscript(offsets: Sequence[int], extents: Sequence[int]) -> str:
    parts = (str(at) if n == 1 else f"{at}:{at + n}" for at, n in zip(offsets, extents))
    return f"[{', '.join(parts)}]"
