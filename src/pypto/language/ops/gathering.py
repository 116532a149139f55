"""Reads at positions that tensors hold. A negative one reads 0; one past the end is a fault."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pypto.ir.prover import at_most
from pypto.language import bounds
from pypto.language.choices import per_option
from pypto.language.ops import operands as check
from pypto.language.ops.operands import INTEGERS
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, iota, replaced

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


def looked_up(op: str, input: Tensor, x: Value, axis: int, index: Value) -> Value:
    """Checks `index`, and gives what it addresses: `x`, or all rows that an alias leaves out."""
    end = bounds.ends(input)[axis]
    bounds.check_indices(op, input, axis, index.tile, end)
    return x if at_most(end, input._handle.kind.shape[axis]) else Value(input._base()[0])


@operation
@per_option("input", only_reads=True)
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The elements that `index` picks along `dim`, in the shape of `index`, as `torch.gather`."""
    x, positions = check.held("gather", input), check.read("gather", index, INTEGERS)
    axis = check.axis("gather", dim, x.rank)
    check.index_fits("gather", positions, x, axis)
    table = looked_up("gather", input, x, axis, positions)
    return check.result(table.take(axis, positions), input.dtype)


@operation
@per_option("input", only_reads=True)
@per_option("index", only_reads=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that `index` lists. Its one or two axes take the place of `dim`."""
    x = check.held("index_select", input, dynamic=True)
    listed = check.read("index_select", index, INTEGERS, dynamic=True)
    axis = check.axis("index_select", dim, x.rank)
    if listed.rank > 2:
        raise RuntimeError(f"index_select needs a 1-D or 2-D index, but got {index.shape}")
    shape, valid = replaced(x.shape, axis, *listed.shape), replaced(x.valid, axis, *listed.valid)
    table, after = looked_up("index_select", input, x, axis, listed), x.rank - axis - 1
    listed = listed.unsqueeze(axis, after)
    kept = [*range(axis), *range(len(shape) - after, len(shape))]
    indices = [iota(len(shape), k, shape[k], valid[k]) for k in kept]
    indices.insert(axis, listed)
    return check.result(table.gather(indices, valid), input.dtype)
