"""A run-time loop of the older releases, whose body is run again for each path through it.

Assignment carries nothing round such a loop. The hooks tell which places a trip reads and then
changes, and it is an error to use those after the loop, as in the recording form.
"""

from __future__ import annotations

import dis
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from pypto.compat import dialect
from pypto.compat.meanings import UNCARRIED
from pypto.frontend.jit.flow import records
from pypto.frontend.jit.flow.phis import Conflict, Phi, Side, alike, blended, is_integer
from pypto.frontend.jit.flow.places import UNBOUND, Key, Local, Place, Whole
from pypto.frontend.jit.structured import Structured
from pypto.frontend.recording import uncarried
from pypto.frontend.recording.places import Reported
from pypto.ir import scalar
from pypto.ir.expr import ZERO, Expr
from pypto.ir.prover import at_most
from pypto.ir.tile import Position
from pypto.language.control import Index, Loop
from pypto.language.handle import CONFLICT
from pypto.language.tensor import Tensor


class _Watched(Phi):
    """Stands for a value, and calls `on_read` when the program first reads it."""

    def __init__(self, name: str, side: Side, on_read: Callable[[], None]) -> None:
        super().__init__(name, [side])
        self.side, self.on_read = side, on_read

    def resolve(self, like: Any) -> Any:
        if self.result is UNBOUND:
            self.on_read()
            side = self.side.resolved(like)
            self._settle(side.value, side.source)
        return self.result

    def presence(self) -> Expr:
        return self.side.presence()


class ReplayedLoop:
    """`names` are the local variables that the body assigns, and `frames` those that run it."""

    def __init__(
        self, form: Structured, loop: Loop, names: Sequence[Local], frames: Sequence[FrameType]
    ) -> None:
        self._form, self._state, self._loop = form, form.state, loop
        self._names, self._frames = names, frames
        self._updated: dict[Key, Place] = {}  # These are right only after exactly one trip.
        self._entries: dict[Key, Any] = {}  # what those held before the loop
        self._exits: dict[Key, list[Any]] = {}  # and after each path that updated them
        self._replaced: dict[Key, Place] = {}  # These are right unless the loop is empty.
        self._tensors: dict[Key, Reported] = {}  # The form restores and merges these itself.
        self._changed: set[Key] = set()  # Only a place's first change shows what it held before.
        self._definitions = Counter[Key]()  # how many paths assign a place without reading it
        self._places: dict[Key, Place] = {}  # that any path has assigned
        self._paths = 0

    def passes(self) -> Iterator[None]:
        """Yields whenever Python is to run through the body."""
        # Paths are joined by what the variables hold, so an outer loop's stand-ins must make way.
        outer = {x.id: value for x in self._names if isinstance(value := x.get(), _Watched)}
        for name in self._names:
            if name.id in outer:
                name.put(outer[name.id].side.value)
        for _ in self._form.explore(self._loop, self._tensors.values()):
            self._paths += 1
            for key in self._entries.keys() - self._tensors.keys():
                self._state.assign(self._updated[key], self._entries[key], defines=False)
            yield from self._path(outer)
        for name in self._names:
            if name.id in outer and name.get() is outer[name.id].side.value:
                name.put(outer[name.id])
        for key, place in self._places.items():
            if self._definitions[key] == self._paths:
                self._state.assign(place, self._state.get(place))
        replaced = {} if at_most(1, self._loop.count) else self._replaced
        for place in (replaced | self._updated).values():
            self._state.assign(place, self._left_in(place), defines=False)

    def _path(self, outer: dict[Key, _Watched]) -> Iterator[None]:
        state, repeats = self._state, self._loop.body.repeats
        region = state.open(repeats, self._frames, self._names)
        watched = [(x, self._watch(x, region.exposed, outer.get(x.id))) for x in self._names]
        yield
        for name, stand_in in watched:
            if stand_in is not None and name.get() is stand_in:
                name.put(stand_in.side.value)
        changes = state.close().values()
        changed = [(change.old, change.new) for change in changes if change.new is not change.old]
        for place, old, new, is_defined in changes:
            state.assign(place, new, defines=False)  # Python's effects outlast the path.
            self._places[place.id] = place
            self._definitions[place.id] += is_defined
            if alike(old, new, []):
                continue
            if not (old is UNBOUND or isinstance(new, Tensor | Index)):
                self._replaced[place.id] = place
            if (
                isinstance(old, Tensor)
                and isinstance(new, Tensor)
                and place.id not in self._changed
            ):
                get = functools.partial(state.get, place)
                put = functools.partial(state.assign, place, defines=False)
                self._tensors[place.id] = Reported(str(place), old, get, put)
            self._changed.add(place.id)
            is_read = repeats and place.id in region.exposed
            if isinstance(place, Whole) and is_read:
                text = "a run-time loop changes it, and its next iteration reads it"
                Conflict(f"{CONFLICT} {place}: {text}").refuse()
            if isinstance(place, Whole):
                is_updated = repeats and not is_defined
            else:
                is_updated = is_read and uncarried.is_update(self._loop, old, new, changed)
            if is_updated:
                self._updated[place.id] = place
            if is_updated and not isinstance(place, Whole):
                self._entries.setdefault(place.id, old)
                self._exits.setdefault(place.id, []).append(new)
                if isinstance(new, Tensor | float) or is_integer(new):
                    dialect.current().departs(UNCARRIED, self._assignment(place))

    def _assignment(self, place: Place) -> Position | None:
        """The line of the body that assigns a variable, or else that of the loop."""
        code, start = self._frames[-1].f_code, self._loop.position
        stores = (x for x in dis.get_instructions(code) if x.opname.startswith("STORE_"))
        lines = [x.positions.lineno or 0 for x in stores if x.argval == place.name and x.positions]
        later = [line for line in lines if start and line >= start.line]
        return Position(code.co_filename, min(later)) if later else start

    def _watch(self, name: Local, exposed: set[Key], outer: _Watched | None) -> _Watched | None:
        """No hook reports the read of a local variable, so a stand-in for its value does."""

        def on_read() -> None:
            exposed.add(name.id)
            if outer is not None:
                outer.on_read()

        if (value := name.get()) is UNBOUND:
            return None
        name.put(stand_in := _Watched(str(name), Side.of(self._form.here(), value), on_read))
        return stand_in

    def _left_in(self, place: Place) -> Any:
        name, value = str(place), self._state.get(place)
        if isinstance(place, Whole):
            return Conflict(f"{CONFLICT} {name}: it depends on the number of a loop's trips")
        if value is UNBOUND or isinstance(value, Conflict):
            return value
        if place.id in self._updated:
            versions = [self._entries[place.id], *self._exits[place.id], value]
            if (stale := records.differences(versions, alike)) is not None:
                # The other fields hold after any number of trips.
                return blended(name, versions, stale, {})
            exits = self._exits[place.id]
            agree = len(exits) == self._paths and all(alike(x, value, []) for x in exits)
            is_known = agree or isinstance(value, Tensor)
            is_right = uncarried.as_traced(self._loop, value) if is_known else ZERO
        else:
            is_right = scalar.less_equal(1, self._loop.count)
        check = uncarried.on_use(name, is_right, self._loop.position)
        if (marked := uncarried.marked(name, value, check)) is not None:
            return marked
        return _Watched(name, Side.of(self._form.here(), value), check)
