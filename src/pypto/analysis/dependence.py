"""Decides whether the iterations of a loop are independent.

They are if, for each buffer that the loop writes, every iteration keeps to its own stretch of one
axis. The stretches must advance by a fixed step, and be provably no longer than it.
"""

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from pypto.analysis.effects import Storage
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.prover import at_most

_MAX_PAIRS = 400


class _Box(NamedTuple):
    ref: ir.Ref
    offsets: tuple[Expr, ...]
    extents: tuple[Expr, ...]


class Conflict(NamedTuple):
    reason: str
    buffer: ir.Buffer | None = None  # if the only doubt is which parts of it iterations touch


def obstacle(loop: ir.For, shared: Set[Storage]) -> str | None:
    """Why iterations must run in order, if they must. `shared` is written and not private."""
    return next((conflict.reason for conflict in conflicts(loop, shared)), None)


def conflicts(loop: ir.For, shared: Set[Storage]) -> Iterator[Conflict]:
    boxes: dict[ir.Buffer, dict[_Box, None]] = {}
    untrusted = set()
    inner = [sym for sym in map(ir.defined, ir.walk([loop])) if sym]
    for node in ir.walk(loop.body):
        if isinstance(node, ir.HostCall):
            yield Conflict("it calls the host")
        if isinstance(node, ir.SetVar) and node.var in shared:
            yield Conflict(f"{node.var.name} is carried")
        if not isinstance(node, ir.Load | ir.Store | ir.Scatter | ir.Assign | ir.Declare):
            continue
        buffer = node.ref.buffer
        if buffer not in shared:
            continue
        if buffer.volatile:
            yield Conflict(f"{buffer.name} overlaps another argument")
        if isinstance(node, ir.Scatter):
            yield Conflict(f"scattered writes to {buffer.name} may collide", buffer)
            continue
        if isinstance(node, ir.Assign | ir.Declare):
            yield Conflict(f"{buffer.name} is carried")
            continue
        valid = node.valid if isinstance(node, ir.Load) else node.value.valid
        boxes.setdefault(buffer, {})[_Box(node.ref, node.offsets, valid)] = None
        if not loop.parallel or (isinstance(node, ir.Store) and node.combine):
            untrusted.add(buffer)
    for buffer, used in boxes.items():
        if buffer in untrusted and not _disjoint(list(used), loop.index, inner):
            yield Conflict(f"iterations may touch the same part of {buffer.name}", buffer)


def _disjoint(boxes: Sequence[_Box], index: Sym, inner: Sequence[Sym]) -> bool:
    ref = boxes[0].ref
    if any(box.ref != ref for box in boxes) or any(size.syms & set(inner) for size in ref.shape):
        return False
    return any(
        _separates([(box.offsets[axis], box.extents[axis]) for box in boxes], index, inner)
        for axis in range(len(ref.shape))
    )


def _separates(spans: Sequence[tuple[Expr, Expr]], index: Sym, inner: Sequence[Sym]) -> bool:
    """Whether (offset, extent) spans of different iterations never meet."""
    step = spans[0][0].split(index)[0]
    stride = step if at_most(0, step) else -step
    if step.syms & set(inner) or not at_most(0, stride) or any(s.wraps for s, _ in spans):
        return False
    # Take the advance out. Empty spans meet nothing, so each extent may be taken as positive.
    rests = [(offset - step * index.expr, scalar.if_positive(extent)) for offset, extent in spans]
    starts = _extremes([start for start, _ in rests], -1)
    stops = _extremes([start + extent for start, extent in rests], 1)
    if len(starts) * len(stops) > _MAX_PAIRS:
        return False
    other = _another_iteration(inner)
    starts = [scalar.substitute(start, other) for start in starts]
    return all(at_most(stop, start + stride) for start, stop in itertools.product(starts, stops))


def _extremes(bounds: Sequence[Expr], sign: int) -> list[Expr]:
    """Of bounds that differ by constants, as in unrolled code, only the outermost matters."""
    ordered = sorted(bounds, key=lambda bound: sign * bound.const)
    return list({bound.terms: bound for bound in ordered}.values())


def _another_iteration(inner: Sequence[Sym]) -> dict[Sym, Expr]:
    """Independent copies of the symbols that an iteration defines."""
    copies: dict[Sym, Expr] = {}
    for sym in inner:
        upper = [scalar.substitute(bound, copies) for bound in sym.upper]
        copies[sym] = Sym(sym.name, sym.lo, sym.hi, wild=sym.wild, upper=upper).expr
    return copies
