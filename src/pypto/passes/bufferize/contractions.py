"""Turns a matmul into contractions whose operands are fused expressions.

An operand that merges axes would need a division to find its element. The contraction's axis is
written in mixed radix instead, so that every address stays affine:

    w = reshape(codes[64, 32, 128] * scales[64, 32, 1], [64, 4096])
    c = matmul(x, transpose(w))

    contraction m, k = (g < 32, i < 128), n < 64:
        c[m, n] = sum(x[m, 128 * g + i] * (codes[n, g, i] * scales[n, g]))

An operand that is a concatenation of unlike parts gives a contraction for each part.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from pypto.ir import nests, remarks, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym, expr
from pypto.ir.prover import at_most
from pypto.ir.types import LINE, Type
from pypto.passes.bufferize import elements, simplifying
from pypto.passes.bufferize.elements import Elements, Place, Point, Split
from pypto.passes.bufferize.fields import MAX_CODES
from pypto.passes.bufferize.storage import Storage

_CUT = 32  # It divides each cut between contractions, since no dot instruction may straddle one.
_MAX_PARTS = 32  # Each part has its own code.
_MAX_DIGITS = 6


class _Span(NamedTuple):
    """The positions `range(start, stop)` along K or N, with the radices of their inner digits."""

    start: int
    stop: int
    radices: tuple[int, ...] = ()

    def digits(self, name: str, valid: Expr) -> tuple[nests.Axes, Expr]:
        """The axes, and how many of the positions lie below `valid`."""
        length = scalar.clamp(valid - self.start, 0, self.stop - self.start)
        inner = tuple(nests.counting(name, radix, expr(radix)) for radix in self.radices)
        weight = nests.capacity(inner)
        count = scalar.ceil_divide(length, weight)
        return (nests.counting(name, -((self.start - self.stop) // weight), count), *inner), length

    def factored(self, digit: int, radix: int) -> "_Span":
        """The span in which the lowest part of one digit is a digit of its own."""
        radices = [*self.radices[:digit], radix, *self.radices[digit:]]
        if digit:
            radices[digit - 1] //= radix
        return self._replace(radices=tuple(radices))

    def parts(self, cuts: Sequence[int]) -> list["_Span"]:
        inside = sorted({self.start + cut for cut in cuts if 0 < cut < self.stop - self.start})
        return [_Span(*ends) for ends in itertools.pairwise([self.start, *inside, self.stop])]


class _Factor(Exception):
    """Asks for an index to be written as `radix * high + low`."""

    def __init__(self, index: Sym, radix: int) -> None:
        self.index, self.radix = index, radix


def lower(storage: Storage, node: ir.Matmul, decoded: Set[ir.Tile], *, for_cpu: bool) -> Place:
    """Emits the product, and says where it is. `decoded` holds the tiles that stem from integers.

    The GPU takes a single contraction with one axis for each of K and N.
    """
    (*outer, columns), depth = node.shape, node.operands[0].shape[-1]
    pitch = padded_row(columns) if for_cpu and (columns > 8 or depth > _CUT) else columns
    result = Place.of(storage.temporary(node, (*outer, pitch)))
    product = _Product(storage, node, result, decoded, for_cpu)
    storage.emit(*list(product.over(_Span(0, depth), _Span(0, columns))))
    return result


def padded_row(words: int) -> int:
    """Rounds up to whole cache lines. Rows a large power of two apart would share a cache set."""
    line = LINE // 4
    words += -words % line
    return words + line * (words % 256 == 0)


@dataclasses.dataclass
class _Product:
    storage: Storage
    node: ir.Matmul
    result: Place
    decoded: Set[ir.Tile]
    is_refined: bool

    def over(self, k: _Span, n: _Span) -> Iterator[nests.Contraction]:
        """The contractions for a box of K and N. Operands ask for a finer box as they need one."""
        a, b = self.node.operands
        depths, depth = k.digits("k", scalar.minimum(a.valid[-1], b.valid[-2]))
        columns, _ = n.digits("n", self.node.valid[-1])
        try:
            yield self.contraction(k.start, depths, depth, n.start, columns)
        except (_Factor, Split) as request:
            along_k = request.index in (axis.index for axis in depths)
            span, axes = (k, depths) if along_k else (n, columns)
            if isinstance(request, Split):
                spans = span.parts(request.cuts)
            else:
                spans = [span.factored([x.index for x in axes].index(request.index), request.radix)]
            for span in spans:
                yield from self.over(span, n) if along_k else self.over(k, span)

    def contraction(
        self, k_start: int, depths: nests.Axes, depth: Expr, n_start: int, columns: nests.Axes
    ) -> nests.Contraction:
        node, (a, b) = self.node, self.node.operands
        *outer, rows = (
            nests.counting("m", size, valid) for size, valid in zip(node.shape, node.valid[:-1])
        )
        batch = [ZERO if axis.hi is ONE else axis.index.expr for axis in outer]
        axes = (*(axis for axis in outer if axis.hi is not ONE), rows, *depths, *columns)
        m, k = rows.index.expr, nests.position(depths) + k_start
        n = nests.position(columns) + n_start
        # The last run of the inner digits may reach past the end of K.
        overrun = elements.unproved([k - k_start], [depth]) if len(depths) > 1 else ()

        is_last = n_start + nests.capacity(columns) >= node.shape[-1]

        def operand(tile: ir.Tile, point: Point) -> nests.Value:
            reader = _Operand(self.storage, axes, depths, columns, tile in self.decoded)
            reader.room = self.result.sizes[-1].const - n_start if is_last else 0
            if not self.is_refined:
                reader.factorable.clear()
            stretched = [ZERO if size == 1 else i for i, size in zip(batch, tile.shape)]
            value = reader.read(tile, (*stretched, *point), [False] * len(batch) + [True, True])
            remarks.note("nest", self.storage.position, reader.computed)
            return elements.limited(value, overrun)

        # The weights go first, since their layout matters most.
        right = operand(b, (k, n))
        if len(columns) > 1:
            # The digits of N may overrun the valid columns, but nothing reads those totals.
            right = _assuming(nests.Limit(n, node.valid[-1]), right)
        term = nests.Apply(node.dtype, "dot", (operand(a, (m, k)), right))
        total = nests.Access(node.dtype, self.result.buffer, self.result.offset([*batch, m, n]))
        return nests.Contraction(
            axes,
            (nests.Output(total, term, "add", "reduce"),),
            along=axes.index(depths[0]),
            k_digits=len(depths),
            is_ordered=node.dtype.is_float and b not in self.decoded,
            initial=total if k_start else None,
        )


class _Operand(Elements):
    """The elements of an operand, for which the axes of K and N can be factored or split."""

    def __init__(
        self, storage: Storage, axes: nests.Axes, k: nests.Axes, n: nests.Axes, is_decoded: bool
    ) -> None:
        super().__init__(storage, {axis.index for axis in axes})
        self.k, self.n, self.is_decoded = k, n, is_decoded
        self.room = 0  # The totals have so many columns, into which the digits of N may overrun.
        self.factorable = {x.index: x for side in (k, n) if len(side) < _MAX_DIGITS for x in side}

    def divided(self, e: Expr, divisor: int) -> tuple[Expr, Expr] | None:
        if found := super().divided(e, divisor):
            return found
        _, rest = elements.separated(e, divisor)
        for index, axis in self.factorable.items():
            step, lower = rest.split(index)
            weight = step.value or 0
            if weight > 0 and divisor % weight == 0 and lower.lo >= 0 and lower.hi < weight:
                radix = divisor // weight
                columns = -(-axis.capacity // radix) * radix * nests.capacity(self.n[1:])
                may_overrun = axis is self.k[0] or (axis is self.n[0] and columns <= self.room)
                if may_overrun or axis.capacity % radix == 0:
                    raise _Factor(index, radix)
        return None

    def across_parts(self, tile: ir.Concat, point: Point, cuts: Sequence[int]) -> nests.Value:
        axis, i, count = tile.axis, point[tile.axis], len(tile.operands)
        index = (i - i.const).atom
        whole = [side[0].index for side in (self.k, self.n) if len(side) == 1]
        splits = index in whole and index in self.factorable and count <= _MAX_PARTS
        splits = splits and all((cut - i.const) % _CUT == 0 for cut in cuts[1:-1])
        are_alike = len({part.shape[axis] for part in tile.operands}) == 1
        selects = self.factorable and self.is_decoded and are_alike and count <= MAX_CODES
        # The parts of K can share their loads, but those of N are better off as separate products.
        selects = selects and not (splits and index is self.n[0].index)
        if selects and (found := self.divided(i, cuts[1])):
            number, place = found
            inner = (*point[:axis], place, *point[axis + 1 :])
            return selected(number, [self.read(part, inner) for part in tile.operands])
        if splits and isinstance(index, Sym):
            raise Split(index, [cut - i.const for cut in cuts[1:-1]])
        return super().across_parts(tile, point, cuts)


def _assuming(limit: nests.Limit, value: nests.Value) -> nests.Value:
    """A simpler value that is the same wherever `limit` holds. Its reads keep their checks."""

    def simplified(part: nests.Value) -> nests.Value:
        if isinstance(part, nests.Within):
            shift = part.limit.place - limit.place
            if at_most(0, shift) and at_most(limit.size + shift, part.limit.size):
                remarks.note("technique", None, "unchecked columns")
                return nests.Const(Type.BOOL, True)
        elif isinstance(part, nests.Apply) and part.op in ("select", "and"):
            return simplifying.apply(part.dtype, part.op, part.operands)
        return part

    simpler: nests.Value = rewriting.Rewriter(simplified)(value)
    return simpler


def selected(number: Expr, values: Sequence[nests.Value]) -> nests.Value:
    """`values[number]`, in a form that folds once the number is known."""

    def either(otherwise: nests.Value, k: int) -> nests.Value:
        test = nests.Within(Type.BOOL, nests.Limit(number - k, ONE))
        return nests.Apply(otherwise.dtype, "select", (test, values[k], otherwise))

    return functools.reduce(either, range(1, len(values)), values[0])
