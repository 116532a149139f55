"""Rewrites the body of a loop so that it does the work of several iterations at once.

The rewrite starts from what the body writes and asks for the tiles that this needs. A tile may be
asked for *grown* along an axis, which lays the tiles of all the iterations end to end, or *summed*
over the iterations. What is the same in every iteration stays as it is.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Literal, TypeVar

from pypto.analysis.effects import Storage, syms_used
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym, expr, exprs
from pypto.ir.prover import at_most
from pypto.ir.types import Type
from pypto.passes.tile.coarsening import sums
from pypto.passes.tile.coarsening.extents import CannotMerge, Group, require

_MAX_HEIGHT = 100  # of the expression that is grown, which bounds the recursion

Role = Literal["batch", "m", "n", "k"]
_Item = TypeVar("_Item")
_Node = TypeVar("_Node", bound=ir.Node)
_FUSED = 16  # A tile that is likely to be fused may grow so many times larger than others.


def written(node: ir.Node) -> Storage | None:
    """The buffer or variable that a simple statement names as its target."""
    if isinstance(node, ir.Declare | ir.Assign | ir.Store | ir.Scatter):
        return node.ref.buffer
    return node.var if isinstance(node, ir.SetVar) else None


def dependents(block: Sequence[ir.Node], sources: Set[object]) -> set[object]:
    """`sources`, with every node, symbol, buffer and variable in `block` that they can affect."""
    found = set(sources)

    def visit(nodes: Sequence[ir.Node], controlled: bool) -> None:
        for node in nodes:
            uses: list[object] = [node, *ir.inputs(node), *syms_used(node)]
            if isinstance(node, ir.Load | ir.GetVar):
                uses.append(node.var if isinstance(node, ir.GetVar) else node.ref.buffer)
            if affected := controlled or not found.isdisjoint(uses):
                found.update([node, ir.defined(node) or written(node) or node])
            for inner in ir.blocks(node):
                visit(inner, affected)

    size = -1
    while size != (size := len(found)):
        visit(block, False)
    return found


class Growth:
    """The work of `size` iterations of `loop` from `first` on. `CannotMerge` says there is none.

    `shared` is what the loop writes, less what is private to an iteration.
    """

    def __init__(self, loop: ir.For, shared: Set[Storage], first: Expr, size: int) -> None:
        self.loop, self.shared, self.size = loop, shared, size
        self.varying = dependents(loop.body, {loop.index, *shared})
        self.group = Group(loop.index, loop.count, first, size, self.varying, self._held)
        self.products: list[tuple[ir.Matmul, Role]] = []  # and the axis that the loop walks
        self.largest = 0  # the bytes of one iteration's share of the largest tile in memory
        self.accumulators: set[Storage] = set()

        self._blocks = {x: b for y in ir.walk([loop]) for b in ir.blocks(y) for x in b}
        self._reads = {x.sym: x for x in self._blocks if isinstance(x, ir.GetVar)}
        self._writes = collections.defaultdict[Storage, list[Any]](list)
        for node in ir.walk(loop.body):
            if target := written(node):
                self._writes[target].append(node)
        # The new nodes that take the place of each old one.
        self._made = collections.defaultdict[ir.Node, list[ir.Node]](list)
        self._grown: dict[tuple[ir.Tile, int], ir.Tile | None] = {}
        self._summed: dict[ir.Tile, ir.Tile] = {}
        self._locals: dict[tuple[ir.Ref, int], ir.Ref] = {}
        self._variables: dict[tuple[ir.Var, int], ir.Var] = {}
        self._pending: list[tuple[ir.Ref, int]] = []
        self._height = 0

    def body(self) -> list[ir.Node]:
        """The new body, without the checks. It leaves dead code behind."""
        stores = []
        for target, writes in self._writes.items():
            if target not in self.shared:
                continue
            if isinstance(target, ir.Var):
                require(self.varying.isdisjoint(writes))
            elif all(self.group.is_invariant(*ir.scalars(write)) for write in writes):
                self.accumulators.add(target)
            stores += writes * isinstance(target, ir.Buffer)
        for node in stores:
            self._accumulate(node) if node.ref.buffer in self.accumulators else self._store(node)
        while self._pending:
            self._fill(*self._pending.pop())
        return [*self._made[self.loop], *self._rebuilt(self.loop.body)]

    def made(self) -> list[ir.Node]:
        """The new tiles alone, for a body that has nothing but tiles."""
        return [new for old in (self.loop, *self.loop.body) for new in self._made[old]]

    def _rebuilt(self, block: Sequence[ir.Node]) -> list[ir.Node]:
        return [new for node in block for new in self._replacements(node)]

    def _replacements(self, node: ir.Node) -> Iterator[ir.Node]:
        if ir.blocks(node):
            new = rewriting.with_blocks(node, self._rebuilt)
            if any(ir.blocks(new)):
                require(node not in self.varying)
                yield new
        elif not (node in self.varying or isinstance(node, ir.Check)):
            yield node
        yield from self._made.get(node, ())

    def _emit(self, old: ir.Node, new: _Node) -> _Node:
        new.position = old.position
        self._made[old if old in self._blocks else self.loop].append(new)
        return new

    def _same(self, tile: ir.Tile) -> ir.Tile:
        require(tile not in self.varying)
        return tile

    # Statements

    def _store(self, node: ir.Node) -> None:
        """Rewrites a store to shared memory, whose offset must walk one axis."""
        if not isinstance(node, ir.Store):
            raise CannotMerge
        moving = (k for k, at in enumerate(node.offsets) if not self.group.is_invariant(at))
        axis = next(moving, 0)
        require(self.group.is_invariant(*node.ref.shape))
        offsets = self._walked(node.offsets, axis, node.value)
        value = self.grown(node.value, axis)
        self._emit(node, dataclasses.replace(node, offsets=offsets, value=value))

    def _accumulate(self, node: ir.Node) -> None:
        """Rewrites a write that stays in one place, and so must add to what is there."""
        if not isinstance(node, ir.Store | ir.Assign):
            raise CannotMerge
        require(node.value.dtype in (Type.F64, Type.F32, Type.I32))
        require(not node.ref.buffer.volatile)
        if isinstance(node, ir.Store) and node.combine == "add":
            self._emit(node, dataclasses.replace(node, value=self.summed(node.value)))
            return
        if (found := sums.accumulation(node)) is None:
            raise CannotMerge
        before, parts = found
        block, total = self._blocks[node], node.value
        require(self._writes[node.ref.buffer] == [node] and self._blocks.get(before) is block)
        # An assignment also clears the padding, which must not change in an inner loop.
        require(isinstance(node, ir.Store) or block is self.loop.body)
        require(self.group.is_invariant(*total.valid))
        for read, kept in zip(before.valid, total.valid):
            if self.group.is_invariant(read):
                require(at_most(kept, read))
            else:
                self._settle(read, kept, block)
        value: ir.Tile = self._emit(before, before)
        for part in parts:
            operands = value, self.summed(part)
            value = self._emit(node, ir.Map(total.dtype, total.shape, total.valid, operands, "add"))
        self._emit(node, dataclasses.replace(node, value=value))

    def _settle(self, read: Expr, kept: Expr, block: Sequence[ir.Node]) -> None:
        """Keeps the read of a variable that holds `kept` from the second iteration on."""
        if not isinstance(read.atom, Sym) or (node := self._reads.get(read.atom)) is None:
            raise CannotMerge
        writes = self._writes.get(node.var, [])
        require(block is self.loop.body and node.var in self.shared)
        require(all(x.value is kept and self._blocks[x] is block for x in writes))
        self._made[node] = [node]

    # Private storage grows with the tiles that pass through it.

    def _local(self, ref: ir.Ref, offsets: Sequence[Expr], tile: ir.Tile, axis: int) -> ir.Ref:
        """The larger local for an access to `ref`, which must span the axis."""
        require(offsets[axis] is ZERO and ref.shape[axis].value == tile.shape[axis])
        require(self.group.is_invariant(*offsets) and scalar.product(ref.shape).value)
        if (ref, axis) not in self._locals:
            shape = _replaced(ref.shape, axis, ref.shape[axis] * self.size)
            buffer = ir.Buffer(ref.buffer.name, ref.buffer.dtype, scalar.product(shape).value)
            self._locals[ref, axis] = ir.Ref(buffer, shape)
            self._pending.append((ref, axis))
            self.largest = max(self.largest, ref.bytes.hi)
        return self._locals[ref, axis]

    def _fill(self, ref: ir.Ref, axis: int) -> None:
        for node in self._writes[ref.buffer]:
            require(node.ref == ref and not isinstance(node, ir.Scatter))
            new = dataclasses.replace(node, ref=self._locals[ref, axis])
            if isinstance(node, ir.Store):
                self._local(ref, node.offsets, node.value, axis)
            if not isinstance(node, ir.Declare):
                new.value = self.grown(node.value, axis)
            self._emit(node, new)

    def _held(self, sym: Sym, capacity: int) -> Expr:
        """Gives a variable that holds a valid extent a twin, which holds that of the group."""
        if (node := self._reads.get(sym)) is None or node.var in self.shared:
            raise CannotMerge
        key, longest = (node.var, capacity), capacity * self.size
        if key not in self._variables:
            self._variables[key] = twin = ir.Var(node.var.name, 0, longest)
            try:
                for write in self._writes[node.var]:
                    self._emit(write, ir.SetVar(twin, self.group.extent(write.value, capacity)))
            except CannotMerge:
                self._variables[key] = node.var
        require(self._variables[key] is not node.var)
        read = ir.GetVar(Sym(sym.name, 0, longest, wild=True), self._variables[key])
        return self._emit(node, read).sym.expr

    # Tiles

    def summed(self, tile: ir.Tile) -> ir.Tile:
        """The sum of `tile` over the iterations."""
        if tile not in self._summed:
            require(self.group.is_invariant(*ir.scalars(tile)) and self._height < _MAX_HEIGHT)
            self._height += 1
            operands: Sequence[ir.Tile]
            match tile:
                case ir.Matmul(operands=(a, b)):
                    operands = self.grown(a, len(a.shape) - 1), self.grown(b, len(b.shape) - 2)
                    self.products.append((tile, "k"))
                case ir.Reduce(op="add"):
                    operands = [self.grown(tile.operands[0], tile.axis)]
                case ir.Map(op="add") | ir.Window() | ir.Transpose() | ir.Reshape():
                    operands = list(map(self.summed, tile.operands))
                case _:
                    raise CannotMerge
            self._height -= 1
            new = dataclasses.replace(tile, operands=tuple(operands))
            self._summed[tile] = self._emit(tile, new)
        return self._summed[tile]

    def grown(self, tile: ir.Tile, axis: int) -> ir.Tile:
        """The values of `tile` in all the iterations, end to end along `axis`."""
        if (tile, axis) not in self._grown:
            require(self._height < _MAX_HEIGHT and 0 < tile.shape[axis] < ir.UNBOUNDED)
            self._grown[tile, axis] = None  # A refusal is remembered too.
            self._height += 1
            try:
                self._grown[tile, axis] = self._grow(tile, axis)
            finally:
                self._height -= 1
        if (new := self._grown[tile, axis]) is None:
            raise CannotMerge
        return new

    def _grow(self, tile: ir.Tile, axis: int) -> ir.Tile:
        length = tile.shape[axis]
        require(self.group.is_invariant(*_replaced(tile.valid, axis, ZERO)))
        shape = _replaced(tile.shape, axis, length * self.size)
        valid = _replaced(tile.valid, axis, self.group.extent(tile.valid[axis], length))
        if length == 1 and tile not in self.varying:
            return self._emit(tile, ir.Map(tile.dtype, shape, valid, (tile,), "convert"))
        if isinstance(tile, ir.Iota) and tile.axis == axis:
            split = _inserted(tile.shape, axis, self.size)
            counts = self._emit(tile, ir.Iota(tile.dtype, split, exprs(split), (), axis + 1))
            return self._emit(tile, ir.Reshape(tile.dtype, shape, valid, (counts,), False))
        if isinstance(tile, ir.Splat) and isinstance(tile.value, Expr) and length == 1:
            return self._ramp(tile, tile.value, ir.Iota(Type.I64, shape, valid, (), axis))
        new = dataclasses.replace(tile, shape=shape, valid=valid, **self._fields(tile, axis))
        if isinstance(tile, ir.Matmul | ir.Reduce | ir.Scan | ir.Sort):
            kept = [tile] if isinstance(tile, ir.Matmul) else [tile, *tile.operands]
            sizes = (math.prod(x.shape) * x.dtype.size for x in kept if not isinstance(x, ir.Load))
            self.largest = max(self.largest, *sizes)
        elif isinstance(tile, ir.Map | ir.Gather | ir.Concat):
            # Such a tile is fused as a rule, but it takes memory if it has several users.
            self.largest = max(self.largest, math.prod(tile.shape) * tile.dtype.size // _FUSED)
        return self._emit(tile, new)

    def _fields(self, tile: ir.Tile, axis: int) -> Mapping[str, Any]:
        """What else changes in a tile that grows. This has the rule for each kind."""
        operands: Sequence[ir.Tile] = tile.operands
        match tile:
            case ir.Load() if tile.ref.buffer in self._writes.keys() - self.shared:
                require(tile in self._blocks)
                return {"ref": self._local(tile.ref, tile.offsets, tile, axis)}
            case ir.Load():
                require(tile.ref.buffer not in self.accumulators)
                require(self.group.is_invariant(*tile.ref.shape))
                return {"offsets": self._walked(tile.offsets, axis, tile)}
            case ir.Splat():
                require(not isinstance(tile.value, Expr) or self.group.is_invariant(tile.value))
            case ir.Iota():
                pass
            case ir.Map():
                operands = [self._stretched(x, tile, axis) for x in operands]
            case ir.Window() if not self.group.is_invariant(*tile.offsets):
                self._same(operands[0])
                return {"offsets": self._walked(tile.offsets, axis, tile)}
            case ir.Window():
                require(tile.offsets[axis] is ZERO and operands[0].shape[axis] == tile.shape[axis])
                operands = [self.grown(operands[0], axis)]
            case ir.Transpose():
                operands = [self.grown(operands[0], tile.axes[axis])]
            case ir.Reshape():
                operands = [self._reshaped(tile, axis)]
            case ir.Matmul():
                operands = self._factors(tile, axis)
            case ir.Gather():
                operands = self._gathered(tile, axis)
            case _:
                if isinstance(tile, ir.Concat | ir.Reduce | ir.Scan):
                    require(axis != tile.axis)
                require(not isinstance(tile, ir.Sort) or axis < len(tile.shape) - 1)
                operands = [self.grown(x, axis) for x in operands]
        return {"operands": tuple(operands)}

    def _walked(self, offsets: Sequence[Expr], axis: int, tile: ir.Tile) -> tuple[Expr, ...]:
        """The first offsets of a box that must move by its own length along `axis`."""
        first = _replaced(offsets, axis, self.group.start(offsets[axis], tile.shape[axis]))
        require(self.group.is_invariant(*first))
        return first

    def _stretched(self, x: ir.Tile, user: ir.Tile, axis: int) -> ir.Tile:
        """An operand that is stretched if it has one element along the axis."""
        if x.shape[axis] == 1 and x not in self.varying:
            return x
        grown = self.grown(x, axis)
        if x.shape[axis] == user.shape[axis]:
            return grown
        # Each iteration has its own element, such as the scale of a group of weights.
        shape, valid = _inserted(grown.shape, axis + 1, 1), _inserted(grown.valid, axis + 1, ONE)
        column = self._emit(user, ir.Reshape(x.dtype, shape, valid, (grown,), False))
        length = user.shape[axis]
        box = _replaced(shape, axis + 1, length), _replaced(valid, axis + 1, expr(length))
        repeated = self._emit(user, ir.Map(x.dtype, *box, (column,), "convert"))
        shape = _replaced(grown.shape, axis, self.size * length)
        valid = _replaced(grown.valid, axis, grown.valid[axis] * length)
        return self._emit(user, ir.Reshape(x.dtype, shape, valid, (repeated,), False))

    def _ramp(self, old: ir.Tile, value: Expr, iota: ir.Tile) -> ir.Tile:
        """The values of an expression that is linear in the loop's index."""
        ramp, unit = self._emit(old, iota), ((1,) * len(iota.shape), (ONE,) * len(iota.shape))
        start, step = self.group.linear(value)
        for op, number in ("mul", step), ("add", start):
            operands = ramp, self._emit(old, ir.Splat(Type.I64, *unit, (), number))
            ramp = self._emit(old, ir.Map(Type.I64, iota.shape, iota.valid, operands, op))
        return ramp

    def _reshaped(self, tile: ir.Reshape, axis: int) -> ir.Tile:
        """The operand, grown along an axis that has as many elements before it as `axis` has."""
        require(not tile.packs)
        (source,), outer = tile.operands, math.prod(tile.shape[:axis])
        axes = [k for k in range(len(source.shape)) if math.prod(source.shape[:k]) == outer]
        # Axes of length 1 leave a choice, in which one of the same length is the likeliest.
        for k in sorted(axes, key=lambda k: source.shape[k] != tile.shape[axis]):
            try:
                return self.grown(source, k)
            except CannotMerge:
                continue
        raise CannotMerge

    def _factors(self, tile: ir.Matmul, axis: int) -> Sequence[ir.Tile]:
        (a, b), rows = tile.operands, len(tile.shape) - 2
        role: Role = "batch" if axis < rows else "m" if axis == rows else "n"
        if role == "batch":
            a, b = self._stretched(a, tile, axis), self._stretched(b, tile, axis)
        elif role == "m":
            b, a = self._same(b), self.grown(a, axis)
        else:
            a, b = self._same(a), self.grown(b, axis)
        self.products.append((tile, role))
        return a, b

    def _gathered(self, tile: ir.Gather, axis: int) -> Sequence[ir.Tile]:
        source, *indices = tile.operands
        if source not in self.varying:
            return [source, *(self._stretched(x, tile, axis) for x in indices)]
        # The source may walk too, along an axis that the gather only copies.
        length = tile.shape[axis]
        for k, x in enumerate(indices):
            copies = isinstance(x, ir.Iota) and x.axis == axis and x.valid[axis].value == length
            if copies and source.shape[k] == length and x not in self.varying:
                shape = _replaced(x.shape, axis, length * self.size)
                valid = _replaced(x.valid, axis, expr(shape[axis]))
                iota = self._emit(tile, dataclasses.replace(x, shape=shape, valid=valid))
                others = [self._stretched(y, tile, axis) for y in indices[:k] + indices[k + 1 :]]
                return [self.grown(source, k), *others[:k], iota, *others[k:]]
        raise CannotMerge


def _replaced(items: Sequence[_Item], at: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _inserted(items: Sequence[_Item], at: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:at], item, *items[at:])
