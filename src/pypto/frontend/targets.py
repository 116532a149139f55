"""What the statements of a loop or a branch assign, as the rewritten code describes it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CellType, CodeType
from typing import Any, NamedTuple

from pypto.frontend.items import Item, places
from pypto.frontend.names import UNBOUND, Deferred

Place = CellType | Item
# Python's variables with their names, by the identity of what holds them.
Variables = dict[Hashable, tuple[str, Place]]


def get(place: Place) -> Any:
    try:
        return place.cell_contents
    except ValueError:
        return UNBOUND


def put(place: Place, value: Any) -> None:
    place.cell_contents = value
    if value is UNBOUND and isinstance(place, CellType):
        del place.cell_contents


def mentioned(mention: Callable[[], Any]) -> Variables:
    """The variables that a lambda mentions."""
    return {id(c): (n, c) for n, c in zip(mention.__code__.co_freevars, mention.__closure__ or ())}


class Targets(NamedTuple):
    assigned: Callable[[], Any]  # mentions the variables that are assigned
    used: Callable[[], Any]  # mentions every name
    routes: Sequence[Sequence[Any]]
    others: Sequence[str]  # the names that are only read

    @property
    def statement(self) -> CodeType:
        """Tells the statement from others, in every trace."""
        return self.used.__code__

    def in_reach(self) -> Iterator[tuple[str, Any]]:
        """The values of the names, global ones too."""
        yield from ((name, get(cell)) for name, cell in mentioned(self.used).values())
        yield from ((name, self.used.__globals__.get(name)) for name in self.statement.co_names)

    def variables(self) -> Variables:
        """The variables, and the items that hold a tensor now."""
        found, roots = mentioned(self.assigned), dict(mentioned(self.used).values())
        for name, *route in self.routes:
            root = get(roots[name]) if name in roots else None
            found |= places(name, root.result if isinstance(root, Deferred) else root, route)
        return found
