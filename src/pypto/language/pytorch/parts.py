"""Operations that take a tensor apart along an axis, or put one together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pypto.ir.expr import ZERO
from pypto.ir.tile import UNBOUNDED
from pypto.language import dynamic, ops, trace
from pypto.language.ops import operands as check
from pypto.language.ops.rearranging import alike, chained
from pypto.language.ops.value import join, replaced, splat
from pypto.language.pytorch.arguments import Dims, as_view, axes
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor


def length(op: str, input: Tensor, dim: int) -> Any:
    return check.tensor(op, input).shape[check.axis(op, dim, input.dim)]


def static_length(op: str, input: Tensor, dim: int) -> int:
    """That of an axis whose length decides how many results there are."""
    if not isinstance(size := length(op, input, dim), int):
        dynamic.refuse(f"of {op}, along dim {dim}")
    return size


def _require(condition: SymInt, text: str) -> None:
    """A condition on a dynamic axis is tested at the launch."""
    if (holds := trace.integer(condition)) is ZERO:
        raise RuntimeError(text)
    trace.current().require(holds, text)


def _part(op: str, input: Tensor, dim: int, start: SymInt, stop: SymInt) -> Tensor:
    before = [slice(None)] * check.axis(op, dim, input.dim)
    return as_view(op, input[(*before, slice(start, stop))])


@operation
def narrow(input: Tensor, dim: int, start: SymInt, length: SymInt) -> Tensor:
    """So many elements along `dim`, from `start` on."""
    size = check.tensor("narrow", input).shape[check.axis("narrow", dim, input.dim)]
    first = size + start if isinstance(start, int) and start < 0 else start
    fits = (first >= 0) & (length >= 0) & (first + length <= size)
    _require(fits, f"narrow: dim {dim} has no {length} from {start} on")
    return _part("narrow", input, dim, first, first + length)


@operation
def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[SymInt], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cuts the shape along `dim` into parts of one length, but for the last, or of these."""
    text = f"split cannot cut dim {dim} into parts of {split_size_or_sections}"
    if check.is_sequence(split_size_or_sections):
        sizes = check.sequence("split", split_size_or_sections)
        cuts = [0, *itertools.accumulate(sizes)]
        for holds in cuts[-1] == length("split", tensor, dim), *(size >= 0 for size in sizes):
            _require(holds, text)
    else:
        total = static_length("split", tensor, dim)
        _require((step := check.integer("split", split_size_or_sections)) > 0, text)
        cuts = [*range(0, max(total, 1), step), total]
    return tuple(_part("split", tensor, dim, *ends) for ends in itertools.pairwise(cuts))


@operation
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most so many parts. A dynamic axis must be long enough for them all."""
    count, total = check.integer("chunk", chunks), length("chunk", input, dim)
    _require(count > 0, f"chunk needs at least one chunk, but got {count}")
    step = (total + count - 1) // count
    if isinstance(total, int):
        return split(input, max(step, 1), dim)
    last = total - step * (count - 1)
    _require((last > 0) | (total == 0), f"dim {dim} does not give {count} chunks")
    return split(input, [*[step] * (count - 1), last], dim)


@operation
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The slices along `dim`, each without that axis."""
    axis = check.axis("unbind", dim, check.tensor("unbind", input).dim)
    slices = (check.held("unbind", x).squeeze(axis) for x in split(input, 1, axis))
    return tuple(as_view("unbind", check.result(x, input.dtype)) for x in slices)


@operation
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins the valid parts of tensors along `dim`. Other axes are as valid as in the first."""
    parts = [check.held("cat", x) for x in check.sequence("cat", tensors)]
    if len({x.rank for x in parts}) != 1:
        raise RuntimeError(f"cat needs tensors of one rank, but got {[x.shape for x in tensors]}")
    dtype, axis = check.same_dtype("cat", *tensors), check.axis("cat", dim, parts[0].rank)
    for other in replaced(range(parts[0].rank), axis):
        parts = check.matched("cat", *((x, other) for x in parts))
    if len({tuple(replaced(x.shape, axis)) for x in parts}) > 1:
        raise RuntimeError(f"cat cannot join {[x.shape for x in tensors]} along dim {dim}")
    extents = [x.valid[axis] for x in parts]
    shape = replaced(parts[0].shape, axis, min(sum(x.shape[axis] for x in parts), UNBOUNDED))
    valid = replaced(parts[0].valid, axis, sum(extents, ZERO))
    if shape[axis] < UNBOUNDED and all(x.valid[axis].value == x.shape[axis] for x in parts[:-1]):
        return check.result(join(alike(parts), axis).window(shape, valid), dtype)
    return check.result(chained(alike(parts), axis, extents, shape, valid), dtype)


@operation
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = [check.tensor("stack", x) for x in check.sequence("stack", tensors)]
    return cat([x.unsqueeze(check.axis("stack", dim, x.dim + 1)) for x in parts], dim)


@operation
def flip(input: Tensor, dims: Dims) -> Tensor:
    """Reverses the valid elements along each of `dims`."""
    x = check.held("flip", input)
    places = [x.iota(axis) for axis in range(x.rank)]
    for axis in axes("flip", dims, x.rank) if dims not in ([], ()) else ():
        places[axis] = splat(x.valid[axis] - 1, places[axis].type, x.rank) - places[axis]
    return check.result(x.gather(places, x.valid), input.dtype)


@operation
def embedding(input: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` that the integers in `input` name. A negative one gives zeros."""
    return ops.index_select(weight, 0, check.tensor("embedding", input, check.INTEGERS))
