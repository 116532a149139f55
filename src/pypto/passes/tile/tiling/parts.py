"""The part of a tile along one axis, in terms of the parts of its operands."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeVar

from pypto.ir import reshapes, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.prover import at_most
from pypto.passes.bufferize.fusion import VIEWS

_T = TypeVar("_T")
MOVES = (ir.Load, ir.Splat, ir.Iota, ir.Gather, *VIEWS)
_MOST_COPIES = 8  # Each shift of a tile computes it again, and shifts of shifts multiply.


class Cut(NamedTuple):
    """A tile, of which each iteration wants the part along `axis`, `shift` elements further on."""

    tile: ir.Tile
    axis: int
    shift: Expr = ZERO


def operand_axes(tile: ir.Tile, axis: int) -> Sequence[int | None] | None:
    """The axis of each operand that runs along `axis`, or None for one that is needed whole.

    There is no list if a part of the tile takes more than parts of its operands.
    """
    last = len(tile.shape) - 1

    def unless_stretched(operands: Sequence[ir.Tile]) -> list[int | None]:
        return [axis if x.shape[axis] == tile.shape[axis] else None for x in operands]

    match tile:
        case ir.Iota() if axis == tile.axis:
            return None
        case ir.Window() if not at_most(0, tile.offsets[axis]):
            return None
        case ir.Concat() | ir.Reduce() | ir.Scan() if axis == tile.axis:
            return None
        case ir.Sort() | ir.Reinterpret() if axis == last:
            return None
        case ir.Window() | ir.Concat() | ir.Reduce() | ir.Scan() | ir.Sort() | ir.Reinterpret():
            return [axis] * len(tile.operands)
        case ir.Transpose():
            return [tile.axes[axis]]
        case ir.Reshape():
            groups = [] if tile.packs or 0 in tile.shape else _groups(tile)
            return next((old for old, new in groups if new == [axis] and len(old) == 1), None)
        case ir.Matmul() if axis >= last - 1:
            return [None, axis] if axis == last else [axis, None]
        case ir.Gather():
            return [passed_axis(tile, axis), *unless_stretched(tile.operands[1:])]
    return unless_stretched(tile.operands)


def _groups(tile: ir.Reshape) -> list[tuple[list[int], list[int]]]:
    return reshapes.groups(tile.operands[0].shape, tile.shape)


def passed_axis(gather: ir.Gather, axis: int) -> int | None:
    """The axis of the source that a gather only copies along `axis`, if there is one."""
    source, *indices = gather.operands
    for k, index in enumerate(indices):
        counts = isinstance(index, ir.Iota) and index.axis == axis
        if counts and source.shape[k] == gather.shape[axis] == index.shape[axis]:
            return k if at_most(gather.valid[axis], index.valid[axis]) else None
    return None


class Cone:
    """The cuts that some others are computed from, and the tiles that those need whole.

    Only the `movable` tiles are computed in parts. Of any other, a part is a window.
    """

    def __init__(self, movable: Set[ir.Tile], roots: Sequence[Cut]) -> None:
        self.sources: dict[Cut, Sequence[Cut | ir.Tile]] = {}
        self.windows: list[Cut] = []
        pending, seen, copies = list(roots), set(roots), Counter[ir.Tile]()
        while pending:
            cut = pending.pop()
            axes = operand_axes(cut.tile, cut.axis) if cut.tile in movable else None
            copies[cut.tile] += not isinstance(cut.tile, MOVES)
            if axes is None or copies[cut.tile] > _MOST_COPIES:
                self.windows.append(cut)
                continue
            moved = cut.tile.offsets[cut.axis] if isinstance(cut.tile, ir.Window) else ZERO
            self.sources[cut] = [
                x if axis is None else Cut(x, axis, cut.shift + moved)
                for x, axis in zip(cut.tile.operands, axes)
            ]
            new = [x for x in self.sources[cut] if isinstance(x, Cut) and x not in seen]
            seen.update(new)
            pending += dict.fromkeys(new)

    def whole(self) -> Iterator[ir.Tile]:
        yield from (cut.tile for cut in self.windows)
        yield from (x for xs in self.sources.values() for x in xs if isinstance(x, ir.Tile))


class Parts:
    """Makes the parts of a cone that have `length` elements from `first` on."""

    def __init__(self, cone: Cone, first: Expr, length: int) -> None:
        self._cone, self._first, self._length = cone, first, length
        self._made: dict[Cut, ir.Tile] = {}

    def __getitem__(self, source: Cut | ir.Tile) -> ir.Tile:
        return source if isinstance(source, ir.Tile) else self._made[source]

    def make(self, cut: Cut) -> list[ir.Tile]:
        """The nodes for a part, whose sources must have been made."""
        (tile, axis, shift), nodes = cut, list[ir.Tile]()
        start = self._first + shift
        shape = replaced(tile.shape, axis, self._length)
        valid = replaced(tile.valid, axis, scalar.clamp(tile.valid[axis] - start, 0, self._length))
        if cut not in self._cone.sources:
            offsets = replaced((ZERO,) * len(shape), axis, start)
            part: ir.Tile = ir.Window(tile.dtype, shape, valid, (tile,), offsets)
        else:
            operands = tuple(self[x] for x in self._cone.sources[cut])
            fields: dict[str, Any] = {}
            if isinstance(tile, ir.Load):
                fields["offsets"] = replaced(tile.offsets, axis, tile.offsets[axis] + start)
            elif isinstance(tile, ir.Window):
                fields["offsets"] = replaced(tile.offsets, axis, ZERO)
            elif isinstance(tile, ir.Gather) and (k := passed_axis(tile, axis)) is not None:
                index = operands[k + 1]  # It must count within the part of the source.
                nodes.append(ir.Iota(index.dtype, index.shape, index.valid, (), axis))
                operands = replaced(operands, k + 1, nodes[0])
            part = dataclasses.replace(tile, shape=shape, valid=valid, operands=operands, **fields)
        part.position = tile.position
        self._made[cut] = part
        return [*nodes, part]


def replaced(items: Sequence[_T], at: int, item: _T) -> tuple[_T, ...]:
    return (*items[:at], item, *items[at + 1 :])
