"""Memory that holds two 4-bit codes in each byte, as the parameters of 4-bit types do.

The language addresses such memory in codes, and the IR in bytes. So a read here loads bytes and
unpacks them, and a write packs. Where the rows of a layout do not begin at whole bytes, each code
is found by its row-major position instead.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Int, exprs
from pypto.ir.tile import UNBOUNDED, Ref, Tile
from pypto.ir.types import Type
from pypto.language.memory import Storage
from pypto.language.ops.packing import pack_nibbles, unpack_nibbles
from pypto.language.ops.value import Value, iota, primitive, splat
from pypto.language.trace import Point, Trace, builder, current


class PackedStorage(Storage):
    """Its layouts count codes, so none of them may appear in the IR."""

    def __init__(self, trace: Trace, ref: Ref, home: Point | None = None) -> None:
        super().__init__(trace, ref, home)
        self.assigned_only = False
        trace.packed.add(ref.buffer)

    @classmethod
    def holding(cls, trace: Trace, memory: Ref, home: Point | None = None) -> PackedStorage:
        """The codes in a layout of bytes."""
        return cls(trace, Ref(memory.buffer, (*memory.shape[:-1], 2 * memory.shape[-1])), home)

    def load(
        self,
        ref: Ref,
        offsets: Sequence[Int],
        shape: Sequence[int],
        valid: Sequence[Int],
        *,
        assigned: bool,
    ) -> tuple[Tile, ir.Load]:
        box = Box.load(ref, offsets, shape, valid)
        codes = box.codes().tile
        self.trace.unpacked[codes] = box
        assert isinstance(box.pairs.tile, ir.Load)
        return codes, box.pairs.tile

    def store(
        self, ref: Ref, offsets: Sequence[Int], value: Tile, combine: ir.Combine | None = None
    ) -> None:
        assert combine is None, "4-bit types have no arithmetic in place"
        _store(ref, tuple(map(scalar.tame, offsets)), Value(value))

    def assign(self, ref: Ref, value: Tile | None) -> None:
        builder().declare(_in_bytes(self.ref))
        if value:
            self.store(ref, [0] * len(ref.shape), value)

    def duplicate(self, ref: Ref, shape: Sequence[Expr], home: Point) -> tuple[Storage, Ref]:
        # The rows begin at whole bytes just if those of `ref` do, so that its loads fit the copy.
        if _has_whole_rows(ref):
            memory = builder().local("local", Type.U8, [*shape[:-1], _byte_count(shape[-1])])
            storage = self.holding(self.trace, memory, home)
            return storage, storage.ref
        memory = builder().local("local", Type.U8, [_byte_count(scalar.product(shape))])
        return self.holding(self.trace, memory, home), Ref(memory.buffer, tuple(shape))

    def adopt(self, load: ir.Load, ref: Ref) -> None:
        load.ref = _in_bytes(ref)


@dataclass(frozen=True)
class Box:
    """A snapshot of a box of codes in `ref`, as the bytes that it touches.

    The box begins in the nibble `parity` of the first column of `pairs`. If the rows of `ref` are
    not whole bytes, `pairs` is all of the memory instead, and `parity` is None.
    """

    ref: Ref
    offsets: tuple[Expr, ...]
    shape: tuple[int, ...]
    valid: tuple[Expr, ...]
    pairs: Value
    parity: Expr | None

    @staticmethod
    def load(ref: Ref, offsets: Sequence[Int], shape: Sequence[int], valid: Sequence[Int]) -> Box:
        origin, memory = tuple(map(scalar.tame, offsets)), _in_bytes(ref)
        extents = tuple(scalar.clamp(extent, ZERO, size) for extent, size in zip(valid, shape))
        parity: Expr | None = None
        if _has_whole_rows(ref):
            first, parity = _byte_and_parity(origin[-1])
            width = shape[-1] if shape[-1] == UNBOUNDED else (shape[-1] + parity.hi + 1) // 2
            count = _byte_count(extents[-1] + parity * scalar.less(0, extents[-1]))
            pairs = builder().load(
                memory, [*origin[:-1], first], [*shape[:-1], width], [*extents[:-1], count]
            )
        else:
            pairs = builder().load(memory, [0], _capacity(memory), memory.shape)
        return Box(ref, origin, tuple(shape), extents, Value(pairs), parity)

    @property
    def is_whole_bytes(self) -> bool:
        return self.parity is ZERO and _is_even(self.valid[-1])

    def codes(self) -> Value:
        # A tile with a dynamic axis cannot be reshaped.
        if self.parity is None or UNBOUNDED in self.shape:
            return self._pick(_coordinates(self.shape, self.valid), self.valid)
        return _unpacked(self.pairs, self.parity, self.shape[-1], self.valid[-1])

    def gather(self, indices: Sequence[Value], valid: Sequence[Int]) -> Value:
        """Does what `Value.gather` does to the codes, but unpacks only those that it picks."""
        if not (self.is_whole_bytes and _names_rows(indices)):
            return self._pick(indices, valid)
        length, extent = indices[-1].shape[-1], exprs(valid)[-1]
        columns = iota(len(valid), len(valid) - 1, (length + 1) // 2)
        pairs = self.pairs.gather([*indices[:-1], columns], [*valid[:-1], _byte_count(extent)])
        return _unpacked(pairs, ZERO, length, extent)

    def _pick(self, indices: Sequence[Value], valid: Sequence[Int]) -> Value:
        *rows, last = places = [index.to(Type.I64) for index in indices]
        if self.parity is None:
            moved = [x + _number(offset, x) for x, offset in zip(places, self.offsets)]
            position = _position(self.ref, moved)
            rows, last = [], _inside(places, self.valid).select(position, -1)
        elif not self.is_whole_bytes:
            position = last + _number(self.parity, last)
            last = _inside([last], self.valid[-1:]).select(position, -1)
        pairs = self.pairs.gather([*rows, last >> 1], valid)
        return pairs >> ((last & 1) << 2).to(Type.U8) & 15


def scatter(ref: Ref, indices: Sequence[Value], value: Value, valid: Sequence[Int]) -> None:
    """Does what `Builder.scatter` does, in a layout of codes."""
    memory, extent = _in_bytes(ref), exprs(valid)[-1]
    shape = [max(sizes) if 0 not in sizes else 0 for sizes in zip(*(x.shape for x in indices))]
    codes = value.broadcast(shape, valid)

    def write(places: Sequence[Value], pairs: Value) -> None:
        builder().scatter(memory, [place.tile for place in places], pairs.tile, pairs.valid)

    if _has_whole_rows(ref) and _names_rows(indices) and _is_even(extent):
        pairs = Value(pack_nibbles(codes.tile))
        write([*indices[:-1], pairs.iota(pairs.rank - 1)], pairs)
        return
    places = [index.to(Type.I64) for index in indices]
    *rows, last = places if _has_whole_rows(ref) else [_position(ref, places)]
    # The low nibbles go first and then the high ones, so no write undoes its neighbour's.
    for parity, kept in enumerate([0xF0, 0x0F]):
        whole = builder().load(memory, [0] * len(memory.shape), _capacity(memory), memory.shape)
        old = Value(whole).gather([*rows, last >> 1], valid)
        column = (last & 1).eq(parity).select(last >> 1, -1)
        write([*rows, column], codes << 4 * parity | old & kept)


def _store(ref: Ref, offsets: tuple[Expr, ...], codes: Value) -> None:
    memory, (first, parity) = _in_bytes(ref), _byte_and_parity(offsets[-1])
    origin, source = [*offsets[:-1], first], current().unpacked.get(codes.tile)
    is_aligned = _has_whole_rows(ref) and parity is ZERO and _is_even(codes.valid[-1])
    if is_aligned and source and source.is_whole_bytes:
        builder().store(memory, origin, source.pairs.tile)
    elif UNBOUNDED in codes.shape or not _has_whole_rows(ref):
        places = zip(_coordinates(codes.shape, codes.valid), offsets)
        scatter(ref, [x.to(Type.I64) + _number(at, x) for x, at in places], codes, codes.valid)
    elif is_aligned:
        builder().store(memory, origin, pack_nibbles(codes.tile))
    else:
        old = Box.load(ref, offsets, codes.shape, codes.valid).pairs
        around = Value(unpack_nibbles(old.tile))
        moved = codes.window(around.shape, around.valid, [*[ZERO] * (codes.rank - 1), -parity])
        column = around.iota(codes.rank - 1).to(Type.I64) - _number(parity, codes)
        is_new = _inside([column], codes.valid[-1:])
        merged = primitive("select", is_new, moved, around, valid=moved.valid)
        change = primitive("sub", Value(pack_nibbles(merged.tile)), old, valid=old.valid)
        # Iterations that write different codes may share a byte. As this store adds the change,
        # the passes do not take `parallel=True` for a promise that they share none.
        builder().store(memory, origin, change.tile, "add")


def _unpacked(pairs: Value, parity: Expr, length: int, extent: Expr) -> Value:
    """The `length` codes of each row from the nibble `parity` on, of which `extent` are valid."""
    codes = Value(unpack_nibbles(pairs.tile, extent + parity))
    start = None if parity is ZERO else [*[ZERO] * (codes.rank - 1), parity]
    return codes.window([*codes.shape[:-1], length], [*codes.valid[:-1], extent], start)


# Layouts and offsets


def _is_even(count: Expr) -> bool:
    return scalar.exact_divide(count, 2) is not None


def _has_whole_rows(ref: Ref) -> bool:
    return _is_even(ref.shape[-1])


def _byte_count(codes: Expr) -> Expr:
    exact = scalar.exact_divide(codes, 2)
    return scalar.ceil_divide(codes, 2) if exact is None else exact


def _in_bytes(ref: Ref) -> Ref:
    """The same rows if they are whole bytes, and otherwise one row of all the bytes."""
    shape = ref.shape if _has_whole_rows(ref) else (scalar.product(ref.shape),)
    return Ref(ref.buffer, (*shape[:-1], _byte_count(shape[-1])))


def _capacity(ref: Ref) -> list[int]:
    return [UNBOUNDED if size.terms else size.const for size in ref.shape]


def _byte_and_parity(offset: Expr) -> tuple[Expr, Expr]:
    for parity in ZERO, ONE:
        if (byte := scalar.exact_divide(offset - parity, 2)) is not None:
            return byte, parity
    # Division rounds toward zero, so a negative odd offset has a remainder of -1.
    byte, rest = scalar.divide(offset, 2), scalar.remainder(offset, 2)
    return byte + scalar.minimum(rest, 0), scalar.clamp(scalar.maximum(rest, -rest), 0, 1)


# Tiles of indices


def _names_rows(indices: Sequence[Value]) -> bool:
    """Whether they name whole rows: the last one counts along an axis that the others lack."""
    *rows, last = indices
    counts = isinstance(last.tile, ir.Iota) and last.tile.axis == last.rank - 1
    is_static = not any(UNBOUNDED in index.shape for index in indices)
    return counts and is_static and all(row.shape[-1] == 1 for row in rows)


def _coordinates(shape: Sequence[int], valid: Sequence[Expr]) -> list[Value]:
    return [iota(len(shape), axis, *sizes) for axis, sizes in enumerate(zip(shape, valid))]


def _number(number: Expr, like: Value) -> Value:
    return splat(number, Type.I64, like.rank)


def _inside(places: Sequence[Value], sizes: Sequence[Expr]) -> Value:
    tests = ((x >= 0) & (x < _number(size, x)) for x, size in zip(places, sizes))
    return functools.reduce(operator.and_, tests)


def _position(ref: Ref, places: Sequence[Value]) -> Value:
    """The row-major position of each code, or -1 for one that lies outside `ref`."""
    steps = (x * _number(stride, x) for x, stride in zip(places, ref.strides))
    return _inside(places, ref.shape).select(functools.reduce(operator.add, steps), -1)
