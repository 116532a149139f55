"""Bounds the elements of an integer tile or value, as far as masks, shifts and sums show them."""

import functools

from pypto.ir import nests
from pypto.ir import tile as ir

_DEPTH = 12  # Looking further back seldom helps, and long chains would take long.


def interval(x: ir.Tile | nests.Value) -> tuple[int, int]:
    """The least and the greatest value. For a tile they include the zeros outside its valid box."""

    @functools.cache
    def visit(x: ir.Tile | nests.Value, depth: int) -> tuple[int, int]:
        low, high = (int(limit) for limit in x.dtype.limits)
        match x:
            case nests.Const(number=number) | ir.Splat(value=int(number)):
                return int(number), int(number)
            case nests.Apply() | ir.Tile() if depth and all(
                y.dtype.kind != "f" for y in x.operands
            ):
                found = _of_operation(x, [visit(y, depth - 1) for y in x.operands])
                if found and low <= found[0] and found[1] <= high:
                    return (min(found[0], 0), max(found[1], 0)) if isinstance(x, ir.Tile) else found
        return low, high

    return visit(x, _DEPTH)


def _of_operation(x: ir.Tile | nests.Apply, parts: list[tuple[int, int]]) -> tuple[int, int] | None:
    if isinstance(x, ir.Window | ir.Transpose | ir.Reshape | ir.Concat):
        op = "convert"
    elif isinstance(x, ir.Map | nests.Apply):
        op = x.op
    else:
        return None
    (a, b), (c, d) = parts[0], parts[-1]
    match op:
        case "convert" | "bitcast" | "select":
            lows, highs = zip(*(parts[1:] if op == "select" else parts))
            return min(lows), max(highs)
        case "and" if max(a, c) >= 0:
            return 0, min(high for low, high in parts if low >= 0)
        case "shr" if 0 <= c == d < 64:
            return a >> c, b >> c
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
    return None
