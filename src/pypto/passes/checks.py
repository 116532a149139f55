"""Moves each `Check` to where it separates no nests, so that they still merge and share blocks.

A check only reads integers, and its fault is reported after the launch, so it may stand anywhere
in its block where those integers are defined.
"""

import collections
import dataclasses
from collections.abc import Sequence, Set

from pypto.ir import tile as ir
from pypto.ir.expr import Sym
from pypto.passes import rewriting


def run(function: ir.Function) -> ir.Function:
    nodes = list(ir.walk(function.body))
    if not any(isinstance(node, ir.Check) for node in nodes):
        return function
    return dataclasses.replace(function, body=_placed(function.body, _extremes(nodes)))


def _extremes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The last steps in finding the highest of some indices, which nothing but checks needs.

    The first of several reductions stays, since it can share a pass over the indices.
    """
    extracts = [x for x in nodes if isinstance(x, ir.Extract) and isinstance(x.value, ir.Reduce)]
    if not extracts:
        return set()
    users = collections.Counter(tile for node in nodes for tile in ir.inputs(node))
    others = (node for node in nodes if not isinstance(node, ir.Check))
    needed = set().union(*(e.syms for node in others for e in ir.scalars(node)))
    found: set[ir.Node] = set()
    for node in extracts:
        if node.sym not in needed:
            tile = node.value
            found.add(node)
            while isinstance(tile, ir.Reduce) and users[tile] == 1:
                if isinstance(tile.operands[0], ir.Reduce):
                    found.add(tile)
                (tile,) = tile.operands
    return found


def _placed(block: Sequence[ir.Node], last: Set[ir.Node]) -> list[ir.Node]:
    """Puts the nodes of `last` at the end, and each check just after the integers that it reads."""
    checks: dict[object, ir.Check] = {}  # One of those that fail together is enough.
    rest: list[ir.Node] = []
    for node in block:
        if isinstance(node, ir.Check):
            checks.setdefault((node.lows, node.highs), node)
        else:
            rest.append(rewriting.with_blocks(node, lambda inner: _placed(inner, last)))
    rest.sort(key=last.__contains__)
    places: dict[Sym | None, int] = {ir.defined(node): at for at, node in enumerate(rest)}
    after = collections.defaultdict[int, list[ir.Node]](list)
    for check in checks.values():
        syms = (sym for e in ir.scalars(check) for sym in e.syms)
        after[max((places.get(sym, -1) for sym in syms), default=-1)].append(check)
    return after[-1] + [x for at, node in enumerate(rest) for x in (node, *after.get(at, ()))]
