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
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from pypto.frontend.recording import places
from pypto.frontend.recording.phis import Joiner, Phis
from pypto.frontend.recording.places import Held, Reported
from pypto.frontend.recording.uncarried import is_same_data
from pypto.ir import scalar
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.prover import at_most
from pypto.language import trace
from pypto.language.choices import Source
from pypto.language.control import Loop
from pypto.language.memory import merged
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.trace import Point
from pypto.language.writes import clock

_Key = tuple[int, str]  # a number that tells equal names apart, and the name of a place


class _Place:
    """The tensors that a place has had: `entry` before the loop, and `sources` inside it."""

    def __init__(self, entry: Tensor | None, holder: object = None) -> None:
        self.entry, self.holder = entry, holder
        self.sources: list[Source] = []  # Those that are the entry were written in place.
        self.assigning_paths = 0  # that are sure to pass one of the sources
        self.latest: Tensor | None = None  # of the objects that the body has made for it
        self.is_computed = False  # whether it got more than a cast or a reshape of its entry

    @property
    def is_rebound(self) -> bool:
        return any(source.tensor is not self.entry for source in self.sources)

    @property
    def is_appended(self) -> bool:
        """Whether one path has added it to a container, which keeps what each path adds."""
        is_item = not isinstance(self.holder, FrameType)
        return is_item and self.entry is None and len(self.sources) == 1


class Survivors:
    """The places in the frames that run a loop, and those that are `reported` as it runs."""

    def __init__(
        self, phis: Phis, frame: FrameType, loop: Loop, reported: Collection[Reported]
    ) -> None:
        self._trace, self._phis, self._loop = trace.current(), phis, loop
        self._scopes, self._reported = places.scopes(frame), reported
        self._may_be_empty, self._paths = not at_most(1, loop.count), 0
        tensors = ((key, x) for key, x in self._in_sight().items() if isinstance(x.value, Tensor))
        self._places = {key: _Place(held.value, held.holder) for key, held in tensors}
        self._before, self._start = self._trace.mark(), clock()
        self._began = self._start  # when the present path did
        self._made: dict[int, Tensor] = {}  # what each object of the body was, by its id
        self._integers: dict[_Key, list[tuple[Point, Any]]] = defaultdict(list)

    def _in_sight(self) -> dict[_Key, Held]:
        found = enumerate(scope.places(only_named=False) for scope in self._scopes)
        return {(k, name): held for k, own in found for name, held in own.items()}

    def _out_of_sight(self) -> dict[_Key, Held]:
        """The reported places that the frames do not lead to, and so have not been restored."""
        found = {}
        for k, (name, entry, get, put) in enumerate(self._reported, len(self._scopes)):
            if (value := get()) is not entry or (k, name) in self._places:
                self._places.setdefault((k, name), _Place(entry))
                found[k, name] = Held(value, (), None, put)
        return found

    # The end of a path

    def end_path(self, end: Point, is_only: bool) -> None:
        self._paths += 1
        self._take(self._in_sight(), end, is_only)
        self._take(self._out_of_sight(), end, is_only)
        self._began = clock()

    def _take(self, found: dict[_Key, Held], end: Point, is_only: bool) -> None:
        """Notes what a path has left in the places, and puts their entries back."""
        rebound, inner = [], self._inner_assignments(found, end)
        for key, held in found.items():
            if isinstance(held.value, SymbolicScalar | int) and not is_only:
                self._integers[key].append((end, held.value))
            elif isinstance(held.value, Tensor) and (key in self._places or not is_only):
                place = self._places.setdefault(key, _Place(None, held.holder))
                is_rebound = self._note(place, held, end, inner.get(held.value.id))
                if is_rebound and place.entry is not None:
                    rebound.append((held, place.entry, place.holder))
        for held, entry, holder in rebound:
            if held.holder is holder:
                held.put(entry)
            else:  # A new holder, such as a tuple, keeps the object that the path has made.
                held.value._handle = entry._handle

    def _inner_assignments(
        self, found: dict[_Key, Held], end: Point
    ) -> dict[int, list[Source] | None]:
        """For the id of a tensor that may be its places' entry, where inner loops have assigned it.

        If those loops assign nothing in some trip, the assignment of an earlier trip must stand.
        """
        inner: dict[int, list[Source] | None] = {}
        for key, place in self._places.items():
            tensor, entry = found[key].value if key in found else None, place.entry
            if entry is None or not isinstance(tensor, Tensor):
                continue
            if not tensor._handle.made_in(end.block):
                continue
            is_open = inner.get(tensor.id, True) and not entry._handle.is_written_since(self._began)
            source = Source.of(end, tensor)
            inner[tensor.id] = self._phis.assignments(key[1], source, entry) if is_open else None
        return inner

    def _note(self, place: _Place, held: Held, end: Point, inner: list[Source] | None) -> bool:
        """Adds the sources of one path to a place, and says whether the path has rebound it."""
        tensor, entry = held.value, place.entry
        if tensor._handle.made_in(end.block):
            place.latest = tensor
        elif entry is not None and tensor._handle is entry._handle:
            is_written = entry._handle.is_written_since(self._began)
            place.sources += [Source.of(end, entry)] if is_written else []
            place.assigning_paths += is_written
            return False
        elif entry is None or held.holder is not place.holder:
            return False  # It is left from another path, or belongs to an older holder.
        place.is_computed |= entry is None or not is_same_data(tensor, entry)
        sources = inner or [Source.of(end, tensor)]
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
        if groups := self._groups():
            self._assign_phis(groups, after)
        for (_, name), values in self._integers.items():
            end, last = values[-1]
            if isinstance(last, SymbolicScalar) and self._is_local(last._expr, end):
                sym = Sym(name, wild=True)
                integers = [(point, SymbolicScalar(value)._expr) for point, value in values]
                self._trace.promised[sym] = functools.partial(
                    merged, self._trace, name, integers, after
                )
                last._become(sym.expr)

    def _groups(self) -> list[list[_Key]]:
        """The places that were rebound. Those of one group hold the same tensor on every path."""
        groups: dict[object, list[_Key]] = {}
        firsts: dict[object, list[_Key]] = {}
        for key, place in self._places.items():  # Those without an entry come last.
            if not place.is_rebound:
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

    def _assign_phis(self, groups: list[list[_Key]], after: Point) -> None:
        now = self._in_sight() | self._out_of_sight()
        older = ((key, x) for key, x in self._places.items() if x.entry is not None and key in now)
        fixed = {key for key, place in older if place.holder is not now[key].holder}
        made = {tensor.id for tensor in self._made.values()}
        joiner, taken = Joiner(after, made, self._shared(groups)), set[int]()
        # A place in a new holder is not assigned, so it has the first claim to its object.
        for keys in sorted(groups, key=fixed.isdisjoint):
            place = self._places[keys[0]]
            if any(self._places[key].is_appended for key in keys):
                continue
            result = self._phi([name for _, name in keys], place, joiner)
            if place.latest is not None and place.latest.id not in taken:
                taken.add(place.latest.id)
                place.latest._handle = result._handle  # Places that are out of sight see it too.
                is_older = result is place.entry or joiner.is_older(result, place.sources)
                result = result if is_older else place.latest
            for key in keys:
                if key in now and key not in fixed and isinstance(now[key].value, Tensor):
                    now[key].put(result)

    def _shared(self, groups: list[list[_Key]]) -> set[int]:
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
            is_only = self._paths == place.assigning_paths == 1
            return sources[0].tensor if is_only else joiner.phi(name, sources, place.entry)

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

    def _is_local(self, e: Expr, end: Point) -> bool:
        """Whether it depends on what only this path has defined."""
        homes = self._trace.builder.home
        return any(end.block.encloses(homes.get(sym)) for sym in e.syms)
