"""The geometry of reshapes."""

import itertools
import math
from collections.abc import Sequence

from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, Expr
from pypto.ir.prover import at_most


def groups(source: Sequence[int], result: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes with equally many elements on both sides, less unit axes."""
    left = [axis for axis, size in enumerate(source) if size != 1]
    right = [axis for axis, size in enumerate(result) if size != 1]
    found = []
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while gap := math.prod(source[k] for k in a) - math.prod(result[k] for k in b):
            b.append(right.pop(0)) if gap > 0 else a.append(left.pop(0))
        found.append((a, b))
    return found


def keeps_unbounded(source: Sequence[int], result: Sequence[int]) -> bool:
    """Whether each axis without a bound stays as it is. No other reshape of one has a meaning."""

    def between(shape: Sequence[int]) -> list[int]:
        cuts = [-1, *(k for k, size in enumerate(shape) if size == ir.UNBOUNDED), len(shape)]
        return [math.prod(shape[a + 1 : b]) for a, b in itertools.pairwise(cuts)]

    return between(source) == between(result)


def is_full(tile: ir.Tile, axes: Sequence[int]) -> bool:
    return all(at_most(tile.shape[axis], tile.valid[axis]) for axis in axes)


def may_pack(node: ir.Reshape) -> bool:
    """Whether moving valid elements could differ from reshaping the whole capacity."""
    source = node.operands[0]
    # With one side full, the counts are equal only if both are.
    if 0 in node.shape or any(is_full(x, range(len(x.shape))) for x in (source, node)):
        return False
    differing = 0
    for a, b in groups(source.shape, node.shape):
        if not (is_full(source, a[1:]) and is_full(node, b[1:])):
            return True
        differing += _count(source, a) is not _count(node, b)
    # Equal totals leave a single group no choice. Unit axes only make a total zero.
    return differing > 1


def _count(tile: ir.Tile, axes: Sequence[int]) -> Expr:
    return scalar.product(tile.valid[axis] for axis in axes) if axes else ONE
