"""Where the totals of a block lie while it is summed, and the epilogue that takes them."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from pypto.backends.cpu.matmul.nodes import STRIP
from pypto.backends.cpu.matmul.scopes import Scopes
from pypto.ir import nests, rewriting
from pypto.ir.expr import ZERO, expr
from pypto.passes.bufferize import elements
from pypto.passes.bufferize.contractions import padded_row


@contextmanager
def finished(
    scopes: Scopes, block: nests.Contraction, *, in_strips: bool
) -> Iterator[nests.Contraction]:
    """Gives the block without its epilogue, and emits that afterwards.

    Totals that only an epilogue reads get memory for one block, which stays in the cache. So do
    those that are written `in_strips`, as by the micro-kernel, if a neighbour has part of one.
    """
    total, axes, unit = block.total, (block.m, *block.n), block.total.dtype.size
    start = nests.affine(total.offset, [axis.index for axis in block.n])[0]
    if not block.epilogue and (not in_strips or elements.separated(start, STRIP * unit)[1] is ZERO):
        yield block
        return
    epilogue = block.epilogue or nests.Nest(axes, (nests.Output(total, total),))
    pitch = expr(unit * padded_row(nests.capacity(block.n)))
    buffer = scopes.local("totals", total.dtype, block.m.capacity * pitch.const // unit)
    offset = block.m.index.expr * pitch + nests.position(block.n) * unit
    own = nests.Access(total.dtype, buffer, offset)
    if block.initial:
        scopes.emit(nests.Nest(axes, (nests.Output(own, block.initial),)))
    outputs = (block.outputs[0]._replace(target=own),)
    yield dataclasses.replace(block, outputs=outputs, initial=block.initial and own, epilogue=None)

    def moved(value: nests.Value) -> nests.Value:
        if not (isinstance(value, nests.Access) and value.buffer is total.buffer):
            return value
        strides = {axis: value.stride(axis) for axis in epilogue.axes if axis.capacity > 1}
        strides |= {axis: pitch for axis in strides if strides[axis] is total.stride(block.m)}
        terms = (axis.index.expr * stride for axis, stride in strides.items())
        return nests.Access(total.dtype, buffer, sum(terms, ZERO))

    reading = rewriting.Rewriter(moved)
    results = tuple(out._replace(value=reading(out.value)) for out in epilogue.outputs)
    scopes.emit(dataclasses.replace(epilogue, outputs=results))
