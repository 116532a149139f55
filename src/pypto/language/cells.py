"""Where a tensor's value is kept.

A value is a plain tile for as long as possible. It moves to memory, from the point where it was
made, as soon as anything needs a variable: a read in a loop that may yet change it, a write from
another block, a use after its own block has ended.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pypto._locks import cached_property
from pypto.error import FeError
from pypto.ir import scalar, unbounded
from pypto.ir.builder import Block
from pypto.ir.expr import Expr
from pypto.ir.tile import Tile
from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.enums import TileOpFormat
from pypto.language.memory import Slot, Storage
from pypto.language.naming import variable_of
from pypto.language.symbolic_terms import fold
from pypto.language.trace import Point, Trace, active
from pypto.language.writes import clock


class PathDependent(FeError):
    """The program reads something that no variable can hold, since it differs from path to path."""

    def __init__(self, text: str) -> None:
        super().__init__(TypeError(text))
        if now := active():
            now.conflict = now.conflict or self


@dataclass(frozen=True)
class Kind:
    """The type of a tensor. An empty holder has no axes."""

    dtype: DataType
    shape: tuple[Expr, ...]
    format: TileOpFormat = TileOpFormat.TILEOP_ND
    conflict: str = ""  # why the tensor cannot be read, if paths left it with different types

    @cached_property
    def is_static(self) -> bool:
        return not any(size.terms for size in self.shape)

    @cached_property
    def capacity(self) -> tuple[int, ...]:
        return unbounded.capacity(self.shape)

    @cached_property
    def count(self) -> Expr:
        return scalar.product(self.shape)

    @property
    def layout(self) -> tuple[Type, tuple[Expr, ...]]:
        return storage(self.dtype), self.shape

    @property
    def widened(self) -> Kind:
        return Kind(DataType.DT_FP32, self.shape, self.format)

    def matches(self, other: Kind) -> bool:
        return self.dtype is other.dtype and self.shape == other.shape

    def resembles(self, other: Kind) -> bool:
        """Whether the two differ at most in the sizes of dynamic axes."""
        return self.dtype is other.dtype and self.capacity == other.capacity

    def reshapes_to(self, other: Kind) -> bool:
        return self.dtype is other.dtype and self.is_static and self.count is other.count

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class View(NamedTuple):
    """The tensor that underlies a view, through any views in between, and the view's origin."""

    base: Cell
    kind: Kind
    origin: Sequence[Expr]


class Unrounded(NamedTuple):
    """A cell with the FP32 value of a 16-bit float, beside the memory that has the rounded one."""

    cell: Cell
    storage: Storage | None = None  # A write to this, under any name, outdates the FP32 value.
    version: int = 0


class UntilMoved:
    """An `on_read` that is left out only where a move is sure to have replaced the whole value."""

    def __init__(self, cell: Cell, check: Callable[[], None]) -> None:
        self._trace, self._checks = cell.trace, [cell.on_read, check] if cell.on_read else [check]
        self.moves: list[Block] = []

    def __call__(self) -> None:
        if not any(block.encloses(self._trace.block) for block in self.moves):
            for check in self._checks:
                check()


class Cell:
    """A variable that starts unwritten at `home`. Each type assigned to it has a slot."""

    is_result = False  # whether its value means nothing in another trace
    name = ""  # of its memory, for reports
    stand_in: Cell | None = None  # keeps what has been moved into a parameter, and does not fit it
    on_read: Callable[[], None] | None = None  # is called at each read, until the next write

    def __init__(self, trace: Trace, kind: Kind, home: Point) -> None:
        self.trace, self.kind, self.home = trace, kind, home
        self.slots: dict[tuple[Type, tuple[Expr, ...]], Slot] = {}
        self.written = False  # or aliased, since it was made
        self.aliased = False
        self.unrounded: Unrounded | None = None
        self.last_reader: Block | None = None
        self.last_read = 0  # by the `clock`

    def note_read(self) -> None:
        self.last_reader, self.last_read = self.trace.block, clock()
        if self.on_read:
            self.on_read()

    def note_write(self, *, is_whole: bool) -> None:
        self.written, self.unrounded = True, None
        if not isinstance(self.on_read, UntilMoved):
            self.on_read = None
        elif is_whole:
            self.on_read.moves.append(self.trace.block)

    def readable(self, kind: Kind) -> Cell:
        """The cell that has this one's value here. Only a choice keeps its value elsewhere."""
        return self

    @property
    def variable(self) -> Cell | None:
        """The same, if that takes no code."""
        return self

    @property
    def is_blank(self) -> bool:
        """Whether it is a declaration that nothing has written or read so far."""
        return type(self) is Cell and not self.slots

    @property
    def viewed(self) -> View | None:
        """What this is a view of, for as long as it is nothing more."""
        return None

    @property
    def is_unrounded(self) -> bool:
        """Whether a 16-bit float still has its FP32 value here."""
        return self.wide_cell is not None

    @property
    def wide_cell(self) -> Cell | None:
        """The cell of `unrounded`, unless a write may have outdated it."""
        if not (self.variable and self.variable.unrounded):
            return None
        cell, memory, version = self.variable.unrounded
        is_written = memory is not None and memory.version != version
        return cell if self.trace.follows(cell.home.block) and not is_written else None

    def keep_unrounded(self, tile: Tile | None, kind: Kind, memory: Storage) -> None:
        """Lets arithmetic have `tile`, if there is one, until `memory` is next written."""
        value = Value(self.trace, kind.widened, tile) if tile else None
        self.unrounded = Unrounded(value, memory, memory.version) if value else None

    def tile(self, *, wide: bool = False) -> Tile | None:
        """The value, if it can be had without this cell's memory."""
        cell = self.wide_cell if wide else None
        return read(cell, cell.kind) if cell else None

    def slot(self, kind: Kind) -> Slot:
        self.trace.check_reachable(self.home.block, "a tensor")
        if not self.slots and self.kind.shape:
            self._initialise(self._add_slot(self.kind))
        return self.slots.get(kind.layout) or self._add_slot(kind)

    def keep_in(self, slot: Slot) -> None:
        """Gives a cell that has no memory yet this slot for its value."""
        self.slots[self.kind.layout] = slot
        self._initialise(slot)

    def _add_slot(self, kind: Kind) -> Slot:
        trace, dtype = self.trace, storage(kind.dtype)
        if not kind.shape:
            raise FeError(ValueError("an empty tensor is used before anything is moved into it"))
        home = self.home if kind.is_static or self.is_result else None
        for (other_type, _), other in self.slots.items():
            if kind.is_static and other_type is dtype and other.storage.size is kind.count:
                slot = other.reshaped(kind.shape, home)
                break
        else:
            with trace.at(self.home):
                shape = [trace.visible(size) for size in kind.shape]
            ref = trace.builder.local(self.name or variable_of(self) or "local", dtype, shape)
            slot = Slot(Storage(trace, ref, self.home), ref, ref.shape, home)
        self.slots[kind.layout] = slot
        return slot

    def _initialise(self, slot: Slot) -> None:
        with self.trace.at(self.home):
            slot.assign(self.tile())


class Value(Cell):
    """The result of an operation. An F32 tile for a 16-bit float has not been rounded yet."""

    is_result = True

    def __init__(self, trace: Trace, kind: Kind, tile: Tile, view: View | None = None) -> None:
        super().__init__(trace, kind, trace.here())
        self.initial, self._view = tile, view
        self._converted: Tile | None = None

    @property
    def viewed(self) -> View | None:
        return None if self.written else self._view

    @property
    def _is_current(self) -> bool:
        return not self.written and self.trace.follows(self.home.block)

    @property
    def is_unrounded(self) -> bool:
        if not self._is_current:
            return super().is_unrounded
        return self.initial.dtype is not storage(self.kind.dtype)

    def tile(self, *, wide: bool = False) -> Tile | None:
        return self._as(wide) if self._is_current else super().tile(wide=wide)

    def _as(self, wide: bool) -> Tile:
        trace, dtype = self.trace, storage(self.kind.dtype)
        wanted = Type.F32 if wide and dtype.is_half else dtype
        if wanted is self.initial.dtype or trace.builder.block is not self.home.block:
            return trace.builder.convert(self.initial, wanted)
        self._converted = self._converted or trace.builder.convert(self.initial, wanted)
        return self._converted

    def _initialise(self, slot: Slot) -> None:
        with self.trace.at(self.home):
            if not self.kind.is_static:
                slot.assign(None)  # This allocates the memory.
            slot.assign(self._as(wide=False))


class Alias(Cell):
    """Memory that exists already. A `move` into an alias of a parameter writes the parameter."""

    is_reshape = False  # whether an in-place reshape made it

    def __init__(self, trace: Trace, kind: Kind, home: Point, memory: Slot) -> None:
        super().__init__(trace, kind, home)
        self.memory = self.slots[kind.layout] = memory
        self.aliased = True
        self.in_parameter = memory.storage.home is None

    def slot(self, kind: Kind) -> Slot:
        if home := self.memory.storage.home:
            if not kind.matches(self.kind):
                return super().slot(kind)
            self.trace.check_reachable(home.block, "a tensor")
        return self.memory


class Reference(Alias):
    """A value that reads as some memory, since copying that would cost too much."""

    def __init__(self, trace: Trace, kind: Kind, home: Point, memory: Slot) -> None:
        super().__init__(trace, kind, home, memory if memory.extents else memory.twin())
        self.points = [home]  # where it is assigned


Sources = Sequence[tuple[Point, Cell | None, Kind]]


class Joined(Cell):
    """Takes its value from whichever of the points was passed last. None means unwritten."""

    def __init__(self, trace: Trace, kind: Kind, home: Point, sources: Sources) -> None:
        super().__init__(trace, kind, home)
        self.sources = sources

    def _initialise(self, slot: Slot) -> None:
        if not self.kind.is_static:
            super()._initialise(slot)
        # Thousands of joins may lead up to this one: too many to recurse.
        fold((self.home, self), _unmade, self._make)
        for point, cell, kind in self.sources:
            with self.trace.at(point):
                slot.assign(read_as(cell, kind, self.kind))

    def _make(self, source: tuple[Point, Joined], _: object) -> None:
        point, cell = source
        with self.trace.at(point):
            cell.slot(cell.kind)


def _unmade(source: tuple[Point, Joined]) -> list[tuple[Point, Joined]]:
    earlier = ((at, cell.variable) for at, cell, _ in source[1].sources if cell)
    return [(at, cell) for at, cell in earlier if isinstance(cell, Joined) and not cell.slots]


def read(cell: Cell, kind: Kind, *, wide: bool = False) -> Tile:
    """The whole of a cell's current value."""
    cell.note_read()
    cell = cell.readable(kind)
    if tile := cell.tile(wide=wide):
        return tile
    slot = cell.slot(kind)
    tile = slot.load([0] * len(kind.shape), kind.capacity, slot.valid(), inside=True)
    return cell.trace.builder.convert(tile, Type.F32) if wide and tile.dtype.is_half else tile


def read_as(cell: Cell | None, kind: Kind, wanted: Kind) -> Tile | None:
    """The value of a cell of type `kind` in another shape or in FP32, or None without a cell."""
    value = read(cell, kind, wide=wanted.dtype is DataType.DT_FP32) if cell else None
    if cell and value and value.shape != wanted.capacity:
        return cell.trace.builder.reshape(value, wanted.capacity)
    return value
