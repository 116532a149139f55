"""The two forms that a contraction has in the CPU's buffer IR once it is lowered."""

import enum
from dataclasses import dataclass, field

from pypto.backends.cpu.matmul.dots import Dot
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Sym

STRIP = ir.STRIP_COLUMNS  # The units of so many columns fill a cache line.


@dataclass(eq=False, slots=True)
class MicroKernel(nests.Contraction):
    """A call of the shared routine. Its operands are plain reads of units.

    K counts units, and the digits of N are a strip and a column in it.
    """

    dot: Dot = field(kw_only=True)
    resumes: Expr = ZERO  # The initial value counts only where this is not zero.
    adds_bias: bool = False  # B lies as the user stored it, without the dot's bias.
    # Meanwhile it prefetches rows of a parameter: their offset, stride, count and length in bytes.
    source: ir.Buffer | None = None
    ahead: tuple[Expr, ...] = ()
    all_rows: Expr = ZERO  # Each call takes the share of that which its own rows have of these.


class Layout(enum.Enum):
    """Which elements of B lie side by side in memory, and so share a vector."""

    ALONG_N = "along N"  # A lane is a column, and neighbouring rows are zipped into units.
    ALONG_K = "along K"  # A lane has a partial sum of one column. They are added at the end.
    TRANSPOSED = "transposed"  # B lies along K, but the sum is ordered, so squares are turned.
    STRIPS = "in strips"  # A vector has a word of K for each of a strip of columns.


@dataclass(eq=False, slots=True)
class Stream(nests.Contraction):
    """A fused loop that evaluates B once for each few rows of A, and never stores it.

    A is a plain read, and the digits of K stand in the order of its elements.
    """

    dot: Dot = field(kw_only=True)
    layout: Layout = Layout.ALONG_N
    unrolled: tuple[Sym, ...] = ()  # B is compiled once for each value of these digits.
    rows: int = 1  # So many rows of A share each vector of B.
    may_flush: bool = False  # It is a product of BF16, whose subnormals need not be exact.
