"""Puts off what needs a finished sum, so that sums which do not need each other share a loop."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from pypto.analysis import effects
from pypto.ir import tile as ir

_SIMPLE = (ir.Tile, ir.Alloc, ir.Store, ir.Extract, ir.Check)  # Nothing passes any other node.


def in_stages(block: Sequence[ir.Node], is_sum: Callable[[ir.Node], bool]) -> list[ir.Node]:
    runs = itertools.groupby(block, lambda node: isinstance(node, _SIMPLE))
    return [x for is_simple, run in runs for x in (_sorted(run, is_sum) if is_simple else run)]


def _sorted(nodes: Iterable[ir.Node], is_sum: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """The stage of a node is the most sums that it waits for, one after another."""
    stages: dict[ir.Node, int] = {}
    ready = defaultdict[object, int](int)  # the first stage that may use a tile, symbol or buffer
    free = defaultdict[object, int](int)  # the first that may write a buffer
    for node in nodes:
        reads, writes = effects.buffers_read([node]), effects.buffers_written([node])
        waits = [*(ready[x] for x in effects.uses([node]) | reads), *(free[x] for x in writes)]
        stages[node] = stage = max(waits, default=0)
        ready[node] = stage + is_sum(node)
        ready |= dict.fromkeys([*effects.syms_defined([node]), *writes], stage)
        free |= {buffer: max(free[buffer], stage) for buffer in reads | writes}
    return sorted(stages, key=stages.__getitem__)
