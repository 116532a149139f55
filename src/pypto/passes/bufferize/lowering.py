"""Lowers the tile IR to the buffer IR.

A tile costs nothing where it is defined, unless `fusion` keeps it in memory: the nests that use it
compute it. That postpones its loads, so before any write, tiles that are still needed and would
read the buffer written are saved.
"""

import dataclasses
from collections.abc import Iterable, Sequence

from pypto.analysis import dependence, effects, footprint, liveness
from pypto.ir import nests, remarks, reshapes, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, expr
from pypto.ir.types import Type
from pypto.passes import compiler_pass
from pypto.passes.bufferize import contractions, fusion
from pypto.passes.bufferize.elements import Elements, Place, Point, indexed
from pypto.passes.bufferize.storage import Storage, resized, whole


@compiler_pass
def run(function: ir.Function, *, for_cpu: bool) -> nests.Program:
    lowering = _Lowering(function, for_cpu)
    lowering.block(function.body)
    own = (*lowering.storage.locals, *lowering.globals)
    given = *function.dims, *function.floats
    return nests.Program(function.name, function.params, given, own, lowering.storage.out)


class _Lowering:
    def __init__(self, function: ir.Function, for_cpu: bool) -> None:
        self.for_cpu = for_cpu
        self.storage = Storage()
        self.effects = effects.Effects()
        self.private = liveness.private(function, self.effects)
        self.plan = fusion.plan(function, for_cpu=for_cpu)
        self.order = {node: time for time, node in enumerate(ir.walk(function.body))}
        self.last_use = {x: time for node, time in self.order.items() for x in ir.inputs(node)}
        self.live: list[ir.Tile] = []
        self.buffers: dict[effects.Storage, ir.Buffer] = {
            r.buffer: r.buffer for r in function.params
        }
        self.globals: list[ir.Buffer] = []  # locals that are private to no loop
        self.loaded: set[ir.Buffer] = set()
        self.owners: list[tuple[ir.For, dict[effects.Storage, ir.Buffer], list[ir.Buffer]]] = []

    # Names

    def buffer(self, name: effects.Storage) -> ir.Buffer:
        """A loop to which a local is private has a buffer of its own for it."""
        if isinstance(name, ir.Buffer) and name.size is None:
            return name
        known, owner = self.buffers, self.globals
        for loop, loop_known, loop_locals in self.owners:
            if name in self.private[loop]:
                known, owner = loop_known, loop_locals
        if name not in known:
            kind = (Type.I64, 1) if isinstance(name, ir.Var) else (name.dtype, name.size)
            known[name] = ir.Buffer(name.name, *kind)
            owner.append(known[name])
        return known[name]

    def place(self, ref: ir.Ref, origin: Point | None = None) -> Place:
        return Place.of(ir.Ref(self.buffer(ref.buffer), ref.shape, ref.steps), origin)

    def variable(self, var: ir.Var) -> nests.Access:
        return nests.Access(Type.I64, self.buffer(var), ZERO)

    # Snapshots

    def save(self, tiles: Iterable[ir.Tile], buffers: set[ir.Buffer]) -> None:
        memo: dict[ir.Tile, bool] = {}
        for tile in tiles:
            if self.storage.reads(tile, buffers, memo):
                self.storage.materialise(tile)
                memo.clear()

    def before_writing(self, node: ir.Node, spare: ir.Tile | None = None) -> None:
        names = self.effects.of(node).writes
        buffers = {self.buffer(name) for name in names if name in self.loaded}
        if buffers:
            self.live = [x for x in self.live if self.last_use.get(x, 0) > self.order[node]]
            self.save((x for x in self.live if x is not spare), buffers)

    # Statements

    def block(self, nodes: Sequence[ir.Node]) -> None:
        own = set(nodes)
        for node in nodes:
            self.storage.position = node.position
            if isinstance(node, ir.Tile):
                self.tile(node)
                self.live.append(node)
            elif isinstance(node, ir.Assign) and node.value in own:
                # From here on the variable is where the value lives.
                self.before_writing(node, spare=node.value)
                self.write(_contents(node), place := self.place(node.ref))
                self.storage.settle(node.value, place)
                self.loaded.add(node.ref.buffer)
            else:
                self.before_writing(node)
                self.statement(node)
        self.live = [x for x in self.live if x not in own]

    def statement(self, node: ir.Node) -> None:
        storage = self.storage
        match node:
            case ir.Alloc() if node.ref.buffer.size is None and node.ref.buffer not in self.buffers:
                storage.emit(nests.Allocate(node.ref, isinstance(node, ir.Declare)))
                self.buffers[node.ref.buffer] = node.ref.buffer
            case ir.Declare():
                self.write(ir.zeros(node.ref, node.ref.shape), self.place(node.ref))
            case ir.Assign():
                self.write(_contents(node), self.place(node.ref))
            case ir.Store():
                self.write(node.value, self.place(node.ref, node.offsets), node.combine)
            case ir.Scatter():
                self.scatter(node)
            case ir.Extract():
                value = Elements(storage, set()).read(node.value, (ZERO,) * len(node.value.shape))
                storage.emit(nests.Let(node.sym, value))
            case ir.GetVar():
                storage.emit(nests.Let(node.sym, self.variable(node.var)))
            case ir.SetVar():
                output = nests.Output(self.variable(node.var), nests.Index(Type.I64, node.value))
                storage.emit(nests.Nest((), (output,)))
            case ir.Check():
                storage.emit(node)
            case ir.HostCall():
                refs, valid = list(map(storage.copy, node.tiles)), [x.valid for x in node.tiles]
                if node.result:
                    refs.append(ir.Ref(self.buffer(node.result.buffer), node.result.shape))
                    valid.append(node.result.shape)
                storage.emit(nests.HostCall(node.callback, (*refs,), (*valid,), node.scalars))
            case ir.If():
                sides = []
                for side in ir.blocks(node):
                    with storage.block() as lowered:
                        self.nested(side)
                    sides.append(lowered)
                storage.emit(ir.If(node.condition, sides[0], sides[1], position=node.position))
            case ir.For():
                self.loop(node)

    def nested(self, nodes: Sequence[ir.Node]) -> None:
        declared = (node.ref.buffer for node in nodes if isinstance(node, ir.Alloc))
        allocated = {b for b in declared if b.size is None and b not in self.buffers}
        self.block(nodes)
        for buffer in allocated:
            del self.buffers[buffer]

    def loop(self, node: ir.For) -> None:
        shared = set(self.effects.of(node).writes - self.private[node])
        # Memory of run-time size from outside the loop cannot be given to each thread.
        shared |= {
            b for b in self.private[node] if b in self.buffers and self.buffers[b].size is None
        }
        remarks.note("loop", node.position, obstacle := dependence.obstacle(node, shared))
        with self.storage.loop(node.index, node.count, obstacle is None, node.apart):
            self.owners.append((node, {}, self.storage.locals))
            self.nested(node.body)
            self.owners.pop()

    def write(self, value: ir.Tile, place: Place, combine: ir.Combine | None = None) -> None:
        found = self.storage.writes(value, place, combine)
        if _overwrites_inputs(found):
            self.storage.materialise(value)
            found = self.storage.writes(value, place, combine)
        self.storage.emit(*found)

    def scatter(self, node: ir.Scatter) -> None:
        place = self.place(node.ref)
        self.save(ir.inputs(node), {place.buffer, *place.buffer.overlaps})

        def compute(elements: Elements, point: Point) -> nests.Output:
            indices = [elements.stretched(index, node, point) for index in node.indices]
            target = indexed(place, node.value.dtype, node.ref.shape, indices)
            # Only a lookup tells later passes that points may collide.
            if not target.lookups:
                zero = nests.Lookup(nests.Const(Type.I64, 0), expr(1), ZERO)
                target = dataclasses.replace(target, lookups=(zero,))
            return nests.Output(target, elements.stretched(node.value, node, point), node.combine)

        self.storage.emit(*self.storage.covering(node.shape, whole(node.valid), compute, splits=0))

    # Tiles

    def tile(self, node: ir.Tile) -> None:
        storage = self.storage
        match node:
            case _ if 0 in node.shape:
                pass
            case ir.Reduce() | ir.Scan():
                storage.settle(node, self.combined(node))
            case ir.Sort():
                storage.settle(node, self.sorted(node))
            case ir.Matmul():
                place = contractions.lower(storage, node, self.plan.decoded, for_cpu=self.for_cpu)
                storage.settle(node, place)
            case ir.Reinterpret():
                place = storage.addressed(node.operands[0], rows=True)
                length = scalar.divide(
                    place.sizes[-1] * node.operands[0].dtype.size, node.dtype.size
                )
                strides = (*place.strides[:-1], expr(node.dtype.size))
                sizes = (*place.sizes[:-1], length)
                storage.settle(node, dataclasses.replace(place, strides=strides, sizes=sizes))
            case ir.Reshape() if node.packs:
                storage.settle(node, self.packed(node))
            case _:
                if isinstance(node, ir.Load):
                    storage.settle(node, self.place(node.ref, node.offsets))
                    self.loaded.add(node.ref.buffer)
                elif isinstance(node, ir.Reshape) and fusion.merges_axes(node):
                    is_factored = self.for_cpu and node in self.plan.factors
                    storage.merge_axes(node, copies=not is_factored)
                if node in self.plan.stored:
                    storage.materialise(node)

    def combined(self, node: ir.Reduce | ir.Scan) -> Place:
        (x,), place = node.operands, Place.of(self.storage.temporary(node))

        def compute(elements: Elements, point: Point) -> nests.Output:
            value = elements.element(x, point)
            if isinstance(node, ir.Scan):
                target = nests.Access(x.dtype, place.buffer, place.offset(point))
                return nests.Output(target, value, node.op, "scan")
            offset = place.offset([ZERO if k == node.axis else i for k, i in enumerate(point)])
            return nests.Output(
                nests.Access(x.dtype, place.buffer, offset), value, node.op, "reduce"
            )

        self.storage.emit(*self.storage.covering(x.shape, whole(x.valid), compute, along=node.axis))
        return place

    def sorted(self, node: ir.Sort) -> Place:
        storage, (x,) = self.storage, node.operands
        keys, result = storage.addressed(x, rows=True), Place.of(storage.temporary(node))
        axes, row = storage.box(x.shape[:-1], whole(x.valid[:-1]))
        length, count = (storage.axis(0, y.shape[-1], ZERO, y.valid[-1]) for y in (x, node))
        source, target = (
            nests.Access(Type.I32, place.buffer, place.offset([*row, axis.index.expr]))
            for place, axis in ((keys, length), (result, count))
        )
        storage.emit(nests.Sort(tuple(axes.values()), source, length, target, count))
        return result

    def packed(self, node: ir.Reshape) -> Place:
        storage, (x,) = self.storage, node.operands
        result, flat = storage.temporary(node), storage.temporary(node).buffer
        with storage.block() as moved:
            storage.emit(*storage.writes(x, Place.of(ir.Ref(flat, x.valid))))
            storage.settle(node, Place.of(ir.Ref(flat, node.valid)))
            storage.emit(*storage.writes(node, Place.of(result)))
        with storage.block() as plain:
            padded = resized(x, x.shape)
            storage.emit(*storage.writes(padded, Place.of(ir.Ref(result.buffer, padded.valid))))
        counts = scalar.product(x.valid), scalar.product(node.valid)
        storage.emit(ir.If(scalar.equal(*counts), moved, plain))
        return Place.of(result)


def _contents(node: ir.Assign) -> ir.Tile:
    """All that an assignment has to write."""
    x = node.value
    if not node.pads or reshapes.is_full(x, range(len(x.shape))):
        return x
    return dataclasses.replace(resized(x, x.shape), position=x.position)


def _overwrites_inputs(pieces: Sequence[nests.Nest]) -> bool:
    """Whether the nests of one write may change an element before they have read it."""
    for count, nest in enumerate(pieces, 1):
        (target,) = nests.targets(nest)
        fetches = nests.fetches(nest)
        if any(fetch.buffer in target.buffer.overlaps for fetch in fetches):
            return True
        # The pieces write different elements, so each may read those that it writes itself.
        reads = [
            footprint.of_access(fetch, nest.axes)
            for fetch in fetches
            if fetch.buffer is target.buffer and not footprint.coincide(target, fetch)
        ]
        if reads:
            writes = [footprint.of_access(x.outputs[0].target, x.axes) for x in pieces[:count]]
            if footprint.may_overlap(writes, reads):
                return True
    return False
