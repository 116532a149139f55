"""Turns a depthwise convolution whose channels lie side by side into a nest along the channels.

    contraction c, m = 1, k, n: t[c, n] = sum(w[c, k] * x[n + k, c])

    nest k, c: taps[k, c] = w[c, k]
    nest n, c: sums[n, c] = fma(taps[2, c], x[n + 2, c], fma(taps[1, c], x[n + 1, c], ...))

Each channel is a product of its own, with one row, so no other route has anything to share. Their
vectors would run across the channels' stride, and gather every element.
"""

import dataclasses

from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.scopes import Scopes
from pypto.ir import nests, remarks, rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO
from pypto.ir.prover import at_most
from pypto.ir.types import Type

_MAX_TAPS = 64  # Each has its own code.
_LEAST_CHANNELS = 4


def fits(node: nests.Contraction) -> bool:
    main = operands.main_access(node.factors[1], node.axes)
    if not (main and node.batch and node.m.hi is ONE and node.total.dtype is Type.F32):
        return False
    channel, tap, position = node.batch[-1], node.k[-1], node.n[-1]
    # Windows overlap, whereas in a matrix a step along one axis passes the whole of the other.
    has_windows = all(
        at_most(main.stride(x), main.stride(y) * (y.capacity - 1))
        for x, y in ((tap, position), (position, tap))
    )
    return (
        operands.distance(main, channel) == main.dtype.size
        and channel.capacity >= _LEAST_CHANNELS
        and nests.capacity(node.k) <= _MAX_TAPS
        and all(axis.hi.value == axis.capacity for axis in node.k)
        # A plain product must keep the bits of its dot, and only that of BF16 is not an FMA.
        and (has_windows or node.factors[1].dtype is not Type.BF16)
    )


def emit(scopes: Scopes, node: nests.Contraction) -> None:
    remarks.note("technique", node.position, "depthwise")
    *outer, channel = node.batch
    first_row = operands.specialiser({node.m.index: ZERO})
    a, b = (first_row(operands.converted(x, Type.F32)) for x in node.factors)
    axes = (*outer, *node.k, channel)
    buffer = scopes.local("taps", Type.F32, nests.capacity(axes))
    taps = nests.Access(Type.F32, buffer, nests.position(axes) * Type.F32.size)
    scopes.emit(nests.Nest(axes, (nests.Output(taps, a),)))

    total = first_row(node.total)
    in_sums = _channels_last(total, channel, scopes.local("sums", Type.F32, total.buffer.size or 0))
    result: nests.Value = first_row(node.initial) if node.initial else nests.Const(Type.F32, 0.0)
    for tap in map(operands.specialiser, operands.unrollings(node.k)):
        result = nests.Apply(Type.F32, "fma", (tap(taps), tap(b), result))
    scopes.emit(nests.Nest((*outer, *node.n, channel), (nests.Output(in_sums(total), result),)))

    # Without an epilogue, the sums are copied to where the product's users expect them.
    rest = node.epilogue or nests.Nest((*node.batch, *node.n), (nests.Output(total, total),))
    outputs = tuple(out._replace(value=in_sums(out.value)) for out in rest.outputs)
    scopes.emit(dataclasses.replace(rest, outputs=outputs))


def _channels_last(total: nests.Access, channel: nests.Axis, sums: ir.Buffer) -> rewriting.Rewriter:
    """Turns each access of the totals, `[..., c, n]`, into one of `sums[..., n, c]`."""
    pitch = total.stride(channel).const

    def moved(stride: int) -> int:
        if stride == pitch:
            return Type.F32.size
        return stride * channel.capacity if stride < pitch else stride

    def change(value: nests.Value) -> nests.Value:
        if not (isinstance(value, nests.Access) and value.buffer is total.buffer):
            return value
        terms = (x.expr * moved(value.offset.split(x)[0].const) for x in value.offset.syms)
        return nests.Access(Type.F32, sums, sum(terms, ZERO + moved(value.offset.const)))

    return rewriting.Rewriter(change)
