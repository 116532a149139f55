"""The part of the bridge's `enter` that serves arguments which are not contiguous.

It passes on their strides, and shows that nothing written overlaps. Its tests of that are quick but
incomplete, so a call that fails one goes to the exact ones in `placement`.
"""

import ctypes
from collections.abc import Iterable, Sequence

from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.tile import MAX_STRIDE
from pypto.ir.types import Type
from pypto.passes.tile.strides import Spacings, Step
from pypto.runtime import dlpack

FITS, DIFFERS, MAY_OVERLAP = range(3)
SEEN_BYTES = ctypes.sizeof(dlpack.Tensor)


def words(
    spacings: Spacings, written: Sequence[bool], rivals: Iterable[tuple[int, int]]
) -> list[int]:
    """Two lists, each after its count: the leaders with their steps, and the pairs of rivals."""
    leaders = [(k, x) for k, x in enumerate(spacings) if x and x.leader == k]
    found, pairs = [len(leaders)], list(rivals)
    for k, spacing in leaders:
        found += [k, written[k], *spacing.steps]
    return [*found, len(pairs), *(k for pair in pairs for k in pair)]


def word(base: Value, offset: Value | int = 0) -> Value:
    return base.routine.load(Type.I64, 1, base, offset)


class Seen:
    """A `dlpack.Tensor` at an address."""

    def __init__(self, address: Value) -> None:
        self._address = address

    def __getitem__(self, field: str) -> Value:
        place = getattr(dlpack.Tensor, field)
        dtype = Type.I64 if place.size == 8 else Type.I32
        return self._address.routine.load(dtype, 1, self._address, place.offset).to(Type.I64)

    @property
    def start(self) -> Value:
        return self["data"] + self["offset"]

    @property
    def item(self) -> Value:
        dtype = self["dtype"]
        return (dtype >> 8 & 0xFF) * (dtype >> 16) >> 3

    def size(self, axis: Value) -> Value:
        return word(self["shape"], 8 * axis)

    def stride(self, axis: Value) -> Value:
        return word(self["strides"], 8 * axis)


def build(module: Module, cpu: Target) -> str:
    """The routine takes `words`, what was seen of each tensor, and room for the strides."""
    are_apart = module.add(_are_apart(cpu, module.add(_width(cpu))))
    r = Routine("place", cpu)
    plan, seen, room = r.parameters(3)
    at, given = r.cell(plan + 8), r.cell(room)
    differs, may_overlap = (r.cell(r.const(False, Type.BOOL)) for _ in range(2))
    with r.loop(0, word(plan)):
        tensor, end = Seen(seen + word(at.value) * SEEN_BYTES), r.cell(1)
        with r.loop(0, rank := tensor["rank"]) as back:
            axis = rank - 1 - back
            size, stride, step = (
                tensor.size(axis),
                tensor.stride(axis),
                word(at.value, 8 * axis + 16),
            )
            expected = select(step.eq(Step.UNIT), 1, end.value)
            with r.when(step.eq(Step.GIVEN)):
                r.store(stride.min(MAX_STRIDE), given.value)
                given.value += 8
            expected = select(step.eq(Step.GIVEN), stride.min(MAX_STRIDE), expected)
            differs.value |= stride.ne(expected) & size.ne(1)
            end.value = expected * size
        with r.when(word(at.value, 8).ne(0)):
            may_overlap.value |= _may_meet_itself(tensor, rank)
        at.value += 8 * rank + 16
    with r.loop(at.value + 8, at.value + 8 + 16 * word(at.value), 16) as pair:
        a, b = (seen + word(pair, offset) * SEEN_BYTES for offset in (0, 8))
        with r.when(r.call(are_apart, a, b).eq(0)):
            may_overlap.value = r.const(True, Type.BOOL)
            # One view passed twice deserves code and a launcher of its own.
            differs.value |= Seen(a).start.eq(Seen(b).start)
    r.result = select(differs.value, DIFFERS, select(may_overlap.value, r.const(MAY_OVERLAP), FITS))
    return module.add(r)


def _may_meet_itself(tensor: Seen, rank: Value) -> Value:
    """It does not if each axis steps over all those with smaller strides."""
    r = rank.routine
    answer = r.cell(r.const(False, Type.BOOL))
    with r.loop(0, rank) as axis, r.when(tensor.size(axis) > 1):
        stride, reach = tensor.stride(axis), r.cell(0)
        with r.loop(0, rank) as other:
            is_inner = other.ne(axis) & (tensor.stride(other) <= stride)
            reach.value += select(is_inner, (tensor.size(other) - 1) * tensor.stride(other), 0)
        answer.value |= stride <= reach.value
    return answer.value


def _are_apart(cpu: Target, width: str) -> Routine:
    """Whether one tensor ends before the other starts, or does so modulo one of their strides."""
    r = Routine("are_apart", cpu)
    a, b = r.parameters(2)
    distance, answer = Seen(b).start - Seen(a).start, r.cell(r.const(False, Type.BOOL))

    def try_period(period: Value) -> None:
        gap = (distance % period + period) % period
        ours, theirs = (r.call(width, x, period) for x in (a, b))
        answer.value = ((ours <= gap) & (gap + theirs <= period)) | ours.min(theirs).eq(0)

    try_period(r.const(2**61))
    for tensor in Seen(a), Seen(b):
        with r.loop(0, tensor["rank"]) as axis, r.when(~answer.value):
            try_period((tensor.stride(axis).min(MAX_STRIDE) * tensor.item).max(1))
    r.result = answer.value.to(Type.I64)
    return r


def _width(cpu: Target) -> Routine:
    """The bytes that a tensor spans along the axes whose strides are no multiples of a period."""
    r = Routine("width", cpu)
    address, period = r.parameters(2)
    tensor = Seen(address)
    width, is_empty = r.cell(tensor.item), r.cell(r.const(False, Type.BOOL))
    with r.loop(0, tensor["rank"]) as axis:
        size, stride = tensor.size(axis), tensor.stride(axis) * tensor.item
        width.value += select((stride % period).eq(0), 0, (size - 1) * stride)
        is_empty.value |= size.eq(0)
    r.result = select(is_empty.value, 0, width.value)
    return r
