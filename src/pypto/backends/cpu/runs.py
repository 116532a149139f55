"""Reads and writes of a run of consecutive elements, of which only a part may be touched."""

from typing import NamedTuple

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type, power_of_two

_COUNTERS = Type.I8, Type.I16, Type.I32, Type.I64


class Span(NamedTuple):
    """The positions in `range(start, stop)`, where `0 <= start <= stop`."""

    start: Value
    stop: Value

    @property
    def length(self) -> Value:
        return self.stop - self.start

    def spread(self, stride: int, width: int = 1) -> "Span":
        """The elements covered if each position stands for `width` elements, `stride` apart."""
        if stride == width:
            return Span(self.start * stride, self.stop * stride)
        stop = (self.stop * stride - (stride - width)).max(0)
        return Span((self.start * stride).min(stop), stop)

    def mask(self, lanes: int, size: int) -> Value:
        """Which of `lanes` elements of `size` bytes are inside. The span ends within them."""
        dtype = next(x for x in _COUNTERS if x.size >= size and x.limits[1] >= lanes)
        lane = self.start.routine.iota(lanes, dtype)
        before_stop = lane < self.stop.to(dtype)
        if self.start.constant == 0:
            return before_stop
        return before_stop & (lane >= self.start.to(dtype))


def has_masked_loads(target: Target, dtype: Type) -> bool:
    return target.has("avx512bw") or (target.has("avx") and dtype.size >= 4)


def read(
    dtype: Type, lanes: int, base: Value, offset: Value, span: Span, room: Span | None = None
) -> Value:
    """Lanes outside `span` are zero. `room` has the addresses of the whole buffer, if known."""
    r, size = base.routine, lanes * dtype.size
    if has_masked_loads(r.target, dtype):
        # LLVM 22 may drop part of a mask whose length is not a power of two.
        whole = power_of_two(lanes)
        return r.load(dtype, whole, base, offset, mask=span.mask(whole, dtype.size)).resize(lanes)
    mask = span.mask(lanes, dtype.size)
    # There is no such instruction, but a whole vector does no harm where it stays in the buffer.
    address, staged = base + offset, r.stack(size)
    is_safe = span.length.eq(lanes)
    if room is not None:
        is_safe = (room.start <= address) & (address <= room.stop - size)
    with r.when(~is_safe, rare=room is not None):
        _copy(staged, address, dtype, span, lanes if room else lanes - 1)
    return select(mask, r.load(dtype, lanes, select(is_safe, address, staged)), 0)


def write(data: Value, base: Value, offset: Value, span: Span) -> None:
    r, lanes = data.routine, data.lanes
    if r.target.has("avx512bw"):
        r.store(data, base, offset, mask=span.mask(lanes, data.dtype.size))
        return
    # The masked stores of AVX2 take some forty steps on AMD's processors, and have no narrow forms.
    with r.when(span.length.eq(lanes)):
        r.store(data, base, offset)
    with r.otherwise():
        staged = r.stack(lanes * data.dtype.size)
        r.store(data, staged)
        _copy(base + offset, staged, data.dtype, span, lanes - 1)


def read_first(dtype: Type, count: int, base: Value, offset: Value, *, invariant: bool) -> Value:
    """Loads a vector of any length."""
    r = base.routine
    if not _is_fragmented(count, dtype, base):
        return r.load(dtype, count, base, offset, invariant=invariant)
    lanes = power_of_two(count)
    mask = Span(r.const(0), r.const(count)).mask(lanes, dtype.size)
    return r.load(dtype, lanes, base, offset, mask=mask, invariant=invariant).resize(count)


def _is_fragmented(count: int, dtype: Type, anchor: Value) -> bool:
    """Whether one masked access does for what would otherwise take several pieces."""
    target = anchor.routine.target
    return target.has("avx512bw") and (count % (4 * target.lanes // dtype.size)).bit_count() > 1


def write_first(data: Value, base: Value, offset: Value) -> None:
    """Stores a vector of any length."""
    r, count = data.routine, data.lanes
    if not _is_fragmented(count, data.dtype, data):
        r.store(data, base, offset)
        return
    lanes = shuffles.native(data)
    for first in range(0, count, lanes):
        left, at = min(count - first, lanes), offset + first * data.dtype.size
        part = data.shuffle(range(first, first + left)).resize(power_of_two(left))
        if left == part.lanes:
            r.store(part, base, at)
        else:
            write(part, base, at, Span(r.const(0), r.const(left)))


def scalars(x: Value) -> list[Value]:
    """The lanes of U32 or U64. They leave the vector unit through memory, 64 bits at a time."""
    r, size = x.routine, x.lanes * x.dtype.size
    if size == 8:  # LLVM 22 would bypass the memory, and may then lose the mask of the low half.
        return shuffles.split(x, 1)
    staged = r.stack(size)
    r.store(x, staged)
    words = [r.load(Type.U64, 1, staged, at) for at in range(0, size, 8)]
    return words if x.dtype.size == 8 else [y for w in words for y in (w & 0xFFFFFFFF, w >> 32)]


def _copy(target: Value, source: Value, dtype: Type, span: Span, most: int) -> None:
    """Copies the elements in `span`, of which there are at most `most`, a piece for each bit."""
    r, length = target.routine, span.length
    for piece in (1 << bit for bit in range(most.bit_length())):
        with r.when((length & piece).ne(0)):
            at = (span.start + (length & -2 * piece)) * dtype.size
            r.store(r.load(dtype, piece, source, at), target, at)
