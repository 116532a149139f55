"""An `if` on a run-time value. Each side is traced once, from the same Python state."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

from pypto.frontend.jit.flow.carried import Carried
from pypto.frontend.jit.flow.phis import Conflict, Merge, Side, alike, sample_of
from pypto.frontend.jit.flow.places import UNBOUND, WHOLE, Element, Key, Local, Whole
from pypto.frontend.jit.flow.state import Change
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block, user_position
from pypto.ir.expr import Expr
from pypto.language.handle import Retypings
from pypto.language.trace import Mark, Point

if TYPE_CHECKING:
    from pypto.frontend.jit.structured import Structured


class Decided:
    """An `if` of which one side runs. Rewritten code calls the three methods in turn."""

    def __init__(self, outcome: bool) -> None:
        self._outcome = outcome

    def then(self) -> bool:
        return self._outcome

    def otherwise(self) -> bool:
        return not self._outcome

    def end(self) -> None:
        pass


class Branch(Decided):
    """An `if` of which both sides are traced. What they assign differently is merged at its end."""

    def __init__(
        self, form: Structured, condition: Expr, names: Sequence[Local], frames: Sequence[FrameType]
    ) -> None:
        self._form, self._names, self._frames = form, names, frames
        self._condition, self._position = scalar.truth(form.visible(condition)), user_position()
        self._blocks = Block(form.block), Block(form.block)
        self._retypings = Retypings(form)
        self._left: list[tuple[Point, dict[Key, Change], dict[Key, Side]]] = []
        form.note(self._condition, self._blocks[0])
        form.note(1 - self._condition, self._blocks[1])

    @property
    def is_empty(self) -> bool:
        """Whether neither side has emitted any code."""
        nodes = (node for block in self._blocks for node in block.nodes)
        return all(type(node) is Mark and node not in self._form.late for node in nodes)

    def then(self) -> bool:
        self._open(self._blocks[0])
        return True

    def otherwise(self) -> bool:
        changes = self._close(self._blocks[0])
        self._open(self._blocks[1])
        for place, old, new, _ in changes.values():
            if isinstance(old, Carried) and new is not old:
                old.hint = sample_of(new)
            # In a loop of one trip the dead side may read what the live one sets for it.
            is_lent = not self._condition.terms and (old is UNBOUND or old is None)
            if is_lent and not isinstance(place, Element):
                self._form.state.substitute(place, new)
        return True

    def end(self, without: Local | None = None) -> None:
        """Merges what the sides have assigned, unless the caller does that for one variable."""
        form, (then, otherwise) = self._form, self._blocks
        self._close(otherwise)
        (_, first, _), (_, second, _) = self._left
        changes = [(key, x) for key, x in _wholes_first(first | second) if x.place is not without]
        if changes or not self.is_empty:
            node = ir.If(self._condition, then.nodes, otherwise.nodes, position=self._position)
            form.builder.emit(node)
        self._retypings.join()
        for key, change in changes:
            self._merge(key, change)

    def _open(self, block: Block) -> None:
        self._form.open(block)
        self._form.state.open(False, self._frames, self._names)

    def _close(self, block: Block) -> dict[Key, Change]:
        end, changes = self._form.close(block), self._form.state.close()
        self._left.append((end, changes, {key: Side.of(end, x.new) for key, x in changes.items()}))
        self._retypings.end_side(end)
        return changes

    def _merge(self, key: Key, change: Change) -> None:
        state, place = self._form.state, change.place
        if isinstance(place, Element) and state.pending(Whole(place.holder)) is not None:
            return
        old = next(changes[key].old for _, changes, _ in self._left if key in changes)
        both = [changes.get(key) or Change(place, old, old, False) for _, changes, _ in self._left]
        (a, b), is_defined = (x.new for x in both), all(x.is_defined for x in both)
        if not (is_defined or isinstance(place, Whole | Local)):
            state.expose(place.holder, place.key)  # a path that does not assign it passes it on
        if alike(a, b):
            value = b
        elif isinstance(place, Whole):
            value = next((x for x in (a, b) if isinstance(x, Conflict)), Conflict.of(place, a, b))
        else:
            sides = [found.get(key) or Side.of(end, old) for end, _, found in self._left]
            value = Merge(str(place), sides, self._form.here(), state.frozen)
        state.assign(place, value, defines=is_defined)


def _wholes_first(changes: dict[Key, Change]) -> list[tuple[Key, Change]]:
    """The changes in the order to apply them: a sequence's length comes before its elements."""
    return sorted(changes.items(), key=lambda item: item[0][1] is not WHOLE)
