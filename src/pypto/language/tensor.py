"""`Tensor`: a mutable handle to a value."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from numbers import Integral
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias
from weakref import WeakSet

from pypto import language
from pypto._locks import cached_property
from pypto.error import FeError
from pypto.ir import scalar, unbounded
from pypto.ir.expr import MAX_EXTENT, ONE, ZERO, Expr, Sym, expr
from pypto.ir.tile import Ref, Tile
from pypto.language import dtypes, dynamic, pitfalls, trace
from pypto.language.calls import public
from pypto.language.cells import Alias, Cell, Kind, Reference, Value, View
from pypto.language.dtypes import DataType
from pypto.language.enums import CachePolicy, StatusType, TileOpFormat
from pypto.language.handle import Handle
from pypto.language.memory import Slot, Storage
from pypto.language.ops.methods import TensorMethods
from pypto.language.symbolic import SymbolicScalar, SymInt

Axis: TypeAlias = SymInt | StatusType | EllipsisType

_ids = itertools.count()
wrapped_axes: WeakSet[Sym] = WeakSet()  # the dynamic axes of the results of `from_torch`


class Tensor(TensorMethods):
    """A parameter, a local buffer or the result of an operation; also a parameter's annotation.

    `-1` in `shape` is a dynamic axis. A local reads as zeros until it is written, and one
    without a shape is an empty holder for `move`.
    """

    name: str = ""
    data_ptr: int | None = None
    device: Any = None
    ori_shape: Sequence[int] | None = None
    # What the constructor was told, which is what counts in an annotation.
    _declared: tuple[Sequence[Axis], DataType | None, TileOpFormat | None] = ((), None, None)
    _example: tuple[int | None, ...] = ()  # that of the parameter which it was declared as
    _is_vector = False  # whether a parameter accepts only 1 for each axis but its last
    _torch: Any = None  # the tensor that `from_torch` wrapped
    _dynamic_axes: tuple[int, ...] = ()  # those that it made dynamic
    _policies: frozenset[CachePolicy] = frozenset()

    @public
    def __init__(
        self,
        shape: Sequence[Axis] | None = None,
        dtype: DataType | None = None,
        name: str = "",
        format: TileOpFormat | None = None,
        data_ptr: int | None = None,
        device: Any = None,
        ori_shape: Sequence[int] | None = None,
    ) -> None:
        axes = [] if shape is None else sequence("the shape of a tensor", shape)
        self._declare(axes, dtype, name, format)
        self.data_ptr, self.device, self.ori_shape = data_ptr, device, ori_shape
        kind, now = self._declared_kind(), trace.active()
        self._handle = Handle(kind, Cell(now, kind, now.here()) if now else None)

    def _declare(
        self, axes: Sequence[Axis], dtype: DataType | None, name: str, format: TileOpFormat | None
    ) -> None:
        dtypes.storage(dtypes.DT_FP32 if dtype is None else dtype)
        if not (format is None or isinstance(format, TileOpFormat)):
            raise FeError(TypeError(f"format must be a TileOpFormat, got {format!r}"))
        self._declared, self._id, self.name = (axes, dtype, format), next(_ids), name

    def _declared_kind(self) -> Kind:
        axes, dtype, format = self._declared
        sizes = tuple(_size(axis, self.name, k) for k, axis in enumerate(axes))
        kind = Kind(dtype or dtypes.DT_FP32, sizes, format or TileOpFormat.TILEOP_ND)
        if kind.is_static and kind.count.const > MAX_EXTENT:
            raise FeError(ValueError(f"a tensor of shape {axes} is too large"))
        return kind

    @cached_property
    def _handle(self) -> Handle:
        """Only `from_torch` leaves this unset, since most of its results are merely launched."""
        kind = self._declared_kind()
        wrapped_axes.update(sym for size in kind.shape for sym in size.syms)
        return Handle(kind, wraps_data=True)

    def __class_getitem__(cls, items: Any) -> Tensor:
        """`Tensor[[DYNAMIC, 8], DT_FP32]`: the constructor's arguments, told apart by type."""
        roles = {list: "shape", tuple: "shape", DataType: "dtype", TileOpFormat: "format"}
        arguments: dict[str, Any] = {}
        items = items if type(items) is tuple else (items,)
        if all(isinstance(item, Integral | SymbolicScalar | StatusType) for item in items):
            items = (items,)  # `Tensor[(4, 8)]`, whose parentheses Python drops
        for item in items:
            if isinstance(item, dict):
                arguments |= item
            elif isinstance(item, str):
                arguments["name"] = item
            elif role := next((roles[kind] for kind in roles if isinstance(item, kind)), None):
                arguments[role] = item
            elif item is not ...:
                raise FeError(TypeError(f"{item!r} does not describe a tensor"))
        return cls(**arguments)

    @property
    def shape(self) -> list[Any]:
        """A new list, of ints for the static axes and of scalars for the dynamic ones."""
        sizes = self._handle.kind.shape
        return [SymbolicScalar._of(size) if size.terms else size.const for size in sizes]

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        """The extents, at run time, of the box at the origin that holds data."""
        return [SymbolicScalar._of(extent) for extent in self._handle.valid()]

    @property
    def dtype(self) -> DataType:
        """The type of the elements."""
        return self._handle.kind.dtype

    @property
    def dim(self) -> int:
        """The number of axes."""
        return len(self._handle.kind.shape)

    @property
    def format(self) -> TileOpFormat:
        """The storage layout on Ascend, which changes no value."""
        return self._handle.kind.format

    @property
    def id(self) -> int:
        """A number that no other tensor has."""
        return self._id

    @public
    def set_cache_policy(self, policy: CachePolicy, value: bool) -> None:
        """Stores a hint for Ascend's caches."""
        self._policies = self._policies | {policy} if value else self._policies - {policy}

    @public
    def get_cache_policy(self, policy: CachePolicy) -> bool:
        """The stored hint, which is False at first."""
        return policy in self._policies

    def is_empty(self) -> bool:
        """Whether this is a holder that nothing has been moved into."""
        return not self._handle.type.shape

    @public
    def copy(self, name: str = "") -> Tensor:
        """A new, unwritten tensor of the same shape, dtype and format."""
        return Tensor(self.shape, self.dtype, name, self.format)

    @public
    def move(self, other: Tensor) -> None:
        """Writes `other` to a parameter's memory, or makes any other tensor denote it."""
        language.views.move(other, self)

    @public
    def assemble(self, src: Tensor, offsets: Sequence[SymInt]) -> None:
        """Writes the valid region of `src` into this tensor at `offsets`."""
        language.views.assemble(src, offsets, self)

    @public
    def view(
        self,
        shape: Sequence[SymInt] | None = None,
        offsets: Sequence[SymInt] | None = None,
        *,
        valid_shape: Sequence[SymInt] | None = None,
        dtype: DataType | None = None,
    ) -> Tensor:
        """A box of this tensor as it is now, or its bytes as another dtype."""
        return language.views.view(self, shape, offsets, valid_shape=valid_shape, dtype=dtype)

    @public
    def reshape(
        self,
        shape: Sequence[SymInt],
        *,
        valid_shape: Sequence[SymInt] | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """The elements under another shape. With `inplace`, `valid_shape` is ignored."""
        valid = None if inplace else valid_shape
        return language.views.reshape(self, shape, valid_shape=valid, inplace=inplace)

    def clone(self) -> Tensor:
        """An independent copy."""
        return language.views.clone(self)

    @public
    def unsqueeze(self, dim: int) -> Tensor:
        """Inserts an axis of length 1 at `dim`."""
        return language.views.unsqueeze(self, dim)

    def __getitem__(self, key: Any) -> Any:
        return language.indexing.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        language.indexing.write(self, key, value)

    def __iter__(self) -> NoReturn:
        raise FeError(TypeError("a tensor is not iterable; index it inside a pypto.loop"))

    def __repr__(self) -> str:
        cell = self._handle._cell
        contents = cell.trace.contents(self._handle) if cell else ""
        return f"Tensor({self.name!r}, {self._handle.type}{contents})"

    # What operations are built from

    @classmethod
    def _holding(cls, handle: Handle, name: str = "") -> Tensor:
        tensor = object.__new__(cls)
        tensor._handle, tensor._id, tensor.name = handle, next(_ids), name
        return tensor

    @classmethod
    def _of(
        cls,
        tile: Tile,
        dtype: DataType,
        format: TileOpFormat = TileOpFormat.TILEOP_ND,
        view: View | None = None,
    ) -> Tensor:
        """A new tensor. An F32 tile for a 16-bit float is a value that is not rounded yet."""
        now, kind = trace.current(), Kind(dtype, unbounded.sizes(tile.shape, tile.valid), format)
        if kind.capacity != tile.shape:  # The length of a dynamic axis has turned out constant.
            tile = now.builder.window(tile, [0] * len(tile.shape), kind.capacity, tile.valid)
        return cls._holding(Handle(kind, Value(now, kind, tile, view)))

    @classmethod
    def _reference(cls, ref: Ref, like: Tensor) -> Tensor:
        """A tensor that reads as `ref`: the `_parameter_ref` of `like`, or a new local."""
        now, kind = trace.current(), like._handle.kind
        memory = like._handle.cell.slot(kind)
        if memory.storage.ref.buffer is not ref.buffer:
            memory = Slot(Storage(now, ref, now.here()), ref, ref.shape)
        return cls._holding(Handle(kind, Reference(now, kind, now.here(), memory)))

    def _tile(self, *, dynamic: bool = False) -> Tile:
        """The value as it would be stored. With `dynamic`, PyPTO too takes a dynamic axis."""
        return (self._handle if dynamic else self._operand()).read()

    def _wide(self) -> Tile:
        """The value for arithmetic: 16-bit floats come as F32, rounded only if they had to be."""
        return self._operand().read(wide=True)

    def _held(self, *, dynamic: bool = False) -> Tile:
        """The value for rearranging, which neither rounds a 16-bit float nor widens it."""
        return self._wide() if self._handle.cell.is_unrounded else self._tile(dynamic=dynamic)

    def _operand(self) -> Handle:
        if not self._handle.kind.is_static:
            text = f"{dynamic.REFUSAL} here, but one has the shape {self.shape}"
            trace.current().use_dynamic_axis(text, self.name)
        return self._handle

    def _target(self) -> Handle:
        """The handle, for a write in place."""
        if self._view_by:
            pitfalls.check_written_view(self)
        for writes in self._handle.writes:
            writes.note()
        return self._handle

    def _storage(self) -> Ref:
        """The memory to store into. Later reads of the tensor and its aliases see that."""
        return self._target().slot().target()

    def _parameter_ref(self) -> Ref | None:
        """The memory, if this is a parameter, an in-place reshape of one, or a view of it all."""
        cell, (memory, is_whole) = self._handle.cell, self._viewed_parameter()
        if memory and is_whole is ONE:
            cell = Reference(cell.trace, cell.kind, cell.home, memory)
            self._target().denote(cell.kind, cell)
        if not (isinstance(cell, Alias) and cell.in_parameter):
            return None
        self._target()
        return cell.memory.target()

    def _viewed_parameter(self) -> tuple[Slot | None, Expr]:
        """The parameter that this is a view of, and the condition that it is all of that."""
        cell = self._handle.cell
        if not (isinstance(cell, Value) and cell.viewed):
            return None, ZERO
        base, kind, offsets = cell.viewed
        if not (isinstance(base, Alias) and base.in_parameter):
            return None, ZERO
        found = [*kind.shape, *cell.initial.valid, *offsets]
        wanted = [*cell.kind.shape, *cell.kind.shape, *[ZERO] * len(offsets)]
        is_whole = scalar.logical_and(*map(scalar.equal, found, wanted))
        return base.memory, cell.trace.visible(is_whole)

    def _base(self) -> tuple[Tile, Sequence[Expr]]:
        """All of the tensor that this is a view of, and where the view begins in it."""
        base, kind, origin = self._underlying()
        origin = [base.trace.visible(offset) for offset in origin]
        if not isinstance(base, Alias):
            return Handle(kind, base).read(), origin
        slot = base.slot(kind)  # its storage, and not its shape, bounds the first axis
        stored = Kind(kind.dtype, slot.ref().shape)
        return slot.load([0] * self.dim, stored.capacity, stored.shape, inside=False), origin

    def _underlying(self) -> View:
        cell = self._handle.cell
        return cell.viewed or View(cell, self._handle.kind, [ZERO] * self.dim)


def sequence(what: str, items: Any) -> list[Any]:
    if isinstance(items, str | dict | set | Tensor) or not hasattr(items, "__len__"):
        raise FeError(TypeError(f"{what} must be a list or a tuple, got {items!r}"))
    return list(items)


def _size(axis: Any, name: str, position: int) -> Expr:
    if isinstance(axis, SymbolicScalar) and not axis.is_concrete():
        return axis._expr
    if not isinstance(axis, StatusType | EllipsisType):
        if not hasattr(axis, "__index__"):
            raise FeError(TypeError(f"the size of an axis must be an integer, got {axis!r}"))
        if 0 <= (size := operator.index(axis)) <= MAX_EXTENT:
            return expr(size)
        if size != -1:
            raise FeError(ValueError(f"{size} is not the size of an axis; -1 is a dynamic one"))
    return dynamic_axis(name, position)


def dynamic_axis(name: str, position: int) -> Expr:
    text = f"RUNTIME_GetInputShapeDim(ARG_{name},{position})"
    return SymbolicScalar._of(scalar.extent(f"{name}.shape[{position}]").expr, text)._expr
