"""A run-time loop in the jit form. Its body is traced until what it carries is known.

The local variables that the body assigns are evident from its text, and get their phis at once.
Any other place is taken for a constant at first. If the body turns out to assign one that it has
read, the tracing is undone, and the next one gives that place a phi too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from pypto.frontend.jit.flow.carried import Carried, Header, Leftover, Lessons
from pypto.frontend.jit.flow.phis import Conflict, Exit, Phi, Side, alike, sample_of
from pypto.frontend.jit.flow.places import UNBOUND, Element, Key, Local, Place, Whole
from pypto.frontend.jit.flow.state import Change, Region
from pypto.frontend.jit.guards.open_numbers import OpenInt
from pypto.frontend.jit.numbers import ConcreteInt
from pypto.ir.expr import ONE
from pypto.ir.prover import at_most
from pypto.language.carrying import BackEdge, Carries
from pypto.language.control import Loop
from pypto.language.handle import CONFLICT, Retypings
from pypto.language.trace import Point

if TYPE_CHECKING:
    from pypto.frontend.jit.structured import Structured


class TracedLoop:
    """`names` are the local variables that the body assigns, and `frames` those that run it."""

    def __init__(
        self, form: Structured, loop: Loop, names: Sequence[Local], frames: Sequence[FrameType]
    ) -> None:
        self._form, self._state, self._loop = form, form.state, loop
        self._names, self._frames = names, frames
        self._lessons = Lessons()
        # Each tracing of an outer loop would otherwise find these anew, at exponential cost.
        self._variables = dict(form.carried_places.get(loop.position, {}))
        self._phis: dict[Key, Carried] = {}
        self._runs, self._is_skipped = at_most(1, loop.count), at_most(loop.count, 0)
        self._depth, self._region = form.depth, Region(0, False, ())
        self._added: dict[Key, Place] | None = None  # the variables that were asked for last
        self._suspects: dict[Key, Place] = {}  # those that may have made this tracing fail

    def passes(self) -> Iterator[None]:
        """Yields whenever Python is to run through the body."""
        form, state, loop = self._form, self._state, self._loop
        if loop.count is ONE:
            # This is only a scope. Its counter, which nothing defines, reads as 0.
            block = form.open(form.block)
            yield from self._body()
            form.close(block)
            return
        form.loops.append(self)
        conflict = form.conflict
        while True:
            form.conflict = conflict  # What a discarded tracing has met does not count.
            before, retypings, appended = form.mark(), Retypings(form), len(state.appends)
            loop.open()
            self._region = state.open(loop.body.repeats, self._frames, self._names)
            tensors = Carries(before, form.here(), self._lessons.plans)
            self._begin(header := Header(tensors, self._lessons, state.frozen))
            yield from self._body()
            end, changes = form.here(), state.close()
            finals = {key: Side.of(end, change.new) for key, change in changes.items()}
            missed, self._suspects = self._suspects or self._missed(changes), {}
            if not (missed or self._must_revise(header, finals)):
                break
            for key in missed | self._phis:
                left = sample_of(changes[key].new) if key in changes else UNBOUND
                is_vacant = left is UNBOUND or left is None
                self._lessons.samples[key] = state.samples.get(key) if is_vacant else left
            self._variables |= missed
            form.carried_places.setdefault(loop.position, {}).update(missed)
            self._added = missed or self._added
            retypings.end_side(loop.discard())
            del state.appends[appended:]
        form.loops.pop()
        self._end(header, retypings)
        for key, change in changes.items():
            self._leave(change, before, finals[key])
        if not any(region.repeats for region in state.regions):
            form.carried_places.clear()
        loop.assigned = [change.place for change in changes.values()]

    def _begin(self, header: Header) -> None:
        state, self._phis = self._state, {}
        for place in [*self._names, *self._variables.values()] if self._loop.body.repeats else ():
            if isinstance(place, Whole):
                text = "a run-time loop changes it, and its next iteration reads it"
                state.substitute(place, Conflict(f"{CONFLICT} {place}: {text}"))
            else:
                if not isinstance(place, Local):
                    state.expose(place.holder, place.key)
                entry = Side.of(header.tensors.before, state.get(place))
                self._phis[place.id] = phi = Carried(place.id, str(place), entry, header)
                state.substitute(place, phi)

    def _body(self) -> Iterator[None]:
        state, leftovers = self._state, []
        earlier = self._loop.previous
        for place in (
            {x.id: x for x in (*self._names, *earlier.assigned)}.values() if earlier else ()
        ):
            value = UNBOUND if isinstance(place, Whole) else state.get(place)
            inner = Side.of(self._form.here(), value)
            if not inner.is_vacant and (isinstance(place, Local) or isinstance(value, Phi)):
                is_own = isinstance(value, Carried) and value is self._phis.get(place.id)
                entry = value.entry if is_own else inner
                leftovers.append((place, value, leftover := Leftover(str(place), entry, inner)))
                state.substitute(place, leftover)
        yield
        for place, value, leftover in leftovers:
            if state.get(place) is leftover:
                state.substitute(place, value)

    # Whether to trace the body again

    def _missed(self, changes: dict[Key, Change]) -> dict[Key, Place]:
        """The places that the body has taken for constants, and then changed."""
        changed = (x for x in changes.values() if not alike(x.old, x.new))
        return self._unknown(x.place for x in changed if not self._is_past_the_end(x))

    def _unknown(self, places: Iterable[Place]) -> dict[Key, Place]:
        """Those of the places that the body has read without a phi."""
        # A tracing that has not touched the latest variables has only repeated the one before. So
        # those were in objects that each trip makes anew, and so are any that it would now add.
        if self._added is not None and not any(map(self._is_touched, self._added)):
            return {}
        known = self._variables.keys() | self._phis.keys()
        return {x.id: x for x in places if x.id in self._region.exposed and x.id not in known}

    def _is_touched(self, key: Key) -> bool:
        phi = self._phis.get(key)
        return phi is not None and (phi.result is not UNBOUND or key in self._region.written)

    def recovers(self, frame: FrameType, depth: int) -> bool:
        """Gives up a tracing that has raised, if a false constant may be the cause.

        The `for` statement that asks must be this loop's own.
        """
        form = self._form
        if depth != self._depth or frame is not self._frames[-1]:
            return False
        self._suspects = self._unknown(self._region.written.values())
        if self._suspects:
            del form.loops[form.loops.index(self) + 1 :]
            form.unwind(self._depth + 1)
            while self._state.regions[-1] is not self._region:
                self._state.close()
        return bool(self._suspects)

    @staticmethod
    def _is_past_the_end(change: Change) -> bool:
        """Whether it is an element that came or went, which the sequence's length accounts for."""
        is_absent = change.old is UNBOUND or change.new is UNBOUND
        return is_absent and isinstance(change.place, Element)

    def _must_revise(self, header: Header, finals: dict[Key, Side]) -> bool:
        """Connects the phis that were read. Says whether they were read in the wrong way."""
        phis = list(self._phis.values())
        read = [phi for phi in phis if phi.result is not UNBOUND]
        for phi in phis:
            phi.finish(finals[phi.id])
        for phi in read:
            phi.connect()
        if any(phi.has_missed_fields for phi in read):
            return True
        missed_absences = [phi for phi in phis if phi.learn_absences()]
        self._lessons.plans |= (plans := header.tensors.revised_plans())
        return bool(missed_absences or plans) or self._loop.body in self._form.misjudged

    # After the last tracing

    def _end(self, header: Header, retypings: Retypings) -> None:
        form, loop = self._form, self._loop
        reads, writes = form.mark(), form.mark()
        header.tensors.close(BackEdge(reads, writes, loop.counter.expr, loop.count))
        for phi in self._phis.values():
            phi.commit()
            if phi.is_carried and form.on_carry:
                form.on_carry(phi.name, loop.position)
        retypings.end_side(loop.close())
        retypings.join(loop.body, loop.count)

    def _leave(self, change: Change, before: Point, final: Side) -> None:
        """Gives a place its value after the loop."""
        state, loop, (place, old, new, is_defined) = self._state, self._loop, change
        phi, runs = self._phis.get(place.id), self._runs
        entry = phi.entry if phi is not None else Side.of(before, old)
        is_kept = alike(old, new) or (phi is not None and phi.is_kept(new))
        if is_kept or (self._is_skipped and not entry.is_vacant):
            if is_defined and runs and not isinstance(place, Whole):
                state.assign(place, old)
            return
        if isinstance(place, Element) and state.pending(Whole(place.holder)) is not None:
            return
        value: Any
        if isinstance(place, Whole) and not (is_defined and runs):
            value = Conflict.of(place, old, new) if not isinstance(old, Conflict) else old
        elif phi is None and loop.body.repeats and not is_defined:
            value = Conflict.of(place, old, new)  # each trip updates it once more
        elif runs and not (phi is not None and (phi.carry or isinstance(new, Phi))):
            value = (
                ConcreteInt(new)
                if type(new) in (int, OpenInt) and isinstance(place, Local)
                else new
            )
        else:
            value = Exit(
                str(place), [final] if runs else [entry, final], self._form.here(), state.frozen
            )
            if phi is not None:
                value.variable = phi.carry and phi.carry.variable
                value.absences |= phi.absences if isinstance(new, Phi) else frozenset()
        if not ((is_defined and runs) or isinstance(place, Whole | Local)):
            state.expose(place.holder, place.key)
        state.assign(place, value, defines=is_defined and runs)
