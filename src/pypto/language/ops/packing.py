"""4-bit elements lie two to a byte, the even one in the low nibble."""

from pypto.ir import scalar
from pypto.ir.expr import Expr
from pypto.ir.tile import Tile
from pypto.language.ops.value import Value, stack, strided


def unpack_nibbles(tile: Tile, extent: Expr | None = None) -> Tile:
    """One U8 code per element, so that the last axis doubles. `extent` codes of a row are valid."""
    pairs = Value(tile)
    shape = [*pairs.shape[:-1], 2 * pairs.shape[-1]]
    valid = [*pairs.valid[:-1], 2 * pairs.valid[-1] if extent is None else extent]
    return stack(pairs & 15, pairs >> 4).reshape(shape, valid).tile


def pack_nibbles(tile: Tile) -> Tile:
    """Two U8 codes per byte, so that the last axis halves. An odd one out is paired with 0."""
    codes, last = Value(tile), len(tile.shape) - 1
    size, valid = codes.shape[last], scalar.ceil_divide(codes.valid[last], 2) * 2
    codes = codes.along(last, size + size % 2, valid)
    return (strided(codes, 0, 2) & 15 | strided(codes, 1, 2) << 4).tile
