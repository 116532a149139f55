"""Runs chains of nests a few rows at a time.

Temporaries then shrink to those rows and stay in the cache, and the blocks are independent, so
that a single large operation can use every thread.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from pypto._locks import cached_property
from pypto._tuning import options
from pypto.analysis import footprint
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.types import LINE
from pypto.passes import compiler_pass

Member: TypeAlias = nests.Nest | nests.Sort

# When it is the vectorised axis that is cut, runs are as long as leaves enough blocks.
_MIN_COLUMNS, _LONG_RUN, _MIN_BLOCKS = 64, 1024, 8


@compiler_pass
def run(program: nests.Program) -> nests.Program:
    uses = Counter(b for node in ir.walk(program.body) for b in set(nests.buffers(node)))
    # Parameters and buffers of run-time size count as used elsewhere, so that they never shrink.
    uses.update(ref.buffer for ref in program.params)
    uses.update(buffer for buffer in list(uses) if buffer.size is None)
    return dataclasses.replace(program, body=_blocked(program.body, uses))


def _blocked(block: Sequence[ir.Node], uses: Counter[ir.Buffer]) -> list[ir.Node]:
    out: list[ir.Node] = []
    group = _Group()
    for node in block:
        if (isinstance(node, Member) or group.members) and group.add(node):
            continue
        # A side computation of another size, such as a scale's cast, need not end the chain.
        if isinstance(node, Member) and group.is_longer_than(node) and group.commutes(node):
            out += _blocked([node], uses)
            continue
        out += group.lowered(uses)
        group = _Group()
        if not (isinstance(node, Member) and group.add(node)):
            out.append(rewriting.with_blocks(node, lambda inner: _blocked(inner, uses)))
    return out + group.lowered(uses)


def _row(node: Member, capacity: int | None) -> nests.Axis | None:
    """The outermost axis along which points are independent."""
    along = node.along if isinstance(node, nests.Nest) else None
    axes = (node.m,) if isinstance(node, nests.Contraction) else node.axes
    row = next((x for k, x in enumerate(axes) if x.capacity > 1 and k != along), None)
    return row if row and capacity in (None, row.index.hi) else None


def _points(node: Member) -> int:
    return math.prod(axis.capacity for axis in node.axes)


@dataclasses.dataclass
class _Use:
    """An access of a member, whose address moves by `stride` bytes from one row to the next."""

    access: nests.Access
    written: bool
    axes: Sequence[nests.Axis]
    row: nests.Axis
    stride: Expr
    bytes_per_row: int

    @staticmethod
    def of(node: Member, row: nests.Axis, access: nests.Access, written: bool) -> "_Use":
        extra = (node.length, node.count) if isinstance(node, nests.Sort) else ()
        axes = list(dict.fromkeys([*node.axes, *extra]))
        stride = access.offset.split(row.index)[0]
        moving = (x for x in axes if x is not row and x.index in access.offset.syms)
        size = 0 if stride is ZERO else math.prod(x.capacity for x in moving) * access.dtype.size
        return _Use(access, written, axes, row, stride, size)

    @cached_property
    def touched(self) -> footprint.Footprint:
        return footprint.of_access(self.access, self.axes, across=self.row.index)

    @property
    def is_transposed(self) -> bool:
        size = self.access.dtype.size
        return self.stride.value == size < self.bytes_per_row and not self.access.lookups

    def keeps_to_rows(self, stride: int) -> bool:
        """Whether each row stays within its own `stride` bytes, counted from the buffer's start."""
        (span,) = self.touched.spans
        inner = span.start - self.row.index.expr * stride
        is_inside = inner.lo >= 0 and inner.hi + self.access.dtype.size <= stride
        return is_inside and inner.syms <= span.varying


class _Group:
    """Neighbouring nests in which a row depends on nothing but the same row."""

    def __init__(self) -> None:
        self.statements: list[ir.Node] = []  # They are members, or branches round members.
        self.members: list[Member] = []
        self.rows: list[nests.Axis] = []
        self.uses: dict[ir.Buffer, list[_Use]] = {}

    def add(self, statement: ir.Node) -> bool:
        members, rows = [], []
        new: dict[ir.Buffer, list[_Use]] = {}
        for node in ir.walk([statement]):
            if isinstance(node, ir.If):
                continue
            if not isinstance(node, Member):
                return False
            row = _row(node, self.rows[0].index.hi if self.rows else None)
            if row is None or (
                self.members and any(b.volatile for b in (*self.uses, *nests.buffers(node)))
            ):
                return False
            members.append(node)
            rows.append(row)
            for accesses, written in (nests.fetches(node), False), (nests.targets(node), True):
                for access in accesses:
                    new.setdefault(access.buffer, []).append(_Use.of(node, row, access, written))
        for buffer, uses in new.items():
            old = self.uses.get(buffer, [])
            if _rows_may_meet(uses, old + uses) or _rows_may_meet(old, uses):
                return False
        self.statements.append(statement)
        self.members += members
        self.rows += rows
        for buffer, uses in new.items():
            self.uses.setdefault(buffer, []).extend(uses)
        return True

    def is_longer_than(self, node: Member) -> bool:
        return bool(self.members) and _points(node) < max(map(_points, self.members))

    def commutes(self, node: Member) -> bool:
        """Whether `node` may run before all members."""
        if any(buffer.volatile for buffer in (*self.uses, *nests.buffers(node))):
            return False
        read = (use for access in nests.fetches(node) for use in self.uses.get(access.buffer, ()))
        overwrites = any(access.buffer in self.uses for access in nests.targets(node))
        return not overwrites and not any(use.written for use in read)

    def height(self) -> int:
        """The rows in a block: a power of two, unless a matmul wants another multiple."""
        sizes = sorted(max(use.bytes_per_row for use in uses) for uses in self.uses.values())
        # Long chains reuse their memory, so only the largest few buffers are in use at once.
        rows = max(options().block_bytes // max(sum(sizes[-4:]), 1), 1)
        pairs = zip(self.members, self.rows)
        if any(row is x.axes[-1] and _points(x) > row.capacity for x, row in pairs):
            columns = min(self.rows[0].capacity // _MIN_BLOCKS, _LONG_RUN)
            rows = max(rows, columns, _MIN_COLUMNS)
        # A transposed operand has the rows side by side, and a block should use whole cache lines.
        for use in itertools.chain(*self.uses.values()):
            if use.is_transposed:
                rows = max(rows, LINE // use.access.dtype.size)
        products = (x for x in self.members if isinstance(x, nests.Contraction))
        multiple = math.lcm(*(x.rows_at_once for x in products))
        return max(rows // multiple, 1) * multiple if multiple > 1 else 1 << rows.bit_length() - 1

    def lowered(self, uses: Counter[ir.Buffer]) -> list[ir.Node]:
        if not self.members or (height := self.height()) > self.rows[0].index.hi:
            return self.statements
        stop = ZERO
        for hi in dict.fromkeys(row.hi for row in self.rows):
            stop = scalar.maximum(stop, hi)
        count = scalar.ceil_divide(stop, height)
        index = scalar.counter("block", count)
        first = index.expr * height
        inside = Counter(buffer for node in self.members for buffer in set(nests.buffers(node)))
        shrunk = {}
        for buffer, used in self.uses.items():
            stride = used[0].stride.value or 0
            is_own = inside[buffer] == uses[buffer] and any(use.written for use in used)
            if is_own and all(use.keeps_to_rows(stride) for use in used):
                size = -(-height * stride // buffer.dtype.size)
                shrunk[buffer] = dataclasses.replace(buffer, size=size), first * stride
        parts: dict[ir.Node, ir.Node] = {}
        for node, row in zip(self.members, self.rows):
            part = nests.Axis(
                row.index, scalar.maximum(row.lo, first), scalar.minimum(row.hi, first + height)
            )
            axes = tuple(part if axis is row else axis for axis in node.axes)
            parts[node] = _moved(dataclasses.replace(node, axes=axes), shrunk)
        body = rewriting.expanded(self.statements, lambda node: [parts.get(node, node)])
        own = tuple(buffer for buffer, _ in shrunk.values())
        return [nests.For(index, count, body, True, own, position=self.members[0].position)]


def _rows_may_meet(writers: Sequence[_Use], others: Sequence[_Use]) -> bool:
    """Whether a row of one of `writers` may write what a different row of `others` touches."""
    writes = [use.touched for use in writers if use.written]
    return bool(writes) and footprint.may_overlap(writes, [use.touched for use in others])


def _moved(node: Member, shrunk: dict[ir.Buffer, tuple[ir.Buffer, Expr]]) -> ir.Node:
    """`node` with each buffer of `shrunk` replaced by one that starts at the given offset."""

    def move(value: nests.Value) -> nests.Value:
        if not (isinstance(value, nests.Access) and value.buffer in shrunk):
            return value
        buffer, start = shrunk[value.buffer]
        return dataclasses.replace(value, buffer=buffer, offset=value.offset - start)

    moved = rewriting.Rewriter(move)
    if isinstance(node, nests.Sort):
        return dataclasses.replace(node, keys=moved(node.keys), result=moved(node.result))
    return moved.nest(node)
