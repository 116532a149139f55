"""Variables: integers in registers, and tensors in slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakSet

from pypto.error import FeError
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block
from pypto.ir.expr import INT_MAX, INT_MIN, Expr, Int, expr
from pypto.ir.tile import Ref, Tile
from pypto.language.guesses import Guess
from pypto.language.trace import Origin, Point, Trace


class Register:
    """An integer variable. It is read from the IR only where its value is not evident."""

    def __init__(
        self, trace: Trace, name: str, home: Point, lo: int = INT_MIN, hi: int = INT_MAX
    ) -> None:
        self._trace, self._home = trace, home
        self._var = ir.Var(name, lo, hi)
        self._writes: list[tuple[Block, Expr]] = []
        self._known: tuple[Block, Expr] | None = None  # the latest write
        self.expected: Expr | None = None  # the guess for reads that come before any write
        trace.homes[self._var] = home

    def set(self, value: Int) -> None:
        trace, value = self._trace, expr(value)
        trace.builder.set(self._var, value)
        in_order = trace.revisited is None or not self._writes
        self._known = (trace.block, value) if in_order else None
        self._writes.append((trace.block, value))

    @property
    def is_evident(self) -> bool:
        trace = self._trace
        return bool(self._known and not trace.revisited and trace.follows(self._known[0]))

    def get(self) -> Expr:
        trace, writes = self._trace, self._writes
        known = None if trace.revisited else self._known
        if known and self.is_evident:
            return known[1]
        e = trace.defined(trace.builder.get(self._var), Origin(self, len(writes)))
        (sym,) = e.syms
        if known and known[0].encloses(trace.block):
            nothing = range(len(writes), len(writes))
            trace.guesses[sym] = Guess(known[1], writes, nothing, trace.loop_inside(known[0]))
            return e
        if (value := writes[0][1] if writes else self.expected) is not None:
            loop = trace.loop_inside(self._home.block)
            trace.guesses[sym] = Guess(value, writes, range(len(writes)), loop)
        return e


def merged(trace: Trace, name: str, sides: Sequence[tuple[Point, Expr]], after: Point) -> Expr:
    """The integer from whichever of the points was passed last before `after`."""
    values = []
    for point, value in sides:
        with trace.at(point):
            values.append(trace.visible(value))
    lows, highs = zip(*(value.interval for value in values))
    register = Register(trace, name, after, min(lows), max(highs))
    for (point, _), value in zip(sides, values):
        with trace.at(point):
            register.set(value)
    with trace.at(after):
        return register.get()


class Storage:
    """A buffer: a parameter, or a local that was declared at `home`."""

    def __init__(self, trace: Trace, ref: Ref, home: Point | None = None) -> None:
        self.trace, self.ref, self.home = trace, ref, home
        self.size = scalar.product(ref.shape)
        self.version = 0  # counts the writes traced so far
        self.number = 0  # that a selector holds for it, once it has one
        self.reads = 0  # counts those traced so far
        self.last_reader: Block | None = None
        self.unless_read: list[Callable[[], None]] = []  # checks of misfits, due at the end
        self.loads: WeakSet[ir.Load] = WeakSet()
        self.assigned_only = home is not None  # it has one layout, and is only written whole
        self._scope = home.block if home and ref.buffer.size is None else trace.start.block
        if home:
            trace.homes[ref.buffer] = home

    def load(
        self,
        ref: Ref,
        offsets: Sequence[Int],
        shape: Sequence[int],
        valid: Sequence[Int],
        *,
        assigned: bool,
    ) -> tuple[Tile, ir.Load]:
        """A box of one of its layouts, and the node that reads the memory for it."""
        load = self.trace.builder.load(ref, offsets, shape, valid, assigned=assigned)
        assert isinstance(load, ir.Load)
        return load, load

    def store(
        self, ref: Ref, offsets: Sequence[Int], value: Tile, combine: ir.Combine | None = None
    ) -> None:
        self.trace.builder.store(ref, offsets, value, combine)

    def assign(self, ref: Ref, value: Tile | None) -> None:
        """Replaces all contents of a local. None makes them unwritten."""
        if value is None:
            self.require()
            self.trace.builder.declare(self.ref)
        else:
            self.trace.builder.assign(ref, value)

    def duplicate(self, ref: Ref, shape: Sequence[Expr], home: Point) -> tuple[Storage, Ref]:
        """A new local with a layout of this shape, which can adopt the loads of `ref`."""
        local = self.trace.builder.local("local", ref.buffer.dtype, shape)
        return Storage(self.trace, local, home), local

    def adopt(self, load: ir.Load, ref: Ref) -> None:
        """Makes a past load of another storage read this one, in the layout `ref`."""
        load.ref, load.assigned = ref, False

    def expose(self) -> None:
        """Withdraws the promise that nothing reads the padding of what was assigned."""
        if self.assigned_only:
            self.assigned_only = False
            for load in self.loads:
                load.assigned = False

    def require(self) -> None:
        """Makes a local of dynamic size exist in the current block too."""
        trace = self.trace
        if self._scope.encloses(trace.block):
            return
        point = trace.opened[self._scope]
        while not point.block.encloses(trace.block):
            point = trace.opened[point.block]
        if not all(trace.builder.home[sym].encloses(point.block) for sym in self.size.syms):
            text = f"a tensor of shape {list(self.ref.shape)} is used outside the loop or branch"
            trace.refuse(FeError(ValueError(f"{text} that its size comes from")))
            return
        with trace.at(point):
            trace.builder.declare(self.ref)
        self._scope = point.block


class Slot:
    """A storage in one layout, with the valid extents of what it holds.

    `shape` is what the user sees. Only for an in-place reshape can `ref` have another row count.
    Without a `home` for its registers, a slot is always fully valid. So is any dynamic axis.
    """

    def __init__(
        self, storage: Storage, ref: Ref, shape: Sequence[Expr], home: Point | None = None
    ) -> None:
        self.storage, self.shape = storage, tuple(shape)
        self._trace, self._ref = storage.trace, ref
        self.extents = {
            axis: Register(self._trace, "the valid shape", home, 0, size.const)
            for axis, size in enumerate(shape)
            if home and not size.terms
        }
        self.carried_round: set[Block] = set()  # loops in which a read may see an earlier trip
        self.loads: WeakSet[ir.Load] = WeakSet()
        self._assigned: Block | None = None
        # A store grows the valid box, which matters only once something partly valid is assigned.
        self._is_partial = False
        self._growths: list[tuple[Point, list[Expr], Tile]] = []

    def ref(self) -> Ref:
        self.storage.require()
        return Ref(self._ref.buffer, tuple(map(self._trace.visible, self._ref.shape)))

    def valid(self) -> tuple[Expr, ...]:
        visible, extents = self._trace.visible, self.extents
        return tuple(
            extents[axis].get() if axis in extents else scalar.maximum(visible(size), 0)
            for axis, size in enumerate(self.shape)
        )

    def load(
        self, offsets: Sequence[Int], shape: Sequence[int], valid: Sequence[Int], *, inside: bool
    ) -> Tile:
        """`inside` says that the box lies within the slot's valid box."""
        storage, trace = self.storage, self._trace
        promise = inside and storage.assigned_only
        tile, load = storage.load(self.ref(), offsets, shape, valid, assigned=promise)
        storage.loads.add(load)
        storage.last_reader, storage.reads = trace.block, storage.reads + 1
        self.loads.add(load)
        block: Block | None = trace.block
        while block is not None and block is not self._assigned:
            self.carried_round.add(block)
            block = block.parent
        return tile

    def assign(self, value: Tile | None) -> None:
        """Replaces the contents. None makes them unwritten."""
        storage = self.storage
        valid = self.shape if value is None else value.valid
        self._is_partial |= valid != self.shape
        self._catch_up()
        if value is None or (self._ref.shape == self.shape and storage.ref.buffer.size is not None):
            storage.assign(self._ref, value)
        else:
            storage.store(self.ref(), [0] * len(self.shape), value)
        self.set_valid(valid)
        self._assigned = self._trace.block
        storage.version += 1

    def set_valid(self, valid: Sequence[Expr]) -> None:
        for axis, extent in self.extents.items():
            extent.set(valid[axis])

    def target(self) -> Ref:
        """The reference for a write to part of the slot."""
        self.storage.expose()
        self.storage.version += 1
        return self.ref()

    def store(self, offsets: list[Expr], value: Tile, combine: ir.Combine | None = None) -> None:
        self.storage.store(self.target(), offsets, value, combine)
        if all(extent.is_evident for extent in self.extents.values()):
            if self.extents and self.valid() != self.shape:
                self._grow(offsets, value)
        else:
            self._growths.append((self._trace.here(), offsets, value))
            self._catch_up()

    def _catch_up(self) -> None:
        while self._is_partial and self._growths:
            point, offsets, value = self._growths.pop()
            with self._trace.at(point):
                self._grow(offsets, value)

    def _grow(self, offsets: list[Expr], value: Tile) -> None:
        ends = [scalar.tame(offset) + extent for offset, extent in zip(offsets, value.valid)]
        lands = scalar.logical_and(
            *(
                scalar.less(scalar.maximum(offset, 0), scalar.minimum(end, size))
                for offset, end, size in zip(offsets, ends, map(self._trace.visible, self.shape))
            )
        )
        for axis, extent in self.extents.items():
            extent.set(scalar.clamp(ends[axis] * lands, extent.get(), self.shape[axis]))

    def reshaped(self, shape: Sequence[Expr], home: Point | None = None) -> Slot:
        """The same memory in another layout."""
        self.storage.expose()
        size = self._trace.visible(self.storage.size)
        is_exact = scalar.product(shape) is size and all(n.interval[0] >= 0 for n in shape)
        ref = Ref(self._ref.buffer, (*shape,)) if is_exact else self._ref.reshaped(size, shape[1:])
        return Slot(self.storage, ref, shape, home)

    def twin(self) -> Slot:
        """The same memory, fully valid, with a record of its own of what reads it."""
        return Slot(self.storage, self._ref, self.shape)

    def duplicate(self, home: Point) -> Slot:
        """A new variable of this shape, which can take over the reads of this slot."""
        return Slot(*self.storage.duplicate(self._ref, self.shape, home), self.shape, home)

    def take_over(self, slot: Slot, loads: Sequence[ir.Load]) -> None:
        """Makes past reads of another slot read this one."""
        self.storage.expose()
        self.carried_round |= slot.carried_round
        for load in loads:
            self.storage.adopt(load, self._ref)
        self.storage.loads.update(loads)
