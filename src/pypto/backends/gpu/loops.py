"""Other forms of a loop, which give the GPU more to do at once. The planner picks among them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pypto.analysis import effects
from pypto.backends.gpu import statements
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym, expr
from pypto.ir.types import Type

STEP_BYTES = 128  # of K, in each step of a matmul's pipeline
AHEAD = 32  # iterations that are launched together, at most
_AHEAD_BYTES = 256 * 2**20  # that those may leave for the rest


@dataclass(eq=False, slots=True)
class Turns(nests.For):
    """One program's share of an independent loop. It is usually a single iteration."""


def _let(sym: Sym, value: Expr) -> nests.Let:
    return nests.Let(sym, nests.Index(Type.I64, value))


def dealt(loop: nests.For, hands: int, first: int = 0) -> nests.For:
    """The iterations of an independent loop from `first` on, dealt out to `hands` programs."""
    hand = scalar.counter("hand", expr(hands))
    count = scalar.clamp(loop.count, 0, ir.UNBOUNDED) - first
    turn = scalar.counter("turn", turns := scalar.ceil_divide(count - hand.expr, hands))
    index = _let(loop.index, first + hand.expr + turn.expr * hands)
    inner = Turns(turn, turns, [index, *loop.body], False, loop.locals)
    return nests.For(hand, expr(hands), [inner], True)


def pipelined(loop: nests.For) -> nests.For:
    """A loop that only adds products to one total, in the form that runs as a single pipeline.

    The total is copied to a local, which can stay in registers, and the loop over the user's tiles
    of K is joined with the one within a tile.
    """
    checks: list[ir.Node] = [node for node in loop.body if isinstance(node, ir.Check)]
    work = [node for node in loop.body if node not in checks]
    product = work[0] if len(work) == 1 else None
    if loop.parallel or not (isinstance(product, nests.Contraction) and product.initial):
        return loop
    (*outer, _, columns), (out,) = product.axes, product.outputs
    axes, total = (*outer, columns), out.target
    size = math.prod(map(statements.top, axes))
    used = effects.value_syms([total]).union(*(e.syms for axis in axes for e in axis[1:]))
    if loop.index in used or total.buffer in loop.locals or size >= ir.UNBOUNDED:
        return loop
    offset = functools.reduce(lambda e, x: e * statements.top(x) + x.index.expr, axes, ZERO)
    buffer = ir.Buffer("total", total.dtype, size)
    local = nests.Access(total.dtype, buffer, offset * total.dtype.size)
    product = dataclasses.replace(product, outputs=(out._replace(target=local),), initial=local)
    body: list[ir.Node] = [
        nests.Nest(axes, (nests.Output(local, total),), position=product.position),
        _flattened(loop, product),
        nests.Nest(axes, (nests.Output(total, local),), position=product.position),
    ]
    body += [nests.For(loop.index, loop.count, checks, position=loop.position)] * bool(checks)
    # A single trip keeps these together, and owns the local.
    return nests.For(scalar.counter("once", ONE), ONE, body, False, (buffer,))


def _flattened(loop: nests.For, product: nests.Contraction) -> nests.For:
    *outer, depth, columns = product.axes
    step = STEP_BYTES // product.factors[0].dtype.size
    steps = -(-statements.top(depth) // step)
    if not 1 < steps <= 16 or depth.lo is not ZERO or loop.count.wraps:
        return dataclasses.replace(loop, body=[product])
    index = scalar.counter(loop.index.name, loop.count * steps)
    start = scalar.remainder(index.expr, steps) * step
    part = nests.Axis(depth.index, start, scalar.minimum(depth.hi, start + step))
    tile = _let(loop.index, scalar.divide(index.expr, steps))
    body = [tile, dataclasses.replace(product, axes=(*outer, part, columns))]
    return dataclasses.replace(loop, index=index, count=loop.count * steps, body=body)


def distributed(loop: nests.For, likely: int) -> nests.For | None:
    """A dependent loop with matmuls that need no earlier iteration, as two loops.

    The first is independent, and leaves each iteration's results in a slot of their own. The two
    take turns, some iterations at a time: no more than the `likely` count.
    """
    early, late = _divided(loop)
    if loop.count.wraps or not (
        late and any(isinstance(x, nests.Contraction) for x in ir.walk(early))
    ):
        return None
    late = [*(node for node in early if isinstance(node, nests.Let)), *late]
    used = effects.buffers_read(late) | effects.buffers_written(late)
    passed = [x for x in loop.locals if x in used & effects.buffers_written(early)]
    slots = min(likely, AHEAD, _AHEAD_BYTES // max(sum(map(_slot_bytes, passed)), 1))
    if slots < 2:
        return None
    rounds = ONE if loop.count.interval[1] <= slots else scalar.ceil_divide(loop.count, slots)
    outer = scalar.counter("round", rounds)
    slot, count, start = loop.index, loop.count, list[ir.Node]()
    if rounds is not ONE:
        count = scalar.minimum(loop.count - outer.expr * slots, slots)
        slot = scalar.counter("slot", count)
        start.append(_let(loop.index, outer.expr * slots + slot.expr))
    wide = {x: ir.Buffer(x.name, x.dtype, slots * _slot_bytes(x) // x.dtype.size) for x in passed}

    def moved(value: nests.Value) -> nests.Value:
        if not (isinstance(value, nests.Access) and value.buffer in wide):
            return value
        offset = value.offset + slot.expr * _slot_bytes(value.buffer)
        return dataclasses.replace(value, buffer=wide[value.buffer], offset=offset)

    def part(body: Sequence[ir.Node], parallel: bool) -> nests.For:
        own = effects.buffers_written(body).intersection(loop.locals) - wide.keys()
        body = rewriting.expanded(body, lambda node: [_rewritten(node, rewriting.Rewriter(moved))])
        private = tuple(buffer for buffer in loop.locals if buffer in own)
        return nests.For(slot, count, [*start, *body], parallel, private, position=loop.position)

    parts: list[ir.Node] = [part(early, True), pipelined(part(late, False))]
    return nests.For(outer, rounds, parts, False, tuple(wide.values()), position=loop.position)


def _divided(loop: nests.For) -> tuple[list[ir.Node], list[ir.Node]]:
    """The statements that need nothing of other iterations and can run first, and the others."""
    early: list[ir.Node] = []
    late: list[ir.Node] = []
    written = effects.buffers_written(loop.body) - statements.locals_of([loop])
    read, syms = set[ir.Buffer](), set[Sym]()  # these three are what `early` must keep clear of
    for node in loop.body:
        reads, writes = effects.buffers_read([node]), effects.buffers_written([node])
        if (
            any(buffer in written or buffer.volatile for buffer in reads | writes)
            or writes & read
            or any(effects.syms_used(inner) & syms for inner in ir.walk([node]))
        ):
            late.append(node)
            read, written = read | reads, written | writes
            syms |= {node.sym} if isinstance(node, nests.Let) else set()
        else:
            early.append(node)
    return early, late


def _slot_bytes(buffer: ir.Buffer) -> int:
    return -(-(buffer.size or 1) * buffer.dtype.size // 16) * 16


def _rewritten(node: ir.Node, rewrite: rewriting.Rewriter) -> ir.Node:
    if isinstance(node, nests.Let):
        return dataclasses.replace(node, value=rewrite(node.value))
    return rewrite.nest(node) if isinstance(node, nests.Nest) else node
