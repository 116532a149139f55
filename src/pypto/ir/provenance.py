"""Follows which integers stem from the elements of tensors, while a function is built."""

from collections import defaultdict
from collections.abc import Iterable

from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym

Integer = Sym | ir.Var


class Provenance:
    """A variable counts as data if anything that is assigned to it, anywhere, does."""

    def __init__(self) -> None:
        self._data: set[Integer] = set()
        self._users: dict[Integer, list[Integer]] = defaultdict(list)

    def is_data(self, e: Expr) -> bool:
        return not self._data.isdisjoint(e.syms)

    def extracted(self, sym: Sym, tile: ir.Tile) -> None:
        if isinstance(tile, ir.Splat) and isinstance(tile.value, Expr):
            self.flows(tile.value.syms, sym)
        else:
            self._mark(sym)

    def flows(self, sources: Iterable[Integer], target: Integer) -> None:
        for source in sources:
            if source in self._data:
                self._mark(target)
            else:
                self._users[source].append(target)

    def _mark(self, integer: Integer) -> None:
        pending = [integer]
        while pending:
            self._data.add(found := pending.pop())
            pending += self._users.pop(found, ())
