"""Looks a function of a few bits up in a register, instead of computing it in every lane.

A 4-bit code has 16 values. So whatever is computed from it and from values that all lanes share,
such as `bf16((code - zero) * scale)`, can be computed once for those 16, and one shuffle then
decodes a whole vector. The bits are the same, since the table is made by the expression itself.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.target import Target
from pypto.ir import nests, primitives
from pypto.ir.expr import Expr
from pypto.ir.types import Type
from pypto.passes.bufferize import simplifying

ENTRIES = 16
_GATHER = 16  # instructions
_UNSIGNED = {1: Type.U8, 2: Type.U16, 4: Type.U32, 8: Type.U64}


class _Dependence(NamedTuple):
    """For each bit of a value, the mask of the bits of `source` that it depends on."""

    source: nests.Value
    masks: tuple[int, ...]
    work: int = 0  # It takes about so many instructions to get from the source to the value.

    @property
    def bits(self) -> int:
        return functools.reduce(operator.or_, self.masks)

    @property
    def shift(self) -> int:
        return max(self.bits & -self.bits, 1).bit_length() - 1

    @property
    def is_narrow(self) -> bool:
        return 0 < self.bits >> self.shift < ENTRIES


class Table(NamedTuple):
    """A value differs between lanes only through four bits of `source`, from bit `shift` on."""

    source: nests.Value
    shift: int


def are_offered(target: Target, dtype: Type, lanes: int) -> bool:
    """Whether the target has shuffles that look up so many entries of this type."""
    is_wide = lanes >= (8 if dtype.size == 4 else ENTRIES)
    return is_wide and target.has("avx2") and dtype is not Type.BOOL and dtype.size <= 4


class Finder:
    def __init__(self, target: Target, lanes: int, varies: Callable[[Expr], bool]) -> None:
        """`varies` says whether an expression of the indices differs between lanes."""
        self.target, self.lanes, self.varies = target, lanes, varies
        self.is_varying = functools.cache(self._is_varying)
        self.dependence = functools.cache(self._dependence)

    def _is_varying(self, value: nests.Value) -> bool:
        match value:
            case nests.Index():
                return self.varies(value.expr)
            case nests.Within():
                return self.varies(value.limit.place)
            case nests.Apply():
                return any(map(self.is_varying, value.operands))
            case nests.Access():
                return self._moves(value) or any(self.is_varying(x.place) for x in value.lookups)
        return False

    def _moves(self, access: nests.Access) -> bool:
        return any(map(self.varies, [access.offset, *(limit.place for limit in access.limits)]))

    def table(self, value: nests.Value) -> Table | None:
        """The table for `value`, if looking it up saves most work here rather than further in."""
        found, inner = self.dependence(value), simplifying.operand_of(value, "convert")
        if not found or self._gain(value) <= max(self._gain(inner) - 1 if inner else 0, 0):
            return None
        return Table(found.source, found.shift)

    def _gain(self, value: nests.Value) -> int:
        found, size = self.dependence(value), value.dtype.size
        if not (found and found.is_narrow and are_offered(self.target, value.dtype, self.lanes)):
            return 0
        return found.work - (7 if size == 4 and min(self.lanes, self.target.lanes) < 16 else 2)

    def _dependence(self, value: nests.Value) -> _Dependence | None:
        if not self.is_varying(value):
            return None
        width = 8 * value.dtype.size
        if found := self._through(value, width):
            return found
        is_source = value.dtype.is_integer
        return _Dependence(value, tuple(1 << k for k in range(width))) if is_source else None

    def _through(self, value: nests.Value, width: int) -> _Dependence | None:
        """What `value` takes from the one source of its operands, if they have only one."""
        if isinstance(value, nests.Apply):
            operands, work = value.operands, primitives.cost(value.op)
        elif isinstance(value, nests.Access) and value.lookups and not self._moves(value):
            operands, work = tuple(x.place for x in value.lookups), _GATHER
        else:
            return None
        found = [self.dependence(x) for x in operands if self.is_varying(x)]
        parts = [x for x in found if x]
        if len(parts) < len(found) or len({x.source for x in parts}) != 1:
            return None
        source, work = parts[0].source, work + max(x.work for x in parts)
        if len(parts) == 1 and (masks := _moved_bits(value, parts[0].masks, width)):
            return _Dependence(source, masks, work)
        mixed = _Dependence(
            source, (functools.reduce(operator.or_, (x.bits for x in parts)),) * width, work
        )
        return mixed if mixed.is_narrow else None


def _moved_bits(value: nests.Value, masks: tuple[int, ...], width: int) -> tuple[int, ...] | None:
    """Follows each bit through an operation on integers that only moves or clears bits."""
    if not (isinstance(value, nests.Apply) and value.dtype.is_integer):
        return None
    first, last = value.operands[0], value.operands[-1]
    fill = (masks[-1] if first.dtype.kind == "i" else 0,) * width
    if value.op in ("convert", "bitcast") and first.dtype.is_integer:
        return (masks + fill)[:width]
    if not isinstance(last, nests.Const):
        return None
    number = int(last.number)
    if value.op == "and":
        return tuple(mask * (number >> k & 1) for k, mask in enumerate(masks))
    if value.op in ("shl", "shr") and 0 <= number < width:
        return ((0,) * number + masks if value.op == "shl" else masks[number:] + fill)[:width]
    return None


def looked_up(entries: Value, codes: Value, shift: int) -> Value:
    """For each of `codes`, the entry that its four bits from `shift` on choose."""
    table, codes = (x.bitcast(_UNSIGNED[x.dtype.size]) for x in (entries, codes))
    return _permuted(table, codes, shift).bitcast(entries.dtype)


def _permuted(table: Value, codes: Value, shift: int) -> Value:
    r, size = table.routine, table.dtype.size
    if r.target.lanes == 16 and size > 1 and codes.lanes >= ENTRIES:
        # These instructions ignore the higher bits of an index, so nothing needs masking.
        lanes = min(codes.lanes, 64 // size)
        entries = shuffles.joined([table] * (lanes // ENTRIES))
        name = f"llvm.x86.avx512.permvar.{'hi' if size == 2 else 'si'}.{8 * size * lanes}"
        parts = shuffles.split(_field(codes, shift, table.dtype), lanes)
        return shuffles.joined([r.instruction(name, table.dtype, lanes, entries, x) for x in parts])
    if size == 4:
        return shuffles.joined(
            [_of_eight(table, x) for x in shuffles.split(_field(codes, shift, Type.U32), 8)]
        )
    parts = shuffles.split(codes, min(codes.lanes, 4 * r.target.lanes))
    if size == 1:
        return shuffles.joined([_bytes(table, _field(x, shift, Type.U8) & 15) for x in parts])
    halves = [table.to(Type.U8), (table >> 8).to(Type.U8)]
    return shuffles.joined([_of_halves(halves, x, shift) for x in parts])


def _field(codes: Value, shift: int, dtype: Type) -> Value:
    """Codes shift in the wider type, since x86 has no shift of bytes."""
    return (
        codes.to(dtype) >> shift if dtype.size >= codes.dtype.size else (codes >> shift).to(dtype)
    )


def _bytes(table: Value, indices: Value) -> Value:
    name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[indices.lanes]
    entries = shuffles.joined([table] * (indices.lanes // ENTRIES))
    return table.routine.instruction(f"llvm.x86.{name}", Type.U8, indices.lanes, entries, indices)


def _of_halves(halves: list[Value], codes: Value, shift: int) -> Value:
    """Looks the two bytes of each entry up apart, and zips them."""
    lanes = codes.lanes
    if lanes == 32:  # Zipping keeps to each half of a register, so the codes change places first.
        codes = codes.shuffle([k + 8 * quarter for quarter in (0, 2, 1, 3) for k in range(8)])
    low, high = (_bytes(half, _field(codes, shift, Type.U8) & 15) for half in halves)
    picks = (
        [
            first + start + k + source
            for first in range(0, lanes, 16)
            for k in range(8)
            for source in (0, lanes)
        ]
        for start in (0, 8)
    )
    return shuffles.joined([low.shuffle(x, high) for x in picks]).bitcast(Type.U16)


def _of_eight(table: Value, indices: Value) -> Value:
    low, high = (
        table.routine.instruction("llvm.x86.avx2.permd", Type.U32, 8, half, indices)
        for half in shuffles.split(table, 8)
    )
    return select((indices << 28).bitcast(Type.I32) < 0, high, low)
