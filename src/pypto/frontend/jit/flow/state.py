"""Observes the kernel's Python state under run-time control flow.

Each side of a branch and each loop body is a region. A region keeps an undo log of the places that
are assigned in it, so that the other side can start from the same state, and the paths can be
merged afterwards. A loop also notes which places it reads before assigning them: if it assigns
those later, it has to carry them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from pypto.error import FeError
from pypto.frontend.jit.flow import given, places, records
from pypto.frontend.jit.flow.phis import Conflict, Frozen, Phi, Presence, Stale, alike, sample_of
from pypto.frontend.jit.flow.places import (
    UNBOUND,
    WHOLE,
    Element,
    Key,
    Local,
    Place,
    Snapshot,
    Whole,
)
from pypto.language.cells import PathDependent
from pypto.language.symbolic import SymbolicScalar
from pypto.language.unknown import Unknown

T = TypeVar("T")

_EVERY = object()  # the key of a read that may have taken any place of its holder


@dataclass(eq=False)
class Region:
    """A side of a branch or the body of a loop. Epochs number the regions as they are opened."""

    epoch: int
    repeats: bool
    frames: Sequence[FrameType]  # the frames that are running the statement which opened it
    log: dict[Key, tuple[Place, Any]] = field(default_factory=dict)  # each with its value on entry
    defined: set[Key] = field(default_factory=set)  # places that every path has assigned
    read: set[Key] = field(default_factory=set)  # here, and not in a region inside
    exposed: set[Key] = field(default_factory=set)  # places that a trip may read before assigning
    written: dict[Key, Place] = field(default_factory=dict)  # places that a trip may assign


class Change(NamedTuple):
    place: Place
    old: Any
    new: Any
    is_defined: bool  # whether the new value was assigned on every path, and without the old one


class State:
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.logs_all = False  # whether the first region is the whole trace
        self.frozen: Frozen = {}
        self.appends: list[tuple[list[Any], int, Any]] = []  # each with its index and its item
        self.samples: dict[Key, Any] = {}  # the latest value that any path has assigned
        self._defined: set[Key] = set()  # like a region's, for what lies outside all of them
        self._memos: set[Key] = set()  # Their values are right for a later call too.
        self._epochs = itertools.count(1)
        self._births: dict[int, int] = {}  # the epoch in which an object was made, by its id
        self._known: dict[int, object] = {}  # Keeping these alive keeps their ids their own.
        self._phis: dict[int, dict[Hashable, tuple[Place, Phi | Conflict]]] = {}
        self._assigned: dict[Key, tuple[Place, Any]] = {}  # with the latest compile-time value

    @property
    def is_watching(self) -> bool:
        """If not, Python's own reads and writes are right as they are."""
        return bool(self.regions or self._phis or self.frozen)

    # Regions

    def open(self, repeats: bool, frames: Sequence[FrameType], names: Iterable[Local]) -> Region:
        """`names` are the local variables that the statement assigns, which no hook reports."""
        self.regions.append(region := Region(next(self._epochs), repeats, frames))
        region.log = {name.id: (name, name.get()) for name in names}
        return region

    def log_all(self) -> None:
        """Opens a region round the whole trace, so that all of it can be undone."""
        self.open(False, (), ())
        self.logs_all = True

    def close(self) -> dict[Key, Change]:
        """Leaves the innermost region, undoes what it has changed, and gives those changes.

        They come in the order to apply them: a sequence gets its length before its elements.
        """
        region = self.regions.pop()
        log = sorted(region.log.values(), key=lambda entry: not isinstance(entry[0], Whole))
        changes = {
            place.id: Change(place, old, self.get(place), place.id in region.defined)
            for place, old in log
        }
        for place, old, new, _ in changes.values():
            if isinstance(old, Snapshot) and old.copy is None and not alike(old, new):
                old = Conflict.of(place, old, new)  # there is no way to put it back
            self._put(place, old)
        return changes

    def lifetime(self) -> Callable[[], bool]:
        """Gives a function that says whether the region that is innermost now is still open."""
        innermost = self.regions[-1:]
        return lambda: all(region in self.regions for region in innermost)

    def is_defined(self, place: Place) -> bool:
        """Whether the trace has assigned the place on every path that leads here."""
        return place.id in self._defined or any(place.id in x.defined for x in self.regions)

    def born(self, value: T) -> T:
        """Notes a new object. No other path and no other trip of the open regions can have it."""
        if self.regions:
            for holder in value, places.attributes(value):
                if holder is not None:
                    self._births[id(holder)] = self.regions[-1].epoch
                    self._known[id(holder)] = holder
        return value

    # Reading

    def get(self, place: Place) -> Any:
        """What the place holds, which may be a phi or a conflict."""
        pending = self.pending(place)
        return place.get() if pending is None else pending

    def pending(self, place: Place) -> Phi | Conflict | None:
        if (entry := self._phis.get(place.id[0], {}).get(place.key)) is None:
            return None
        phi = entry[1]
        if isinstance(place, Whole) or (held := place.get()) is phi:
            return phi
        return phi if isinstance(phi, Phi) and held is phi.result is not UNBOUND else None

    def expose(self, holder: object, key: Hashable) -> None:
        """Notes a read of a place."""
        birth, place = self._births.get(id(holder), 0), (id(holder), key)
        if self.regions:
            self.regions[-1].read.add(place)
        for region in reversed(self.regions):
            if birth >= region.epoch or place in region.defined:
                break
            if region.repeats:
                region.exposed.add(place)

    def expose_all(self, holder: object) -> None:
        self.expose(holder, _EVERY)

    def read_whole(self, holder: object) -> None:
        self.expose(holder, WHOLE)
        _, conflict = self._phis.get(id(holder), {}).get(WHOLE, (None, None))
        if isinstance(conflict, Conflict):
            conflict.refuse()

    def read_keys(self, holder: object) -> None:
        """Notes a read of which places an object has, but not of their values."""
        whole = places.whole_of(holder)
        self.read_whole(whole.holder if whole else holder)
        self.expose_all(holder)
        for place, _ in self._phis.get(id(holder), {}).values():
            phi = self.pending(place)
            if not (isinstance(phi, Phi) and Presence.UNBOUND in phi.absences):
                continue
            if phi.presence().value != Presence.PRESENT:
                Conflict.of(place, "missing", phi.sample).refuse()

    def escape(
        self, values: Iterable[object], *, deep: bool = True, copies: bool = False
    ) -> list[Any]:
        """Lets code that is not rewritten read the values. Gives the objects that it may reach.

        Code that only `copies` them looks at no field.
        """
        found = []
        for holder in given.objects(values, deep=deep) if self.is_watching else ():
            found.append(holder)
            if self.frozen and not copies:
                _refuse_stale(holder)
            if isinstance(holder, Place):
                self.expose(holder.holder, holder.key)
                self._resolve(holder)
            else:
                self.read_keys(holder)
                for place, _ in list(self._phis.get(id(holder), {}).values()):
                    self._resolve(place)
        return found

    def _resolve(self, place: Place) -> None:
        phi = self.pending(place)
        if isinstance(phi, Conflict):
            phi.refuse()
        if phi is not None:
            place.put(phi.read())

    # Writing

    def assign(self, place: Place, value: Any, *, defines: bool = True) -> None:
        old = self.get(place) if self._must_log(place) else UNBOUND
        self._log(place, old, defines)
        self._put(place, value)

    def substitute(self, place: Place, value: Any) -> None:
        """Lets `value` stand for what the place holds, until the innermost region ends."""
        if self._must_log(place):
            self.regions[-1].log[place.id] = place, self.get(place)
        self._put(place, value)

    def wrote(self, place: Place, old: Any, *, defines: bool = True) -> None:
        """Notes that Python itself has just assigned to a place."""
        if place.id[0] in self.frozen:
            text = "this object stands for another on some paths, so it cannot be changed"
            raise PathDependent(f"{text}\nhelp: change a copy of it")
        self._log(place, old, defines)
        if isinstance(place, Whole):
            if defines:
                self._phis.get(place.id[0], {}).pop(WHOLE, None)
            return
        self._phis.get(place.id[0], {}).pop(place.key, None)
        value = place.get()
        if isinstance(value, Phi | Conflict):
            self._put(place, value)
        elif len(self.regions) > self.logs_all and value is not UNBOUND:
            self._note_memo(place.id, old, value)
            self.samples[place.id] = value
            known = self._assigned.get(place.id, (place, sample_of(old)))[1]
            self._assigned[place.id] = place, known if _is_run_time(value) else value

    def _note_memo(self, key: Key, old: Any, value: Any) -> None:
        """A memo was looked for, found missing, and then only ever given one constant."""
        if key not in self.samples:
            if old is UNBOUND and key in self.regions[-1].read and not _is_run_time(value):
                self._memos.add(key)
        elif not alike(value, self.samples[key]):
            self._memos.discard(key)

    def _must_log(self, place: Place) -> bool:
        if not self.regions or isinstance(place, Local):
            return False
        region = self.regions[-1]
        return place.id not in region.log and self._births.get(place.id[0], 0) < region.epoch

    def _log(self, place: Place, old: Any, defines: bool) -> None:
        self._known[place.id[0]] = place.holder
        if self._must_log(place):
            self.regions[-1].log[place.id] = place, old
        if self.regions and not isinstance(place, Local):
            self._tell_loops(place)
            if defines:
                self.regions[-1].defined.add(place.id)
        elif defines and not self.regions:
            self._defined.add(place.id)

    def _tell_loops(self, place: Place) -> None:
        birth, is_defined = self._births.get(place.id[0], 0), False
        for region in reversed(self.regions):
            is_defined = is_defined or place.id in region.defined
            if region.repeats and birth < region.epoch:
                region.written[place.id] = place
                # A loop that has read all of the holder has read this place too.
                if not is_defined and (place.id[0], _EVERY) in region.exposed:
                    region.exposed.add(place.id)

    def _put(self, place: Place, value: Any) -> None:
        is_pending = isinstance(value, Phi | Conflict)
        if not (isinstance(place, Whole) and (is_pending or value.copy is None)):
            place.put(value)
        if isinstance(place, Local):
            return
        if is_pending:
            self._phis.setdefault(place.id[0], {})[place.key] = place, value
        else:
            self._phis.get(place.id[0], {}).pop(place.key, None)

    def watch(self, holders: Iterable[object], run: Callable[[], T]) -> T:
        """Runs code that is not rewritten, and logs what it changes in the `holders`."""
        watches = [given.watch(holder) for holder in holders] if self.regions or self.frozen else []
        try:
            return run()
        finally:
            for place, old in [change for changes in watches for change in changes()]:
                is_whole = isinstance(place, Whole)
                lost = self.pending(place) if is_whole else None
                self.wrote(place, old if lost is None else lost, defines=not is_whole)

    def drops_elements(self, holder: Any) -> bool:
        """Whether adding to a sequence shifts elements that the program could still read."""
        is_full = getattr(holder, "maxlen", None) == len(holder)
        return is_full and self.pending(Whole(holder)) is None

    def extend(self, holder: Any, run: Callable[[], T]) -> T:
        """Runs a method that adds to the end of a list or a deque. That reads nothing of it."""
        whole, start = Whole(holder), len(holder)
        old, result = self.get(whole), run()
        self.wrote(whole, old, defines=False)
        for index in range(start, len(holder)):
            self.wrote(Element(holder, index), UNBOUND)
            if self.regions and isinstance(holder, list):
                self.appends.append((holder, index, holder[index]))
        return result

    def clear(self, holder: Any, run: Callable[[], object]) -> None:
        """Runs a method that empties a list, a deque or a set, on whichever path it was filled."""
        elements = range(len(holder)) if isinstance(holder, places.SEQUENCES) else ()
        olds = [(x, self.get(x)) for x in (Whole(holder), *(Element(holder, k) for k in elements))]
        run()
        for place, old in olds:
            self.wrote(place, old)

    def consume(self, iterator: object) -> None:
        """Notes that an iterator is advanced, which both reads and changes it."""
        self.read_whole(iterator)
        self.wrote(whole := Whole(iterator), whole.get(), defines=False)

    # The end

    def release(self, *, undo: bool) -> None:
        """Leaves plain values in the user's objects, as if each statement had run once.

        The regions that an exception has left open are undone first, and with `undo` all are.
        """
        kept = self.logs_all and not undo
        if len(self.regions) > kept:
            while len(self.regions) > kept:
                self.close()
            self.appends.clear()
        logs: dict[int, tuple[list[Any], int, list[Any]]] = {}
        for holder, index, item in self.appends:
            logs.setdefault(id(holder), (holder, index, []))[2].append(item)
        for holder, start, items in logs.values():
            if self._phis.get(id(holder), {}).keys() & {WHOLE, start}:
                holder[start:] = items
        for place, known in self._assigned.values():
            held = self.get(place)
            if place.id in self._memos and isinstance(held, Phi):
                place.put(known)
            elif isinstance(held, Phi | Conflict) or _is_run_time(held):
                place.put(Unknown.of(known, functools.partial(_refuse_left, str(place))))
        for entries in self._phis.values():
            for place, phi in entries.values():
                if not isinstance(place, Whole) and place.get() is phi:
                    place.put(phi.sample)


def _refuse_stale(holder: object) -> None:
    for value in (records.fields(holder) or {}).values():
        if isinstance(value, Stale):
            value.refuse()


def _is_run_time(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and not value.is_concrete()


def _refuse_left(name: str) -> None:
    text = f"an earlier call has changed {name} under a run-time loop or branch, so it is not known"
    advice = "assign it at the start of the kernel, or keep it in a tensor"
    raise FeError(ValueError(f"{text}\nhelp: {advice}"))
