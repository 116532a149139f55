"""The phi at the top of a loop: the value from before it, and then that of the previous trip."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from pypto.frontend.jit.flow import records
from pypto.frontend.jit.flow.phis import (
    Conflict,
    Frozen,
    Merge,
    Phi,
    Presence,
    Side,
    alike,
    blended,
    is_integer,
    sample_of,
)
from pypto.frontend.jit.flow.places import UNBOUND, Key
from pypto.ir.expr import Expr, expr
from pypto.language import handle, trace
from pypto.language.carrying import Carries, Carry, Plan, connecting
from pypto.language.cells import Kind, Value
from pypto.language.choices import Source
from pypto.language.memory import Register
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.tensor import Tensor
from pypto.language.unknown import Unknown


@dataclass
class Lessons:
    """What earlier tracings of a loop's body have found out about its variables, by their keys."""

    samples: dict[Hashable, Any] = field(default_factory=dict)  # what the body assigns
    absences: dict[Hashable, frozenset[Presence]] = field(default_factory=dict)
    plans: dict[Hashable, Plan] = field(default_factory=dict)
    stale: dict[Hashable, set[str]] = field(default_factory=dict)  # the fields that it replaces


@dataclass
class Header:
    """What the phis at the top of one tracing of a body share."""

    tensors: Carries
    lessons: Lessons
    frozen: Frozen


class Leftover(Phi):
    """What the previous factor of a `loop_unroll` left. It gives way to a value of another type."""

    def __init__(self, name: str, entry: Side, inner: Side) -> None:
        super().__init__(name, [inner])
        self.is_vacant, self._entry, self._inner = True, entry, inner

    def resolve(self, like: Any) -> Any:
        if isinstance(like, Tensor):
            left = self._entry.resolved().source
            if left is None or not left.handle.type.matches(like._handle.type):
                return UNBOUND
        inner = self._inner.resolved(like)
        self._settle(inner.value, inner.source)
        return self.result

    def presence(self) -> Expr:
        return self._inner.presence()


class Carried(Phi):
    """A variable at the top of a body. Its first read resolves it, even after the loop's end."""

    def __init__(self, id: Key, name: str, entry: Side, header: Header) -> None:
        super().__init__(name, [entry])
        self.id, self.entry, self.header = id, entry, header
        self.absences |= header.lessons.absences.get(id, frozenset())
        self.hint: Any = header.lessons.samples.get(id)  # for a place that is vacant so far
        self.carry: Carry | None = None
        self.has_missed_fields = False  # whether the body replaces fields that it could read
        self._stale = header.lessons.stale.get(id)
        self._is_optional = False  # whether only a side that may never be taken has read it
        self._is_dropped = False  # whether the body leaves what the next trip cannot be given
        self._is_tested = False  # whether anything has asked for its presence
        self._register: Register | None = None
        self._presence: tuple[Register, Expr] | None = None
        self._final: Side | None = None

    def is_kept(self, value: Any) -> bool:
        return value is self or (value is self.result is not UNBOUND and not self.is_vacant)

    # The top of the body

    def resolve(self, like: Any) -> Any:
        if self.result is UNBOUND:
            with connecting() as unclosed:
                self._resolve(like, unclosed)
        return self.result

    def _resolve(self, like: Any, unclosed: list[Carry]) -> None:
        self._is_optional = self.is_vacant and like is not None
        if self.is_vacant and like is None:
            like = self.hint
        entry = self.entry.resolved(like)
        if self.result is not UNBOUND:  # The entry has come round to it.
            return
        self._begin(entry, like if self.is_vacant else None)
        if self.result is not UNBOUND and self._final:
            self.connect()
            if self.header.tensors.back_edge:
                self._carry_integer()
                unclosed += [self.carry] if self.carry else []

    def _begin(self, entry: Side, like: Any) -> None:
        now, value, source, loop = trace.current(), entry.value, entry.source, self.header.tensors
        if isinstance(like, Tensor) and not (
            source and source.handle.type.matches(like._handle.type)
        ):
            kind = dataclasses.replace(like._handle.type, conflict="")
            if kind.is_static or kind.count.syms.issubset(now.builder.dims):
                source = Source.blank(loop.before, kind)
                self.carry = loop.begin(self.id, self.name, source, is_vacant=True)
        elif is_integer(like) and not is_integer(value):
            value = to_expr(like).value or 0
        elif source and not source.handle.type.conflict:
            self.carry = loop.begin(self.id, self.name, source, is_vacant=False)
        elif like is not None and (value is UNBOUND or value is None):
            value = like
        if self.carry:
            is_entry = self.carry.tensor is self.carry.entry.tensor
            self._settle(self.carry.tensor, self.carry.entry if is_entry else None)
        elif is_integer(value):
            self._register = Register(now, self.name, loop.before)
            with now.at(loop.before):
                self._register.set(trace.integer(value))
            with now.at(loop.top):
                top = self._register.get()
            now.phi_inputs |= {sym: [to_expr(value)] for sym in top.syms}
            self._settle(SymbolicScalar._of(top, self.name))
        elif self._stale is not None and records.fields(value) is not None:
            frozen = self.header.frozen
            self._settle(blended(self.name, [value], self._stale, frozen, is_carried=True))
        elif value is not UNBOUND and (value is not None or like is None):
            self._settle(value, source)

    def presence(self) -> Expr:
        now, loop = trace.current(), self.header.tensors
        self._is_tested = True
        if not self.absences:
            return expr(int(Presence.PRESENT))
        if self._presence is None:
            register = Register(now, f"{self.name} is set", loop.before, 0, max(Presence))
            first = self.entry.presence()
            with now.at(loop.before):
                register.set(now.visible(first))
            with now.at(loop.top):
                self._presence = register, register.get()
            if loop.back_edge:
                self._carry_presence()
        return self._presence[1]

    # The back edge

    def finish(self, final: Side) -> None:
        """Notes what the body leaves in the place."""
        self._final = final

    def connect(self) -> None:
        """Decides how the next trip gets that, or raises if it reads it and cannot."""
        assert self._final
        final, now, body = self._final, trace.current(), self.header.tensors.body
        last = final.resolved(self.result)
        if self._connect_record(last.value):
            return
        if not self._fits(last) and isinstance(merge := final.phi, Merge):
            # What only the last trip assigns is not carried, so it may have another type.
            onward = [x for x in merge.sides if not now.only_in_last_trip(x.point.block, body)]
            if len(onward) < len(merge.sides):
                sides = [
                    x if any(x is y for y in onward) else self._placeholder(x) for x in merge.sides
                ]
                trimmed = Merge(self.name, sides, merge.after, self.header.frozen)
                last = Side.of(final.point, trimmed).resolved(self.result)
        if not self._fits(last) and self.carry and last.source:
            last = _with_sizes_of(self.carry.kind, last.source) or last
        self._is_dropped = not self._fits(last)
        if self._is_dropped and not self._is_optional:
            conflict = last.value
            if not isinstance(conflict, Conflict):
                conflict = Conflict.of(self.name, self.result, last.value)
            Conflict(f"{conflict.text}, and a loop's next iteration reads it").refuse()
        self._final = last
        is_kept = self._is_dropped or last.value is UNBOUND or last.value is None
        if self.carry:
            self.carry.connect(None if is_kept else last.source)

    def _connect_record(self, last: Any) -> bool:
        """Whether the body leaves an object like the one that it got, but for some fields."""
        if last is self.result or self.is_vacant:
            return False
        if (stale := records.differences([self.result, last], alike)) is None:
            return False
        self.has_missed_fields = self._stale is None or not stale <= self._stale
        self._stale = self.header.lessons.stale[self.id] = stale | (self._stale or set())
        merged = blended(self.name, [last, self.result], self._stale, self.header.frozen)
        if self.header.tensors.back_edge:  # The loop has ended, so its body has not read this.
            self._settle(merged)
        return True

    @property
    def is_carried(self) -> bool:
        """Whether a trip reads what the one before has assigned."""
        if self.result is UNBOUND or self.is_vacant or not self._final or self._stale is not None:
            return False
        if self.carry:
            return self.carry.needs.varies
        return not alike(self._final.value, self.result, [])

    def _placeholder(self, side: Side) -> Side:
        if not self.carry:
            return Side(side.point, UNBOUND)
        blank = Source.blank(side.point, self.carry.kind)
        return Side(side.point, blank.tensor, blank)

    def _fits(self, last: Side) -> bool:
        if last.value is UNBOUND or (last.value is None and (self.carry or self._register)):
            return True
        if isinstance(self.result, Unknown):
            return True
        if self.carry:
            return bool(last.source and (last.is_vacant or self.carry.fits(last.source)))
        if self._register:
            return is_integer(last.value)
        if self.is_vacant and not _is_constant(last.value):
            return False  # each trip would make another one
        containers: list[object] = []
        fits = alike(last.value, self.result, containers)
        self.header.frozen |= {id(container): container for container in containers if fits}
        return fits

    def learn_absences(self) -> bool:
        """Notes how a later trip may find no value. Says whether this one should have checked."""
        assert self._final
        is_read, sample = self.result is not UNBOUND, sample_of(self._final.value)
        if self.is_vacant and not is_read and sample is not UNBOUND:
            self._is_dropped = not (is_integer(sample) or _is_constant(sample))
        found = self._final.absences | ({Presence.NONE} if self._is_dropped else set())
        is_missed = (is_read or self._is_tested) and not found <= self.absences
        self.absences |= found
        if is_missed:
            self.header.lessons.absences[self.id] = self.absences
        return is_missed

    def commit(self) -> None:
        """Emits the back edge for all but a tensor, which the loop's `Carries` see to."""
        if self._presence:
            self._carry_presence()
        self._carry_integer()

    def _carry_integer(self) -> None:
        now, edge = trace.current(), self.header.tensors.back_edge
        assert self._final and edge
        if self._register and is_integer(self._final.value):
            for sym in self.result._expr.syms:
                now.phi_inputs[sym].append(to_expr(self._final.value))
            with now.at(edge.writes):
                self._register.set(trace.integer(self._final.value))

    def _carry_presence(self) -> None:
        now, edge = trace.current(), self.header.tensors.back_edge
        assert self._final and self._presence and edge
        left = expr(int(Presence.NONE)) if self._is_dropped else self._final.presence()
        with now.at(edge.writes):
            self._presence[0].set(now.visible(left))


def _is_constant(value: object) -> bool:
    """Whether every trip that makes the value makes the same, but for its tensors' data."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, SymbolicScalar):
        return value.is_concrete()
    return isinstance(value, Tensor | int | float | str | bytes | range | enum.Enum | None)


def _with_sizes_of(kind: Kind, source: Source) -> Side | None:
    """A value that has its dynamic sizes from other operands, as the variable of type `kind`."""
    if not handle.is_renamed(source.handle.type, kind):
        return None
    with trace.current().at(source.point):
        tile = handle.renamed(source.handle.read(), kind)
        cell = Value(trace.current(), kind, tile)
    cell.home = source.point
    return Side.of(source.point, Tensor._holding(handle.Handle(kind, cell)))
