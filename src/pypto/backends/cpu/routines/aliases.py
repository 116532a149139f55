"""Checks at each launch that the arguments share memory only as the kernel was compiled for.

The kernel lists the span of each argument. One shared routine sorts the list and sweeps over it, as
`aliasing.overlapping` does, so neither the code nor the launch grows with the number of pairs.
"""

from collections.abc import Sequence

from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir import nests
from pypto.ir.types import Type
from pypto.passes.tile.aliasing import Pattern

NAME = "aliases_match"
# One routine lists this many spans, since LLVM's schedulers are quadratic in a block's length.
_BATCH = 16

# A record has three words: the start, the stop and a tag. These are the fields of the tag.
_RECORD = 24
_WRITTEN, _TYPE, _LEADER, _GROUP = 1, 2**1, 2**8, 2**32


def match(
    entry: Frame, program: nests.Program, pattern: Pattern, written: Sequence[bool], module: Module
) -> Value:
    """Whether the arguments of a kernel's entry have the pattern."""
    r, count = entry.routine, len(program.params)
    table, matches = r.stack(_RECORD * max(count, 1)), r.const(1)
    for first in range(0, count, _BATCH):
        batch = Routine("list_spans", r.target, is_hot=False)
        arguments, records = batch.parameters(2)
        frame, are_together = Frame(batch, batch.const(0), arguments), batch.const(True, Type.BOOL)
        frame.captured = entry.captured
        for k, ref in enumerate(program.params[first : first + _BATCH], first):
            group, leader = pattern.groups[k], pattern.leaders[k]
            tag = group * _GROUP + leader * _LEADER + list(Type).index(ref.buffer.dtype) * _TYPE
            start = batch.load(Type.I64, 1, arguments, 8 * k)
            # The launch vouches for a strided argument, whose span says little.
            span = [batch.const(0)] * 2 if ref.steps else [start, start + frame.integer(ref.bytes)]
            _store(records, [*span, batch.const(tag + written[k] * _WRITTEN)], _RECORD * k)
            if leader != k:
                are_together &= start.eq(batch.load(Type.I64, 1, arguments, 8 * leader))
        batch.result = are_together.to(Type.I64)
        matches &= r.call(module.add(batch), entry.environment, table)
    return (matches & r.call(NAME, table, count)).ne(0)


def build(target: Target) -> Module:
    """`aliases_match(table, count)` gives 0 if any two records overlap as they must not."""
    r = Routine(NAME, target)
    table, count = r.parameters(2)
    end, matches = table + count * _RECORD, r.cell(1)
    _sort(table, count)
    with r.loop(table, end - _RECORD, _RECORD) as first:
        start, stop, tag = _load(first)
        second = r.cell(first + _RECORD)
        with r.repeat() as again:
            other_start, other_stop, other_tag = _load(second.value)
            with r.when((other_start < stop) & (start < other_stop)):
                differences = tag ^ other_tag
                is_written = ((tag | other_tag) & _WRITTEN).ne(0)
                is_unexpected = (differences >= _GROUP) & is_written
                # Such twins would get the right result, but with copies that one buffer saves.
                are_twins = start.eq(other_start) & (differences & (_LEADER - _TYPE)).eq(0)
                is_split = (differences >= _LEADER) & (differences < _GROUP)
                with r.when(is_unexpected | (are_twins & is_split)):
                    matches.value = r.const(0)
            second.value += _RECORD
            again((other_start < stop) & (second.value < end))
    r.result = matches.value
    module = Module()
    module.add(r, export=True)
    return module


def _sort(table: Value, count: Value) -> None:
    """Shell's sort by start, which for the usual few records is a plain insertion sort."""
    r = table.routine
    gap = r.cell(count)
    with r.repeat() as again:
        gap.value = (gap.value / 3) | 1
        stride = gap.value * _RECORD
        with r.loop(table + stride, table + count * _RECORD, _RECORD) as newest:
            record, place = _load(newest), r.cell(newest)
            with r.repeat() as sinks:
                before = place.value - stride
                other = _load(before)
                is_smaller = record[0] < other[0]
                with r.when(is_smaller):
                    _store(place.value, other)
                    _store(before, record)
                place.value = before
                sinks(is_smaller & (before - stride >= table))
        again(gap.value > 1)


def _load(record: Value) -> list[Value]:
    return [record.routine.load(Type.I64, 1, record, offset) for offset in range(0, _RECORD, 8)]


def _store(record: Value, words: Sequence[Value], offset: int = 0) -> None:
    for k, word in enumerate(words):
        record.routine.store(word, record, offset + 8 * k)
