"""The rules that all vector operations share: ranks, and the vector tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.options import option
from pypto.language.tensor import Tensor
from pypto.tools.checker.ascend.chips import KIB, Chip
from pypto.tools.checker.ascend.problems import (
    BLOCK,
    Problems,
    amount,
    is_static,
    item_size,
    round_up,
    short,
    times,
)
from pypto.tools.checker.calls import Call
from pypto.tools.checker.findings import Severity
from pypto.tools.checker.verdicts import Problem

_RANKS = {
    **dict.fromkeys(["transpose", "permute", "gather"], (1, 5)),
    **dict.fromkeys(["index_add", "index_add_", "index_add_ub", "index_add__ub"], (1, 5)),
    **dict.fromkeys(["triu", "tril"], (2, 5)),
    "fillpad": (1, 2),
    "one_hot": (1, 3),
}
_REDUCTIONS = ("sum", "prod", "amax", "amin", "argmax", "argmin")
_ALIGNED = ("clone", "concat", "argmax", "argmin")
# The first operand of these stays in global memory, and only rows of it are touched.
_TABLES = ("scatter_update", "index_put_", "index_add_", "index_select", "gather_in_ub", "load")
_TRANSCENDENTAL = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "pow"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "digamma"),
)
_SCRATCH_COPIES = 7
_MAX_TILES = 18000


def problems(call: Call, chip: Chip) -> Problems:
    op, tile = call.op, option("hint", "vec_tile_shapes")
    main = (call.operands or call.results)[0]
    if op == "cast" and main.dtype is call.result.dtype:
        return
    low, high = _RANKS.get(op, (1, 4))
    if not low <= main.dim <= high:
        text = f"{op} takes {low} to {high} axes on Ascend, but gets {main.dim}"
        yield Problem("ascend-rank", text, "reshape the operand")
    if any(x.format is TileOpFormat.TILEOP_NZ for x in call.operands):
        yield Problem("ascend-nz", f"{op} gets an NZ tensor", "only matrix operations take NZ")
    result = (call.results or call.operands[-1:])[0]
    rank = main.dim if op in (*_REDUCTIONS, "var") else result.dim
    if not tile or min(tile) <= 0:
        text = f"the vector tile is {tile}" if tile else "no vector tile is set"
        advice = f"call pypto.set_vec_tile_shapes with {rank} positive size(s) first"
        yield Problem("ascend-no-tile", f"{text} for {op}", advice)
        return
    if len(tile) != rank or len(tile) > 5:
        is_fatal = len(tile) < result.dim or len(tile) > 5 or op == "transpose"
        if is_fatal or len(tile) > rank:
            text = f"the vector tile {tile} has {len(tile)} entries, and {op} has {rank} axes"
            advice = "give the tile one entry for each axis, and at most 5"
            yield Problem("ascend-tile-rank", text, advice, "error" if is_fatal else "warning")
        if is_fatal:
            return
    severity: Severity = "error" if op in _ALIGNED or _moves_nothing(call) else "warning"
    yield from alignment(op, tile, (result if op == "where" else main).dtype, severity)
    tensors = call.operands[1:] if op in _TABLES else [*call.operands, *call.results]
    if tensors := [x for x in tensors if is_static(x)]:
        yield from _capacity(call, tile, tensors, chip)


def _moves_nothing(call: Call) -> bool:
    if call.op == "permute":
        return [k % call.result.dim for k in call[1]] == list(range(call.result.dim))
    return call.op == "transpose" and call.result is call[0]


def alignment(op: str, tile: Sequence[int], dtype: DataType, severity: Severity) -> Problems:
    if (size := tile[-1] * item_size(dtype)) % BLOCK:
        text = (
            f"the last extent of the vector tile {list(tile)} is {tile[-1]} x "
            f"{item_size(dtype):g} B = {size:g} B of {short(dtype)} for {op}, "
            f"no multiple of {BLOCK} B"
        )
        advice = f"make it a multiple of {BLOCK / item_size(dtype):g}"
        yield Problem("ascend-tile-alignment", text, advice, severity)


def tile_of(tile: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The tile's extents on a tensor. A shorter tile leaves the first axes whole."""
    return [*shape[: max(len(shape) - len(tile), 0)], *tile[: len(shape)]]


def _extents(tile: Sequence[int], tensor: Tensor) -> list[float]:
    """The factors of the bytes that one tile of a tensor takes."""
    *outer, last = map(min, tile_of(tile, tensor.shape), tensor.shape)
    size = item_size(tensor.dtype)
    return [*outer, round_up(last * size, BLOCK) / size, size]


def _capacity(call: Call, tile: Sequence[int], tensors: Sequence[Tensor], chip: Chip) -> Problems:
    op, smaller = call.op, "use a smaller vector tile"
    if op == "concat":  # each piece is copied by itself
        tensors = [max(call.operands, key=lambda x: math.prod(x.shape))] * 2
    each = [_extents(tile, x) for x in tensors]
    largest = max(each, key=math.prod)
    needs = f"this tile needs {times(largest)} B = {amount(math.prod(largest))}"
    if op in _REDUCTIONS and math.prod(largest) > 64 * KIB:
        text = f"{needs}, and {op} is documented for at most 64 KiB"
        yield Problem("ascend-reduction-tile", text, smaller, "warning")
    buffer = f"the {amount(chip.ub)} vector buffer (UB)"
    sizes = [math.prod(factors) for factors in each]
    if op in _TRANSCENDENTAL:
        sizes += [4 * math.prod(largest[:-1])] * (_SCRATCH_COPIES - len(sizes))
    if math.prod(largest) > chip.ub:
        yield Problem("ascend-ub-overflow", f"{needs} of {buffer}", smaller)
    elif sum(sizes) > chip.ub:
        total = f"{' + '.join(map(amount, sizes))} = {amount(sum(sizes))}"
        text = f"the tiles of the operands, result and scratch of {op} need {total} of {buffer}"
        yield Problem("ascend-ub-overflow", text, smaller, "warning")
    shapes = (x.shape for x in tensors)
    count = max(math.prod(-(-n // t) for n, t in zip(s, tile_of(tile, s)) if t) for s in shapes)
    if (load := count * (1 + len(call.operands))) >= _MAX_TILES:
        text = (
            f"{op} is cut into {count} tiles: {count} x (1 + {len(call.operands)} inputs) = {load},"
            f" which should stay below {_MAX_TILES}"
        )
        yield Problem("ascend-tile-count", text, "use a larger tile, or a pypto.loop", "warning")
