"""Items that a run-time loop or branch changes in ways that its text does not show.

A helper or an alias may assign `state["sum"]`. Treating every item in reach as a variable would
cost each kernel dearly, so a trace only watches them. If any changed, the kernel is traced again,
with just those as variables.

No variable can hold what changes its form, such as a tuple of tensors or a number that becomes a
tensor. Where that depends on the path it is an error to read it. Nothing sees an item being read,
so whether a loop's next iteration would is found by a probe: a trace that runs the body twice.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from types import CodeType
from typing import Any, NamedTuple

from pypto.error import FeError
from pypto.frontend.items import Item, identity
from pypto.frontend.names import Conflict, alike, is_integer
from pypto.frontend.reach import containers, contents, has_tensor, still_holds, tensors_in
from pypto.frontend.targets import Targets, Variables
from pypto.ir.builder import Block
from pypto.language.cells import Kind
from pypto.language.handle import CONFLICT
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor


class NotCarried(FeError):
    """What a probe looks for."""


class _Change(NamedTuple):
    statement: CodeType
    container: str  # the way to it, which is the same in every trace
    key: Hashable


def _is_empty(value: object) -> bool:
    """Whether it only keeps a place. An unwritten tensor reads as zero too."""
    return value is None or (type(value) in (int, float) and value == 0)


def _clash(a: object, b: object) -> bool:
    """Whether tensors are involved, and yet no variable could hold both."""
    if _is_empty(a) or _is_empty(b) or (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    is_data = (isinstance(x, int | float) or has_tensor(x) for x in (a, b))
    return has_tensor((a, b)) and all(is_data) and not alike(a, b)


class Changes:
    """What the traces of one kernel have found."""

    def __init__(self) -> None:
        self._known: dict[CodeType, dict[_Change, Kind | None]] = {}
        self.noticed: list[tuple[_Change, Kind | None, object]] = []  # with a holder of integers
        self.lasting: set[Hashable] = set()  # empty items that one side sets and the other reads
        self.handed_on: set[Hashable] = set()  # those that the other side also replaces
        self.doubted = ""  # the first item that calls for a probe
        self.is_probing = False

    def variables(self, targets: Targets) -> Variables:
        """Those of `targets`, and those that earlier traces found its statements to change."""
        found, known = targets.variables(), self._known.get(targets.statement, {})
        holders = dict(containers(targets.in_reach())) if known else {}
        for (_, name, key), kind in known.items():
            holder: Any = holders.get(name, ())
            if kind and name in holders and _is_empty(contents(holder).get(key)):
                holder[key] = Tensor([size.value or 0 for size in kind.shape], kind.dtype)
            if isinstance(now := contents(holder).get(key), Tensor) or is_integer(now):
                found[identity(holder), key] = f"{name}[{key!r}]", Item(holder, key)
        return found

    def learn(self, outside: Iterable[object]) -> bool:
        """Whether the last trace found more. Integers that outlive the kernel are not its own."""
        reached = containers(("", x) for x in outside) if self.noticed else ()
        foreign, is_new = {identity(holder) for _, holder in reached}, False
        for change, kind, holder in self.noticed:
            known = self._known.setdefault(change.statement, {})
            if change not in known and identity(holder) not in foreign:
                known[change], is_new = kind, True
        self.noticed, self.lasting, self.handed_on = [], set(), set()
        self.doubted = "" if is_new else self.doubted
        return is_new


class _Assignment(NamedTuple):
    container: str
    holder: Any
    key: Hashable
    first: Any  # at the start of the statement
    old: Any  # at the start of the block
    new: Any

    @property
    def name(self) -> str:
        return f"{self.container}[{self.key!r}]"

    @property
    def place(self) -> Hashable:
        return identity(self.holder), self.key

    def spoil(self) -> None:
        Item(self.holder, self.key).cell_contents = Conflict.of(self.name, self.old, self.new)


class Watch:
    """Compares what a statement can reach at its start, and at the end of each of its blocks."""

    def __init__(self, changes: Changes, targets: Targets) -> None:
        self._changes, self._statement = changes, targets.statement
        self._history = [(name, x, [contents(x)]) for name, x in containers(targets.in_reach())]
        self._sides: list[_Assignment] = []

    def _assignments(self, *, ends_block: bool = True) -> list[_Assignment]:
        found = []
        for name, holder, states in self._history:
            first, previous = states[0], states[-1]
            now = previous if still_holds(holder, previous) else contents(holder)
            states += [now] * ends_block
            found += [
                _Assignment(name, holder, key, first.get(key), previous.get(key), now[key])
                for key in (() if now is previous else now)
                if now[key] is not previous.get(key)
            ]
        return found

    # Branches

    def end_then(self, variables: Variables) -> None:
        self._sides = self._assignments()
        for each in self._sides:
            if _clash(each.old, each.new):
                each.holder[each.key] = each.old  # for the other side
            self._notice(each, variables)

    def end_otherwise(self, blocks: Sequence[Block], variables: Variables, is_known: bool) -> None:
        """Where the condition `is_known`, the dead side may read what it likes."""
        then, block = blocks
        for each in self._sides:
            if _is_empty(each.first) and _is_read(_made_in(each.new, then), block):
                self._changes.lasting.add(each.place)
                if not (is_known or _is_in_loop(block)):
                    text = f"{each.name} is made on one side of this branch, and read on the other"
                    raise FeError(TypeError(f"{text}\nhelp: make it before the branch"))
        assignments = self._assignments()
        for each in assignments:
            if _is_empty(each.first) and _is_read(tensors_in(each.old), block):
                self._changes.handed_on.add(each.place)
            self._notice(each, variables)
        self._sides += assignments
        for name, holder, states in self._history:
            if isinstance(holder, list):
                _refuse_appended(name, holder, *map(len, states))

    def end_branch(self) -> None:
        """Once the variables have been merged."""
        for each in self._sides:
            if _clash(each.old, each.new):
                each.spoil()

    # Loops

    def end_loop(self, body: Block, variables: Variables, may_skip: bool) -> None:
        for each in self._assignments():
            is_handed_on = body.repeats and each.place in self._changes.handed_on
            if is_handed_on and _is_empty(each.old) and isinstance(each.new, Tensor):
                self._begin_earlier(each)
                continue
            self._notice(each, variables)
            if body.repeats and not self._changes.doubted and self._is_left(each):
                self._changes.doubted = each.name
            if may_skip and _clash(each.old, each.new):
                each.spoil()

    def suspects(self, body: Block) -> Iterator[Suspect]:
        """What the body has just left for its next trip, outside any variable."""
        for each in self._assignments(ends_block=False):
            if self._is_left(each):
                yield Suspect(each, body)

    def _is_left(self, each: _Assignment) -> bool:
        is_carried = isinstance(each.old, Tensor) and isinstance(each.new, Tensor)
        is_carried |= each.place in self._changes.lasting
        return not is_carried and has_tensor(each.new) and self._has_room(each)

    def _has_room(self, each: _Assignment) -> bool:
        """Whether the item could have been there from the start: it has not been appended."""
        first = next(states[0] for _, holder, states in self._history if holder is each.holder)
        return each.key in first or not isinstance(each.holder, list)

    def _begin_earlier(self, each: _Assignment) -> None:
        """To be carried round a loop, an item must hold a tensor before it: an unwritten one."""
        if not (self._has_room(each) and each.new._handle.type.is_static):
            text = f"{each.name} is made in this loop and carried round it"
            raise FeError(TypeError(f"{text}\nhelp: put a pypto.tensor there before the loop"))
        change = _Change(self._statement, each.container, each.key)
        self._changes.noticed.append((change, each.new._handle.type, None))

    def _notice(self, each: _Assignment, variables: Variables) -> None:
        """Asks for a variable, if one could hold the item and none does."""
        if each.place in variables:
            return
        change, values = _Change(self._statement, each.container, each.key), (each.old, each.new)
        if all(isinstance(x, Tensor) for x in values):
            self._changes.noticed.append((change, None, None))
        # A plain integer in an object or a dict is a counter of the compile-time code.
        counts = isinstance(each.holder, list) or any(isinstance(x, SymbolicScalar) for x in values)
        if counts and all(map(is_integer, values)) and not alike(*values):
            self._changes.noticed.append((change, None, each.holder))


class Suspect:
    """In a probe: tensors that the first run of a loop's body has left in an item."""

    def __init__(self, assignment: _Assignment, body: Block) -> None:
        self._assignment, self._tensors = assignment, list(tensors_in(assignment.new))
        self._fresh = _made_in(assignment.new, body)
        for tensor in self._fresh:
            tensor._handle.cell.is_used = False

    def check(self) -> None:
        """The second run must not have replaced one that it has read, or moved it along."""
        each = self._assignment
        now = list(map(id, tensors_in(Item(each.holder, each.key).cell_contents)))
        used = {*now, *(id(x) for x in self._fresh if x._handle.cell.is_used)}
        if any(a != b and a in used for a, b in zip_longest(map(id, self._tensors), now)):
            text = f"{Conflict.of(each.name, each.old, each.new).text}, and a loop's next iteration"
            advice = "before the loop, give each tensor an item of its own and a first value"
            raise NotCarried(TypeError(f"{text} reads it\nhelp: {advice}"))


def _made_in(value: object, block: Block) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor._handle.made_in(block)]


def _is_in_loop(block: Block | None) -> bool:
    while block and not block.repeats:
        block = block.parent
    return block is not None


def _is_read(tensors: Iterable[Tensor], block: Block) -> bool:
    return any(block.encloses(tensor._handle.cell.last_reader) for tensor in tensors)


def _refuse_appended(name: str, holder: list[Any], start: int, middle: int, end: int) -> None:
    """What both sides of a branch have appended belongs in the same places."""
    text = f"{CONFLICT} {name}: each side of a run-time branch appends to it"
    for k in range(start, end) if start < middle < end else ():
        if isinstance(holder[k], Tensor):
            Item(holder, k).cell_contents = Conflict(f"{text}; assign to an item instead")
