"""Refuses what operations cannot do along a dynamic axis.

They treat such a tile as any other, and `passes/tile/tiling` cuts it later.
"""

from __future__ import annotations

from typing import NoReturn

from pypto.ir import reshapes
from pypto.ir import tile as ir
from pypto.ir.tile import UNBOUNDED

REFUSAL = "Dynamic shape tensors are not allowed as operation operands"


def refuse(where: str) -> NoReturn:
    advice = "declare that axis STATIC, or take views of a constant shape"
    raise RuntimeError(f"{REFUSAL} {where}\nhelp: {advice}")


def check(tile: ir.Tile) -> None:
    """Refuses a tile that takes the capacity of a dynamic axis for its length."""
    if not any(n >= UNBOUNDED for x in (tile, *tile.operands) for n in x.shape):
        return
    fits = all(n <= UNBOUNDED != v.value for n, v in zip(tile.shape, tile.valid))
    match tile:
        case ir.Reshape():
            fits &= reshapes.keeps_unbounded(tile.operands[0].shape, tile.shape)
        case ir.Reinterpret() | ir.Sort():
            fits &= tile.operands[0].shape[-1] != UNBOUNDED
    if not fits:
        refuse("where an operation sorts, splits, joins or pads along the dynamic axis")
