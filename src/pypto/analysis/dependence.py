"""Decides whether the iterations of a loop are independent.

They are if nothing is carried from one to the next, and none writes what another touches.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from typing import NamedTuple

from pypto.analysis import footprint
from pypto.analysis.effects import Storage, syms_defined
from pypto.ir import tile as ir


class Conflict(NamedTuple):
    reason: str
    buffer: ir.Buffer | None = None  # if the only doubt is which parts of it iterations touch


def obstacle(loop: ir.For, shared: Set[Storage]) -> str | None:
    """Why iterations must run in order, if they must. `shared` is written and not private."""
    return next((conflict.reason for conflict in conflicts(loop, shared)), None)


def conflicts(loop: ir.For, shared: Set[Storage]) -> Iterator[Conflict]:
    accesses: dict[ir.Buffer, list[ir.Load | ir.Store]] = defaultdict(list)
    untrusted = set()
    for node in ir.walk(loop.body):
        if isinstance(node, ir.HostCall):
            yield Conflict("it calls the host")
        if isinstance(node, ir.SetVar) and node.var in shared:
            yield Conflict(f"{node.var.name} is carried")
        if not isinstance(node, ir.Load | ir.Store | ir.Scatter | ir.Assign | ir.Alloc):
            continue
        buffer = node.ref.buffer
        if buffer not in shared:
            continue
        if buffer.volatile:
            yield Conflict(f"{buffer.name} overlaps another argument")
        if isinstance(node, ir.Scatter):
            yield Conflict(f"scattered writes to {buffer.name} may collide", buffer)
            continue
        if isinstance(node, ir.Assign | ir.Alloc):
            yield Conflict(f"{buffer.name} is carried")
            continue
        accesses[buffer].append(node)
        if not loop.parallel or (isinstance(node, ir.Store) and node.combine):
            untrusted.add(buffer)
    for buffer, nodes in accesses.items():
        if buffer in untrusted and _may_collide(nodes, loop):
            yield Conflict(f"iterations may touch the same part of {buffer.name}", buffer)


def _may_collide(accesses: list[ir.Load | ir.Store], loop: ir.For) -> bool:
    varying = frozenset(syms_defined([loop]))
    touched = {node: footprint.of_tile(node, varying, loop.index) for node in accesses}
    written = [touched[node] for node in accesses if isinstance(node, ir.Store)]
    return footprint.may_overlap(written, list(touched.values()))
