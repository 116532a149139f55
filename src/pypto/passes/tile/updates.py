"""Scatters straight into a tensor whose updated copy would only be moved back into it.

That is what `t.scatter_(...)` and `t.move(scatter_update(t, ...))` ask for.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from pypto.analysis.effects import Effects
from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO
from pypto.passes import compiler_pass
from pypto.passes.tile import dead_code


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    refs = (getattr(node, "ref", None) for node in ir.walk(function.body))
    mentions = collections.Counter(ref.buffer for ref in refs if ref)
    dropped: set[ir.Node] = set()
    targets: dict[ir.Buffer, ir.Buffer] = {}
    for copy, back in _round_trips(function.body, Effects()):
        if mentions[copy.ref.buffer] == 3:  # the copy, the scatter and the load
            dropped |= {copy, back}
            targets[copy.ref.buffer] = back.ref.buffer
    if not targets:
        return function
    body = rewriting.expanded(function.body, lambda node: [] if node in dropped else [node])
    return dead_code.run(rewriting.renamed(dataclasses.replace(function, body=body), targets))


def _round_trips(
    block: Sequence[ir.Node], effects: Effects
) -> Iterator[tuple[ir.Assign, ir.Assign | ir.Store]]:
    """The copies out of a buffer and back into it that have just a scatter between them."""
    fresh: dict[object, set[ir.Node]] = {}  # the loads of each buffer since its latest write
    for at, node in enumerate(block):
        match block[at : at + 4]:
            case [
                ir.Assign(copy, ir.Load() as old) as out,
                ir.Scatter() as scatter,
                ir.Load() as new,
                ir.Assign() | ir.Store(combine=None) as back,
            ] if (
                old in fresh.get(old.ref.buffer, ())
                and (scatter.ref.buffer, new.ref, back.ref) == (copy.buffer, copy, old.ref)
                and back.value is new
                and all(_is_whole(load, copy) for load in (old, new))
                and set(getattr(back, "offsets", ())) <= {ZERO}
            ):
                yield out, back
        if isinstance(node, ir.Load):
            fresh.setdefault(node.ref.buffer, set()).add(node)
        for inner in ir.blocks(node):
            yield from _round_trips(inner, effects)
        for storage in effects.of(node).writes:
            fresh.pop(storage, None)


def _is_whole(load: ir.Load, like: ir.Ref) -> bool:
    return load.valid == load.ref.shape == like.shape and set(load.offsets) == {ZERO}
