"""The tile IR: what a program means.

A tile is an immutable box of elements. Its static `shape` is only a capacity: the elements that
exist are those below `valid`, with `0 <= valid <= shape`. One rule covers all padding: **reading a
tile outside its valid box, or a buffer outside its layout, gives zero, and writing there does
nothing.** A tile, or a symbol that a statement defines, is visible to the end of its block.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pypto.ir import scalar
from pypto.ir.expr import MAX_EXTENT, ZERO, Expr, Int, Sym, exprs
from pypto.ir.types import Array, Type

# The capacity of an axis whose length is known only at run time.
UNBOUNDED = MAX_EXTENT
MAX_STRIDE = 2**48  # No process has so many addresses.

Combine = Literal["add", "mul", "min", "max"]
AccessKind = Literal["index", "view", "store", "argument"]


class Position(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int


class Site(NamedTuple):
    """What a `Check` watches, in the user's terms. Generated code knows only its number."""

    # A "number" is a scalar that its dtype may not hold. A "value" is any other mistake.
    kind: AccessKind | Literal["number", "value", "assertion"]
    op: str
    subject: str  # such as "axis 0 of 'cache'"; for the last two kinds, the whole message
    position: Position | None


class Strips(NamedTuple):
    """The packed layout of a batch of constant matrices, each [N, K] or [K, N] in the plain one.

    It is [batch, ceil(N / 16), ceil(K / q), 16, q], padded with zeros, where q elements make a
    word. So one cache line holds a word of K for each of 16 columns.
    """

    element_bytes: int
    columns: int | None  # N. It is None for a single matrix whose N only the launch knows.
    depth: int  # K
    is_along_k: bool  # whether the plain layout is [N, K]


STRIP_COLUMNS, STRIP_WORD_BYTES = 16, 4


@dataclass(eq=False, slots=True, weakref_slot=True)
class Buffer:
    """Mutable memory: a parameter or a local.

    A local with a static `size` (in elements) exists for the whole launch and starts as zeros.
    One without exists from an `Alloc` to the end of that block. Buffers are disjoint, except that
    a parameter may share memory with those in its `overlaps`.
    """

    name: str
    dtype: Type
    size: int | None
    overlaps: tuple[Buffer, ...] = field(default=(), kw_only=True, repr=False)
    # The launch must give a parameter in this layout, if it has one.
    strips: Strips | None = field(default=None, kw_only=True, repr=False)

    @property
    def volatile(self) -> bool:
        """Whether a write to another buffer may change this one."""
        return bool(self.overlaps)


@dataclass(eq=False, slots=True)
class Var:
    """A mutable integer that starts as 0. Whatever is assigned to it lies in `[lo, hi]`."""

    name: str
    lo: int = -(2**63)
    hi: int = 2**63 - 1


class Stride(Sym):
    """A stride of a parameter, in elements, which the launch gives.

    `dense` is that of a contiguous tensor. Either all strides of a parameter have one, or none has.
    """

    __slots__ = ("dense",)

    def __init__(self, name: str, dense: Expr | None) -> None:
        super().__init__(name, 0, MAX_STRIDE)
        self.dense = dense
        self.scale = 1  # It appears only in addresses, which cannot overflow.


def without_gaps(offset: Expr) -> Expr:
    """The offset of the same element if the parameter were contiguous, where its strides tell."""
    strides = (sym for sym in offset.syms if isinstance(sym, Stride))
    return scalar.substitute(offset, {x: x.dense for x in strides if x.dense is not None})


@dataclass(frozen=True, slots=True)
class Ref:
    """A buffer seen in a row-major layout, which never reaches past the buffer's end.

    Only the last tile pass gives a parameter `steps`: its strides, if it is not contiguous.
    """

    buffer: Buffer
    shape: tuple[Expr, ...]
    steps: tuple[Expr, ...] = ()

    @property
    def strides(self) -> tuple[Expr, ...]:
        dense = (scalar.product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.steps or tuple(dense)

    @property
    def capacity(self) -> tuple[int, ...]:
        """That of a tile which covers it."""
        return tuple(min(size.interval[1], UNBOUNDED) for size in self.shape)

    @property
    def bytes(self) -> Expr:
        return scalar.product(self.shape) * self.buffer.dtype.size

    @property
    def span(self) -> Expr:
        """The bytes from its first element to the end of its last, if it has any."""
        last = sum(((size - 1) * step for size, step in zip(self.shape, self.steps)), start=ZERO)
        return (last + 1) * self.buffer.dtype.size if self.steps else self.bytes

    def reshaped(self, size: Int, inner: Sequence[Int]) -> Ref:
        """As many rows of shape `inner` as fit into the buffer's `size` elements."""
        dims = tuple(scalar.maximum(scalar.tame(dim), 0) for dim in inner)
        # Dividing in turn cannot overflow, and constants first keep the quotients exact.
        order = sorted(dims, key=lambda dim: dim.value is None)
        return Ref(self.buffer, (functools.reduce(scalar.divide, order, *exprs([size])), *dims))


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    position: Position | None = field(default=None, kw_only=True, repr=False)


@dataclass(eq=False, slots=True)
class Tile(Node):
    dtype: Type
    shape: tuple[int, ...]
    valid: tuple[Expr, ...]
    operands: tuple[Tile, ...]


@dataclass(eq=False, slots=True)
class Load(Tile):
    """A snapshot of `ref` from `offsets` on.

    `assigned` promises that it reads only the valid box of the latest `Assign` or `Declare`, or
    what a `Store` has added to it, so that the rest of a variable need not be zeroed.
    """

    ref: Ref
    offsets: tuple[Expr, ...]
    assigned: bool = False


@dataclass(eq=False, slots=True)
class Splat(Tile):
    """One value everywhere. An expression needs the type I64, unless it is one of the `floats`.

    That is rounded as by `Type.fit`. It is a leaf as a constant is, so that both get one schedule.
    """

    value: float | Expr


@dataclass(eq=False, slots=True)
class Iota(Tile):
    """Each element is its own index along `axis`, as I32 or I64."""

    axis: int


@dataclass(eq=False, slots=True)
class Map(Tile):
    """A primitive on operands of this rank, each stretched along its axes of capacity 1."""

    op: str


@dataclass(eq=False, slots=True)
class Window(Tile):
    """Element `i` is the operand's element `offsets + i`."""

    offsets: tuple[Expr, ...]


@dataclass(eq=False, slots=True)
class Transpose(Tile):
    """Axis `k` is the operand's axis `axes[k]`."""

    axes: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Concat(Tile):
    """The operands side by side along `axis`, each taking up its capacity."""

    axis: int


@dataclass(eq=False, slots=True)
class Reshape(Tile):
    """The row-major reshape of the whole capacity.

    If it `packs`, and the two valid boxes hold equally many elements, it is instead the row-major
    reshape of one valid box into the other.
    """

    packs: bool


@dataclass(eq=False, slots=True)
class Reinterpret(Tile):
    """The bytes along the last axis, as elements of another size."""


@dataclass(eq=False, slots=True)
class Reduce(Tile):
    """Combines the valid elements along `axis`, in any order. The axis stays, with length 1.

    The error of a sum does not grow with its length, here or in a `Scan`: see `nests.drifts`.
    """

    op: Combine
    axis: int


@dataclass(eq=False, slots=True)
class Scan(Tile):
    """The inclusive running combination along `axis`."""

    op: Combine
    axis: int


@dataclass(eq=False, slots=True)
class Sort(Tile):
    """The I32 positions of the largest I32 keys along the last axis, largest first, stably."""


@dataclass(eq=False, slots=True)
class Matmul(Tile):
    """`a @ b` over the shorter of the two valid K, with batch axes of capacity 1 stretched.

    Both have the same one of the `FACTORS` as their type. I8 gives I32, and 16 bits give F32.
    """


FACTORS = Type.F64, Type.F32, Type.F16, Type.BF16, Type.I8


@dataclass(eq=False, slots=True)
class Gather(Tile):
    """`source[i0, i1, ...]`. After the source come its integer indices, one for each of its axes.

    They have this rank and are stretched like the operands of a `Map`.
    """


@dataclass(eq=False, slots=True)
class Alloc(Node):
    """Starts a local afresh, with any contents. `ref` covers the whole of it."""

    ref: Ref


@dataclass(eq=False, slots=True)
class Declare(Alloc):
    """Starts a local afresh as all zeros."""


@dataclass(eq=False, slots=True)
class Assign(Node):
    """Replaces a local's contents with `value`. `ref` has the value's shape.

    Outside the valid box the local gets zeros if the assignment `pads`, or else any contents.
    """

    ref: Ref
    value: Tile
    pads: bool = True


@dataclass(eq=False, slots=True)
class Store(Node):
    """Writes the valid box of `value` at `offsets`, or combines it with what is there.

    16-bit floats are combined in F32 and rounded.
    """

    ref: Ref
    offsets: tuple[Expr, ...]
    value: Tile
    combine: Combine | None = None


@dataclass(eq=False, slots=True)
class Scatter(Node):
    """`ref[i0, i1, ...] = value` for each position in the box `valid`, in row-major order.

    `value` and the `indices`, one for each axis of `ref`, have the rank of the box. They are
    stretched to its capacity `shape` like the operands of a `Map`.

    What is added to 16-bit floats is F32, and each element's total is rounded once. All axes of
    such a box but one must have an `Iota` among the indices.
    """

    ref: Ref
    indices: tuple[Tile, ...]
    value: Tile
    shape: tuple[int, ...]
    valid: tuple[Expr, ...]
    combine: Combine | None = None


@dataclass(eq=False, slots=True)
class Binding(Node):
    """A statement that defines `sym` for the rest of its block."""

    sym: Sym


@dataclass(eq=False, slots=True)
class Extract(Binding):
    """Defines `sym` as the first element of an integer tile."""

    value: Tile


@dataclass(eq=False, slots=True)
class GetVar(Binding):
    var: Var


@dataclass(eq=False, slots=True)
class SetVar(Node):
    var: Var
    value: Expr


@dataclass(eq=False, slots=True)
class Check(Node):
    """Notes a fault at the function's site number `site`, if each of `lows` is at most its `highs`.

    The launch goes on, and reports any one of its faults at the end. So a check orders nothing.
    `index` and `size` are for the message. The comparisons are no single expression, since building
    that takes proofs which would cost more than tracing the access does.
    """

    site: int
    lows: tuple[Expr, ...]
    highs: tuple[Expr, ...]
    index: Expr
    size: Expr

    @property
    def can_fail(self) -> bool:
        return all(a.interval[0] <= b.interval[1] for a, b in zip(self.lows, self.highs))


@dataclass(eq=False, slots=True)
class HostCall(Node):
    """Calls the function's callback number `callback`, in program order.

    The callback replaces the contents of `result`, a static local, as far as they will be read.
    """

    callback: int
    tiles: tuple[Tile, ...]
    scalars: tuple[Expr, ...]
    result: Ref | None = None


@dataclass(eq=False, slots=True)
class For(Node):
    """Runs `body` with `index` over `range(count)`.

    `parallel` asserts that no element which one iteration stores, without combining, is loaded or
    stored by another. Only the user can say so, and variables and scatters may order the loop all
    the same. `apart` asserts that nothing orders the iterations whenever it is not zero.
    """

    index: Sym
    count: Expr
    body: list[Node]
    parallel: bool = False
    apart: Expr = field(default=ZERO, kw_only=True)

    @property
    def always_runs(self) -> bool:
        return self.count.interval[0] > 0

    @property
    def may_be_parallel(self) -> bool:
        return self.parallel or self.apart is not ZERO


@dataclass(eq=False, slots=True)
class If(Node):
    condition: Expr
    then: list[Node]
    otherwise: list[Node]


# Takes the valid boxes of the tiles, then any result to write to; and the scalars. It keeps none.
Callback = Callable[[Sequence[Array], Sequence[int]], None]


@dataclass(eq=False, slots=True)
class Function:
    """A kernel. The shapes of its parameters depend only on `dims`, which a launch gives.

    After those it gives the bits of an F64 for each of `floats`.
    """

    name: str
    params: tuple[Ref, ...]
    dims: tuple[Sym, ...]
    body: list[Node]
    callbacks: list[Callback] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    floats: tuple[Sym, ...] = ()


# Runs a function on the flat bytes of each parameter, given the values of its `dims` and `floats`.
Runner = Callable[[Function, Sequence[Array], Sequence[int]], None]


def zeros(ref: Ref, valid: Sequence[Expr]) -> Splat:
    """A tile of zeros, with the capacity to cover `ref`."""
    return Splat(ref.buffer.dtype, ref.capacity, tuple(valid), (), ref.buffer.dtype.fit(0))


def blocks(node: Node) -> tuple[list[Node], ...]:
    if isinstance(node, For):
        return (node.body,)
    return (node.then, node.otherwise) if isinstance(node, If) else ()


def walk(block: Sequence[Node]) -> Iterator[Node]:
    """Every node, each before those nested in it."""
    for node in block:
        yield node
        for inner in blocks(node):
            yield from walk(inner)


def accesses(block: Sequence[Node], buffer: Buffer) -> list[Node]:
    return [x for x in walk(block) if hasattr(x, "ref") and x.ref.buffer is buffer]


def inputs(node: Node) -> tuple[Tile, ...]:
    """The tiles that `node` itself reads."""
    if isinstance(node, Tile):
        return node.operands
    if isinstance(node, Scatter):
        return (node.value, *node.indices)
    if isinstance(node, Assign | Store | Extract):
        return (node.value,)
    return node.tiles if isinstance(node, HostCall) else ()


def scalars(node: Node) -> tuple[Expr, ...]:
    """The expressions that `node` itself evaluates."""
    found: list[Expr] = []
    for name in field_names(node):
        value = getattr(node, name)
        if isinstance(value, Ref):
            value = value.shape + value.steps
        if isinstance(value, Expr):
            found.append(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Expr):
            found.extend(value)
    return tuple(found)


def defined(node: Node) -> Sym | None:
    if isinstance(node, Binding):
        return node.sym
    return node.index if isinstance(node, For) else None


def field_names(thing: Any) -> tuple[str, ...]:
    """The fields that a node or a value shows when printed. The position is none of them."""
    return _field_names(thing.__class__)


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.repr)


N = TypeVar("N", bound=Node)


def remapped(node: N, replace: Callable[[Any], Any]) -> N:
    """A copy with `replace` applied to each expression, tile, buffer and variable in its fields.

    Nested blocks and the symbol that it defines are left to the caller.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, Expr | Tile | Buffer | Var):
            return replace(value)
        if isinstance(value, Ref):
            return Ref(replace(value.buffer), visit(value.shape), visit(value.steps))
        return tuple(map(visit, value)) if isinstance(value, tuple) else value

    values = {name: visit(getattr(node, name)) for name in field_names(node)}
    return type(node)(**values, position=node.position)
