"""Items that a run-time loop or branch changes in ways that its text does not show.

A helper or an alias may assign `state["sum"]`. Treating every item in reach as a variable would
cost each kernel dearly, so a trace only watches them. If any changed, the kernel is traced again,
with just those as variables.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from pypto.error import FeError
from pypto.frontend import source
from pypto.frontend.items import Item, entries, keys
from pypto.frontend.names import Conflict, Deferred, alike, is_integer
from pypto.frontend.targets import Targets, Variables, get, mentioned
from pypto.ir.builder import Block
from pypto.language.cells import Kind
from pypto.language.handle import CONFLICT
from pypto.language.tensor import Tensor

MAX_CONTAINERS, MAX_ITEMS = 256, 1024

_Contents = dict[Hashable, Any]


class _Change(NamedTuple):
    statement: CodeType
    container: str  # the way to it, which is the same in every trace
    key: Hashable


def _containers(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The lists and dicts in reach, those of objects' attributes among them."""
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < MAX_CONTAINERS:
        name, value = waiting.popleft()
        value = value.result if isinstance(value, Deferred) else value
        value = value.__self__ if isinstance(value, MethodType) else value
        if id(value) in seen or str(type(value).__module__).startswith("pypto."):
            continue
        if isinstance(value, FunctionType):
            if source.is_rewritten(value.__code__):
                seen.add(id(value))
                waiting += ((inner, get(cell)) for inner, cell in mentioned(value).values())
        elif (holder := entries(value)) != () and len(holder) <= MAX_ITEMS:
            seen.add(id(value))
            waiting += ((f"{name}[{key!r}]", holder[key]) for key in keys(holder))
            if not isinstance(holder, tuple):
                yield name, holder


def _contents(holder: Any) -> _Contents:
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


class Changes:
    """What the traces of one kernel have found."""

    def __init__(self) -> None:
        self._known: dict[CodeType, dict[_Change, Kind | None]] = {}
        self.noticed: list[tuple[_Change, Kind | None, object]] = []  # with a holder of integers
        self.handed_on: set[Hashable] = set()  # empty items that one side sets and the other reads

    def variables(self, targets: Targets) -> Variables:
        """Those of `targets`, and those that earlier traces found its statements to change."""
        found, known = targets.variables(), self._known.get(targets.statement, {})
        holders = dict(_containers(targets.in_reach())) if known else {}
        for (_, name, key), kind in known.items():
            holder: Any = holders.get(name, ())
            if kind and name in holders and _contents(holder).get(key) is None:
                holder[key] = Tensor([size.value or 0 for size in kind.shape], kind.dtype)
            if isinstance(now := _contents(holder).get(key), Tensor) or is_integer(now):
                found[id(holder), key] = f"{name}[{key!r}]", Item(holder, key)
        return found

    def learn(self, outside: Iterable[object]) -> bool:
        """Whether the last trace found more. Integers that outlive the kernel are not its own."""
        foreign = {id(x) for _, x in _containers(("", x) for x in outside)} if self.noticed else ()
        is_new = False
        for change, kind, holder in self.noticed:
            known = self._known.setdefault(change.statement, {})
            if change not in known and id(holder) not in foreign:
                known[change], is_new = kind, True
        self.noticed, self.handed_on = [], set()
        return is_new


class Watch:
    """Compares what a statement can reach at its start, and at the end of each of its blocks."""

    def __init__(self, changes: Changes, targets: Targets) -> None:
        self._changes, self._statement = changes, targets.statement
        self._history = [(name, x, [_contents(x)]) for name, x in _containers(targets.in_reach())]

    def end_block(self, block: Block, variables: Variables) -> None:
        """What is among the `variables` needs no notice."""
        for name, holder, states in self._history:
            states.append(_contents(holder))
            first, previous, now = states[0], states[-2], states[-1]
            for key in (key for key in now if now[key] is not previous.get(key)):
                old, new, place = previous.get(key), now[key], (id(holder), key)
                change = _Change(self._statement, name, key)
                was_read = isinstance(old, Tensor) and block.encloses(old._handle.cell.last_reader)
                if was_read and first.get(key) is None:
                    self._changes.handed_on.add(place)
                if old is None and block.repeats and place in self._changes.handed_on:
                    self._begin_earlier(change, new, isinstance(holder, dict) or key in first)
                elif place not in variables:
                    self._compare(change, holder, old, new)
            if isinstance(holder, list) and len(states) == 3:
                _refuse_appended(name, holder, *map(len, states))

    def _compare(self, change: _Change, holder: object, old: object, new: object) -> None:
        are_integers = isinstance(holder, list) and is_integer(old) and is_integer(new)
        if isinstance(new, Tensor) and isinstance(old, Tensor):
            self._changes.noticed.append((change, None, None))
        elif are_integers and not alike(old, new):
            self._changes.noticed.append((change, None, holder))

    def _begin_earlier(self, change: _Change, new: object, has_room: bool) -> None:
        """To be carried round a loop, an item must hold a tensor before it: an unwritten one."""
        if not (has_room and isinstance(new, Tensor) and new._handle.type.is_static):
            text = f"{change.container}[{change.key!r}] is made in this loop and carried round it"
            raise FeError(TypeError(f"{text}\nhelp: put a pypto.tensor there before the loop"))
        self._changes.noticed.append((change, new._handle.type, None))


def _refuse_appended(name: str, holder: list[Any], start: int, middle: int, end: int) -> None:
    """What both sides of a branch have appended belongs in the same places."""
    text = f"{CONFLICT} {name}: each side of a run-time branch appends to it"
    for k in range(start, end) if start < middle < end else ():
        if isinstance(holder[k], Tensor):
            Item(holder, k).cell_contents = Conflict(f"{text}; assign to an item instead")
