"""Builds the contents of a local from the pieces that were stored in it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.expr import Expr

_MAX_PIECES = 32  # Each has its own code, wherever the result is read.

_Box = Sequence[range]


class Piece(NamedTuple):
    corner: tuple[int, ...]
    tile: ir.Tile
    nodes: list[ir.Node]  # those that define the tile, if it is new

    @property
    def box(self) -> _Box:
        return [range(at, at + length) for at, length in zip(self.corner, self.tile.shape)]


def constants(numbers: Sequence[Expr]) -> tuple[int, ...] | None:
    values = tuple(e.value for e in numbers if e.value is not None)
    return values if len(values) == len(numbers) else None


def assembled(load: ir.Load, pieces: Sequence[Piece]) -> list[ir.Node]:
    """Nodes of which the last equals `load`, or none unless the pieces lie in rows and columns."""
    box = [range(size.hi) for size in load.ref.shape]
    for axis, (offset, length) in enumerate(zip(load.offsets, load.shape)):
        if (start := offset.value) is not None:
            box[axis] = range(max(start, 0), min(start + length, box[axis].stop))
    pieces, build = _within(pieces, box), Builder()
    if not 0 < len(pieces) <= _MAX_PIECES or (whole := _cover(build, pieces, box)) is None:
        return []
    offsets = tuple(offset - span.start for offset, span in zip(load.offsets, box))
    result = ir.Window(load.dtype, load.shape, load.valid, (whole,), offsets)
    return [*(node for piece in pieces for node in piece.nodes), *build.root.nodes, result]


def _within(pieces: Sequence[Piece], box: _Box) -> list[Piece]:
    def meets(a: range, b: range) -> bool:
        return max(a.start, b.start) < min(a.stop, b.stop)

    return [piece for piece in pieces if all(map(meets, piece.box, box))]


def _cover(build: Builder, pieces: Sequence[Piece], box: _Box) -> ir.Tile | None:
    """Cuts the box until each part holds one piece. Around that, a view of it reads zeros."""
    if len(pieces) == 1:
        ((corner, tile, _),) = pieces
        if pieces[0].box == list(box):
            return tile
        offsets = [span.start - at for span, at in zip(box, corner)]
        valid = [extent - offset for extent, offset in zip(tile.valid, offsets)]
        return build.window(tile, offsets, list(map(len, box)), valid)
    for axis, whole in enumerate(box):
        spans = [piece.box[axis] for piece in pieces]
        starts = sorted({max(span.start, whole.start) for span in spans})[1:]
        cuts = [at for at in starts if not any(span.start < at < span.stop for span in spans)]
        if not cuts:
            continue
        parts = []
        for start, stop in itertools.pairwise([whole.start, *cuts, whole.stop]):
            part = [*box[:axis], range(start, stop), *box[axis + 1 :]]
            if (tile_of_part := _cover(build, _within(pieces, part), part)) is None:
                return None
            parts.append(tile_of_part)
        return build.concat(parts, axis)
    return None
