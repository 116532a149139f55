"""Reads codes that are packed into words along K as the bytes that those words consist of.

    k = (w < 4, j < 8):     b = (words[w] >> 4 * j) & 15

    k = (w < 16, j < 2):    b = (bytes[w] >> 4 * j) & 15

A run along K is then four times as long, so that even a small group of weights fills a vector.
"""

import dataclasses
import functools

from pypto.backends.cpu.matmul import blocks, operands
from pypto.ir import nests, remarks, rewriting
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.types import Type
from pypto.passes.bufferize import contractions, simplifying
from pypto.passes.bufferize.fields import Field


def as_bytes(node: nests.Contraction) -> nests.Contraction:
    """Gives `node` itself, unless all bytes of a word are decoded alike."""
    (a, b), main = node.factors, operands.main_access(node.factors[1], (*node.k, *node.n))
    if main is None or node.is_ordered or operands.selectors(b, node.k, main) != node.k[-1:]:
        return node
    (*outer, word, code), size = node.k, main.dtype.size
    if size == 1 or main.stride(word) is not expr(size) or code.capacity % size:
        return node
    byte = nests.counting("k", word.capacity * size, word.hi * size)
    part = nests.counting("k", code.capacity // size, expr(code.capacity // size))

    same = rewriting.numbering()

    def factors(w: Expr, j: Expr, further: Expr) -> list[nests.Value]:
        at = operands.specialiser({word.index: w, code.index: j})
        return [same(at(a)), same(_narrowed(same(at(b)), same(at(main)), further))]

    # The first word shows what the new operands should be. All codes must then bear that out.
    terms = [factors(ZERO, expr(j), byte.index.expr)[1] for j in range(part.capacity)]
    left = factors(ZERO, nests.position([byte, part]), ZERO)[0]
    right = contractions.selected(part.index.expr, terms)
    for j in range(code.capacity):
        which, rest = divmod(j, part.capacity)
        at = operands.specialiser(
            {byte.index: word.index.expr * size + which, part.index: expr(rest)}
        )
        if factors(word.index.expr, expr(j), ZERO) != [same(at(left)), same(at(right))]:
            return node
    remarks.note("technique", node.position, "words as bytes")
    if part.capacity == 1:
        left = operands.specialiser({part.index: ZERO})(left)
    digits = (*outer, byte, part) if part.capacity > 1 else (*outer, byte)
    return blocks.with_factors(blocks.with_axes(node, k=digits), left, right)


def _narrowed(root: nests.Value, word: nests.Access, further: Expr) -> nests.Value:
    """`root`, with each field that lies in one byte of `word` read from so many bytes further."""

    # The widest match wins, so this goes from the root down, unlike a `Rewriter`.
    @functools.cache
    def visit(value: nests.Value) -> nests.Value:
        field = _field(value, word)
        if field and field.shift % 8 + field.bits <= 8:
            offset = word.offset + further + field.shift // 8
            source = dataclasses.replace(word, dtype=Type.U8, offset=offset)
            return field._replace(source=source, shift=field.shift % 8).value(value.dtype)
        if isinstance(value, nests.Apply):
            return simplifying.apply(value.dtype, value.op, tuple(map(visit, value.operands)))
        if isinstance(value, nests.Access):
            lookups = (x._replace(place=visit(x.place)) for x in value.lookups)
            return dataclasses.replace(value, lookups=tuple(lookups))
        return value

    return visit(root)


def _field(value: nests.Value, word: nests.Value) -> Field | None:
    """The bits of `word` that `value` is, if shifts and masks take them out."""
    width, is_signed = 8 * value.dtype.size, value.dtype.kind == "i"
    match value:
        case nests.Access() if value is word and value.dtype.is_integer:
            return Field(word, 0, width, is_signed)
        case nests.Apply(
            op="shr",
            operands=(
                nests.Apply(op="shl", operands=(x, nests.Const(number=up))),
                nests.Const(number=down),
            ),
        ) if x is word and 0 <= up <= down < width:
            return Field(word, int(down - up), width - int(down), is_signed)
        case nests.Apply(op="shr" | "and", operands=(x, nests.Const() as constant)):
            inner, number = _field(x, word), int(constant.number)
            is_mask = value.op == "and" and (number + 1).bit_count() == 1
            if inner and value.op == "shr" and 0 <= number < inner.bits:
                return inner._replace(shift=inner.shift + number, bits=inner.bits - number)
            if inner and is_mask and 0 < number < 2**inner.bits:
                return inner._replace(bits=number.bit_length(), is_signed=False)
    return None
