"""What is left in Python's places after a loop whose body runs once for each path.

    a = x * 1                       a' = a              # in case no trip assigns it
    for i in loop(n):               for i in loop(n):
        if cond(i == k):                if i == k:
            a = x * 2                       a' = x * 2
    out[:] = a                      out[:] = a'

Each path makes its own tensors and scalars, and Python keeps only the latest. So a place gets its
old tensor back when a path ends, and a phi of all that it has held when the loop ends.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection
from types import FrameType

from pypto.frontend.recording import places
from pypto.frontend.recording.integers import Integers
from pypto.frontend.recording.phis import Joiner, Phis, Unfolded, inherit_checks
from pypto.frontend.recording.places import Held, Key, Reported, pinned
from pypto.frontend.recording.uncarried import is_same_data
from pypto.ir import scalar
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.prover import at_most
from pypto.language import trace
from pypto.language.choices import Source
from pypto.language.control import Loop
from pypto.language.memory import merged
from pypto.language.tensor import Tensor
from pypto.language.trace import Point
from pypto.language.writes import clock


def _is_usable(value: object) -> bool:
    return isinstance(value, Tensor) and not value._handle.is_foreign


class _Place:
    """The tensors that a place has had: `entry` before the loop, and `sources` inside it."""

    def __init__(self, entry: Tensor | None, holder: object = None, is_item: bool = False) -> None:
        self.entry, self.holder, self._is_item = entry, holder, is_item
        self.leftover: Tensor | None = None  # what a path finds in it, if it has no entry
        self.sources: list[Source] = []  # Those that are the entry were written in place.
        self.bypassed: list[Source] = []  # the inner phis whose own sources are among those
        self.assigning_paths = 0  # that are sure to pass one of the sources
        self.latest: Tensor | None = None  # of the objects that the body has made for it
        self.is_computed = False  # whether it got more than a cast or a reshape of its entry

    def holds_entry(self, held: Held) -> bool:
        """In a new holder, another object stands for the entry."""
        if held.holder is self.holder or self.entry is None:
            return held.value is self.entry
        return held.value._handle is self.entry._handle

    @property
    def is_rebound(self) -> bool:
        return any(source.tensor is not self.entry for source in self.sources)

    @property
    def is_appended(self) -> bool:
        """Whether it is a new item that only one path has, as after `append`.

        It gets no phi, since the container has kept the items of the other paths too.
        """
        return self._is_item and self.entry is None and len(self.sources) == 1


class Survivors:
    """The places in the frames that run a loop, and those that are `reported` as it runs."""

    def __init__(
        self, phis: Phis, frame: FrameType, loop: Loop, reported: Collection[Reported]
    ) -> None:
        self._trace, self._phis, self._loop = trace.current(), phis, loop
        self._scopes, self._reported = places.scopes(frame), reported
        self._may_be_empty, self._paths = not at_most(1, loop.count), 0
        for scope in self._scopes if loop.body.repeats else ():
            scope.tell_apart()
        found = self._in_sight()
        tensors = ((key, x) for key, x in found.items() if _is_usable(x.value))
        self._places = {key: _Place(held.value, held.holder) for key, held in tensors}
        self._before, self._start = self._trace.mark(), clock()
        self._began = self._start  # when the present path did
        self._made: dict[int, Tensor] = {}  # what each object of the body was, by its id
        self._integers = Integers(loop, self._before, found)

    def _in_sight(self) -> dict[Key, Held]:
        found = enumerate(scope.all_places() for scope in self._scopes)
        return {(k, name): held for k, own in found for name, held in own.items()}

    def _out_of_sight(self) -> dict[Key, Held]:
        """The reported places that the frames do not lead to, and so have not been restored."""
        found = {}
        for k, (name, entry, get, put) in enumerate(self._reported, len(self._scopes)):
            if ((value := get()) is not entry or (k, name) in self._places) and _is_usable(entry):
                self._places.setdefault((k, name), _Place(entry))
                found[k, name] = Held(name, value, (), None, put)
        return found

    # The end of a path

    def end_path(self, end: Point, is_only: bool) -> None:
        self._paths += 1
        found = self._in_sight()
        self._integers.end_path(found, end)
        self._take(found, end, is_only)
        self._take(self._out_of_sight(), end, is_only)
        self._began = clock()

    def _take(self, found: dict[Key, Held], end: Point, is_only: bool) -> None:
        """Notes what a path has left in the places, and puts their entries back."""
        rebound, inner = [], self._inner_assignments(found, end)
        for key, held in found.items():
            if _is_usable(held.value) and (key in self._places or not is_only):
                place = self._places.setdefault(key, _Place(None, held.holder, held.is_item))
                is_rebound = self._note(place, held, end, inner.get(held.value.id))
                if is_rebound and place.entry is not None:
                    rebound.append((held, place.entry, place.holder))
        for held, entry, holder in rebound:
            if held.holder is holder:
                held.put(entry)
            else:  # A new holder, such as a tuple, keeps the object that the path has made.
                held.value._handle = entry._handle

    def _inner_assignments(self, found: dict[Key, Held], end: Point) -> dict[int, Unfolded | None]:
        """For the id of a tensor that may be its places' entry, where inner loops have assigned it.

        If those loops assign nothing in some trip, the assignment of an earlier trip must stand.
        """
        inner: dict[int, Unfolded | None] = {}
        for key, place in self._places.items():
            tensor, entry = found[key].value if key in found else None, place.entry
            if entry is None or not isinstance(tensor, Tensor):
                continue
            if not tensor._handle.made_in(end.block):
                continue
            is_open = inner.get(tensor.id, True) and not entry._handle.is_written_since(self._began)
            source = Source.of(end, tensor)
            inner[tensor.id] = self._phis.unfolded(key[1], source, entry) if is_open else None
        return inner

    def _note(self, place: _Place, held: Held, end: Point, inner: Unfolded | None) -> bool:
        """Adds the sources of one path to a place, and says whether the path has rebound it."""
        tensor, entry = held.value, place.entry
        if tensor._handle.made_in(end.block):
            place.latest = tensor
        elif entry is not None and place.holds_entry(held):
            is_written = entry._handle.is_written_since(self._began)
            place.sources += [Source.of(end, entry)] if is_written else []
            place.assigning_paths += is_written
            return False
        elif entry is None:
            if tensor is place.leftover or tensor._handle.made_in(self._loop.body):
                return False  # An earlier path has left it.
            if isinstance(held.holder, FrameType):  # This tells it from the same, assigned again.
                place.leftover = pinned(tensor)
                held.put(place.leftover)
        elif held.holder is not place.holder:
            return False  # It is a place of another object, which must stay as it is.
        place.is_computed |= entry is None or not is_same_data(tensor, entry)
        sources = inner.assignments if inner else [Source.of(end, tensor)]
        place.bypassed += inner.phis if inner else []
        place.sources += (self._detached(x) if x.handle.made_in(end.block) else x for x in sources)
        place.assigning_paths += not inner
        return True

    def _detached(self, source: Source) -> Source:
        """The object that Python has is going to stand for the phi, so an option needs another."""
        if source.tensor.id not in self._made:
            self._made[source.tensor.id] = Tensor._holding(source.handle)
        return source._replace(tensor=self._made[source.tensor.id])

    # The end of the loop

    def end_loop(self, after: Point) -> None:
        groups = self._groups()
        if groups or self._paths > 1:
            now = self._in_sight() | self._out_of_sight()
            self._assign_phis(groups, now, after)
            if self._paths > 1:
                self._integers.end_loop(now, after)

    def _groups(self) -> list[list[Key]]:
        """The places that were rebound. Those of one group hold the same tensor on every path."""
        groups: dict[object, list[Key]] = {}
        firsts: dict[object, list[Key]] = {}
        for key, place in self._places.items():  # Those without an entry come last.
            if place.is_appended or not place.is_rebound:
                continue
            lineage = tuple((source.point, source.tensor.id) for source in place.sources)
            if (entry := self._kept_entry(place)) is None and lineage in firsts:
                firsts[lineage].append(key)
            else:
                firsts.setdefault(lineage, group := groups.setdefault((lineage, id(entry)), []))
                group.append(key)
        return list(groups.values())

    def _kept_entry(self, place: _Place) -> Tensor | None:
        """The entry, if the place may still hold it after the loop."""
        return place.entry if self._may_be_empty or place.assigning_paths < self._paths else None

    def _assign_phis(self, groups: list[list[Key]], now: dict[Key, Held], after: Point) -> None:
        """Puts a phi into each place that can be assigned.

        The object that the body made last comes to stand for the phi too. That serves the places
        of a frozen object, and those out of sight. One object can stand for only one phi.
        """

        def has_new_holder(key: Key) -> bool:
            place = self._places[key]
            return key in now and place.entry is not None and now[key].holder is not place.holder

        made = {tensor.id for tensor in self._made.values()}
        joiner = Joiner(self._loop.body, self._start, after, made, self._shared(groups))
        appended = (place.latest for place in self._places.values() if place.is_appended)
        taken = {tensor.id for tensor in appended if tensor is not None}
        for keys in sorted(groups, key=lambda keys: not any(map(has_new_holder, keys))):
            place = self._places[keys[0]]
            result = self._phi([name for _, name in keys], place, joiner)
            if result is not place.entry:
                inherit_checks(result, place.bypassed)
            if place.latest is not None and place.latest.id not in taken:
                taken.add(place.latest.id)
                place.latest._handle = result._handle
                if not (result is place.entry or joiner.is_from_before(result, place.sources)):
                    result = place.latest
            for key in keys:
                value = now[key].value if key in now else None
                if isinstance(value, Tensor) and value is not result and not has_new_holder(key):
                    now[key].put(result)

    def _shared(self, groups: list[list[Key]]) -> set[int]:
        """The ids of the tensors that several groups, or a group and another place, may hold."""
        holders = Counter[int]()
        for place in (self._places[keys[0]] for keys in groups):
            tensors = [self._kept_entry(place), *(source.tensor for source in place.sources)]
            holders.update({tensor.id for tensor in tensors if tensor is not None})
        kept = (place.entry for place in self._places.values() if not place.is_rebound)
        holders.update(entry.id for entry in kept if entry is not None)
        return {number for number, count in holders.items() if count > 1}

    def _phi(self, names: list[str], place: _Place, joiner: Joiner) -> Tensor:
        name, sources, entry = names[0], place.sources, self._kept_entry(place)

        def assigned() -> Tensor:
            first = sources[0].tensor
            is_one = all(source.tensor.id == first.id for source in sources)
            if is_one and joiner.is_from_before(first, sources):
                return first
            is_only = self._paths == place.assigning_paths == 1
            return first if is_only else joiner.phi(name, sources, place.entry)

        if entry is None or entry._handle.cell.is_blank:
            return assigned()
        first, last = Source(self._before, entry, entry._handle.twin(), self._start), sources[-1]
        memory, kind = last.handle.storage, last.handle.type
        if last.handle.cell.is_blank or (memory and memory is first.handle.storage):
            return assigned()
        if first.handle.type.reshapes_to(kind) or first.handle.type.matches(kind):
            result = joiner.phi(name, [first, *sources], entry, reshape=True)
            if not result._handle.type.conflict:
                self._phis.add(names, result, [first, *sources])
                return result
        if self._loop.chunk.factor > 1 and not (place.is_computed or memory):
            return entry  # The next factor's body converts it again.
        result = joiner.private(assigned(), sources)
        result._handle.cell.on_read = result._handle.cell.on_read or self._check(name, place)
        return result

    def _check(self, name: str, place: _Place) -> Callable[[], None]:
        """The entry has another type, so it cannot stand in where no trip has assigned a place."""
        now, loop, after = self._trace, self._loop, self._trace.here()
        text = f"'{name}' is read after this loop, but the line in it that assigns it has not run"
        advice = "give the new value another name, or assign it before the loop"

        # The check outlives the trace, so it must not lead to the user's frames.
        is_always_assigned = place.assigning_paths == self._paths
        sides = [(self._before, ZERO), *((source.point, ONE) for source in place.sources)]

        @functools.cache
        def has_run() -> Expr:
            if is_always_assigned:
                return scalar.less_equal(1, loop.count)
            return merged(now, f"whether {name} is assigned", sides, after)

        def check() -> None:
            if trace.active() is now:
                now.require(has_run(), f"{text}\nhelp: {advice}", loop.position)

        return check
