"""Operations that take a tensor apart along an axis, or put one together."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pypto.ir.expr import ZERO, Expr
from pypto.ir.tile import UNBOUNDED
from pypto.language import ops
from pypto.language.ops import operands as check
from pypto.language.ops.value import Value, join, primitive, replaced, splat
from pypto.language.pytorch.arguments import Dims, as_view, axes, same_size
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor


def length(op: str, input: Tensor, dim: int) -> int:
    """That of an axis whose length decides how many results there are, or how large."""
    size = check.tensor(op, input).shape[check.axis(op, dim, input.dim)]
    if not isinstance(size, int):
        raise RuntimeError(f"{op} needs a static length along dim {dim}\nhelp: declare it STATIC")
    return size


def _part(op: str, input: Tensor, dim: int, item: Any) -> Tensor:
    return as_view(op, input[(*[slice(None)] * check.axis(op, dim, input.dim), item)])


@operation
def narrow(input: Tensor, dim: int, start: SymInt, length: int) -> Tensor:
    """So many elements along `dim`, from `start` on."""
    size = check.tensor("narrow", input).shape[check.axis("narrow", dim, input.dim)]
    first = size + start if isinstance(start, int) and start < 0 else start
    if isinstance(size - first, int) and not 0 <= first <= size - length:
        raise RuntimeError(f"narrow: dim {dim} of {input.shape} has no {length} from {start} on")
    return _part("narrow", input, dim, slice(first, first + length))


@operation
def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cuts the shape along `dim` into parts of one length, but for the last, or of these."""
    total, wanted = length("split", tensor, dim), split_size_or_sections
    if check.is_sequence(wanted):
        sizes = check.integers("split", wanted)
    else:
        step = check.integer("split", wanted)
        sizes = [min(step, total - start) for start in range(0, total, step)] if step > 0 else [-1]
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise RuntimeError(f"split cannot cut dim {dim} of {tensor.shape} into parts of {wanted}")
    cuts = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(_part("split", tensor, dim, slice(*cut)) for cut in cuts)


@operation
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most so many parts."""
    if (count := check.integer("chunk", chunks)) < 1:
        raise RuntimeError(f"chunk needs at least one chunk, but got {count}")
    return split(input, -(-length("chunk", input, dim) // count), dim)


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
    for x in tensors[1:]:
        for sizes in replaced(list(zip(tensors[0].shape, x.shape)), axis):
            same_size("cat", *sizes)
    if len({x.type for x in parts}) > 1:
        parts = [x.widened() for x in parts]
    starts = list(itertools.accumulate((x.valid[axis] for x in parts), initial=ZERO))
    shape = replaced(parts[0].shape, axis, min(sum(x.shape[axis] for x in parts), UNBOUNDED))
    valid = replaced(parts[0].valid, axis, starts[-1])
    if all(x.valid[axis].value == x.shape[axis] for x in parts[:-1]) and shape[axis] < UNBOUNDED:
        return check.result(join(parts, axis).window(shape, valid), dtype)
    # Where a part starts is known only at run time, so each is shifted over those before it.
    joined = parts[0].window(shape, valid)
    for part, start in zip(parts[1:], starts[1:]):
        shifted = part.window(shape, valid, replaced([ZERO] * part.rank, axis, -start))
        place = joined.iota(axis)
        joined = primitive("select", place < _like(place, start), joined, shifted, valid=valid)
    return check.result(joined, dtype)


def _like(place: Value, number: Expr) -> Value:
    return splat(number, place.type, place.rank)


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
        places[axis] = _like(places[axis], x.valid[axis] - 1) - places[axis]
    return check.result(x.gather(places, x.valid), input.dtype)


@operation
def embedding(input: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` that the integers in `input` name. A negative one gives zeros."""
    return ops.index_select(weight, 0, check.tensor("embedding", input, check.INTEGERS))
