"""Has each iteration of a loop ask for the input of the next one.

A row is read in its first pass, and the hardware cannot guess that the next is wanted while later
passes work in the cache. The time for memory would be added to that for arithmetic.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pypto._tuning import options
from pypto.analysis import cost
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Sym

_MAX_POINTS = 64 * 1024  # that an iteration reads; more would not stay in the cache
_MAX_STREAMS, _MAX_GATHERS = 4, 8  # The hardware finds further streams, but no gathered row.
_MAX_SPARSENESS = 8  # the elements of a row for each one that is gathered from it


class Requests(NamedTuple):
    """The accesses that a nest prefetches at each of its points."""

    accesses: Sequence[nests.Access]
    is_optional: bool  # the hardware does better alone, unless the data is in main memory


NOTHING = Requests((), False)


def plan(program: nests.Program, costs: cost.Costs) -> dict[ir.Node, Requests]:
    params = {ref.buffer: ref.span for ref in program.params}
    found: dict[ir.Node, Requests] = {}
    for loop in ir.walk(program.body):
        if isinstance(loop, ir.For):
            wanted: dict[nests.Nest, dict[object, nests.Access]] = {}
            for carrier, access in _wanted(loop, params, costs):
                key = access if access.lookups else (access.buffer, access.offset)
                wanted.setdefault(carrier, {})[key] = access
            for nest, accesses in wanted.items():
                listed = enumerate(accesses.values())
                chosen = [x for k, x in listed if k < (_MAX_GATHERS if x.lookups else _MAX_STREAMS)]
                is_alone = 4 * costs.of(nest) >= 3 * sum(map(costs.of, loop.body))
                is_optional = is_alone and all(_is_in_order(x, nest) for x in chosen)
                found.setdefault(nest, Requests(chosen, is_optional))
    return found


def _is_in_order(access: nests.Access, nest: nests.Nest) -> bool:
    """Whether `nest` reads one row of an argument after the other, and the whole of each."""
    *outer, last = nest.axes
    if any(x.lookups for x in nests.fetches(nest)) or nest.along not in (None, len(outer)):
        return False
    steps = [ir.without_gaps(access.stride(axis)).value for axis in outer[-1:]]
    return all(step in (0, last.capacity * access.dtype.size) for step in steps)


def _wanted(
    loop: ir.For, params: Mapping[ir.Buffer, Expr], costs: cost.Costs
) -> Iterator[tuple[nests.Nest, nests.Access]]:
    """The requests go into the slowest nest of the same shape, which has most time to hide them."""
    alike: dict[object, list[nests.Nest]] = {}
    lets, step = 0, {loop.index: loop.index.expr + 1}
    stored: dict[ir.Buffer, tuple[nests.Nest, nests.Output]] = {}
    reads: dict[nests.Nest, list[nests.Access]] = {}
    for node in loop.body:
        if isinstance(node, nests.Let):
            lets += 1
            if isinstance(node.value, nests.Index):  # as the indices of collapsed loops are
                step[node.sym] = scalar.substitute(node.value.expr, step)
        for nest in _nests(node):
            shape = lets, nest is node or node, *(axis.capacity for axis in nest.axes)
            alike.setdefault(shape, []).append(nest)
            inline = rewriting.Rewriter(functools.partial(_inlined, nest, stored))
            # An inner loop asks for its own next steps, but those never reach another row.
            far = (x for x in nests.fetches(nest) if nest is node or x.lookups)
            reads[nest] = [inline(x) for x in far if x.buffer in params]
        if type(node) is nests.Nest:
            stored |= {
                x.target.buffer: (node, x) for x in node.outputs if x.target.buffer not in params
            }
    for group in alike.values():
        if carriers := [x for x in group if _can_carry(x)]:
            carrier = max(carriers, key=costs.of)
            for reader in group:
                for access in reads[reader]:
                    if later := _next(access, reader, carrier, step, params):
                        yield carrier, later


def _nests(node: ir.Node) -> list[nests.Nest]:
    """Those that read enough to ask ahead: `node` itself, or the nests of a short loop."""
    members, trips = (node.body, node.count.hi) if isinstance(node, ir.For) else ([node], 1)
    plain = [x for x in members if type(x) is nests.Nest]
    least, most = options().prefetched_points, _MAX_POINTS // max(trips, 1)
    return [x for x in plain if least <= cost.points(x.axes) <= most and plain == members]


def _inlined(
    reader: nests.Nest, stored: Mapping[ir.Buffer, tuple[nests.Nest, nests.Output]], x: nests.Value
) -> nests.Value:
    """The formula of an index that this iteration has stored, from which the next one's follows."""
    if not isinstance(x, nests.Access) or x.buffer not in stored:
        return x
    writer, out = stored[x.buffer]
    by_stride = {x.stride(axis): axis.index.expr for axis in reader.axes}
    point = {axis.index: by_stride.get(out.target.stride(axis), ZERO) for axis in writer.axes}
    is_same = (
        out.target.dtype is x.dtype and scalar.substitute(out.target.offset, point) is x.offset
    )
    if not is_same or out.combine:
        return x
    formula = rewriting.Rewriter(lambda y: rewriting.substituted(y, point))
    return formula(out.value)  # type: ignore[no-any-return]


def _can_carry(nest: nests.Nest) -> bool:
    """A scatter has no vectors, and a search for the highest index is over too soon."""
    is_search = all(out.combine == "max" and out.value.dtype.is_integer for out in nest.outputs)
    return bool(nest.axes) and not (nest.outputs[0].target.lookups or is_search)


def _gathered_row(access: nests.Access, axis: nests.Axis) -> nests.Access | None:
    """An access that sweeps the row which `access` gathers from, if most of its lines are used."""
    size = access.dtype.size
    if len(access.lookups) != 1 or axis.index in access.offset.syms:
        return None
    _, length, stride = access.lookups[0]
    if stride.value != size or not 0 < length.hi <= _MAX_SPARSENESS * axis.capacity:
        return None
    step = -(-length.hi // axis.capacity) * size
    return nests.Access(access.dtype, access.buffer, access.offset + axis.index.expr * step)


def _next(
    access: nests.Access,
    reader: nests.Nest,
    carrier: nests.Nest,
    next_iteration: Mapping[Sym, Expr],
    params: Mapping[ir.Buffer, Expr],
) -> nests.Access | None:
    """`access` in the next iteration and in the indices of `carrier`, if it is a run that moves."""
    column = reader.axes[-1].index
    if access.offset.split(column)[0].value != access.dtype.size:
        if (row := _gathered_row(access, reader.axes[-1])) is None:
            return None
        access = row
    reads = [x for x in nests.values([access]) if isinstance(x, nests.Access)]
    if any(x.buffer not in params or (x is not access and column in x.offset.syms) for x in reads):
        return None
    now, later = {}, dict(next_iteration)
    for old, new in zip(reader.axes, carrier.axes):
        step = new.index.expr - new.lo
        now[old.index] = step + old.lo
        later[old.index] = step + scalar.substitute(old.lo, next_iteration)
    if all(scalar.substitute(x.offset, later) is scalar.substitute(x.offset, now) for x in reads):
        return None

    def moved(value: nests.Value) -> nests.Value:
        value = rewriting.substituted(value, later)
        if not isinstance(value, nests.Access):
            return value
        # There may be no next iteration, so nothing that was proved about an index still holds.
        reach = sum((x.size - 1) * x.stride for x in value.lookups) + value.dtype.size
        room = scalar.maximum(params[value.buffer] - reach + 1, 0)
        return dataclasses.replace(value, limits=(nests.Limit(value.offset, room),))

    ahead: nests.Access = rewriting.Rewriter(moved)(access)
    return dataclasses.replace(ahead, limits=())
