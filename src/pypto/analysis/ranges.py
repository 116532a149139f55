"""Bounds the elements of a tile or value that are whole numbers, such as quantised codes.

It follows masks, shifts, sums and conversions. A float has bounds only if it is such a number, and
if no step on the way to it has rounded.
"""

import functools

from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.types import Type

Interval = tuple[int, int]

# Each type holds every whole number up to this size.
EXACT_UP_TO = {Type.BF16: 2**8, Type.F16: 2**11, Type.F32: 2**24, Type.F64: 2**53}

_DEPTH = 24  # Looking further back seldom helps, and long chains would take long.


def interval(x: ir.Tile | nests.Value) -> Interval:
    """The least and the greatest value of an integer."""
    found = whole_numbers(x)
    assert found
    return found


def whole_numbers(x: ir.Tile | nests.Value) -> Interval | None:
    """For a tile, the bounds include the zeros outside its valid box."""

    @functools.cache
    def visit(x: ir.Tile | nests.Value, depth: int) -> Interval | None:
        exact = EXACT_UP_TO.get(x.dtype)
        low, high = (-exact, exact) if exact else map(int, x.dtype.limits)
        found = None
        match x:
            case nests.Const(number=number) | ir.Splat(value=int(number) | float(number)):
                return (int(number),) * 2 if low <= number <= high and number % 1 == 0 else None
            case nests.Apply() | ir.Tile() if depth and (op := _operation(x)):
                parts = [visit(y, depth - 1) for y in x.operands]
                known = [part for part in parts if part]
                found = _result(op, known) if len(known) == len(parts) else None
        if found and low <= found[0] and found[1] <= high:
            return (min(found[0], 0), max(found[1], 0)) if isinstance(x, ir.Tile) else found
        return None if exact else (low, high)

    return visit(x, _DEPTH)


def _operation(x: ir.Tile | nests.Apply) -> str | None:
    if isinstance(x, ir.Window | ir.Transpose | ir.Reshape | ir.Concat):
        return "convert"
    if not isinstance(x, ir.Map | nests.Apply):
        return None
    if x.op == "bitcast":
        return "convert" if x.dtype.is_integer and x.operands[0].dtype.is_integer else None
    return x.op if x.op in ("convert", "select", "and", "shr", "add", "sub") else None


def _result(op: str, parts: list[Interval]) -> Interval | None:
    (a, b), (c, d) = parts[0], parts[-1]
    match op:
        case "convert" | "select":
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
