"""Prepares the results of a kernel: its last parameters, which are new memory with any contents.

    declare y                      store result[0:4] = 0
    store y[0:2] = x         =>    store result[0:2] = x
    store result = load y

A local that is only copied to a result lives there instead. A result gets zeros first, unless the
kernel surely writes all of it before any read.
"""

import dataclasses
from collections.abc import Sequence

from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass
from pypto.passes.tile import dead_code, forwarding, zeroing


@compiler_pass
def run(function: ir.Function, count: int) -> ir.Function:
    results = function.params[len(function.params) - count :]
    for result in results:
        function = _in_place(function, result)
    # Forwarding sees through variables, but turns the tails of an unrolled loop into branches.
    bodies = function.body, dead_code.run(forwarding.run(function)).body
    unwritten = (ref for ref in results if not any(zeroing.is_overwritten(x, ref) for x in bodies))
    zeros = [x for ref in unwritten for x in _zeros(function, ref)]
    return dataclasses.replace(function, body=[*zeros, *function.body])


def _zeros(function: ir.Function, result: ir.Ref) -> list[ir.Node]:
    """They count as the work of the first line that needs them."""
    at = next((x.position for x in ir.accesses(function.body, result.buffer)), None)
    return zeroing.zero(result, [ZERO] * len(result.shape), result.shape, at)


def _covers(ref: ir.Ref, offsets: Sequence[Expr], valid: Sequence[Expr], whole: ir.Ref) -> bool:
    is_as_large = scalar.product(ref.shape) is scalar.product(whole.shape)
    return is_as_large and set(offsets) == {ZERO} and all(map(at_most, ref.shape, valid))


def _in_place(function: ir.Function, result: ir.Ref) -> ir.Function:
    body = function.body
    match ir.accesses(body, result.buffer):
        case [ir.Store(value=ir.Load() as load, combine=None) as copy] if {load, copy} <= {*body}:
            local = load.ref.buffer
        case _:
            return function
    first, *others = uses = ir.accesses(body, local)
    if not (
        isinstance(first, ir.Declare)
        and first in body
        and uses[-1] is load
        and all(isinstance(x, ir.Load | ir.Store | ir.Scatter) for x in others)
        and not any(getattr(x, "assigned", False) for x in others)
        and scalar.product(first.ref.shape) is scalar.product(result.shape)
        and load.ref.shape == copy.ref.shape
        and _covers(load.ref, load.offsets, load.valid, result)
        and set(copy.offsets) == {ZERO}
    ):
        return function
    kept = [node for node in body if node is not first and node is not copy]
    return rewriting.renamed(dataclasses.replace(function, body=kept), {local: result.buffer})
