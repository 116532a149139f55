"""The part of the bridge's `enter` that serves arguments which are not contiguous.

It gives the numbers for their gaps, and shows that they meet no other argument. Its test of overlap
is quick but incomplete, so a call that fails it goes to the exact one in `placement`.
"""

import ctypes
from collections.abc import Iterable

from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type
from pypto.passes.tile.strides import MAX_STRIDE, Spacings
from pypto.runtime import dlpack

FITS, DIFFERS, MAY_OVERLAP = range(3)
SEEN_BYTES = ctypes.sizeof(dlpack.Tensor)


def words(spacings: Spacings, rivals: Iterable[tuple[int, int]]) -> list[int]:
    """Two lists, each after its count: the leaders with their axes, and the pairs of rivals."""
    leaders = [(k, x) for k, x in enumerate(spacings) if x and x.leader == k]
    found, pairs = [len(leaders)], list(rivals)
    for k, x in leaders:
        found += [k, x.nested, len(x.axes), *(n for axis in zip(x.axes, x.gaps) for n in axis)]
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
    """The routine takes `words`, what was seen of each tensor, and room for the numbers."""
    are_apart = module.add(_are_apart(cpu, module.add(_width(cpu))))
    r = Routine("place", cpu)
    plan, seen, room = r.parameters(3)
    at, numbers, fits = r.cell(plan + 8), r.cell(room), r.cell(r.const(True, Type.BOOL))
    with r.loop(0, word(plan)):
        tensor, nested = Seen(seen + word(at.value) * SEEN_BYTES), word(at.value, 8)
        first, end = at.value + 24, r.cell(1)
        at.value = first + 16 * word(at.value, 16)
        with r.loop(first, at.value, 16) as entry:
            size, stride = tensor.size(word(entry)), tensor.stride(word(entry))
            has_gap, least = word(entry, 8).ne(0), end.value * nested
            is_right = select(
                has_gap, (least <= stride) & (stride <= MAX_STRIDE), stride.eq(end.value)
            )
            fits.value &= is_right | size.eq(1)
            stride = select(is_right, stride, end.value)
            with r.when(has_gap):
                r.store(stride - least, numbers.value)
                numbers.value += 8
            end.value = stride * size
    verdict = r.cell(select(fits.value, r.const(FITS), DIFFERS))
    with r.loop(at.value + 8, at.value + 8 + 16 * word(at.value), 16) as pair:
        a, b = (seen + word(pair, offset) * SEEN_BYTES for offset in (0, 8))
        with r.when(verdict.value.ne(DIFFERS) & r.call(are_apart, a, b).eq(0)):
            # One view passed twice deserves code and a launcher of its own.
            verdict.value = select(Seen(a).start.eq(Seen(b).start), r.const(DIFFERS), MAY_OVERLAP)
    r.result = verdict.value
    return module.add(r)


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
