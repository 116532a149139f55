"""NaNs that an operation makes out of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pypto.backends.interpreter import values
from pypto.ir import tile as ir
from pypto.ir.types import Array

# These pass a NaN on, or relabel bits, but make none.
_INNOCENT = ("convert", "bitcast", "select", "neg", "abs", "min", "max")
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_ADVICE = {
    "sub": "mask with a large finite value, or keep the maximum of an empty row finite",
    "div": "add an epsilon to the divisor; if it overflowed, subtract the maximum before exp",
    "mul": "select with pypto.where, since multiplying by 0 does not mask an infinity",
}


def can_make(node: ir.Tile) -> bool:
    if not node.dtype.is_float:
        return False
    if isinstance(node, ir.Map | ir.Reduce | ir.Scan):
        return node.op not in _INNOCENT
    return isinstance(node, ir.Matmul)


def made(node: ir.Tile, inputs: Sequence[Array], is_nan: Array) -> Array:
    """Which of the result's NaNs came from no NaN."""
    sources: Sequence[Array | np.bool]
    nans: list[Any] = [np.isnan(x) for x in inputs]
    if isinstance(node, ir.Map):
        sources = values.stretched(node.operands, nans, node.shape, is_nan.shape)
    elif isinstance(node, ir.Reduce):
        sources = [nans[0].any(node.axis, keepdims=True)]
    elif isinstance(node, ir.Scan):
        sources = [np.logical_or.accumulate(nans[0], node.axis)]
    else:
        lines = nans[0].any(-1, keepdims=True), nans[1].any(-2, keepdims=True)
        sources = [x.any(tuple(range(x.ndim - 2))) for x in lines]
    for source in sources:
        is_nan = is_nan & ~source
    return is_nan


def explain(node: ir.Tile, inputs: Sequence[Array], fresh: Array) -> tuple[str, str]:
    """How the first of them came about, and what to do."""
    if not isinstance(node, ir.Map):
        return "its terms hold infinities", "keep the operands finite, or mask with pypto.where"
    operands = values.stretched(node.operands, inputs, node.shape, fresh.shape)
    numbers = [f"{float(x[fresh][0]):g}" for x in operands]
    formula = f"{node.op}({', '.join(numbers)})"
    if node.op in _SIGNS:
        formula = f" {_SIGNS[node.op]} ".join(numbers)
    return formula, _ADVICE.get(node.op, "clip the operand, or select with pypto.where")
