"""Decides how long the parts of a cone are."""

import math

from pypto._tuning import options
from pypto.ir import tile as ir
from pypto.passes.bufferize.fusion import VIEWS
from pypto.passes.tile.tiling.parts import Cone, Cut

_USUAL_LENGTH = 4096  # of a dynamic axis that has not been cut yet
_LEAST_COLUMNS = 512  # Shorter runs of a row would not keep up with memory.
_KEPT_ROWS = 64  # of a product whose rows wait in memory for a reduction, as attention's scores do


def length(cone: Cone, *, sums_products: bool = False) -> int:
    """Products want long parts, which pay for packing. All else wants to stay in the cache."""
    wanted = [n for cut in cone.sources if (n := _for_product(cut))]
    wanted += [options().merged_depth] * sums_products
    if not wanted:
        cuts = [*cone.sources, *cone.windows]
        is_last = all(cut.axis == len(cut.tile.shape) - 1 for cut in cuts)
        least = min(_LEAST_COLUMNS, options().tiled_elements) if is_last else 1
        return _power_below(max(options().tiled_elements // max(map(_width, cuts)), least))
    computed = [cut for cut in cone.sources if not isinstance(cut.tile, (ir.Load, *VIEWS))]
    fused = _product_and_epilogue(cone)
    kept = (_width(cut) for cut in computed if cut.tile not in fused)
    fitting = options().tiled_product_elements // max(kept, default=1)
    if any(_needs_whole_rows(cut.tile) for cut in computed):
        wanted.append(_KEPT_ROWS)
    return _power_below(min(*wanted, max(fitting, options().streamed_rows)))


def _product_and_epilogue(cone: Cone) -> set[ir.Tile]:
    """A lone product and all that follows it, if that is element-wise. They take no memory."""
    tiles = {cut.tile for cut in cone.sources}
    found: set[ir.Tile] = {x for x in tiles if isinstance(x, ir.Matmul)}
    if len(found) != 1:
        return set()
    while users := {x for x in tiles - found if not found.isdisjoint(x.operands)}:
        if not all(isinstance(x, ir.Map) for x in users):
            return set()
        found |= users
    return found


def _needs_whole_rows(tile: ir.Tile) -> bool:
    return isinstance(tile, ir.Reduce) and tile.operands[0].shape[tile.axis] == ir.UNBOUNDED


def _for_product(cut: Cut) -> int | None:
    tile, after = cut.tile, len(cut.tile.shape) - 1 - cut.axis
    if not isinstance(tile, ir.Matmul) or after > 1:
        return None
    return options().merged_rows if after else options().merged_columns


def _width(cut: Cut) -> int:
    """The number of elements at each position along the axis."""
    others = (n for axis, n in enumerate(cut.tile.shape) if axis != cut.axis)
    return max(math.prod(_USUAL_LENGTH if n == ir.UNBOUNDED else n for n in others), 1)


def _power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1
