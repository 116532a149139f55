"""Merges neighbouring nests over one box, so that a value is summed as it is stored."""

import dataclasses
from collections.abc import Sequence

from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.passes import rewriting

_MAX_OUTPUTS = 4  # more would run out of registers, and make equal nests rarer


def run(program: nests.Program) -> nests.Program:
    return dataclasses.replace(program, body=_merged(program.body))


def _merged(block: Sequence[ir.Node]) -> list[ir.Node]:
    out: list[ir.Node] = []
    for node in block:
        first = out[-1] if out else None
        if isinstance(first, nests.Nest) and isinstance(node, nests.Nest) and _fit(first, node):
            along = node.along if first.along is None else first.along
            out[-1] = dataclasses.replace(first, outputs=first.outputs + node.outputs, along=along)
        else:
            out.append(rewriting.with_blocks(node, _merged))
    return out


def _fit(first: nests.Nest, second: nests.Nest) -> bool:
    outputs = first.outputs + second.outputs
    alongs = {first.along, second.along} - {None}
    if first.axes != second.axes or len(outputs) > _MAX_OUTPUTS or len(alongs) > 1:
        return False
    if any(out.target.lookups or out.mode == "scan" for out in outputs):
        return False
    fetches = nests.fetches(first) + nests.fetches(second)
    accesses = [*fetches, *(out.target for out in outputs)]
    return not any(access.buffer.volatile for access in accesses) and all(
        _in_step(out, access)
        for out in outputs
        for access in accesses
        if access.buffer is out.target.buffer and access is not out.target
    )


def _in_step(out: nests.Output, access: nests.Access) -> bool:
    """Whether each point touches only the element that it has written or will write itself."""
    same = access.offset is out.target.offset and access.dtype is out.target.dtype
    return same and out.mode == "store" and not access.lookups
