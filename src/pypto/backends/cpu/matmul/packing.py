"""Emits the nests that put operands where the kernels can read them as units.

They are ordinary nests over the operand's own expression, so they absorb whatever it does: casts,
scales, nibbles, page look-ups and the windows of a convolution. Both packed operands are row-major
matrices of units, with zeros past the end of K.
"""

import dataclasses
from typing import NamedTuple

from pypto.analysis import cost
from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.dots import UNIT, Dot
from pypto.backends.cpu.matmul.nodes import STRIP
from pypto.backends.cpu.matmul.scopes import Scopes
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.prover import at_most
from pypto.ir.types import LINE, Type
from pypto.passes.bufferize.contractions import padded_row

_NEAR = 64 * 1024  # A B that spans no more bytes than this is as good as packed.


class Units(NamedTuple):
    """Where the units of B lie. Strides are in bytes."""

    buffer: ir.Buffer
    offset: Expr
    unit_stride: Expr
    strip_stride: Expr


def rounded_up(e: Expr, multiple: int) -> Expr:
    return scalar.ceil_divide(e, multiple) * multiple


def rows_of_a(
    scopes: Scopes, node: nests.Contraction, member: Type, multiple: int, spare_rows: int = 0
) -> nests.Access:
    """A, with contiguous rows that are padded to a `multiple` of elements along K."""
    value, length = operands.converted(node.factors[0], member), nests.length(node.k)
    if isinstance(value, nests.Access) and not (value.limits or value.lookups or spare_rows):
        stride = operands.flat_stride(value, node.k)
        is_padded = scopes.padding.get(value.buffer, 1) % multiple == 0
        if stride is expr(member.size) and (is_padded or rounded_up(length, multiple) is length):
            return value
    with scopes.at(scopes.outermost(value, (node.m, *node.k))), scopes.early():
        packed = _stored(scopes, "packed_a", value, (node.m,), node.k, multiple, spare_rows)
    scopes.padding[packed.buffer] = multiple
    return packed


def _stored(
    scopes: Scopes,
    name: str,
    value: nests.Value,
    rows: nests.Axes,
    columns: nests.Axes,
    multiple: int = 1,
    spare_rows: int = 0,
) -> nests.Access:
    """Computes `value` into a new matrix, whose rows end in zeros up to a `multiple`."""
    dtype, size = value.dtype, value.dtype.size
    width = -(-nests.capacity(columns) // multiple) * multiple
    pitch = UNIT * padded_row(-(-width * size // UNIT))
    buffer = scopes.local(name, dtype, (nests.capacity(rows) + spare_rows) * pitch // size)
    start = nests.position(rows) * pitch
    target = nests.Access(dtype, buffer, start + nests.position(columns) * size)
    main = operands.main_access(value, (*rows, *columns))
    unrolled = operands.selectors(value, columns, main) or operands.selectors(value, rows, main)
    _copy(scopes, target, value, (*rows, *columns), unrolled)
    length = nests.length(columns)
    if (end := rounded_up(length, multiple)) is not length:
        pad = nests.counting("pad", multiple - 1, end - length)
        past = nests.Access(dtype, buffer, start + (length + pad.index.expr) * size)
        _copy(scopes, past, nests.Const(dtype, 0), (*rows, pad), ())
    return target


def _copy(
    scopes: Scopes, target: nests.Access, value: nests.Value, axes: nests.Axes, unrolled: nests.Axes
) -> None:
    """One nest, with an output for each value of the `unrolled` digits."""
    rolled = tuple(axis for axis in axes if axis not in unrolled)
    if any(at_most(axis.hi, 0) for axis in rolled):
        return
    specialisers = map(operands.specialiser, operands.unrollings(unrolled))
    scopes.emit(nests.Nest(rolled, tuple(nests.Output(x(target), x(value)) for x in specialisers)))


def b_in_place(node: nests.Contraction, dot: Dot) -> Units | None:
    """B itself, if it lies as the micro-kernel wants it, which reads whole strips."""
    b = operands.converted(node.factors[1], dot.member)
    if not isinstance(b, nests.Access) or b.limits or b.lookups or dot.is_tiled:
        return None
    base = nests.affine(b.offset, [axis.index for axis in node.axes])[0]
    if operands.lies_in_strips(b, node.k, node.n) and len(node.n) == 2:
        stride = operands.flat_stride(b, node.k[:-1] if dot.group > 1 else node.k)
        return None if stride is None else Units(b.buffer, base, stride, b.stride(node.n[0]))
    stride, columns = operands.flat_stride(b, node.k), nests.length(node.n)
    is_plain = dot.group == 1 and operands.flat_stride(b, node.n) is expr(dot.unit)
    if not is_plain or stride is None or rounded_up(columns, STRIP) is not columns:
        return None
    # Long strides would crowd the rows of a block into a few sets of the cache.
    is_near = at_most(stride, 8 * LINE) or at_most(stride * nests.capacity(node.k), _NEAR)
    return Units(b.buffer, base, stride, expr(STRIP * dot.unit)) if is_near else None


def size_of_b(node: nests.Contraction, dot: Dot, multiple: int) -> tuple[int, int]:
    """The rows of packed B, and the units in each."""
    depth = -(-nests.capacity(node.k) // multiple) * multiple
    return depth // dot.group, -(-nests.capacity(node.n) // STRIP) * STRIP | STRIP


def pack_b(scopes: Scopes, node: nests.Contraction, dot: Dot, multiple: int, into: Units) -> None:
    """Rows past the end of K are zero up to a `multiple` of elements."""
    value, k, n = operands.converted(node.factors[1], dot.member), node.k, node.n
    value = operands.biased(value, dot.bias)
    main = operands.main_access(value, (*k, *n))
    k_selectors, n_selectors = (operands.selectors(value, side, main) for side in (k, n))
    k_rolled, n_rolled = (
        tuple(axis for axis in side if axis not in (*k_selectors, *n_selectors)) for side in (k, n)
    )
    packer = _Packer(scopes, dot, multiple, into)
    in_strips = main is not None and operands.lies_in_strips(main, k_rolled, n_rolled)
    if in_strips or operands.lies_along_n(main, k_rolled[-1], n_rolled[-1]):
        unrolled = (*k_selectors, *n_selectors)
        # Units can be woven at once only from the rows that one digit steps through.
        is_even = len(k) == 1 or k[-1].capacity % dot.group == 0
        if dot.group > 1 and (n_selectors or not is_even):
            value, k, n = _staged(scopes, value, k, n)
            unrolled = ()
        packer.from_rows(value, k, n, unrolled, in_strips)
    elif dot.group == 1 and len(k) == 1 and cost.instructions([value]) <= 3:
        packer.from_rows(value, k, n, n_selectors)
    else:
        plain = nests.plain_access(operands.converted(node.factors[1], dot.member))
        if plain is None or not _has_words(plain, k):
            staged, n, k = _staged(scopes, operands.converted(node.factors[1], dot.member), n, k)
            plain = staged
        packer.from_words(plain, k, n)


def _has_words(access: nests.Access, k: nests.Axes) -> bool:
    """Whether neighbours along K can be read together."""
    if len(k) > 1 or access.stride(k[0]) is not expr(access.dtype.size):
        return False
    conditions = dataclasses.replace(access, offset=ZERO)
    return not operands.moves_with(conditions, k[0])


def _staged(
    scopes: Scopes, value: nests.Value, rows: nests.Axes, columns: nests.Axes
) -> tuple[nests.Access, nests.Axes, nests.Axes]:
    """Decodes a block in the direction in which it lies. Gives it with one digit for each axis."""
    stored = _stored(scopes, "decoded", value, rows, columns)
    row, column = (nests.counting("x", nests.capacity(x), nests.length(x)) for x in (rows, columns))
    offset = row.index.expr * stored.stride(rows[-1]) + column.index.expr * value.dtype.size
    return nests.Access(value.dtype, stored.buffer, offset), (row,), (column,)


@dataclasses.dataclass
class _Packer:
    scopes: Scopes
    dot: Dot
    multiple: int
    into: Units

    def target(self, dtype: Type, unit: Expr, n: nests.Axes, byte: Expr = ZERO) -> nests.Access:
        row = self.into.offset + unit * self.into.unit_stride
        return nests.Access(dtype, self.into.buffer, row + nests.position(n) * self.dot.unit + byte)

    def from_rows(
        self,
        value: nests.Value,
        k: nests.Axes,
        n: nests.Axes,
        unrolled: nests.Axes,
        in_strips: bool = False,
    ) -> None:
        """Vectors run along N, and the members of each unit are outputs that interleave."""
        *outer, last = k
        group, length = self.dot.group, nests.length(k)
        member = nests.counting("member", group, expr(group))
        unit = nests.counting("unit", -(-last.capacity // group), scalar.divide(last.hi, group))
        if last in unrolled or (in_strips and last.capacity <= UNIT):
            unrolled = (*(axis for axis in unrolled if axis is not last), unit)
            unrolled = unrolled if len(k) > 1 else ()
        grouped = operands.specialiser({last.index: nests.position([unit, member])})(value)
        byte = member.index.expr * self.dot.member.size
        target = self.target(value.dtype, nests.position([*outer, unit]), n, byte)
        # In strips the members of a unit already lie side by side, so they share a vector.
        unrolled += () if in_strips and last.capacity == group > 1 else (member,)
        _copy(self.scopes, target, grouped, (*outer, unit, *n, member), unrolled)
        self.finish(value if len(k) == 1 else None, k, n, length)

    def from_words(self, access: nests.Access, k: nests.Axes, n: nests.Axes) -> None:
        """The units are there already, so one transposing copy of words does it."""
        (depth,), group = k, self.dot.group
        unit = nests.counting("unit", -(-depth.capacity // group), scalar.divide(depth.hi, group))
        first = operands.specialiser({depth.index: unit.index.expr * group})(access)
        words: nests.Value = dataclasses.replace(first, dtype=self.dot.word)
        if bias := self.dot.bias:
            mask = nests.Const(Type.I32, Type.I32.fit(bias * 0x01010101))
            words = nests.Apply(Type.I32, "xor", (words, mask))
        _copy(self.scopes, self.target(words.dtype, unit.index.expr, n), words, (unit, *n), ())
        self.finish(operands.biased(access, bias), k, n, depth.hi)

    def finish(self, value: nests.Value | None, k: nests.Axes, n: nests.Axes, length: Expr) -> None:
        """Writes the unit that K ends in, and the padding. Without a value K ends between units."""
        group, dtype = self.dot.group, self.dot.member
        whole = scalar.divide(length, group)
        count = scalar.divide(rounded_up(length, self.multiple), group) - whole
        unit = nests.counting("unit", self.multiple // group, count)
        member = nests.counting("member", group, expr(group))
        place = whole * group + nests.position([unit, member])
        rest: nests.Value = nests.Const(dtype, 0)
        if value:
            moved = operands.specialiser({k[0].index: place})(value)
            rest = operands.guarded(moved, nests.Limit(place, length))
        target = self.target(dtype, whole + unit.index.expr, n, member.index.expr * dtype.size)
        _copy(self.scopes, target, rest, (unit, *n, member), (member,))
