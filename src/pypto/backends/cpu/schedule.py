"""Chooses the loops of a nest: which axes join, which one is vectorised, and how widely."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pypto.analysis import cost
from pypto.backends.cpu import shuffles
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Sym, expr
from pypto.ir.prover import at_most
from pypto.ir.types import LINE

SHORT_ROW = 256  # elements, up to which rows are taken several at a time
MAX_STRIDE = 4  # in elements, up to which lanes are picked out of whole vectors

_LONG_CHAIN = range(22, 61)  # instructions
_MAX_STAGINGS = 4
_STAGED_BYTES = 256  # on each side of a transposed block, which then fits the first cache
_ROWS_UNDER_ONE_MASK = 32


class Linear(NamedTuple):
    """`base + sum(step * index)`, with one step for each loop, whose index counts from 0."""

    base: Expr
    steps: tuple[Expr, ...]


@dataclass
class Staging:
    """Reads whose rows start `every` elements apart, and which are transposed into `scratch`."""

    first: nests.Access
    every: int
    scratch: ir.Buffer
    pitch: int  # in bytes
    width: int = 1  # how many elements from `first` on the reads cover in each row


@dataclass
class Schedule:
    extents: list[Expr]  # of the loops
    linear: dict[Expr, Linear]  # for each expression that the indices appear in
    along: int | None  # the loop that is reduced or scanned
    vector: int | None = None
    lanes: int = 1  # in the vector loop's main part
    row: int | None = None  # a second loop that lanes are spread over,
    rows: int = 1  # and by how much it steps
    is_brief: bool = False  # whether the size of the code matters more than its speed
    unrolled: int = 1  # how many steps the last loop takes at a time, where it has no vectors
    blocks: dict[int, int] = field(default_factory=dict)  # the loops that are cut, and how finely
    inner: int | None = None  # a loop that runs inside the vector loop, under the same masks
    stagings: list[Staging] = field(default_factory=list)
    staged: dict[nests.Value, nests.Access] = field(default_factory=dict)  # what replaces a read

    def step(self, e: Expr) -> Expr:
        """The change in `e` from one lane to the next."""
        return ZERO if self.vector is None else self.linear[e].steps[self.vector]

    def row_step(self, e: Expr) -> Expr:
        return ZERO if self.row is None else self.linear[e].steps[self.row]

    def stride(self, access: nests.Access) -> int | None:
        """The elements from one lane to the next, if whole vectors of them can serve `access`."""
        step, size = self.step(access.offset).value, access.dtype.size
        if step is None or step not in range(0, MAX_STRIDE * size + 1, size):
            return None
        return step // size if all(_is_plain(self.step(x.place)) for x in access.limits) else None


def _is_plain(step: Expr) -> bool:
    """Whether a limit with this step holds for a range of indices that is cheap to find."""
    return step.value is not None and abs(step.value) < 2**16


def _expressions(values: Sequence[nests.Value]) -> Iterator[Expr]:
    for value in nests.values(values):
        if isinstance(value, nests.Index):
            yield value.expr
        elif isinstance(value, nests.Within):
            yield value.limit.place
        elif isinstance(value, nests.Access):
            yield from (value.offset, *(limit.place for limit in value.limits))


def at_point(axes: Sequence[nests.Axis], values: Sequence[nests.Value]) -> dict[Expr, Linear]:
    found = {}
    for e in dict.fromkeys(_expressions(values)):
        rest, steps = nests.affine(e, [axis.index for axis in axes])
        found[e] = Linear(sum((s * x.lo for s, x in zip(steps, axes)), start=rest), tuple(steps))
    return found


def choose(
    nest: nests.Nest, native_lanes: int, ahead: Sequence[nests.Access] = (), *, brief: bool = False
) -> Schedule:
    """For a nest that has points, except perhaps along the axis that it reduces."""
    values = [*nests.operands(nest), *nests.targets(nest)]
    linear = at_point(nest.axes, [*values, *ahead])
    extents = {k: axis.hi - axis.lo for k, axis in enumerate(nest.axes)}
    extents = {k: n for k, n in extents.items() if k == nest.along or not at_most(n, 1)}
    for outer, inner in itertools.pairwise(list(extents)):
        n = extents[inner]
        joins = nest.along not in (outer, inner) and not (n * extents[outer]).wraps
        if joins and all(form.steps[outer] is form.steps[inner] * n for form in linear.values()):
            extents[inner] *= extents.pop(outer)
    loops = list(extents)
    linear = {
        e: Linear(base, tuple(steps[k] for k in loops)) for e, (base, steps) in linear.items()
    }
    along = None if nest.along is None else loops.index(nest.along)
    schedule = Schedule(list(extents.values()), linear, along, len(loops) - 1 if loops else None)
    schedule.is_brief = brief
    if schedule.vector is not None and not all(_vectorises(out, schedule) for out in nest.outputs):
        schedule.vector = None
        if along is None and not brief and cost.instructions(values) <= 8:
            schedule.unrolled = 4
    if schedule.vector is not None:
        schedule.lanes = _lanes(schedule, nest, values, native_lanes)
        if not brief:
            _add_rows(schedule, nest, values, native_lanes)
        if nest.along is None and not any(out.target.lookups for out in nest.outputs):
            if _add_stagings(schedule, nest):
                schedule.row, schedule.rows = None, 1
                schedule.lanes = _lanes(schedule, nest, values, native_lanes)
            elif schedule.row is None:
                _add_inner(schedule, values)
    return schedule


def _lanes(schedule: Schedule, nest: nests.Nest, values: Sequence[nests.Value], native: int) -> int:
    accesses = [
        schedule.staged.get(x, x) for x in nests.values(values) if isinstance(x, nests.Access)
    ]
    woven = [out.target for group in interleaved(nest, schedule) for out in group]
    strides = [1 if x in woven else schedule.stride(x) for x in accesses]
    irregular = None in strides or any(
        varies([lookup.place for lookup in x.lookups], schedule) for x in accesses
    )
    scans = schedule.along == schedule.vector and any(x.mode == "scan" for x in nest.outputs)
    work, extent = cost.instructions(values), schedule.extents[-1]
    if irregular or scans or _folds_short_rows(schedule, nest):
        lanes = native
    elif woven or not set(strides) <= {0, 1}:
        # Shuffles cost the same for any type, so the narrowest should fill a register.
        filling = 4 // min(4, *(x.dtype.size for x in accesses))
        lanes = native * (min(filling, _vectors_at_once(work)) if nest.along is None else 1)
    elif nest.along is None and work in _LONG_CHAIN and not at_most(extent, 2 * SHORT_ROW):
        lanes = _long_step(native)
    else:
        are_bytes = work <= 16 and all(x.dtype.size == 1 for x in nests.values(values))
        lanes = native * _vectors_at_once(work) * (2 if are_bytes else 1)
        if schedule.along == schedule.vector and _is_bare_sum(nest):
            # It only waits for memory, which the hardware prefetches better for short steps.
            lanes = min(lanes, 2 * LINE // nest.outputs[0].value.dtype.size)
    while lanes > 1 and at_most(extent, lanes // 2):
        lanes //= 2
    return lanes


def _is_bare_sum(nest: nests.Nest) -> bool:
    """Range checks do not count, so that both versions of a nest add in the same order.

    Nor does a factor, which vanishes if it is the constant 1 but not if the launch passes that.
    """
    out, *others = nest.outputs
    applied = (x for x in nests.values([out.value]) if isinstance(x, nests.Apply))
    steps = {x.op for x in applied if not _only_scales(x)}
    return not others and out.combine == "add" and steps <= {"select", "and"}


def _only_scales(x: nests.Apply) -> bool:
    is_number = isinstance(x.operands[-1], nests.Const | nests.Index)
    return x.dtype.is_float and (x.op == "neg" or (x.op == "mul" and is_number))


def _long_step(native: int) -> int:
    """A long chain fills the processor's queues before the next step can begin."""
    return min(8 * native, 64)


def _vectors_at_once(work: int) -> int:
    """Several fill registers with narrow types and hide latency, but take longer to compile."""
    return 4 if work <= 60 else 2 if work <= 120 else 1


def _folds_short_rows(schedule: Schedule, nest: nests.Nest) -> bool:
    """Such rows have one vector each, so a sum has one order however many are taken together."""
    if nest.along is None or schedule.along != schedule.vector:
        return False
    return len(nest.axes) > 1 and nest.axes[nest.along].capacity <= SHORT_ROW


def _add_rows(
    schedule: Schedule, nest: nests.Nest, values: Sequence[nests.Value], native: int
) -> None:
    """Spreads lanes over a second loop, where rows are short or an input is transposed."""
    others = [k for k in range(len(schedule.extents) - 1) if k != schedule.along]
    accesses = [x for x in nests.values(values) if isinstance(x, nests.Access)]
    length, work = schedule.extents[-1].value, cost.instructions(values)
    if (
        not others
        or length is None
        or any(out.mode == "scan" for out in nest.outputs)
        or any(x.limits or x.lookups for x in accesses)
        or any(isinstance(x, nests.Within) for x in nests.values(values))
    ):
        return
    row, rows = others[-1], native // schedule.lanes
    edges = [
        shuffles.side(x.dtype.size)
        for x in accesses
        if schedule.linear[x.offset].steps[row].value == x.dtype.size
        and schedule.step(x.offset).value not in (0, x.dtype.size)
    ]
    if edges and length >= max(edges) and not at_most(schedule.extents[row], max(edges) - 1):
        # Whole cache lines if there is little else to do, or else the least that can be turned.
        rows = max(*edges, 16 if work <= 6 and length >= 16 else 1)
        if schedule.along != schedule.vector:
            schedule.lanes = max(schedule.lanes, rows)
    elif _folds_short_rows(schedule, nest):
        rows = _long_step(native) if work in _LONG_CHAIN else native * _vectors_at_once(work)
        rows //= schedule.lanes
    while rows > 1 and at_most(schedule.extents[row], rows - 1):
        rows //= 2
    if rows > 1:
        schedule.row, schedule.rows = row, rows


def _add_stagings(schedule: Schedule, nest: nests.Nest) -> bool:
    """Plans to transpose the reads that are close together along another loop than the last."""
    *others, last = range(len(schedule.extents))
    written = {out.target.buffer for out in nest.outputs}
    reads = [x for x in nests.fetches(nest) if x.buffer not in written]
    reads = sorted((x for x in reads if schedule.stride(x) is None), key=lambda x: x.offset.const)
    found = {k: [x for x in reads if _can_stage(x, k, schedule)] for k in reversed(others)}
    row = max(found, key=lambda k: len(found[k]), default=None)
    if row is None or not found[row]:
        return False
    # Small rectangles are not worth a call, least of all where they can be turned in registers.
    least = 4 if schedule.row is None else 16
    if any(at_most(schedule.extents[k], least - 1) for k in (row, last)):
        return False
    downs = {x: schedule.linear[x.offset].steps[row].const for x in found[row]}
    rows = _STAGED_BYTES // max(*downs.values(), 2)
    columns = _STAGED_BYTES // max(*(x.dtype.size for x in downs), 2)
    for access, down in downs.items():
        size = access.dtype.size
        staging = next((x for x in schedule.stagings if _is_beside(access, x)), None)
        if staging is None:
            if len(schedule.stagings) == _MAX_STAGINGS:
                continue
            scratch = ir.Buffer("staged", access.dtype, rows * down // size * columns)
            schedule.stagings.append(
                staging := Staging(access, down // size, scratch, columns * size)
            )
        member = (access.offset - staging.first.offset).const // size
        staging.width = member + 1
        steps = {row: staging.every * staging.pitch, last: size}
        offset = Sym("staged").expr
        schedule.linear[offset] = Linear(
            expr(member * staging.pitch), tuple(expr(steps.get(k, 0)) for k in range(last + 1))
        )
        schedule.staged[access] = nests.Access(access.dtype, staging.scratch, offset)
    schedule.blocks = {row: rows, last: columns}
    return True


def _can_stage(access: nests.Access, row: int, schedule: Schedule) -> bool:
    """The part of a block that `access` may read must be a rectangle at one address."""
    size, places = access.dtype.size, [lookup.place for lookup in access.lookups]
    limits = [schedule.linear[limit.place].steps for limit in access.limits]
    return (
        schedule.linear[access.offset].steps[row].value in (size, 2 * size, 4 * size)
        and all(ZERO in (x[row], x[-1]) and _is_plain(x[row] + x[-1]) for x in limits)
        and not varies(places, schedule)
        and all(schedule.linear[e].steps[row] is ZERO for e in _expressions(places))
    )


def _is_beside(access: nests.Access, staging: Staging) -> bool:
    """Whether `access` reads elements that lie between those of `staging.first`."""
    first, size = staging.first, access.dtype.size
    gap = (access.offset - first.offset).value
    return (
        (access.buffer, access.dtype) == (first.buffer, first.dtype)
        and (access.limits, access.lookups) == (first.limits, first.lookups)
        and gap in range(0, staging.every * size, size)
    )


def _add_inner(schedule: Schedule, values: Sequence[nests.Value]) -> None:
    """Takes short rows down their columns, where all of them need the same masks."""
    *others, length = schedule.extents
    if not others or not at_most(length, SHORT_ROW):
        return
    row = len(others) - 1
    limits = [
        limit for x in nests.values(values) if isinstance(x, nests.Access) for limit in x.limits
    ]
    edges = [schedule.linear[x.place].steps for x in limits if schedule.step(x.place) is not ZERO]
    if (edges or length.value is None) and all(steps[row] is ZERO for steps in edges):
        schedule.inner, schedule.blocks = row, {row: _ROWS_UNDER_ONE_MASK}


def interleaved(nest: nests.Nest, schedule: Schedule) -> list[list[nests.Output]]:
    """The outputs in groups that write consecutive elements together, if all of them do."""
    read = {access.buffer for access in nests.fetches(nest)}
    rows: dict[object, list[nests.Output]] = {}
    for out in sorted(nest.outputs, key=lambda out: out.target.offset.const):
        target = out.target
        if out.combine or target.limits or target.lookups or target.buffer in read:
            return []
        rows.setdefault((target.buffer, target.dtype, target.offset.terms), []).append(out)
    groups = []
    for outputs in rows.values():
        size, step = outputs[0].target.dtype.size, schedule.step(outputs[0].target.offset).value
        if step is None or step not in (2 * size, 4 * size, 8 * size):
            return []
        for first in range(0, len(outputs), step // size):
            groups.append(group := outputs[first : first + step // size])
            places = [out.target.offset.const for out in group]
            if places != list(range(places[0], places[0] + step, size)):
                return []
    return groups


def varies(values: Sequence[nests.Value], schedule: Schedule) -> bool:
    return any(schedule.step(e) is not ZERO for e in _expressions(values))


def _vectorises(out: nests.Output, schedule: Schedule) -> bool:
    target = out.target
    if not target.lookups:
        if out.mode != "reduce" and schedule.step(target.offset) is ZERO:
            return False  # All lanes would write one element, which later outputs read back.
        # Products are not regrouped: a zero and an overflow could meet that never would in order.
        in_order = out.mode == "scan" and out.combine == "mul" and target.dtype.is_float
        return not in_order or schedule.along != schedule.vector
    # Scattered writes keep their order, unless the lanes form one contiguous run.
    return (
        schedule.step(target.offset).value == target.dtype.size
        and all(schedule.step(limit.place) is ZERO for limit in target.limits)
        and not varies([lookup.place for lookup in target.lookups], schedule)
    )
