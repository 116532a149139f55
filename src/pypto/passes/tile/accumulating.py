"""Spells out the scatters that add F32 values to 16-bit floats, so that no back end meets one.

Each slice of the target that is touched gets an F32 total, which is rounded and written back at
the end. The totals take as much room as the scattered values do, whatever the size of the target.
That needs a sort, so with a dynamic axis they lie where the target's elements do instead.
"""

import dataclasses
from collections.abc import Sequence

from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.expr import ONE
from pypto.ir.types import Type
from pypto.passes import compiler_pass


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    def expand(node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.Scatter) or node.value.dtype is node.ref.buffer.dtype:
            return [node]
        _add_and_round(build := Builder(), node)
        for new in build.root.nodes:
            new.position = node.position
        return build.root.nodes

    return dataclasses.replace(function, body=rewriting.expanded(function.body, expand))


def _add_and_round(build: Builder, node: ir.Scatter) -> None:
    ref, rank = node.ref, len(node.shape)
    capacity = [ir.UNBOUNDED if size.terms else size.const for size in ref.shape]
    target = build.load(ref, [0] * len(capacity), capacity, ref.shape)
    old = build.convert(build.gather(target, node.indices, node.valid), Type.F32)
    # Points can collide only along an axis that no index counts along.
    counted = {index.axis for index in node.indices if isinstance(index, ir.Iota)}
    axes = [k for k in range(rank) if k not in counted and node.shape[k] > 1]
    if axes and ir.UNBOUNDED in node.shape:
        sums = build.local("totals", Type.F32, ref.shape)
        build.emit(ir.Alloc(sums))
        build.scatter(sums, node.indices, old, node.valid)
        build.scatter(sums, node.indices, node.value, node.valid, "add")
        totals = build.load(sums, [0] * len(capacity), capacity, ref.shape)
        new = build.gather(totals, node.indices, node.valid)
    elif axes:
        (axis,) = axes
        unit, valid, length = [1] * rank, [ONE] * rank, node.shape[axis]
        unit[axis], valid[axis] = length, node.valid[axis]
        lists = [
            build.reshape(build.window(index, [0] * rank, unit, valid), [length], [valid[axis]])
            for index in node.indices
            if index.shape[axis] > 1
        ]
        places = [build.iota(rank, k, n) for k, n in enumerate(node.shape)]
        places[axis] = build.reshape(_first_occurrences(build, lists), unit, valid)
        totals = _scattered(build, old, places, node.value, "add")
        new = build.gather(totals, places, node.valid)
    else:
        new = build.map("add", old, node.value)
    build.emit(dataclasses.replace(node, value=build.convert(new, ref.buffer.dtype), combine=None))


def _first_occurrences(build: Builder, lists: Sequence[ir.Tile]) -> ir.Tile:
    """For each position of the lists, the first at which they all hold the same numbers."""
    shape, valid = lists[0].shape, lists[0].valid
    # A sort takes only I32 keys. It is stable, so sorting by each in turn sorts by them all.
    keys = [build.convert(x, Type.I32) for x in lists]
    keys += [build.convert(build.map("shr", x, 32), Type.I32) for x in lists if x.dtype.size == 8]
    order = build.sort(keys[0], shape[0])
    for key in keys[1:]:
        moves = build.sort(build.gather(key, [order], valid), shape[0])
        order = build.gather(order, [moves], valid)
    rank, starts = build.iota(1, 0, shape[0]), build.splat(0, Type.I32, shape, valid)
    for key in keys:
        ordered = build.gather(key, [order], valid)
        changes = build.map("ne", ordered, build.window(ordered, [-1], shape, valid))
        starts = build.map("select", changes, rank, starts)
    firsts = build.gather(order, [build.scan("max", starts, 0)], valid)
    return _scattered(build, order, [order], firsts, None)


def _scattered(
    build: Builder,
    start: ir.Tile,
    indices: Sequence[ir.Tile],
    value: ir.Tile,
    combine: ir.Combine | None,
) -> ir.Tile:
    """A copy of `start`, after a scatter over as many points as that has valid elements."""
    local = build.local("totals", start.dtype, start.shape)
    build.emit(ir.Assign(local, start, pads=False))
    build.scatter(local, indices, value, start.valid, combine)
    return build.load(local, [0] * len(start.shape), start.shape, start.valid, assigned=True)
