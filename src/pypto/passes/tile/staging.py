"""Lets a matmul of few rows read pages where they lie, if they were gathered just for it.

Copying them would cost as much as the product. Pages side by side along N become a product each,
and those along K continue one sum, so the bits are those of the whole product.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence, Set
from typing import NamedTuple, TypeGuard, TypeVar

from pypto.analysis.effects import Effects
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, expr, exprs
from pypto.passes import compiler_pass

MAX_ROWS = 64
STEP = 32  # divides each cut, since no dot instruction may straddle one
_MAX_PAGES = 32  # each has its own code
_MAX_UNROLLED = 16
_GATHERING = ir.Load, ir.Window, ir.Reshape, ir.Extract, ir.Check

_T = TypeVar("_T", bound=ir.Tile)


class _Page(NamedTuple):
    corner: tuple[int, ...]
    tile: ir.Tile


_Staged = dict[ir.Ref, list[_Page]]


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    if not any(map(_is_candidate, ir.walk(function.body))):
        return function
    factors = (x.operands[1] for x in ir.walk(function.body) if _is_candidate(x))
    read = {load.ref.buffer for x in factors if (load := _viewed(x))}
    unroll = functools.partial(_unrolled, buffers=read - {x.buffer for x in function.params})
    body = rewriting.expanded(function.body, unroll)
    return dataclasses.replace(function, body=_Staging().block(body, {}))


def _unrolled(node: ir.Node, buffers: Set[ir.Buffer]) -> list[ir.Node]:
    """A short loop that only gathers pages into `buffers`, with a copy of its body for each."""
    if not isinstance(node, ir.For) or not 0 < (count := node.count.value or 0) <= _MAX_UNROLLED:
        return [node]
    if not all(
        x.ref.buffer in buffers if isinstance(x, ir.Store) else isinstance(x, _GATHERING)
        for x in node.body
    ):
        return [node]
    copiers = (rewriting.Copier({node.index: expr(number)}) for number in range(count))
    return [new for copier in copiers for new in copier.block(node.body)]


def _is_candidate(node: ir.Node) -> TypeGuard[ir.Matmul]:
    return isinstance(node, ir.Matmul) and len(node.shape) == 2 and 0 < node.shape[0] <= MAX_ROWS


class _Staging:
    def __init__(self) -> None:
        self.effects = Effects()
        self.loaded: dict[ir.Tile, list[_Page]] = {}  # all that a load's buffer held
        self.renewed: dict[object, ir.Tile] = {}
        self.new: list[ir.Node] = []

    def block(self, nodes: Sequence[ir.Node], staged: _Staged) -> list[ir.Node]:
        out: list[ir.Node] = []
        for old in nodes:
            node = old
            if any(x in self.renewed for x in ir.inputs(node)):
                node = ir.remapped(node, lambda x: self.renewed.get(x, x))
            staged = self.after(node, staged)
            node = rewriting.with_blocks(node, functools.partial(self.block, staged=staged))
            if isinstance(node, ir.Load) and staged.get(node.ref):
                self.loaded[node] = staged[node.ref]
            elif _is_candidate(node):
                self.new = []
                if (paged := self.product(node)) is not None:
                    out += self.new[:-1]
                    node = paged
            if node is not old and isinstance(node, ir.Tile):
                self.renewed[old] = node
            out.append(node)
        return out

    def after(self, node: ir.Node, staged: _Staged) -> _Staged:
        """The locals that hold nothing but known pages. For a loop or branch, throughout it."""
        if not (writes := self.effects.of(node).writes):
            return staged
        kept = {ref: pages for ref, pages in staged.items() if ref.buffer not in writes}
        if isinstance(node, ir.Declare) and len(node.ref.shape) == 2 and _constants(node.ref.shape):
            kept[node.ref] = []
        elif isinstance(node, ir.Store) and node.ref in staged and not node.combine:
            corner, pages = _constants(node.offsets), staged[node.ref]
            if corner and len(pages) < _MAX_PAGES:
                kept[node.ref] = [*pages, _Page(corner, node.value)]
        return kept

    def emit(self, tile: _T, model: ir.Node) -> _T:
        tile.position = model.position
        self.new.append(tile)
        return tile

    def pages(self, tile: ir.Tile) -> list[_Page]:
        """Views of memory that together make up `tile`, if their boxes form a grid over it."""
        found, start = [_Page((0, 0), tile)], _constants(getattr(tile, "offsets", exprs([0, 0])))
        match tile:
            case ir.Load() if tile in self.loaded and start:
                whole = _constants(tile.ref.shape)
                found = self.loaded[tile] if _is_grid(self.loaded[tile], whole) else []
            case ir.Concat():
                cuts = itertools.accumulate((x.shape[tile.axis] for x in tile.operands), initial=0)
                corners = ((0, cut) if tile.axis else (cut, 0) for cut in cuts)
                found = list(map(_Page, corners, tile.operands))
            case ir.Window() if start:
                found = self.pages(tile.operands[0])
            case ir.Transpose() if tile.axes == (1, 0):
                return [
                    _Page(corner[::-1], self.emit(_transposed(x), tile))
                    for corner, x in self.pages(tile.operands[0])
                ]
            case _:
                return found
        if len(found) < 2 or not all(_viewed(page.tile) for page in found):
            return []
        return [part for page in found if (part := self.clipped(page, start, tile))]

    def clipped(self, page: _Page, start: Sequence[int], view: ir.Tile) -> _Page | None:
        """The part of a page that lies in `view`, which starts at `start`."""
        corner = [a - b for a, b in zip(page.corner, start)]
        first = tuple(max(at, 0) for at in corner)
        stops = [min(at + n, size) for at, n, size in zip(corner, page.tile.shape, view.shape)]
        shape = tuple(stop - at for at, stop in zip(first, stops))
        if min(shape) <= 0:
            return None
        offsets = [a - b for a, b in zip(first, corner)]
        return _Page(first, self.emit(_window(page.tile, offsets, shape, view.valid, first), view))

    def product(self, node: ir.Matmul) -> ir.Tile | None:
        a, b = node.operands
        pages = sorted(self.pages(b), key=lambda page: page.corner[::-1])
        aligned = all(at % STEP == 0 for page in pages for at in page.corner)
        if not (1 < len(pages) <= _MAX_PAGES and aligned and _is_grid(pages, b.shape)):
            return None
        results: list[ir.Tile] = []
        for (k, n), right in pages:
            shape = a.shape[0], right.shape[0]
            left = self.emit(_window(a, (0, k), shape, a.valid, (0, k)), node)
            shape = a.shape[0], right.shape[1]
            operands = (left, right, results.pop()) if k else (left, right)
            part = ir.Matmul(node.dtype, shape, _remaining(node.valid, (0, n), shape), operands)
            results.append(self.emit(part, node))
        if len(results) == 1:
            return results[0]
        return self.emit(ir.Concat(node.dtype, node.shape, node.valid, tuple(results), 1), node)


def _constants(numbers: Sequence[Expr]) -> tuple[int, ...]:
    """Empty unless all are constants."""
    values = tuple(e.value for e in numbers if e.value is not None)
    return values if len(values) == len(numbers) else ()


def _viewed(tile: ir.Tile) -> ir.Load | None:
    """The load that `tile` is a view of."""
    while isinstance(tile, ir.Window | ir.Transpose | ir.Reshape):
        (tile,) = tile.operands
    return tile if isinstance(tile, ir.Load) else None


def _is_grid(pages: Sequence[_Page], shape: Sequence[int]) -> bool:
    """Whether they cover a box exactly, in rows and columns."""
    spans = [
        list(itertools.pairwise([*sorted({0, *(page.corner[axis] for page in pages)}), size]))
        for axis, size in enumerate(shape)
    ]
    boxes = (tuple((at, at + n) for at, n in zip(corner, x.shape)) for corner, x in pages)
    return sorted(boxes) == list(itertools.product(*spans))


def _remaining(
    valid: Sequence[Expr], first: Sequence[int], shape: Sequence[int]
) -> tuple[Expr, ...]:
    """How much of a valid box lies in the part of it that starts at `first`."""
    parts = zip(valid, first, shape)
    return tuple(scalar.minimum(scalar.maximum(v - at, 0), size) for v, at, size in parts)


def _window(
    tile: ir.Tile,
    offsets: Sequence[int],
    shape: tuple[int, ...],
    valid: Sequence[Expr],
    first: Sequence[int],
) -> ir.Window:
    return ir.Window(tile.dtype, shape, _remaining(valid, first, shape), (tile,), exprs(offsets))


def _transposed(tile: ir.Tile) -> ir.Transpose:
    return ir.Transpose(tile.dtype, tile.shape[::-1], tile.valid[::-1], (tile,), (1, 0))
