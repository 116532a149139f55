"""The mutable part of a tensor: which cell it denotes, and with which type."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pypto.error import FeError
from pypto.ir import scalar
from pypto.ir.builder import Block
from pypto.ir.expr import ONE, Expr, Int
from pypto.ir.prover import at_most
from pypto.ir.tile import Tile
from pypto.language import cells, trace
from pypto.language.cells import Alias, Cell, Joined, Kind, PathDependent, Reference, Value
from pypto.language.memory import Slot, Storage
from pypto.language.trace import Point, Trace
from pypto.language.writes import Writes

CONFLICT = "Conflicted var"  # begins the error for a name whose type depends on the path
_FOREIGN = (
    "this tensor was computed outside the kernel, or during another compilation, and has no value"
    " here\nhelp: compute it each time that the kernel's Python runs, or pass it as an argument"
)


class Handle:
    __slots__ = ("_cell", "_writes", "is_result", "type", "wraps_data")

    def __init__(self, kind: Kind, cell: Cell | None = None, *, wraps_data: bool = False) -> None:
        self.type, self._cell, self.is_result = kind, cell, bool(cell and cell.is_result)
        self._writes: Writes | None = None
        self.wraps_data = wraps_data  # whether it is a result of `from_torch`

    @property
    def kind(self) -> Kind:
        """The type, for a read."""
        if self.type.conflict and self._cell and self._cell.trace is trace.active():
            self._cell.trace.refuse(PathDependent(self.type.conflict))
        return self.type

    @property
    def cell(self) -> Cell:
        """The cell that has the value. A parameter of another type than its own is a local."""
        cell = self.owner
        return cell.stand_in if cell.stand_in and not self.type.matches(cell.kind) else cell

    @property
    def owner(self) -> Cell:
        """The cell for all types. A tensor from outside the current trace acts as a new local."""
        now = trace.current()
        if self._cell is None or self._cell.trace is not now:
            self.type = dataclasses.replace(self.type, conflict=_FOREIGN if now.adopt(self) else "")
            self._cell = Cell(now, self.type, now.start)
        return self._cell

    @property
    def is_foreign(self) -> bool:
        """Whether it has a value or data from outside the current trace, which cannot use those."""
        is_outside = self._cell is None or self._cell.trace is not trace.current()
        return is_outside and (self.is_result or self.wraps_data)

    def made_in(self, block: Block) -> bool:
        return self._cell is not None and block.encloses(self._cell.home.block)

    def twin(self) -> Handle:
        """A handle to the present cell, which stays with it when this one moves on."""
        cell = self.owner
        return Handle(self.type, cell)

    def denote(self, kind: Kind, cell: Cell) -> None:
        self.type, self._cell = kind, cell

    @property
    def storage(self) -> Storage | None:
        """The memory, if it is shared with other tensors."""
        cell = self.cell
        slot = cell.slots.get(self.type.layout) if cell.aliased else None
        return slot.storage if slot else None

    @property
    def is_parameter(self) -> bool:
        """Whether a `move` that fits writes the caller's memory."""
        cell = self.owner
        return type(cell) is Alias and cell.in_parameter

    @property
    def writes(self) -> list[Writes]:
        """The records of the writes that may change this tensor. The widest comes last."""
        self._writes = self._writes or Writes()
        # Arguments may overlap, so a write to any memory with several names counts for all of it.
        return [self._writes, self.cell.trace.shared_writes] if self.storage else [self._writes]

    def is_written_since(self, time: int) -> bool:
        """Whether it has been written through this very handle."""
        return self._writes is not None and self._writes.latest > time

    # Reading

    def read(self, *, wide: bool = False) -> Tile:
        return cells.read(self.cell, self.kind, wide=wide)

    def valid(self) -> tuple[Expr, ...]:
        kind, cell = self.kind, self._cell
        if cell is None or cell.trace is not trace.current():
            return (
                cell.initial.valid if isinstance(cell, Value) and not cell.written else kind.shape
            )
        cell = self.cell.readable(kind)
        if isinstance(cell, Value) and not cell.written and cell.trace.follows(cell.home.block):
            return cell.initial.valid
        if not kind.shape or (cell.is_blank and cell.trace.follows(cell.home.block)):
            return tuple(map(cell.trace.visible, kind.shape))
        return cell.slot(kind).valid()

    def window(
        self, offsets: Sequence[Expr], shape: Sequence[int], valid: Sequence[Int] | None
    ) -> Tile:
        """A box of the value. By default as much of it is valid as lies in the valid box."""
        cell, kind = self.cell, self.kind
        cell.note_read()
        cell = cell.readable(kind)
        inside = valid is None
        if valid is None:
            valid = [extent - scalar.tame(at) for extent, at in zip(self.valid(), offsets)]
        if tile := cell.tile(wide=cell.is_unrounded):
            return cell.trace.builder.window(tile, offsets, shape, valid)
        return cell.slot(kind).load(offsets, shape, valid, inside=inside)

    # Writing

    def slot(self) -> Slot:
        """The memory to write part of the value in."""
        if isinstance(cell := self.cell, Reference) and self.kind.is_static and not cell.is_reshape:
            self._detach()
        return self._variable(self.kind, is_whole=False)

    def _variable(self, kind: Kind, *, is_whole: bool = True) -> Slot:
        slot = self.cell.slot(kind)
        self.cell.note_write(is_whole=is_whole)
        return slot

    def _detach(self) -> None:
        """Gives a reference memory of its own."""
        cell, kind = self.cell, self.kind
        assert isinstance(cell, Reference)
        loop, reads = cell.trace.loop_inside(cell.home.block), list(cell.memory.loads)
        is_carried = loop and loop.encloses(cell.last_reader)
        if not kind.is_static or (is_carried and cell.memory.extents):
            text = f"this {kind} refers to other memory, and cannot be changed in a loop or branch"
            advice = "use a clone of it, or of a view of it"
            cell.trace.refuse(FeError(ValueError(f"{text}\nhelp: {advice}")))
            self._cell = Cell(cell.trace, kind, cell.home)
            return
        self._cell = Joined(cell.trace, kind, cell.home, [(at, cell, kind) for at in cell.points])
        if is_carried:
            self._cell.keep_in(slot := cell.memory.duplicate(cell.home))
            slot.take_over(cell.memory, reads)

    def alias(self, shape: Sequence[Expr]) -> Handle:
        """The same memory under another shape."""
        cell, kind = self.cell, dataclasses.replace(self.kind, shape=tuple(shape))
        now, base = cell.trace, cell.slot(self.kind)
        wide = self.read(wide=True) if cell.is_unrounded and self.kind.reshapes_to(kind) else None
        cell.written = cell.aliased = True
        cell.keep_unrounded(wide, self.kind, base.storage)
        slot = base.reshaped(shape, now.here() if base.storage.home and kind.is_static else None)
        with now.at(base.storage.home or now.start):
            slot.set_valid(shape)  # it may be used where this statement was skipped
        slot.set_valid(shape)
        alias = (Reference if isinstance(cell, Reference) else Alias)(now, kind, now.here(), slot)
        alias.on_read = cell.on_read
        alias.is_reshape = cell.is_reshape if isinstance(cell, Reference) else True
        alias.keep_unrounded(wide and now.builder.reshape(wide, kind.capacity), kind, base.storage)
        return Handle(kind, alias)

    def move(self, source: Handle) -> None:
        """Makes this handle, which is no parameter, denote the value of `source`."""
        cell, kind = self.cell, source.kind
        now, is_reference = cell.trace, isinstance(cell, Reference)
        writes_alias = cell.aliased and not is_reference and kind.reshapes_to(self.type)
        at_home = cell.home.block is now.block and not writes_alias
        if (is_reference and self.storage is source.storage) or (
            source._is_borrowed and (at_home or cell.is_blank)
        ):
            self._refer_to(source, anew=at_home)
            return
        is_blank = source.cell.is_blank and now.follows(source.cell.home.block)
        value = None if is_blank else source.read()
        if at_home and value and (kind.is_static or source.cell.is_result):
            self.denote(kind, Value(now, kind, value, source.cell.viewed))
        elif at_home:
            self.denote(kind, Cell(now, kind, now.here()))
            if value:
                self._variable(kind).assign(value)
        else:
            self._assign(kind, value)

    def displace(self, source: Handle) -> None:
        """Makes a parameter denote a value that does not fit it, and leaves its memory alone."""
        owner, kind, value = self.owner, source.kind, source.read()
        owner.stand_in = owner.stand_in or Cell(owner.trace, kind, owner.home)
        self.retype(kind, [owner.trace.block])
        self._variable(kind).assign(value)

    def reinstate(self) -> None:
        """Makes a parameter denote its own memory again."""
        self.retype(self.owner.kind, [self.owner.trace.block])
        self.writes[-1].note()

    def _refer_to(self, source: Handle, anew: bool) -> None:
        old, kind = self.cell, source.kind
        now = old.trace
        new = Reference(now, kind, now.here() if anew else old.home, source.cell.slot(kind))
        new.is_reshape = isinstance(source.cell, Alias) and source.cell.is_reshape
        if not anew:
            new.points = [*(old.points if isinstance(old, Reference) else []), now.here()]
        self.denote(kind, new)

    @property
    def _is_borrowed(self) -> bool:
        """Whether a move should not copy this: it is memory that has its own name, and either
        dynamic or a parameter's."""
        cell = self.cell
        if not isinstance(cell, Alias):
            return False
        if self.kind.is_static:
            return cell.is_reshape and cell.in_parameter
        return isinstance(cell, Reference) or cell.memory.shape != cell.memory.storage.ref.shape

    def _assign(self, kind: Kind, value: Tile | None) -> None:
        cell = self.cell
        if cell.is_blank and kind.count.syms.issubset(cell.trace.builder.dims):
            self.type = cell.kind = kind  # as if it had been declared so
        elif isinstance(cell, Reference):
            self._detach()
        if value and is_renamed(kind, self.type):
            kind, value = self.type, renamed(value, self.type)
        if not kind.is_static and not kind.matches(self.type):
            text = f"a {kind} cannot be moved into a {self.type} from inside a loop or branch"
            cell.trace.refuse(FeError(ValueError(f"{text}, since its shape is dynamic")))
        else:
            self._variable(kind).assign(value)
        self.retype(kind, [cell.trace.block])

    def retype(self, kind: Kind, causes: Sequence[Block]) -> None:
        """Changes the type, because of moves in those blocks."""
        if kind != self.type:
            self.cell.trace.retyped.append((self, self.type, causes))
            self.type = kind


def is_renamed(kind: Kind, variable: Kind) -> bool:
    """Whether a value may be of a variable's type, with other names for the dynamic sizes."""
    is_alike = kind.resembles(variable) and not (kind.matches(variable) or kind.conflict)
    return is_alike and trace.current().has_whole_tensors


def renamed(value: Tile, variable: Kind) -> Tile:
    """`value` with the sizes of the variable, which must be the same at run time."""
    now, valid = trace.current(), list(value.valid)
    for axis, size in enumerate(map(now.visible, variable.shape)):
        if size.terms:
            now.require_equal(size, valid[axis], "a loop or branch cannot resize a variable")
            valid[axis] = size
    return now.builder.window(value, [0] * len(valid), value.shape, valid)


def conflict(name: str, kinds: Sequence[Kind]) -> Kind:
    """The type of a tensor that has each of these on some path, and so cannot be read."""
    listed = " or ".join(dict.fromkeys(map(str, kinds)))
    text = f"{CONFLICT} {name}: it is {listed}, depending on the path taken at run time"
    return dataclasses.replace(kinds[-1], conflict=text)


def common_kind(name: str, handles: Sequence[Handle], *, reshape: bool = False) -> Kind:
    """The type of a variable that may hold any of the tensors, or else a conflict.

    It is the type of the last. Unwritten ones do not count, and with `reshape` nor do shapes.
    """
    kinds = [handle.type for handle in handles if not handle.cell.is_blank] or [handles[-1].type]
    last = kinds[-1]
    if broken := next((kind for kind in kinds if kind.conflict), None):
        return broken
    fit = all(kind.resembles(last) or (reshape and kind.reshapes_to(last)) for kind in kinds)
    return last if fit else conflict(name, kinds)


def joined(kind: Kind, sides: Sequence[tuple[Point, Handle]], home: Point) -> Handle:
    """A new variable of type `kind`, which is assigned at each of the points."""
    now, sources, wide_sources, is_unrounded = trace.current(), [], [], False
    if kind.conflict:
        return Handle(kind, Cell(now, kind, home))
    for point, handle in sides:
        with now.at(point):
            unchanged, wide = now.follows(handle.cell.home.block), handle.cell.wide_cell
            is_unrounded |= handle.cell.is_unrounded
        unwritten = handle.cell.is_blank and (unchanged or not handle.type.matches(kind))
        sources.append((point, None if unwritten else handle.cell, handle.type))
        wide_sources.append((point, wide, wide.kind) if wide else sources[-1])
    cell = Joined(now, kind, home, sources)
    if is_unrounded:  # Each of the two variables is made only if something reads it.
        cell.unrounded = cells.Unrounded(Joined(now, kind.widened, home, wide_sources))
    return Handle(kind, cell)


class Retypings:
    """The handles from outside a loop or branch that are given another type inside it."""

    def __init__(self, now: Trace) -> None:
        self._trace, self._start, self._before = now, len(now.retyped), now.here()
        self._entry: dict[Handle, Kind] = {}
        self._sides: list[tuple[Point, dict[Handle, Kind]]] = []
        self._causes: dict[Handle, list[Block]] = {}

    def end_side(self, end: Point) -> None:
        """Notes the types at `end`, and goes back to those that the construct began with."""
        left: dict[Handle, Kind] = {}
        for handle, old, causes in self._trace.retyped[self._start :]:
            if not handle.made_in(end.block):
                left.setdefault(handle, handle.type)
                handle.type = self._entry.setdefault(handle, old)
                self._causes.setdefault(handle, []).extend(causes)
        del self._trace.retyped[self._start :]
        self._sides.append((end, left))

    def join(self, body: Block | None = None, trips: Expr = ONE) -> None:
        """Sets the types that hold afterwards. `body` and `trips` are given for a loop."""
        now = self._trace
        for handle, old in self._entry.items():
            kinds = [left.get(handle, old) for _, left in self._sides]
            if handle.is_parameter and not at_most(1, trips):
                kinds.insert(0, old)  # A loop that does not run leaves the value in another cell.
            new = next((kind for kind in kinds if kind.conflict), kinds[-1])
            if not new.conflict and not all(kind.matches(new) for kind in kinds):
                new = conflict("(the target of a move)", kinds)
            if body and not old.conflict:
                self._carry(handle, old, body)
            handle.retype(new, self._causes[handle])
            if body and not new.conflict and old.shape != new.shape and old.reshapes_to(new):
                with now.at(self._before):  # in case the loop does not run
                    handle.cell.slot(new).set_valid(new.shape)

    def _carry(self, handle: Handle, old: Kind, body: Block) -> None:
        """Lets the next trip read the handle with the type that this one began with."""
        now, slot = self._trace, handle.cell.slot(old)
        # The memory of a parameter is also read in other layouts, which have slots of their own.
        is_read = slot.storage.home is None and body.encloses(slot.storage.last_reader)
        if not (body.repeats and (is_read or body in slot.carried_round)):
            return
        if all(now.only_in_last_trip(block, body) for block in self._causes[handle]):
            return
        for end, left in self._sides:
            kind = left.get(handle, old)
            if kind.conflict or not kind.reshapes_to(old):
                other = "value of another type" if kind.conflict else kind
                text = f"a loop reads a tensor as {old}, and moves a {other} into it"
                now.refuse(FeError(TypeError(f"{text} for the next iteration")))
            elif kind.shape != old.shape:
                with now.at(end):
                    slot.set_valid(old.shape)
