"""What a kernel calls. Each rank's operations run in program order, so `pred` needs no effort."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pypto.compat import shmem
from pypto.distributed import groups, session
from pypto.distributed.session import EVERYONE, Session
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import user_position
from pypto.ir.expr import MAX_EXTENT, ZERO, Expr, Int, exprs
from pypto.ir.types import Type
from pypto.language import bounds, dtypes, trace
from pypto.language.dtypes import DataType
from pypto.language.enums import AtomicType, OpType, TileOpFormat
from pypto.language.observing import observed
from pypto.language.ops import operands as check
from pypto.language.symbolic import SymbolicScalar, SymInt
from pypto.language.tensor import Tensor

Integers: TypeAlias = Sequence[SymInt] | None
Pred: TypeAlias = Sequence[Tensor] | None

_HALVES = (DataType.DT_FP16, DataType.DT_BF16)
_DTYPES = (DataType.DT_INT32, DataType.DT_FP32, *_HALVES)
_LONGEST_NAME = 127
_BUFFER = "the shared buffer"

_sizes: dict[str, int] = {}  # of the groups that kernels have named, though they do not exist


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ShmemTensor:
    """A window of a buffer that every rank of a group has, with counters; or counters alone."""

    _handle: Expr
    _dtype: DataType
    _whole: tuple[int, ...]  # empty for counters alone
    _shape: tuple[int, ...]
    _offsets: tuple[Expr, ...]
    _valid: tuple[Expr, ...]
    _trace: trace.Trace

    def __repr__(self) -> str:
        return f"ShmemTensor({list(self._shape)}, {self._dtype.name})"

    __iter__ = __getitem__ = shmem.refuse_pair


def _call(
    step: Callable[..., None],
    known: Sequence[object],
    scalars: Sequence[Int],
    tiles: Sequence[ir.Tile] = (),
    result: ir.Ref | None = None,
) -> None:
    now = trace.current()
    callback = session.callback(step, user_position(), *known)
    now.builder.host_call(callback, tiles, list(map(now.visible, exprs(scalars))), result)


def _ask(step: Callable[..., None], known: Sequence[object], *scalars: Int, dtype: Type) -> Expr:
    """The integer that a step answers with."""
    now = trace.current()
    _call(step, known, scalars, result=(answer := now.builder.local("answer", dtype, [1])))
    return now.defined(now.builder.extract(now.builder.load(answer, [0], [1], [1]), step.__name__))


def _token() -> Tensor:
    return Tensor._of(trace.builder().splat(0, Type.I32, [1, 1]), DataType.DT_INT32)


# Arguments


def _constant(op: str, what: str, value: SymInt) -> int:
    if (number := trace.integer(value).value) is None:
        raise RuntimeError(f"{what} of {op} must be constant, but is {value}")
    return number


def _int32(op: str, what: str, value: SymInt) -> int:
    if not -(2**31) <= (number := _constant(op, what, value)) < 2**31:
        raise RuntimeError(f"{what} of {op} is {number}, which a counter cannot hold")
    return number


def _shape(op: str, shape: object) -> tuple[int, ...]:
    sizes = tuple(_constant(op, "the shape", size) for size in check.sequence(op, shape))
    if not (2 <= len(sizes) <= 4 and min(sizes) > 0 and math.prod(sizes) <= MAX_EXTENT):
        raise RuntimeError(f"{op} needs a shape of 2 to 4 positive sizes, but got {list(sizes)}")
    return sizes


def _per_axis(op: str, what: str, values: object, rank: int) -> list[Expr]:
    if len(items := check.sequence(op, values)) != rank:
        raise RuntimeError(f"{what} of {op} needs {rank} entries, one per axis, but is {values}")
    return [trace.integer(item) for item in items]


def _name(op: str, name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME):
        text = f"{op} needs a group name of 1 to {_LONGEST_NAME} characters"
        raise RuntimeError(f"{text}, but got {name!r}")
    return name


def _adds(op: str, kind: object) -> bool:
    if not isinstance(kind, AtomicType):
        raise check.type_error(f"{op} needs an AtomicType, but got {kind!r}")
    return kind is AtomicType.ADD


def _window(
    op: str,
    src: object,
    shape: Integers = None,
    offsets: Integers = None,
    valid_shape: Integers = None,
    *,
    pred: Pred = None,
    has_data: bool = True,
) -> ShmemTensor:
    """What a call acts on: all of `src`, unless both `shape` and `offsets` are given."""
    if not isinstance(src, ShmemTensor):
        raise check.type_error(f"{op} needs a ShmemTensor, but got {check.kind(src)}")
    if src._trace is not trace.current():
        raise RuntimeError(f"{op} got a buffer that was not created in this kernel")
    for x in () if pred is None or check.is_tensor(pred) else check.sequence(op, pred):
        check.tensor(f"the pred of {op}", x)
    is_view, rank = shape is not None and offsets is not None, len(src._whole)
    if not rank and (has_data or is_view):
        raise RuntimeError(f"{op} needs data, but the handle of create_shmem_signal has none")
    if is_view:
        _per_axis(op, "the shape", shape, rank)
        box, at = _shape(op, shape), list(map(scalar.tame, _per_axis(op, "offsets", offsets, rank)))
        src = dataclasses.replace(
            src,
            _shape=box,
            _offsets=tuple(a + b for a, b in zip(src._offsets, at)),
            _valid=tuple(scalar.clamp(v - a, ZERO, n) for v, a, n in zip(src._valid, at, box)),
        )
    if valid_shape is not None and len(valid_shape):
        pairs = zip(_per_axis(op, "the valid_shape", valid_shape, rank), src._shape)
        src = dataclasses.replace(src, _valid=tuple(scalar.clamp(v, ZERO, n) for v, n in pairs))
    return src


def _counter(op: str, src: object, shape: Integers, offsets: Integers, pred: Pred) -> ShmemTensor:
    window = _window(op, src, shape, offsets, pred=pred, has_data=False)
    if any(whole % part for whole, part in zip(window._whole, window._shape)):
        text = f"{op} needs a window that divides the buffer's shape {list(window._whole)}"
        raise RuntimeError(f"{text}, but got {list(window._shape)}")
    return window


# Buffers


def _create(
    op: str, name: str, n_pes: SymInt, dtype: DataType, shape: tuple[int, ...]
) -> ShmemTensor:
    group = groups.process_group(_name(op, name))
    if (size := _constant(op, "n_pes", n_pes)) < 1:
        raise RuntimeError(f"{op} needs at least one PE, but n_pes is {size}")
    if size != (known := group.size() if group else _sizes.setdefault(name, size)):
        raise RuntimeError(f"n_pes is {size}, but the group {name!r} has {known} ranks")
    now, latest = trace.current(), ir.Var("the latest buffer")
    settings = name, size, dtypes.storage(dtype), shape
    handle = _ask(Session.create, settings, now.defined(now.builder.get(latest)), dtype=Type.I64)
    now.builder.set(latest, handle)
    return ShmemTensor(handle, dtype, shape, shape, (ZERO,) * len(shape), exprs(shape), now)


@observed
def create_shmem_tensor(
    group_name: str, n_pes: int, dtype: DataType, shape: Sequence[int]
) -> ShmemTensor:
    """Gives each rank of the group a new buffer of zeros, with counters, each time that it runs."""
    op = "create_shmem_tensor"
    return _create(op, group_name, n_pes, check.supported(op, dtype, _DTYPES), _shape(op, shape))


@observed
def create_shmem_signal(group_name: str, n_pes: int) -> ShmemTensor:
    """Gives each rank of the group new counters, without data."""
    return _create("create_shmem_signal", group_name, n_pes, DataType.DT_INT32, ())


@observed
def my_symbolic_pe(group_name: str) -> SymbolicScalar:
    """The position of this rank in the group."""
    pe = _ask(Session.pe, [_name("my_symbolic_pe", group_name)], dtype=Type.U16)
    return SymbolicScalar._of(pe, "my_pe")


@observed
def shmem_view(
    src: ShmemTensor,
    shape: Sequence[int],
    offsets: Sequence[SymInt],
    *,
    valid_shape: Integers = None,
) -> ShmemTensor:
    """The window of `shape` at `offsets`. As in `view`, what lies inside `src` is valid."""
    shape, offsets = (check.sequence("shmem_view", x) for x in (shape, offsets))
    return _window("shmem_view", src, shape, offsets, valid_shape)


# Data


def _put(
    op: str, src: Tensor, offsets: Integers, dst: object, pe: SymInt, how: object, pred: Pred
) -> Tensor:
    window, adds = _window(op, dst, pred=pred), _adds(op, how)
    rank, source = len(window._whole), check.tensor(op, src, _DTYPES)
    widens = adds and source.dtype in _HALVES and window._dtype is DataType.DT_FP32
    if source.dtype is not window._dtype and not widens:
        text = f"{op} cannot {'add' if adds else 'write'} {source.dtype.name}"
        raise RuntimeError(f"{text} to a buffer of {window._dtype.name}")
    if source.format is not TileOpFormat.TILEOP_ND or source.dim > rank:
        raise RuntimeError(f"{op} needs an ND tensor of at most the {rank} axes of its buffer")
    at = map(scalar.tame, _per_axis(op, "offsets", offsets, rank))
    builder, tile = trace.builder(), source._tile(dynamic=source.dim == rank)
    if ones := [1] * (rank - source.dim):
        tile = builder.reshape(tile, [*ones, *tile.shape], [*ones, *tile.valid])
    origin = [trace.current().visible(a + b) for a, b in zip(window._offsets, at)]
    bounds.check_landing(op, _BUFFER, exprs(window._whole), origin, tile.valid)
    scalars = [window._handle, trace.integer(pe), *origin]
    _call(Session.put, [adds], scalars, [builder.convert(tile, dtypes.storage(window._dtype))])
    return _token()


def _get(op: str, window: ShmemTensor, pe: SymInt) -> Tensor:
    now, shape = trace.current(), window._shape
    copy = now.builder.local("received", dtypes.storage(window._dtype), shape)
    scalars = [window._handle, trace.integer(pe), *window._offsets, *window._valid]
    _call(Session.get, (), scalars, result=copy)
    tile = now.builder.load(copy, [0] * len(shape), shape, list(map(now.visible, window._valid)))
    origin = list(map(now.visible, window._offsets))
    bounds.check_window(op, _BUFFER, exprs(window._whole), origin, tile.valid)
    return Tensor._of(tile, window._dtype)


@observed
def shmem_put(
    src: Tensor,
    offsets: Sequence[SymInt],
    dst: ShmemTensor,
    dst_pe: SymInt,
    *,
    put_op: AtomicType = AtomicType.SET,
    pred: Pred = None,
) -> Tensor:
    """Writes the valid part of `src` into the buffer of `dst_pe`, or adds it there atomically."""
    return _put("shmem_put", src, offsets, dst, dst_pe, put_op, pred)


@observed
def shmem_store(
    src: Tensor,
    offsets: Sequence[SymInt],
    dst: ShmemTensor,
    dst_pe: SymInt,
    *,
    put_op: AtomicType = AtomicType.SET,
    pred: Pred = None,
) -> Tensor:
    """The same as `pypto.distributed.shmem_put`."""
    return _put("shmem_store", src, offsets, dst, dst_pe, put_op, pred)


@observed
def shmem_get(
    src: ShmemTensor,
    src_pe: SymInt,
    shape: Integers = None,
    offsets: Integers = None,
    *,
    valid_shape: Integers = None,
    pred: Pred = None,
) -> Tensor:
    """A copy of a window of the buffer of `src_pe`."""
    op = "shmem_get"
    return _get(op, _window(op, src, shape, offsets, valid_shape, pred=pred), src_pe)


@observed
def shmem_load(
    src: ShmemTensor,
    src_pe: SymInt,
    shape: Integers = None,
    offsets: Integers = None,
    *,
    pred: Pred = None,
    valid_shape: Integers = None,
) -> Tensor:
    """The same as `pypto.distributed.shmem_get`."""
    op = "shmem_load"
    return _get(op, _window(op, src, shape, offsets, valid_shape, pred=pred), src_pe)


@observed
def shmem_clear_data(
    src: ShmemTensor, shape: Integers = None, offsets: Integers = None, *, pred: Pred = None
) -> Tensor:
    """Zeroes a window of this rank's buffer."""
    window = _window("shmem_clear_data", src, shape, offsets, pred=pred)
    _call(Session.clear_data, (), [window._handle, *window._offsets, *window._valid])
    return _token()


# Counters


@observed
def shmem_signal(
    src: ShmemTensor,
    src_pe: SymInt,
    signal: int,
    shape: Integers = None,
    offsets: Integers = None,
    *,
    target_pe: SymInt,
    sig_op: AtomicType = AtomicType.SET,
    pred: Pred = None,
) -> Tensor:
    """Sets or increases a counter of `target_pe`, or with -1 that of every rank.

    `src_pe` and the window's offsets only name the counter.
    """
    op, target = "shmem_signal", trace.integer(target_pe)
    window = _counter(op, src, shape, offsets, pred)
    known: list[Any] = [_int32(op, "the signal", signal), _adds(op, sig_op)]
    scalars = [window._handle, target, trace.integer(src_pe), *window._offsets]
    _call(Session.signal, [*known, target.value == EVERYONE], scalars)
    return _token()


@observed
def shmem_wait_until(
    src: ShmemTensor,
    src_pe: SymInt,
    cmp_value: int = 0,
    shape: Integers = None,
    offsets: Integers = None,
    *,
    cmp: OpType = OpType.EQ,
    clear_signal: bool = False,
    pred: Pred = None,
) -> Tensor:
    """Waits until this rank's counter equals `cmp_value`, and then zeroes it if asked to."""
    op = "shmem_wait_until"
    if cmp is not OpType.EQ:
        raise RuntimeError(f"{op} supports only OpType.EQ, but got {cmp}")
    window, value = _counter(op, src, shape, offsets, pred), _int32(op, "the cmp_value", cmp_value)
    scalars = [window._handle, trace.integer(src_pe), *window._offsets]
    _call(Session.wait, [range(value, value + 1), bool(clear_signal)], scalars)
    return _token()


@observed
def shmem_barrier_all(src: ShmemTensor, pred: Pred = None) -> Tensor:
    """Waits until every rank of the group has come here."""
    window = _window("shmem_barrier_all", src, pred=pred, has_data=False)
    _call(Session.barrier, (), [window._handle])
    return _token()


@observed
def shmem_clear_signal(src: ShmemTensor, *, pred: Pred = None) -> Tensor:
    """Zeroes all this rank's counters of the buffer."""
    window = _window("shmem_clear_signal", src, pred=pred, has_data=False)
    _call(Session.clear_signal, (), [window._handle])
    return _token()
