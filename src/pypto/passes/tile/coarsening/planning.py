"""Decides how many iterations of a loop become one."""

import math
from typing import NamedTuple

from pypto._tuning import options
from pypto.ir import remarks
from pypto.ir import tile as ir
from pypto.ir.prover import at_most
from pypto.passes.tile.coarsening.extents import require
from pypto.passes.tile.coarsening.growth import Growth, Role


class Merger(NamedTuple):
    iterations: int
    is_whole: bool  # whether the loop has no more than these
    axes: tuple[Role, ...]

    def remark(self, loop: ir.For) -> None:
        remarks.note("tiles", loop.position, (self.iterations, self.axes))


def plan(trial: Growth) -> Merger:
    """A trial with any number of iterations has shown which tiles would grow."""
    require(trial.products)
    limits = [_most(product, role) for product, role in trial.products]
    size = min(*limits, options().merged_tile_bytes // max(trial.largest, 1))
    require(size > 1)
    count, longest = trial.loop.count, trial.loop.count.interval[1]
    if is_whole := at_most(count, size):
        size = min(size, longest)
    elif count.value is not None:
        trips = -(-longest // size)
        size = -(-longest // trips)  # A known count is split evenly.
    return Merger(size, is_whole, tuple(dict.fromkeys(role for _, role in trial.products)))


def _most(product: ir.Matmul, role: Role) -> int:
    """How many of these products make one of the size that is wanted."""
    *_, m, n = product.shape
    k = product.operands[0].shape[-1]
    wanted, present = {
        "m": (options().merged_rows, m),
        "n": (options().merged_columns, n),
        "k": (options().merged_depth, k),
        "batch": (options().merged_batch_products, math.prod(product.shape) * k),
    }[role]
    return wanted // max(present, 1)
