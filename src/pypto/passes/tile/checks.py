"""Moves each `Check` to where it separates no nests, so that they still merge and share blocks.

A check only reads integers, and its fault is reported after the launch, so it may stand anywhere
in its block where those integers are defined. The same holds for the reductions that find the
highest of a tile of indices.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import Sym
from pypto.passes import compiler_pass

# For each `Extract` that only checks use, the reductions that only it uses, first to last.
_Searches = Mapping[ir.Node, Sequence[ir.Tile]]


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    nodes = list(ir.walk(function.body))
    if not any(isinstance(node, ir.Check) for node in nodes):
        return function
    body = _placed(function.body, _searches(nodes), function.sites)
    return dataclasses.replace(function, body=body)


def _searches(nodes: Sequence[ir.Node]) -> _Searches:
    extracts = [x for x in nodes if isinstance(x, ir.Extract) and isinstance(x.value, ir.Reduce)]
    if not extracts:
        return {}
    users = collections.Counter(tile for node in nodes for tile in ir.inputs(node))
    others = (node for node in nodes if not isinstance(node, ir.Check))
    needed = set().union(*(e.syms for node in others for e in ir.scalars(node)))
    found: dict[ir.Node, list[ir.Tile]] = {}
    for node in extracts:
        tile = node.value
        while node.sym not in needed and isinstance(tile, ir.Reduce) and users[tile] == 1:
            found.setdefault(node, []).insert(0, tile)
            (tile,) = tile.operands
    return found


def _placed(
    block: Sequence[ir.Node], searches: _Searches, sites: Sequence[ir.Site]
) -> list[ir.Node]:
    """Puts each check just after the integers that it reads, and the assertions before it.

    An assertion is often there to explain the fault that would follow, and the first fault counts.
    """
    checks: dict[object, ir.Check] = {}  # One of those that fail together is enough.
    for node in block:
        if isinstance(node, ir.Check):
            checks.setdefault((node.lows, node.highs), node)
    rest = [
        rewriting.with_blocks(node, lambda inner: _placed(inner, searches, sites))
        for node in _with_searches_last(block, searches)
        if not isinstance(node, ir.Check)
    ]
    places: dict[Sym | None, int] = {ir.defined(node): at for at, node in enumerate(rest)}
    after = collections.defaultdict[int, list[ir.Node]](list)
    earliest = -1
    for check in checks.values():
        syms = (sym for e in ir.scalars(check) for sym in e.syms)
        after[place := max([earliest, *(places.get(sym, -1) for sym in syms)])].append(check)
        if sites[check.site].kind == "assertion":
            earliest = place
    return after[-1] + [x for at, node in enumerate(rest) for x in (node, *after.get(at, ()))]


def _with_searches_last(block: Sequence[ir.Node], searches: _Searches) -> list[ir.Node]:
    """Only the first reduction stays beside its access, where the two share a pass over memory.

    It can merge with a gather. It follows a scatter, whose slow stores hide the indices' loads.
    """
    places: dict[ir.Node, float] = {node: at for at, node in enumerate(block)}
    scatters = {
        _unviewed(index): at
        for at, node in enumerate(block)
        if isinstance(node, ir.Scatter)
        for index in node.indices
    }
    for extract in searches.keys() & places.keys():
        first, *later = searches[extract]
        if first in places and (at := scatters.get(_unviewed(first.operands[0]))) is not None:
            places[first] = max(places[first], at + 0.5)
        places |= dict.fromkeys([*later, extract], len(block))
    return sorted(block, key=places.__getitem__)


def _unviewed(tile: ir.Tile) -> ir.Tile:
    while isinstance(tile, ir.Reshape | ir.Window):
        (tile,) = tile.operands
    return tile
