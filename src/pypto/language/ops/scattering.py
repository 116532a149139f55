"""Writes at positions that tensors hold, in row-major order.

A negative position is skipped, and one past the end is a fault.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pypto import language
from pypto.ir import scalar
from pypto.ir.builder import Block
from pypto.ir.expr import ZERO, Expr, Int
from pypto.ir.tile import UNBOUNDED, Combine, Ref
from pypto.language import bounds
from pypto.language.choices import per_option
from pypto.language.dtypes import DataType
from pypto.language.memory import Slot
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import constant
from pypto.language.ops.operands import ANY, INTEGERS, NUMBERS, Operand, Scalar
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, coordinates, replaced, splat
from pypto.language.trace import builder, current

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor

_REDUCTIONS: dict[str | None, Combine | None] = {None: None, "add": "add", "multiply": "mul"}
_WIDE_INDICES = (DataType.DT_INT32, DataType.DT_INT64)


def write_at(
    ref: Ref,
    indices: Sequence[Value],
    value: Value,
    valid: Sequence[Int],
    combine: Combine | None = None,
) -> None:
    if ref.buffer in current().packed:
        language.nibbles.scatter(ref, indices, value, valid)
    else:
        builder().scatter(ref, [index.tile for index in indices], value.tile, valid, combine)


def _ends(input: Tensor, *, in_place: bool) -> list[Expr]:
    """A copy has only the rows that an alias claims, however many its storage holds."""
    ends, shape = bounds.ends(input), input._handle.kind.shape
    return (
        ends if in_place else [scalar.minimum(a, current().visible(b)) for a, b in zip(ends, shape)]
    )


def _updated(x: Value, write: Callable[[Ref], None]) -> Value:
    """A private copy of `x`, after `write` has changed it."""
    ref, is_static = builder().local("updated", x.type, x.sizes), UNBOUNDED not in x.shape
    if is_static:
        builder().assign(ref, x.tile)
    else:
        builder().declare(ref)
        builder().store(ref, [0] * x.rank, x.tile)
    write(ref)
    return Value(builder().load(ref, [0] * x.rank, x.shape, x.valid, assigned=is_static))


def _write_through(memory: Slot, is_whole: Expr, write: Callable[[Ref], None], copy: Ref) -> None:
    """Updates the copy of a view, and its parameter too if the view turns out to be all of it."""
    build, sizes = builder(), [size.const for size in copy.shape]
    with build.at(Block(build.block)) as whole:
        write(memory.target())
        build.assign(copy, memory.load([0] * len(sizes), sizes, sizes, inside=False))
    with build.at(Block(build.block)) as part:
        write(copy)
    build.branch(is_whole, whole, part)


def _agree(a: Sequence[SymInt], b: Sequence[SymInt]) -> bool:
    """Whether two shapes are equal as far as is known while compiling."""
    static = ((m, n) for m, n in zip(a, b) if isinstance(m, int) and isinstance(n, int))
    return len(a) == len(b) and all(m == n for m, n in static)


def _require_sizes(op: str, input: Tensor, x: Value, axes: Sequence[int]) -> None:
    """The dynamic ones among these axes of `x`, counted from the end, are those of `input`."""
    for axis in (k - x.rank for k in axes if x.shape[k] == UNBOUNDED):
        size = current().visible(input._handle.kind.shape[axis])
        current().require_equal(size, x.valid[axis], f"{op} needs them equal")


@operation
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None
) -> Tensor:
    """A copy of `input` with `src` written where `index` says along `dim`, as `torch.scatter`.

    With `reduce`, "add" or "multiply", every duplicate contributes; without it, the last wins.
    """
    if check.tensor("scatter", index).dtype not in _WIDE_INDICES:
        raise check.type_error(f"scatter needs an INT32 or INT64 index, not {index.dtype.name}")
    if reduce not in list(_REDUCTIONS):
        raise check.value_error(f"scatter: reduce is None, 'add' or 'multiply', not {reduce!r}")
    if not (check.is_tensor(src) or check.is_scalar(src)):
        raise check.type_error(f"scatter needs a Tensor or a number, but got {check.kind(src)}")
    x = check.read("scatter", input, NUMBERS if reduce else ANY)
    positions, axis = check.read("scatter", index), check.axis("scatter", dim, x.rank)
    check.index_fits("scatter", positions, x, axis)
    bounds.check_indices("scatter", input, axis, positions.tile, _ends(input, in_place=False)[axis])
    target = x.widened() if reduce else x
    if check.is_tensor(src):
        value = check.read("scatter", src)
        check.same_dtype("scatter", input, src)
        check.index_fits("scatter", positions, value, None)
        value = value.window(positions.shape, positions.valid).to(target.type)
    elif reduce:
        value = splat(check.number("scatter", src, input.dtype), target.type, x.rank)
    else:
        value = constant(check.number("scatter", src, input.dtype), input.dtype, x.rank)
    indices, combine = coordinates(positions, axis, positions), _REDUCTIONS[reduce]
    updated = _updated(target, lambda ref: write_at(ref, indices, value, positions.valid, combine))
    return check.result(updated.to(x.type), input.dtype)


@operation
@per_option("input")
def scatter_(
    input: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None
) -> Tensor:
    """Moves the result of `scatter` into `input`, and returns `input`."""
    return check.moved(scatter(input, dim, index, src, reduce=reduce), input)


def _adder(
    op: str, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar
) -> Callable[[Ref], None]:
    """Checks the arguments of `index_add`, and gives what adds them to a buffer."""
    dtype = check.same_dtype(op, check.tensor(op, input, NUMBERS), check.tensor(op, source))
    positions, terms = check.read(op, index, INTEGERS), check.read(op, source)
    axis = check.axis(op, dim, input.dim)
    if positions.rank != 1 or not _agree(replaced(input.shape, axis, *index.shape), source.shape):
        raise RuntimeError(
            f"{op}: an index of shape {index.shape} and a source of shape {source.shape} "
            f"do not fit {input.shape} along dim {dim}"
        )
    positions, terms = check.matched(op, (positions, 0), (terms, axis))
    _require_sizes(op, input, terms, [k for k in range(terms.rank) if k != axis])
    factor, (low, high) = check.number(op, alpha, dtype), terms.type.limits
    if not isinstance(factor, Expr) and not low <= factor <= high:
        raise RuntimeError(f"{op}: {dtype.name} cannot hold an alpha of {factor}")
    terms = terms.widened()
    if factor != 1:
        terms *= splat(factor, terms.type, terms.rank)
    end = _ends(input, in_place=op == "index_add_")[axis]
    bounds.check_indices(op, input, axis, positions.tile, end)
    indices = coordinates(terms, axis, positions.unsqueeze(axis, terms.rank - axis - 1))
    valid = replaced(terms.valid, axis, *positions.valid)
    return lambda ref: write_at(ref, indices, terms, valid, "add")


@operation
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """A copy of `input` with `alpha * source` added to the slices along `dim` in `index`.

    FP16 and BF16 are added in FP32, and each element is rounded once.
    """
    add = _adder("index_add", input, dim, index, source, alpha)
    return check.result(_updated(check.read("index_add", input), add), input.dtype)


@operation
@per_option("input")
def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """`index_add` into the memory of `input`, which it returns."""
    _adder("index_add_", input, dim, index, source, alpha)(input._storage())
    return input


@operation
def index_add_ub(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """The same as `index_add`."""
    return index_add(input, dim, index, source, alpha=alpha)


@operation
@per_option("input")
def index_add__ub(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """Moves the result of `index_add` into `input`, and returns `input`."""
    return check.moved(index_add(input, dim, index, source, alpha=alpha), input)


@operation
@per_option("input")
def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> None:
    """`input[indices] = values`, or `+=`, in the memory of `input`.

    The `indices` are 1-D and equally long, and address the first axes. FP16 and BF16 are added
    in FP32, and each element is rounded once.
    """
    op = "index_put_"
    check.tensor(op, input, NUMBERS if accumulate else ANY)
    lists = [check.read(op, index, INTEGERS) for index in check.sequence(op, indices)]
    rows = check.read(op, values)
    check.same_dtype(op, input, values)
    *lists, rows = check.matched(op, *((x, 0) for x in (*lists, rows)))
    fit = 0 < len(lists) <= input.dim and all(x.shape == rows.shape[:1] for x in lists)
    if not (fit and _agree(input.shape[len(lists) :], values.shape[1:])):
        raise RuntimeError(
            f"{op}: indices of shapes {[list(x.shape) for x in lists]} and values of shape "
            f"{values.shape} do not fit {input.shape}"
        )
    _require_sizes(op, input, rows, range(1, rows.rank))
    places = [x.unsqueeze(after=rows.rank - 1) for x in lists]
    places += [rows.iota(axis) for axis in range(1, rows.rank)]
    valid = [functools.reduce(scalar.minimum, (x.valid[0] for x in lists)), *rows.valid[1:]]
    for axis, (x, end) in enumerate(zip(lists, _ends(input, in_place=True))):
        bounds.check_indices(op, input, axis, x.window(x.shape, valid[:1]).tile, end)
    rows = rows.widened() if accumulate else rows
    write_at(input._storage(), places, rows, valid, "add" if accumulate else None)


@operation
@per_option("input", copies_if_private=True)
def scatter_update(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Writes the rows of `src` into the paged cache `input`, at the row numbers in the 2-D `index`.

    `input` is `[rows, d]` or `[blocks, block_size, 1, d]`, and `dim` is -2. A negative number skips
    its row. A kernel argument is updated in place; the result is the whole updated cache.
    """
    op = "scatter_update"
    rank = check.tensor(op, input).dim
    if check.integer(op, dim) != -2 or rank not in (2, 4):
        raise check.value_error(f"{op} needs dim -2 and 2 or 4 axes, not {dim} and {input.shape}")
    slots = check.static(op, check.read(op, index, (DataType.DT_INT16, *_WIDE_INDICES)))
    rows, outer = check.static(op, check.read(op, src)), rank // 2
    check.same_dtype(op, input, src)
    needed = slots.shape if rank == 4 else (math.prod(slots.shape),)
    enough = rows.rank == rank and all(a <= b for a, b in zip(needed, rows.shape))
    if slots.rank != 2 or not (enough and _agree(input.shape[outer:], rows.shape[outer:])):
        raise RuntimeError(
            f"{op}: an index of shape {index.shape} and src of shape {src.shape} "
            f"do not fit {input.shape}"
        )
    shape, valid = [*slots.shape, *rows.shape[outer:]], [*slots.valid, *rows.valid[outer:]]
    if rank == 2:
        rows = rows.along(0, needed[0], rows.valid[0]).reshape(shape, valid)
    rows = rows.window(shape, valid)
    places = [slots.unsqueeze(after=outer), *(rows.iota(k) for k in range(2, rows.rank))]

    def write(ref: Ref) -> None:
        flat = Ref(ref.buffer, (scalar.product(ref.shape[:outer]), *ref.shape[outer:]))
        write_at(flat, places, rows, valid)

    ref = input._parameter_ref()
    end = scalar.product(_ends(input, in_place=ref is not None)[:outer])
    bounds.check_indices(op, input, 0, slots.tile, end)
    if ref is not None:
        write(ref)
        return input._reference(ref, input)
    x = check.read(op, input, dynamic=True)
    if UNBOUNDED not in x.shape:
        memory, is_whole = input._viewed_parameter()
        if memory and is_whole is not ZERO:
            write = functools.partial(_write_through, memory, is_whole, write)
        return check.result(_updated(x, write), input.dtype)
    private = check.materialised(x, input.dtype)
    write(private._storage())
    return private
