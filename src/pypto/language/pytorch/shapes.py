"""Operations that add, drop, merge and stretch axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pypto.ir import scalar
from pypto.ir.tile import UNBOUNDED
from pypto.language import ops, trace
from pypto.language.ops import operands as check
from pypto.language.ops.value import replaced
from pypto.language.pytorch.arguments import Dims, as_view, axes, same_size
from pypto.language.pytorch.registry import operation
from pypto.language.symbolic import SymbolicScalar

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor


@operation
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """Drops the axes of static length 1 among `dim`, or among all. One axis always stays."""
    x = check.held("squeeze", input)
    single = [axis for axis in axes("squeeze", dim, x.rank) if x.shape[axis] == 1]
    return as_view("squeeze", check.result(x.squeeze(*single), input.dtype))


@operation
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim`. The valid elements come first in that axis."""
    rank = check.tensor("flatten", input).dim
    first, last = (check.axis("flatten", dim, rank) for dim in (start_dim, end_dim))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if first == last:
        return input
    shape, valid = (
        [*sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :]]
        for sizes in (input.shape, input.valid_shape)
    )
    is_whole = tuple(input._handle.valid()) == input._handle.kind.shape
    return as_view("flatten", input.reshape(shape, valid_shape=None if is_whole else valid))


@operation
def unflatten(input: Tensor, dim: int, sizes: Sequence[SymInt]) -> Tensor:
    """Splits the axis `dim` into axes of these `sizes`, of which one may be -1."""
    axis = check.axis("unflatten", dim, check.tensor("unflatten", input).dim)
    return reshaped("unflatten", input, replaced(input.shape, axis, *sizes))


@operation
def movedim(input: Tensor, source: int, destination: int) -> Tensor:
    """Moves one axis, and keeps the order of the others."""
    order = list(range(check.tensor("movedim", input).dim))
    old, new = (check.axis("movedim", dim, len(order)) for dim in (source, destination))
    order.insert(new, order.pop(old))
    return as_view("movedim", ops.permute(input, order))


@operation
def broadcast_to(input: Tensor, size: Sequence[SymInt]) -> Tensor:
    """Stretches the axes of length 1, and new leading ones, to `size`. -1 keeps an axis."""
    return expanded("broadcast_to", input, check.sequence("broadcast_to", size))


def expanded(
    op: str, input: Tensor, sizes: Sequence[Any], extents: Sequence[SymInt] | None = None
) -> Tensor:
    """Of a stretched axis, so much is valid as `extents` says, or else all."""
    x, added = check.held(op, input), len(sizes) - input.dim
    if added < 0:
        raise RuntimeError(f"{op} cannot stretch {input.shape} to {list(sizes)}")
    x = x.ranked(len(sizes))
    shape, valid = list(x.shape), list(x.valid)
    for axis, size in enumerate(map(trace.integer, sizes)):
        if axis >= added and size.value == -1:
            continue
        (x,) = check.narrowed([x], axis - x.rank, size)
        if x.shape[axis] != 1:
            same_size(op, sizes[axis], input.shape[axis - added])
        elif (size.value or 0) < 0:
            raise RuntimeError(f"{op} cannot stretch {input.shape} to {list(sizes)}")
        elif size.value == 1:
            shape[axis], valid[axis] = 1, x.valid[axis]
        else:
            shape[axis] = UNBOUNDED if size.value is None else size.value
            valid[axis] = trace.integer(extents[axis]) if extents else size
    return as_view(op, check.result(x.broadcast(shape, valid), input.dtype))


@operation
def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Repeats each element along `dim`, or of the flattened tensor, in its place."""
    op, count = "repeat_interleave", check.integer("repeat_interleave", repeats)
    source = flatten(input) if dim is None else check.tensor(op, input)
    return _repeated(op, source, check.axis(op, dim or 0, source.dim), count, inside=True).clone()


@operation
def tile(input: Tensor, dims: Sequence[int]) -> Tensor:
    """Repeats the whole tensor so many times along each of its last axes, or of new ones."""
    counts, x = check.integers("tile", dims), check.held("tile", input)
    result = check.result(x.ranked(max(x.rank, len(counts))), input.dtype)
    for axis, count in enumerate(counts, result.dim - len(counts)):
        result = _repeated("tile", result, axis, count, inside=False)
    return result.clone()


def _repeated(op: str, input: Tensor, axis: int, count: int, inside: bool) -> Tensor:
    """Merges a stretched axis into `axis`, as its inner or its outer part."""
    if count < 0:
        raise RuntimeError(f"{op} cannot repeat anything {count} times")
    if count == 1:
        return input
    sizes = replaced([-1] * (input.dim + 1), axis + inside, count)
    return flatten(expanded(op, input.unsqueeze(axis + inside), sizes), axis, axis + 1)


def reshaped(op: str, input: Tensor, sizes: Sequence[SymInt]) -> Tensor:
    """Unlike `reshape`, it leaves padding as padding, and so cannot mix that in among elements."""
    result = input.reshape(list(sizes))
    old, new, valid = input._handle.kind.shape, result._handle.kind.shape, input._handle.valid()
    if tuple(valid) == old:
        return as_view(op, result)
    # The axes from `first` on and before the last `kept` are those that change.
    most = min(len(old), len(new)) - 1
    first = next((k for k in range(most) if old[k] is not new[k]), most)
    kept = next((k for k in range(most - first) if old[~k] is not new[~k]), most - first)
    inner, runs = old[first + 1 : len(old) - kept], new[first + 1 : len(new) - kept]
    count, run = valid[first] * scalar.product(inner), scalar.product(runs)
    whole = [scalar.equal(*pair) for pair in zip(inner, valid[first + 1 :])]
    text = f"{op} would mix the padding of a tile among its elements"
    advice = "give pypto.reshape a valid_shape, or use flatten"
    trace.current().require(
        scalar.logical_and(*whole, scalar.equal(scalar.remainder(count, run), 0)),
        f"{text}\nhelp: {advice}",
    )
    extents = [*valid[:first], scalar.divide(count, run), *runs, *valid[len(old) - kept :]]
    box = input.reshape(result.shape, valid_shape=[*map(SymbolicScalar._of, extents)])
    return as_view(op, box)
