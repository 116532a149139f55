"""The limits of single vector operations. Each rule yields what is wrong, and what to do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from pypto.language.element import Element
from pypto.language.enums import TopKAlgo
from pypto.language.ops.operands import INTEGERS
from pypto.language.options import option
from pypto.language.tensor import Tensor
from pypto.tools.checker.ascend.chips import KIB
from pypto.tools.checker.ascend.problems import (
    Problems,
    amount,
    item_size,
    known_valid,
)
from pypto.tools.checker.ascend.vector import tile_of
from pypto.tools.checker.calls import Call
from pypto.tools.checker.findings import Severity
from pypto.tools.checker.verdicts import Problem

Breaches = Iterator[tuple[str, str]]
Rule = Callable[[Call, Sequence[int]], Breaches]

_RULES: dict[str, list[tuple[Rule, Severity]]] = defaultdict(list)
_RETILE = "change the vector tile"


def _rule(*ops: str, severity: Severity = "error") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES[op].append((rule, severity))
        return rule

    return register


def problems(call: Call, source: Call | None) -> Problems:
    """`source` is the call that made the first operand."""
    op, tile = call.op, option("hint", "vec_tile_shapes")
    main = (call.operands or call.results)[0]
    if main.dtype in INTEGERS and item_size(main.dtype) >= 4:
        if op in ("div", "ceil_div", "remainder", "exp2"):
            text = f"integer {op} is exact on Ascend only for magnitudes up to 2^24"
            yield Problem("ascend-precision", text, "keep the values below that", "warning")
        elif op == "cumsum":
            text = "cumsum adds integers in 32 bits on Ascend"
            yield Problem("ascend-precision", text, "keep the sums below 2^31", "warning")
    for rule, severity in _RULES.get(op, ()) if tile and min(tile) > 0 else ():
        for text, advice in rule(call, tile):
            yield Problem("ascend-operation", f"{op}: {text}", advice, severity)
    if op == "gathermask" and source and source.op == "view":
        width = source[0].shape[-1]
        if not isinstance(width, int) or main.shape[-1] < width:
            text = f"{op}: its operand is a view that shortens the last axis"
            yield Problem("ascend-operation", text, "clone it")


def _covers(tile: Sequence[int], x: Tensor, dim: int) -> Breaches:
    extent, size = tile_of(tile, x.shape)[dim], x.shape[dim]
    if isinstance(size, int) and extent < size:
        yield f"the tile must cover axis {dim % x.dim}, but has {extent} of its {size}", _RETILE


def _multiple(what: str, extent: int, unit: int) -> Breaches:
    if extent % unit:
        yield f"{what} is {extent}, no multiple of {unit}", "round it up"


@_rule("clip", "where")
def _stretching(call: Call, tile: Sequence[int]) -> Breaches:
    shape = call.result.shape
    for x in call.operands:
        own = [1] * (len(shape) - x.dim) + x.shape
        if (count := sum(a != b for a, b in zip(own, shape))) > 1:
            text = f"{x.shape} is stretched to {shape} on {count} axes, and Ascend takes one"
            yield text, "use pypto.expand_clone first"


@_rule("eq", "ne", "lt", "le", "gt", "ge", "greater")
@_rule("logical_and", "hypot", "pow", "expand_exp_dif")
def _equal_ranks(call: Call, tile: Sequence[int]) -> Breaches:
    if len({x.dim for x in call.operands}) > 1:
        yield f"the ranks of {[x.shape for x in call.operands]} differ", "use pypto.unsqueeze"


@_rule("isfinite")
def _isfinite(call: Call, tile: Sequence[int]) -> Breaches:
    yield from _multiple("the last tile extent", tile[-1], 32)
    yield from _multiple("the operand's last extent", call[0].shape[-1], 32)


@_rule("topk")
def _topk(call: Call, tile: Sequence[int]) -> Breaches:
    x, k = call[0], int(call.arguments["k"])
    extent = min(tile_of(tile, x.shape)[-1], x.shape[-1])
    if k > extent:
        yield f"k is {k}, above the last extent {extent} of its input and tile", _RETILE
    if call.arguments["algo"] is TopKAlgo.RADIX_SELECT:
        yield from _covers(tile, x, -1)
    elif (size := extent * item_size(x.dtype)) >= 22 * KIB:
        yield f"a row of the tile is {amount(size)}, and must be under 22 KiB", _RETILE


@_rule("argsort")
def _argsort(call: Call, tile: Sequence[int]) -> Breaches:
    x, dim = call[0], call.arguments["dim"]
    axis = (-1 if dim is None else dim) % x.dim
    extent = tile_of(tile, x.shape)[axis]
    yield from _multiple(f"the tile extent on axis {axis}", extent, 32)
    if (count := -(-x.shape[axis] // extent)) >= 128:
        yield f"axis {axis} is cut into {count} tiles, and takes fewer than 128", _RETILE
    if (x.dim, axis) == (4, 0):
        yield "axis 0 of four cannot be sorted", "reshape the operand"


@_rule("transpose")
def _transpose(call: Call, tile: Sequence[int]) -> Breaches:
    rank = call[0].dim
    axes = tuple(sorted(int(call[k]) % rank for k in (1, 2)))
    is_refused = axes in ((0, 1), (0, 3)) if rank == 4 else rank == 5 and axes != (3, 4)
    if is_refused and axes[0] != axes[1]:
        yield f"the axes {axes} of {rank} cannot be swapped", "use pypto.permute"


@_rule("concat", severity="warning")
def _concat(call: Call, tile: Sequence[int]) -> Breaches:
    if not 2 <= (count := len(call.operands)) <= 128:
        yield f"there are {count} pieces, and Ascend is documented for 2 to 128", "regroup them"


@_rule("one_hot")
def _one_hot(call: Call, tile: Sequence[int]) -> Breaches:
    if tile[-1] != (count := call.result.shape[-1]):
        yield f"the last tile extent is {tile[-1]}, and must equal num_classes, {count}", _RETILE


@_rule("gather")
def _gather(call: Call, tile: Sequence[int]) -> Breaches:
    yield from _covers(tile, call[0], call[1])


@_rule("index_add_ub", "index_add__ub")
def _index_add(call: Call, tile: Sequence[int]) -> Breaches:
    yield from _covers(tile, call[0], call[1])


@_rule("scatter", "scatter_")
def _scatter(call: Call, tile: Sequence[int]) -> Breaches:
    x, axis, index, src = call[0], call[1] % call[0].dim, call[2], call[3]
    yield from _covers(tile, x, axis)
    for k, extent in enumerate(tile_of(tile, x.shape)):
        counts = [-(-t.shape[k] // extent) for t in (x, index)]
        if k != axis and counts[0] != counts[1]:
            yield (
                f"axis {k} has {counts[0]} tiles in the input, and {counts[1]} in the index",
                _RETILE,
            )
    value = src.value if isinstance(src, Element) else src
    if isinstance(value, float) and not math.isfinite(value):
        yield f"the scalar src is {value}", "use a large finite value"


@_rule("index_put_")
def _index_put(call: Call, tile: Sequence[int]) -> Breaches:
    if len(call[1]) > 4:
        yield f"there are {len(call[1])} index tensors, and Ascend takes 4", "flatten the input"


@_rule("scatter_update")
def _scatter_update(call: Call, tile: Sequence[int]) -> Breaches:
    rows, steps = call[3], call[2].shape[1]
    yield from _covers(tile, rows, -1)
    if rows.dim == 2 and len(tile) > 1:
        if steps % tile[0] and tile[0] % steps:
            text = f"the first tile extent {tile[0]} neither divides the index's {steps} columns"
            yield f"{text} nor is a multiple of them", _RETILE
        if tile[1] > rows.shape[1]:
            yield f"the second tile extent is {tile[1]}, and must equal {rows.shape[1]}", _RETILE


@_rule("gathermask")
def _gathermask(call: Call, tile: Sequence[int]) -> Breaches:
    yield from _multiple(
        "the last tile extent", tile[-1], call[0].shape[-1] // call.result.shape[-1]
    )


@_rule("interleave", "deinterleave")
def _interleave(call: Call, tile: Sequence[int]) -> Breaches:
    if len(call.operands) == 1:
        yield from _multiple("the last tile extent", tile[-1], 2)
    elif tile[-1] != (size := call[0].shape[-1]):
        yield f"the last tile extent is {tile[-1]}, and must equal the operands', {size}", _RETILE


@_rule("unpack")
def _unpack(call: Call, tile: Sequence[int]) -> Breaches:
    yield from _multiple("the tile", tile[-1], int(item_size(call.result.dtype)))


@_rule("uniform", "normal")
def _random(call: Call, tile: Sequence[int]) -> Breaches:
    yield from _multiple("the last tile extent", tile[-1], 4)
    for axis in range(call.result.dim) if call.op == "normal" else ():
        yield from _covers(tile, call.result, axis)


# Valid extents are run-time values, so Ascend cannot be counted on to refuse these.


@_rule("var", severity="warning")
def _valid_var(call: Call, tile: Sequence[int]) -> Breaches:
    x, dim = call[0], call.arguments["dim"]
    axes = [dim] if isinstance(dim, int) else dim or range(x.dim)
    for axis in axes:
        if (valid := known_valid(x)[axis]) not in (None, x.shape[axis]):
            text = f"axis {axis % x.dim} must be fully valid, but has {valid} of {x.shape[axis]}"
            yield text, "compute the variance from sums"


@_rule("concat", severity="warning")
def _valid_concat(call: Call, tile: Sequence[int]) -> Breaches:
    pieces, axis = call.operands, call.arguments["dim"] % call.result.dim
    valids = [known_valid(x) for x in pieces]
    for x, valid in zip(pieces, valids):
        if valid[axis] not in (None, x.shape[axis]):
            text = f"a piece has {valid[axis]} of {x.shape[axis]} valid along axis {axis}"
            yield text, "call pypto.fillpad on it, or assemble the pieces into a local"
    for k, extents in enumerate(zip(*valids)):
        if k != axis and len(known := {n for n in extents if n is not None}) > 1:
            yield f"the valid extents {sorted(known)} differ on axis {k}", "make them equal"


@_rule("unpack", severity="warning")
def _valid_unpack(call: Call, tile: Sequence[int]) -> Breaches:
    size = int(item_size(call.result.dtype))
    yield from _multiple("the valid length", known_valid(call[0])[0] or 0, size)
