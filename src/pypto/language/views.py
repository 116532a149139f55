"""Moving data without computing on it: views, stores and reshapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pypto.error import FeError, PyptoError, unknown_keyword
from pypto.ir import reshapes, scalar, unbounded
from pypto.ir.builder import Block, user_position
from pypto.ir.expr import MAX_EXTENT, ZERO, Expr, expr
from pypto.ir.tile import UNBOUNDED, Combine, Tile
from pypto.ir.types import Type
from pypto.language import bounds, choices, dtypes, dynamic, ops, pitfalls, trace
from pypto.language.cells import Alias, Cell, Kind, Reference
from pypto.language.choices import per_option
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.extensions import Extension
from pypto.language.handle import Handle
from pypto.language.memory import Slot, Storage
from pypto.language.observing import observed
from pypto.language.ops import operands as check
from pypto.language.ops.packing import pack_nibbles, unpack_nibbles
from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr
from pypto.language.tensor import Tensor, sequence

__all__ = ["assemble", "atomic_add", "clone", "reshape", "unsqueeze", "view"]

# In a kernel these count 4-bit elements, and a tile holds one code in each byte.
NIBBLES = check.FP4 | {DataType.DT_INT4, DataType.DT_HF4}
_TO_FILL = "to broadcast it, use expand; to write a part, give only its start: `out[0:] = v`"


def _per_axis(what: str, items: object, rank: int) -> list[Any]:
    entries = sequence(what, items)
    if len(entries) != rank:
        raise FeError(ValueError(f"{what} needs {rank} entries, one per axis, but is {entries}"))
    return entries


def _integers(what: str, items: object, rank: int) -> list[Expr]:
    return [trace.integer(item) for item in _per_axis(what, items, rank)]


def _sizes(shape: Sequence[Any], problem: str) -> list[Expr]:
    """`problem` is why PyPTO refuses a size that is known only at run time."""
    sizes, now = [SymbolicScalar(size) for size in shape], trace.current()
    if not all(size.is_concrete() for size in sizes):
        if not now.takes_whole_tensors:
            raise FeError(ValueError(f"{problem}, got {list(shape)}"))
        now.uses(Extension.DYNAMIC_OPERAND)
    return [expr(n.concrete()) if n.is_concrete() else trace.integer(n) for n in sizes]


@observed
@per_option("input", only_reads=True)
def view(
    input: Tensor,
    shape: Sequence[SymInt] | None = None,
    offsets: Sequence[SymInt] | None = None,
    *,
    valid_shape: Sequence[SymInt] | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """The box of size `shape` at `offsets` of `input` as it is now, or its bytes as `dtype`.

    As much of the box is valid as lies in the valid part of `input`, unless `valid_shape` says
    otherwise. Elements outside `input` read as 0, but an offset from a tensor's data that puts
    valid elements past its end is an error.
    """
    handle = check.tensor("view", input)._handle
    if dtype is not None:
        return _reinterpreted(input, check.supported("view", dtype))
    kind, rank = handle.kind, input.dim
    sizes = _per_axis("the shape of a view", shape, rank)
    origin = _integers("the offsets of a view", offsets, rank)
    valid = None if _omitted(valid_shape) else _valid_extents(valid_shape, kind)
    whole = tuple(map(to_expr, sizes)) == kind.shape and set(origin) == {ZERO}
    if whole and not kind.is_static and valid in (None, list(kind.shape)):
        now = trace.current()
        return Tensor._holding(
            Handle(kind, Reference(now, kind, now.here(), handle.cell.slot(kind)))
        )
    lengths = _sizes(sizes, "the shape of a view must be constant")
    box = unbounded.capacity(lengths)
    if not box or min(box) < 0 or math.prod(n.value or 1 for n in lengths) > MAX_EXTENT:
        raise FeError(ValueError(f"a view cannot have the shape {list(lengths)}"))
    if UNBOUNDED in box:
        inside = (extent - scalar.tame(at) for extent, at in zip(handle.valid(), origin))
        valid = [*map(scalar.minimum, valid or inside, lengths)]
    tile, base = handle.window(origin, box, valid), input._underlying()
    bounds.check_view(input, origin, tile.valid)
    base = base._replace(origin=[a + b for a, b in zip(base.origin, origin)])
    return Tensor._of(tile, kind.dtype, kind.format, base)


def _omitted(valid_shape: object) -> bool:
    return valid_shape is None or not sequence("valid_shape", valid_shape)


def _valid_extents(valid_shape: object, source: Kind) -> list[Expr]:
    extents = _per_axis("the valid_shape of a view", valid_shape, len(source.shape))
    for extent, size in zip(extents, source.capacity):
        spelt = SymbolicScalar(extent)
        if spelt.is_immediate() and spelt.concrete() > size:
            text = f"the valid_shape {extents} of a view exceeds its source, which is a {source}"
            raise FeError(ValueError(text))
    return [trace.integer(extent) for extent in extents]


def _reinterpreted(input: Tensor, dtype: DataType) -> Tensor:
    builder, tile, target = trace.builder(), input._tile(), dtypes.storage(dtype)
    old, new = (4 if d in NIBBLES else 8 * dtypes.bytes_of(d) for d in (input.dtype, dtype))
    if any(n * old % new for n in (tile.shape[-1], tile.valid[-1].value or 0)):
        text = f"the last axis of a {input._handle.kind} is no whole number of {dtype.name}"
        raise FeError(ValueError(text))
    if old == 4 != new:
        tile = pack_nibbles(tile)
    if tile.dtype is Type.BOOL:
        tile = builder.convert(tile, Type.U8)
    tile = builder.convert(
        builder.bitcast(tile, Type.U8 if target is Type.BOOL else target), target
    )
    return Tensor._of(unpack_nibbles(tile) if new == 4 != old else tile, dtype, input.format)


@observed
def assemble(*args: Any, parallel: bool = False, **named: Any) -> None:
    """`assemble(src, offsets, dst)` writes the valid region of `src` into `dst` at `offsets`.

    `assemble([(src, offsets), ...], dst)` does so for each pair in turn. What overhangs `dst` is
    dropped, but starting past its end is an error. `parallel` promises that writes do not overlap.
    """
    keywords = "src", "srcs", "offsets", "dst"
    given = [*args, *(named.pop(key) for key in keywords if key in named)]
    if named:
        raise PyptoError.of(unknown_keyword("assemble", min(named), [*keywords, "parallel"]))
    if len(given) not in (2, 3):
        raise check.type_error("assemble takes (src, offsets, dst) or ([(src, offsets), ...], dst)")
    for src, offsets in [given[:2]] if len(given) == 3 else sequence("the pieces", given[0]):
        _store("assemble", src, offsets, given[-1], None)


@observed
def atomic_add(src: Tensor, offsets: Sequence[SymInt], dst: Tensor) -> None:
    """Adds the valid region of `src` to `dst` at `offsets`. Overlapping additions all land."""
    _store("atomic_add", check.tensor("atomic_add", src, check.NUMBERS), offsets, dst, "add")


@per_option("dst")
def _store(op: str, src: Tensor, offsets: object, dst: Tensor, combine: Combine | None) -> None:
    source, target = (check.tensor(op, tensor)._handle.kind for tensor in (src, dst))
    if not source.is_static and combine is None:
        text = f"Assemble: shape of src tensor requires integer sizes, but it is {src.shape}"
        trace.current().use_dynamic_axis(text, src.name)
    if source.dtype is not target.dtype or len(source.shape) != len(target.shape):
        raise RuntimeError(f"{op} needs one dtype and rank, but writes a {source} to a {target}")
    if source.format is not target.format:
        raise RuntimeError(f"{op} needs one format, but writes {src.format} to {dst.format}")
    origin, tile = _integers(f"the offsets of {op}", offsets, dst.dim), src._tile()
    dst._target().slot().store(origin, tile, combine)
    bounds.check_store(op, dst, origin, tile.valid)


@observed
def move(source: Tensor, target: Tensor) -> None:
    if not isinstance(source, Tensor):
        text = f"only a tensor can be moved into a tensor, not {source!r}"
        raise FeError(TypeError(text + "\nhelp: use the method fill_" * check.is_scalar(source)))
    if source._handle is not target._handle:
        _move(source, target)


@per_option("target")
def _move(source: Tensor, target: Tensor) -> None:
    if target._handle.is_parameter:
        _move_to_parameter(source, target)
    elif source._handle is not target._handle:
        target._target().move(source._handle)


@per_option("source", only_reads=True)
def _move_to_parameter(source: Tensor, target: Tensor) -> None:
    handle, parameter, value = target._handle, target._handle.owner, source._handle
    now, kind, given = parameter.trace, parameter.kind, value.kind
    storage, is_displaced = parameter.slot(kind).storage, handle.type != kind
    if value.storage is storage:
        if is_displaced:
            target._target().reinstate()
        return
    if not (given.is_static and kind.is_static):
        reason = f"the value must have as many elements as '{target.name}'\nhelp: {_TO_FILL}"
        if len(given.shape) == len(kind.shape):
            require_filled(source, target, range(len(kind.shape)), kind.shape.__getitem__)
        elif now.has_whole_tensors:
            now.require_equal(now.visible(kind.count), now.visible(given.count), reason)
        else:
            pitfalls.require(lambda: scalar.equal(kind.count, given.count), reason)
    is_misfit = _is_misfit(given, kind)
    is_partial = ZERO
    if is_misfit:
        is_partial = scalar.logical_or(*map(scalar.less, value.valid(), given.shape))
        # What a loop accumulates may yet turn out to be a tail, which is meant for the caller.
        if now.guesses.assume_zero(is_partial, None if is_displaced else now.block):
            target._target().displace(value)
            _refuse_unless_read(given, kind, ZERO, storage, handle.cell)
            return
    converted = source if source.dtype is kind.dtype else ops.cast(source, kind.dtype)
    target._target().reinstate()
    _write_parameter(converted._handle, handle.slot(), kind)
    loop = now.loop_inside(now.start.block)
    if not is_misfit or (loop and loop.encloses(storage.last_reader)):
        return
    is_tail = all(a >= b for a, b in zip(given.capacity, kind.capacity))
    if now.block is now.start.block and not is_tail:
        # It may be meant for the caller or for the name, so both get it.
        target._target().displace(value)
    _refuse_unless_read(given, kind, is_partial, storage, handle.cell)


def require_filled(
    source: Tensor, target: Tensor, axes: Iterable[int], length: Callable[[int], Expr]
) -> None:
    """A result of whole tensors must have these lengths, where PyPTO's own stores may drop data."""
    now, shape = trace.current(), source._handle.kind.shape

    def fills(axis: int) -> Expr:
        return scalar.equal(length(axis), shape[axis])

    for axis in axes:
        reason = f"the value must fill axis {axis} of '{target.name}'\nhelp: {_TO_FILL}"
        if now.has_whole_tensors:
            now.require_equal(now.visible(length(axis)), source._handle.valid()[axis], reason)
        elif shape[axis].value in (None, 1):  # Any other value may be a tile.
            pitfalls.require(functools.partial(fills, axis), reason)


def _is_misfit(given: Kind, kind: Kind) -> bool:
    """Whether the element counts are known to differ, and not just by the padding of NZ."""
    if not (given.shape and given.is_static and kind.is_static) or given.count is kind.count:
        return False
    padded = next((x for x in (kind, given) if x.format is TileOpFormat.TILEOP_NZ), None)
    if padded is None or len(given.shape) != len(kind.shape):
        return True
    # A block has 16 rows of 32 bytes.
    columns = 64 if padded.dtype in NIBBLES else 32 // dtypes.bytes_of(padded.dtype)
    axes = zip(given.capacity[::-1], kind.capacity[::-1], [columns, 16, *[1] * len(kind.shape)])
    return any(abs(a - b) >= block for a, b, block in axes)


def _refuse_unless_read(
    given: Kind, kind: Kind, is_partial: Expr, parameter: Storage, holder: Cell
) -> None:
    """A whole store of another size is a mistake, unless it only lends its value to the name."""

    def reads() -> int:
        return sum(slot.storage.reads for slot in holder.slots.values())

    def writes() -> int:
        """Those to a parameter's stand-in, which are lost."""
        storages = (slot.storage for slot in holder.slots.values())
        return sum(storage.version for storage in storages if storage is not parameter)

    now = trace.current()
    point, position, before, written = now.mark(), user_position(), reads(), writes()
    advice = "use expand_clone to broadcast it, or give offsets, as in `out[0:, :] = v`"

    def refuse() -> None:
        if reads() == before:
            with now.at(point):
                text = f"a {given} does not fit the parameter, a {kind}\nhelp: {advice}"
                now.require(is_partial if writes() == written else ZERO, text, position)

    parameter.unless_read.append(refuse)


def _write_parameter(source: Handle, target: Slot, kind: Kind) -> None:
    """Stores in row-major order if the element counts agree, and otherwise what fits."""
    now, shape = trace.current(), source.kind.shape
    same_count = now.visible(scalar.equal(source.kind.count, kind.count))
    if len(shape) != len(kind.shape):
        if same_count is ZERO or not shape:
            now.refuse_launch(
                FeError(ValueError(f"a {source.kind} does not fit the parameter, a {kind}"))
            )
        else:
            _write_flat(source, target, kind)
    elif same_count is ZERO or shape[1:] == kind.shape[1:]:
        _write_clipped(source, target)
    elif same_count.value:
        _write_flat(source, target, kind)
    else:
        flat, clipped = Block(now.block), Block(now.block)
        with now.builder.at(flat):
            _write_flat(source, target, kind)
        with now.builder.at(clipped):
            _write_clipped(source, target)
        now.builder.branch(same_count, flat, clipped)


def _write_clipped(source: Handle, target: Slot) -> None:
    tile = source.read()
    target.store([ZERO] * len(tile.shape), tile)
    bounds.check_move(target.ref(), tile.valid)


def _write_flat(source: Handle, target: Slot, kind: Kind) -> None:
    now, cell = trace.current(), source.cell
    tile: Tile
    if isinstance(cell, Alias) and cell.in_parameter:
        # In the target's own layout, the passes can see that this is a plain copy.
        shape = [now.visible(size) for size in kind.shape]
        tile = cell.memory.reshaped(shape).load(
            [0] * len(shape), kind.capacity, shape, inside=False
        )
    else:
        tile = source.read()
        target = target.reshaped([now.visible(size) for size in source.kind.shape])
    target.store([ZERO] * len(tile.shape), tile)


@observed
def reshape(
    input: Tensor,
    shape: Sequence[SymInt],
    *,
    valid_shape: Sequence[SymInt] | None = None,
    inplace: bool = False,
) -> Tensor:
    """The elements in row-major order under another shape, in which one size may be -1.

    The result is fully valid unless `valid_shape` is given; if that holds as many elements as the
    input's valid box, they are packed into it. With `inplace` it shares the input's memory, and
    the shape may be symbolic.
    """
    kind, sizes = check.tensor("reshape", input)._handle.kind, sequence("the shape", shape)
    if inplace:
        if not _omitted(valid_shape):
            text = "Reshape(Inplace=true) is not supported for tensors derived from dynamic view"
            raise FeError(ValueError(f"{text}: an in-place reshape takes no valid_shape"))
        return _aliased(input, [trace.integer(size) for size in sizes])
    problem = "reshape() requires integer shape when using non-inplace reshape"
    lengths = _sizes(sizes, problem)
    if not kind.is_static or any(size.terms for size in lengths):
        if not _omitted(valid_shape):
            dynamic.refuse("of a reshape with a valid_shape")
        return _reshaped_dynamically(input, lengths)
    tile, box = input._held(), [size.const for size in _completed(lengths, kind.count)]
    if math.prod(box) != kind.count.value:
        raise RuntimeError(f"a {kind} cannot be reshaped to {lengths}: the element counts differ")
    extents = [] if valid_shape is None else sequence("valid_shape", valid_shape)
    valid = _integers("valid_shape", extents, len(box)) if extents else None
    if any(x == -1 for x in extents if not isinstance(x, SymbolicScalar)):
        raise FeError(ValueError(f"the valid_shape {valid_shape} of a reshape cannot hold -1"))
    result = trace.builder().reshape(tile, box, valid, packs=valid is not None)
    return Tensor._of(result, kind.dtype, kind.format)


@per_option("input", only_reads=True)
def _reshaped_dynamically(input: Tensor, sizes: Sequence[Expr]) -> Tensor:
    """A dynamic axis that is split or merged has no capacity to reshape, but its memory has."""
    now, x = trace.current(), check.held("reshape", input)
    old = [now.axes.canonical(size) for size in x.sizes]
    new = _completed([now.axes.canonical(size) for size in sizes], count := scalar.product(old))
    now.require_equal(count, scalar.product(new), "a reshape keeps the number of elements")
    box, lengths = unbounded.capacity(new), [[n for n in shape if n.terms] for shape in (old, new)]
    is_same = lengths[0] == lengths[1] or len(lengths[0]) == 1
    if is_same and reshapes.keeps_unbounded(x.shape, box):
        return check.result(x.reshape(box, new), input.dtype)
    source = input
    if not isinstance(input._handle.cell, Alias) or input._handle.cell.is_unrounded:
        is_wide = x.type is not dtypes.storage(input.dtype)
        source = check.materialised(x, DataType.DT_FP32 if is_wide else input.dtype)
    kind = source._handle.kind
    memory = source._handle.cell.slot(kind)
    shape = [now.axes.canonical(size) for size in new]
    return Tensor._of(
        memory.reshaped(shape).load([0] * len(box), box, new, inside=False), input.dtype
    )


@per_option("input")
def _aliased(input: Tensor, shape: Sequence[Expr]) -> Tensor:
    count = trace.current().visible(input._handle.kind.count)
    alias = input._target().alias(_completed(shape, count))
    choices.number(input)  # the memory takes the number that selectors may hold for it already
    return Tensor._holding(alias)


def _completed(shape: Sequence[Expr], count: Expr) -> list[Expr]:
    """`shape` with its -1 worked out."""
    known = [size for size in shape if size.value != -1]
    if not shape or len(known) < len(shape) - 1 or any((size.value or 0) < 0 for size in known):
        raise FeError(ValueError(f"a tensor cannot be reshaped to {list(shape)}"))
    others = scalar.product(known)
    exact = scalar.exact_quotient(count, others) if others.terms else None
    rest = scalar.divide(count, others) if exact is None else exact
    return [rest if size.value == -1 else size for size in shape]


@observed
def clone(input: Tensor) -> Tensor:
    """An independent copy."""
    return Tensor._of(check.tensor("clone", input)._held(), input.dtype, input.format)


@observed
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts an axis of length 1 at `dim`, in the shape and in the valid shape."""
    tile = check.tensor("unsqueeze", input)._held()
    k = check.axis("unsqueeze", dim, input.dim + 1)
    shape, valid = ((*sizes[:k], 1, *sizes[k:]) for sizes in (tile.shape, tile.valid))
    return Tensor._of(trace.builder().reshape(tile, shape, valid), input.dtype, input.format)
