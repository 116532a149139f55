"""Builds the tile IR. Callers have checked the user's arguments; mistakes here are ours."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TypeVar

from pypto.error import is_users_frame
from pypto.ir import primitives, remarks, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import INT_MAX, INT_MIN, ONE, ZERO, Expr, Int, Sym, expr, exprs
from pypto.ir.provenance import Provenance
from pypto.ir.tile import Buffer, Combine, Node, Position, Ref, Tile, Var
from pypto.ir.types import Type

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep

N = TypeVar("N", bound=Node)
# A pair `(a, b)` holds if `a <= b`. A single expression, such as a valid extent, does if positive.
Condition = Expr | tuple[Expr, Expr]


def user_position() -> Position | None:
    """The innermost line on the stack that is neither ours nor a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE_DIR) and is_users_frame(frame):
            return Position(file, frame.f_lineno)
        frame = frame.f_back
    return None


@dataclass(eq=False)
class Block:
    """A list of nodes being built. It joins its parent only when it is complete.

    So appending to an enclosing block puts a node just before the construct that is still open.
    """

    parent: Block | None
    repeats: bool = False  # the body of a loop
    nodes: list[Node] = field(default_factory=list)

    def encloses(self, other: Block | None) -> bool:
        while other is not None and other is not self:
            other = other.parent
        return other is self

    @property
    def innermost_loop(self) -> Block | None:
        """The nearest repeating block around this one, which may be this one itself."""
        block: Block | None = self
        while block and not block.repeats:
            block = block.parent
        return block


class Computed:
    """A number that the program computes. It may stand wherever a constant float does."""

    __slots__ = ()

    def tile(self, builder: Builder) -> Tile:
        """Its value, as the one element of a vector."""
        raise NotImplementedError


class Builder:
    """Appends nodes to the current block, inferring their shapes and valid extents.

    Tiles and expressions passed in must be visible there: `home` tells where a symbol is defined.
    """

    def __init__(self) -> None:
        self.root = self.block = Block(None)
        self.home: dict[Sym, Block] = {}
        self.params: list[Ref] = []
        self.dims: list[Sym] = []
        self.floats: dict[Sym, float] = {}  # that a launch passes, each with its value for now
        self.callbacks: list[ir.Callback] = []
        self.sites: list[ir.Site] = []
        self.provenance = Provenance()
        self._only_for_data: list[ir.Check] = []

    def emit(self, node: N) -> N:
        node.position = node.position or user_position()
        self.block.nodes.append(node)
        if isinstance(node, ir.Extract | ir.GetVar):
            self.home[node.sym] = self.block
        return node

    def finish(self, name: str) -> ir.Function:
        # Only now is it known what the later statements of a loop assign to its variables.
        for check in self._only_for_data:
            if not self.provenance.is_data(check.index):
                check.lows, check.highs = (ONE,), (ZERO,)
        params, dims, floats = tuple(self.params), tuple(self.dims), tuple(self.floats)
        return ir.Function(name, params, dims, self.root.nodes, self.callbacks, self.sites, floats)

    # Control

    @contextmanager
    def at(self, block: Block) -> Iterator[Block]:
        """Appends to `block` for a while. It may be new, enclosing, or complete already."""
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def loop(self, count: Int, name: str = "i", parallel: bool = False) -> Iterator[Expr]:
        """Builds a loop over `range(count)` and gives its index."""
        index = scalar.counter(name, expr(count))
        position = user_position()
        with self.at(Block(self.block, repeats=True)) as body:
            self.home[index] = body
            yield index.expr
        self.emit(ir.For(index, expr(count), body.nodes, parallel, position=position))

    def branch(self, condition: Int, then: Block, otherwise: Block) -> None:
        self.emit(ir.If(scalar.truth(condition), then.nodes, otherwise.nodes))

    # Memory

    def parameter(self, name: str, dtype: Type, shape: Sequence[Int]) -> Ref:
        """Each dynamic axis is a bare `scalar.extent`, or depends only on earlier `dims`."""
        dims = exprs(shape)
        for sym in (dim.atom for dim in dims):
            if isinstance(sym, Sym) and sym not in self.home:
                self.home[sym] = self.root
                self.dims.append(sym)
        self.params.append(Ref(Buffer(name, dtype, scalar.product(dims).value), dims))
        return self.params[-1]

    def local(self, name: str, dtype: Type, shape: Sequence[Int]) -> Ref:
        """A new local. With a symbolic extent it must be declared before it is used."""
        dims = tuple(scalar.maximum(scalar.tame(dim), 0) for dim in shape)
        return Ref(Buffer(name, dtype, scalar.product(dims).value), dims)

    def declare(self, ref: Ref) -> None:
        self.emit(ir.Declare(ref))

    def assign(self, ref: Ref, value: Tile) -> None:
        self.emit(ir.Assign(ref, value))

    def load(
        self,
        ref: Ref,
        offsets: Sequence[Int],
        shape: Sequence[int],
        valid: Sequence[Int],
        *,
        assigned: bool = False,
    ) -> Tile:
        box = _box(shape, valid)
        return self.emit(ir.Load(ref.buffer.dtype, *box, (), ref, _tamed(offsets), assigned))

    def store(
        self, ref: Ref, offsets: Sequence[Int], value: Tile, combine: Combine | None = None
    ) -> None:
        self.emit(ir.Store(ref, _tamed(offsets), value, combine))

    def scatter(
        self,
        ref: Ref,
        indices: Sequence[Tile],
        value: Tile,
        valid: Sequence[Int],
        combine: Combine | None = None,
    ) -> None:
        shape, _ = _stretched([value, *indices])
        self.emit(ir.Scatter(ref, tuple(indices), value, *_box(shape, valid), combine))

    def extract(self, value: Tile, name: str = "element") -> Expr:
        lo, hi = (INT_MIN, INT_MAX) if value.dtype.size == 8 else map(int, value.dtype.limits)
        sym = Sym(name, lo, hi, wild=True)
        self.provenance.extracted(sym, value)
        return self.emit(ir.Extract(sym, value)).sym.expr

    def get(self, var: Var) -> Expr:
        sym = Sym(var.name, min(var.lo, 0), max(var.hi, 0), wild=True)
        self.provenance.flows([var], sym)
        return self.emit(ir.GetVar(sym, var)).sym.expr

    def set(self, var: Var, value: Int) -> None:
        self.provenance.flows(expr(value).syms, var)
        self.emit(ir.SetVar(var, expr(value)))

    def extreme(self, op: Combine, x: Tile) -> Expr:
        """The "min" or "max" of all the valid elements of an integer tile that has some."""
        # Rows come first, as in other nests, unless they would leave a result of run-time size.
        for axis in sorted(range(len(x.shape)), key=lambda k: (x.shape[k] != ir.UNBOUNDED, -k)):
            x = x if x.shape[axis] == 1 else self.reduce(op, x, axis)
        return self.extract(x, op)

    def check(
        self,
        site: ir.Site,
        conditions: Sequence[Condition],
        index: Expr,
        size: Expr,
        *,
        only_data: bool = False,
    ) -> None:
        """Notes a fault where all the `conditions` hold.

        With `only_data`, it is one only if `index` stems from the elements of a tensor.
        """
        pairs = ((ONE, x) if isinstance(x, Expr) else x for x in conditions)
        undecided = [(a, b) for a, b in pairs if a.interval[1] > b.interval[0]]
        lows, highs = (tuple(pair[side] for pair in undecided) for side in (0, 1))
        check = ir.Check(len(self.sites), lows, highs, index, size, position=site.position)
        if check.can_fail:
            self.sites.append(site)
            self._only_for_data += [check] * only_data
            self.emit(check)

    def host_call(
        self,
        callback: ir.Callback,
        tiles: Sequence[Tile],
        values: Sequence[Int],
        result: Ref | None = None,
    ) -> None:
        self.callbacks.append(callback)
        self.emit(ir.HostCall(len(self.callbacks) - 1, tuple(tiles), exprs(values), result))

    # Values. Where `valid` may be left out, it is the whole shape.

    def splat(
        self,
        value: float | Expr,
        dtype: Type,
        shape: Sequence[int],
        valid: Sequence[Int] | None = None,
    ) -> Tile:
        if isinstance(value, Computed):
            number = self.reshape(self.convert(value.tile(self), dtype), [1] * len(shape), None)
            return self.broadcast(number, shape, valid)
        if isinstance(value, Expr):
            return self.convert(
                self.emit(ir.Splat(Type.I64, *_box(shape, valid), (), value)), dtype
            )
        return self.emit(ir.Splat(dtype, *_box(shape, valid), (), dtype.fit(value)))

    def passed(
        self, number: float, dtype: Type, shape: Sequence[int], valid: Sequence[Int] | None = None
    ) -> Tile:
        """Like `splat`, but each launch passes its own value for this very object."""
        sym = next((sym for sym, x in self.floats.items() if x is number), None)
        if sym is None:
            sym = Sym("float", wild=True)
            self.floats[sym], self.home[sym] = number, self.root
        return self.emit(ir.Splat(dtype, *_box(shape, valid), (), sym.expr))

    def iota(
        self, rank: int, axis: int, length: int, dtype: Type = Type.I32, valid: Int | None = None
    ) -> Tile:
        """Counts along `axis`; its other axes have length 1."""
        shape = [length if k == axis else 1 for k in range(rank)]
        extents = None if valid is None else [valid if k == axis else 1 for k in range(rank)]
        return self.emit(ir.Iota(dtype, *_box(shape, extents), (), axis))

    def map(self, op: str, *operands: Tile | float, valid: Sequence[Int] | None = None) -> Tile:
        """Numbers take the type of the last tile.

        By default an axis is as valid as in the first operand that is not stretched along it.
        """
        tiles = [x for x in operands if isinstance(x, Tile)]
        shape, inherited = _stretched(tiles)
        dtype, unit = tiles[-1].dtype, [1] * len(shape)
        args = tuple(x if isinstance(x, Tile) else self.splat(x, dtype, unit) for x in operands)
        if op != "select" and primitives.PRIMITIVES[op].compares:
            dtype = Type.BOOL
        box = (shape, inherited) if valid is None else _box(shape, valid)
        return self.emit(ir.Map(dtype, *box, args, op))

    def convert(self, x: Tile, dtype: Type) -> Tile:
        """See `primitives.convert`. A 16-bit float goes by way of F32."""
        if x.dtype is dtype:
            return x
        if not primitives.converts(x.dtype, dtype):
            x = self.convert(x, Type.F32)
        return self.emit(ir.Map(dtype, x.shape, x.valid, (x,), "convert"))

    def bitcast(self, x: Tile, dtype: Type) -> Tile:
        """The same bytes. If the sizes differ, the last axis is scaled. Neither type is BOOL."""
        if x.dtype is dtype:
            return x
        if x.dtype.size == dtype.size:
            return self.emit(ir.Map(dtype, x.shape, x.valid, (x,), "bitcast"))
        shape = (*x.shape[:-1], x.shape[-1] * x.dtype.size // dtype.size)
        valid = (*x.valid[:-1], scalar.divide(x.valid[-1] * x.dtype.size, dtype.size))
        return self.emit(ir.Reinterpret(dtype, shape, valid, (x,)))

    def broadcast(self, x: Tile, shape: Sequence[int], valid: Sequence[Int] | None = None) -> Tile:
        return self.emit(ir.Map(x.dtype, *_box(shape, valid), (x,), "convert"))

    def window(
        self,
        x: Tile,
        offsets: Sequence[Int],
        shape: Sequence[int],
        valid: Sequence[Int] | None = None,
    ) -> Tile:
        return self.emit(ir.Window(x.dtype, *_box(shape, valid), (x,), _tamed(offsets)))

    def transpose(self, x: Tile, axes: Sequence[int]) -> Tile:
        shape, valid = tuple(x.shape[k] for k in axes), tuple(x.valid[k] for k in axes)
        return self.emit(ir.Transpose(x.dtype, shape, valid, (x,), tuple(axes)))

    def concat(self, parts: Sequence[Tile], axis: int) -> Tile:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        valid = [v if n == ir.UNBOUNDED else n for n, v in zip(shape, parts[0].valid)]
        if (whole := _rejoined(parts, axis)) and list(whole.shape) == shape:
            remarks.note("technique", None, "rejoined")
            return whole
        return self.emit(ir.Concat(parts[0].dtype, *_box(shape, valid), tuple(parts), axis))

    def reshape(
        self,
        x: Tile,
        shape: Sequence[int],
        valid: Sequence[Int] | None = None,
        *,
        packs: bool = False,
    ) -> Tile:
        if valid is None:
            lengths = (v for n, v in zip(x.shape, x.valid) if n == ir.UNBOUNDED)
            valid = [next(lengths, n) if n == ir.UNBOUNDED else n for n in shape]
        return self.emit(ir.Reshape(x.dtype, *_box(shape, valid), (x,), packs))

    def reduce(self, op: Combine, x: Tile, axis: int) -> Tile:
        shape, valid = list(x.shape), list(x.valid)
        shape[axis], valid[axis] = 1, ONE
        return self.emit(ir.Reduce(x.dtype, tuple(shape), tuple(valid), (x,), op, axis))

    def scan(self, op: Combine, x: Tile, axis: int) -> Tile:
        return self.emit(ir.Scan(x.dtype, x.shape, x.valid, (x,), op, axis))

    def sort(self, keys: Tile, count: int) -> Tile:
        """The positions of the `count` largest keys; fewer are valid if there are fewer keys."""
        valid = (*keys.valid[:-1], scalar.minimum(keys.valid[-1], count))
        return self.emit(ir.Sort(Type.I32, (*keys.shape[:-1], count), valid, (keys,)))

    def matmul(self, a: Tile, b: Tile) -> Tile:
        (*batch, _, _), leading = _stretched([a, b])
        extents = (
            scalar.maximum(u, v) if 0 < n < ir.UNBOUNDED else first
            for n, first, u, v in zip(batch, leading, a.valid, b.valid)
        )
        shape, valid = (*batch, a.shape[-2], b.shape[-1]), (*extents, a.valid[-2], b.valid[-1])
        dtype = Type.I32 if a.dtype is Type.I8 else Type.F32 if a.dtype.is_half else a.dtype
        return self.emit(ir.Matmul(dtype, shape, valid, (a, b)))

    def gather(self, source: Tile, indices: Sequence[Tile], valid: Sequence[Int]) -> Tile:
        shape, _ = _stretched(indices)
        return self.emit(ir.Gather(source.dtype, *_box(shape, valid), (source, *indices)))


def _tamed(offsets: Sequence[Int]) -> tuple[Expr, ...]:
    return tuple(map(scalar.tame, offsets))


def _rejoined(parts: Sequence[Tile], axis: int) -> Tile | None:
    """The tile of which `parts` are consecutive windows, if everything in them is valid."""
    start, whole = 0, parts[0].operands[0] if isinstance(parts[0], ir.Window) else None
    for part in parts:
        if not (isinstance(part, ir.Window) and part.operands[0] is whole):
            return None
        corner = [start * (k == axis) for k in range(len(part.shape))]
        is_full = all(tuple(e.value for e in x.valid) == x.shape for x in (part, whole))
        if not is_full or [e.value for e in part.offsets] != corner:
            return None
        start += part.shape[axis]
    return whole


def _box(
    shape: Sequence[int], valid: Sequence[Int] | None = None
) -> tuple[tuple[int, ...], tuple[Expr, ...]]:
    if valid is None:
        return tuple(shape), exprs(shape)
    # A product of dynamic axes keeps its form, so that it can be compared and divided again.
    extents = (
        scalar.maximum(v, 0) if n == ir.UNBOUNDED and not v.wild else scalar.clamp(v, 0, n)
        for v, n in zip(exprs(valid), shape, strict=True)
    )
    return tuple(shape), tuple(extents)


def _stretched(tiles: Sequence[Tile]) -> tuple[tuple[int, ...], tuple[Expr, ...]]:
    """The broadcast shape, and the valid extents of the first tiles that are not stretched."""
    rank = range(len(tiles[0].shape))
    leaders = [next((x for x in tiles if x.shape[k] != 1), tiles[0]) for k in rank]
    return tuple(leaders[k].shape[k] for k in rank), tuple(leaders[k].valid[k] for k in rank)
