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
from pypto.ir.expr import ONE, ZERO
from pypto.ir.types import Type

_MAX_TAPS = 64  # Each has its own code.
_LEAST_CHANNELS = 4


def fits(node: nests.Contraction) -> bool:
    b = node.factors[1]
    main = operands.main_access(b, node.axes)
    if not (main and node.batch and node.m.hi is ONE and node.total.dtype is Type.F32):
        return False
    channel, points = node.batch[-1], nests.capacity([*node.k, *node.n])
    has_windows = operands.bytes_read(b, (*node.k, *node.n)) < points * main.dtype.size
    return (
        operands.distance(main, channel) == main.dtype.size
        and channel.capacity >= _LEAST_CHANNELS
        and nests.capacity(node.k) <= _MAX_TAPS
        and all(axis.hi.value == axis.capacity for axis in node.k)
        and (has_windows or any(axis.capacity > 1 for axis in node.k[:-1]))
    )


def emit(scopes: Scopes, node: nests.Contraction) -> None:
    remarks.note("technique", node.position, "depthwise")
    (*outer, channel), total, size = node.batch, node.total, Type.F32.size
    first_row = operands.specialiser({node.m.index: ZERO})
    a, b = (first_row(operands.converted(x, Type.F32)) for x in node.factors)
    axes = (*outer, *node.k, channel)
    buffer = scopes.local("taps", Type.F32, nests.capacity(axes))
    taps = nests.Access(Type.F32, buffer, nests.position(axes) * size)
    scopes.emit(nests.Nest(axes, (nests.Output(taps, a),)))

    # The sums have the place of the totals, but for the last two axes, which are swapped.
    pitch, buffer = total.stride(channel).const, scopes.local("sums", Type.F32, total.buffer.size or 0)

    def swapped(value: nests.Value) -> nests.Value:
        if not (isinstance(value, nests.Access) and value.buffer is total.buffer):
            return value
        offset = ZERO + value.offset.const * channel.capacity
        for index in value.offset.syms:
            stride = value.offset.split(index)[0].const
            stride = (
                size if stride == pitch else stride * (channel.capacity if stride < pitch else 1)
            )
            offset += index.expr * stride
        return nests.Access(Type.F32, buffer, offset)

    total = first_row(total)
    result: nests.Value = first_row(node.initial) if node.initial else nests.Const(Type.F32, 0.0)
    for tap in map(operands.specialiser, operands.unrollings(node.k)):
        result = nests.Apply(Type.F32, "fma", (tap(taps), tap(b), result))
    axes, sums = (*outer, *node.n, channel), swapped(total)
    assert isinstance(sums, nests.Access)
    scopes.emit(nests.Nest(axes, (nests.Output(sums, result),)))
    rest = node.epilogue or nests.Nest((*node.batch, *node.n), (nests.Output(total, total),))
    reading = rewriting.Rewriter(swapped)
    outputs = tuple(out._replace(value=reading(out.value)) for out in rest.outputs)
    scopes.emit(dataclasses.replace(rest, outputs=outputs))
