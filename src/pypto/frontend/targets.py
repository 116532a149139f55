"""What the statements of a loop or a branch assign, as the rewritten code describes it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import CellType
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
    roots: Callable[[], Any]  # mentions those that `routes` begin with
    routes: Sequence[Sequence[Any]]
    others: Sequence[str]  # the names that are only read

    def variables(self) -> Variables:
        """The variables, and the items that hold a tensor now."""
        found, roots = mentioned(self.assigned), dict(mentioned(self.roots).values())
        for name, *route in self.routes:
            root = get(roots[name]) if name in roots else None
            found |= places(name, root.result if isinstance(root, Deferred) else root, route)
        return found
