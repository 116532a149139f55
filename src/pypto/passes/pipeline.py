"""The passes, in order."""

import functools
from collections.abc import Callable

from pypto import _switches
from pypto.ir import nest_verifier, nests, remarks, verifier
from pypto.ir import tile as ir
from pypto.passes import (
    aliasing,
    blocking,
    collapsing,
    copies,
    dead_code,
    forwarding,
    inspection,
    lowering,
    matmuls,
    merging,
    splitting,
    staging,
    strips,
    updates,
    widening,
    zeroing,
)

_TILE_PASSES: tuple[Callable[[ir.Function], ir.Function], ...] = (
    # First, since everything after it sees through variables and first iterations.
    forwarding.run,
    widening.run,
    staging.run,
    dead_code.run,
    updates.run,
    copies.run,
    # After dead loads are gone, since only a read makes zeros necessary.
    zeroing.run,
)
_NEST_PASSES: tuple[Callable[[nests.Program], nests.Program], ...] = (
    # Before blocking, which gives the nests of a group different ranges.
    merging.run,
    strips.run,
    blocking.run,
    # After blocking, whose loops are worth collapsing too.
    collapsing.run,
)


def simplify(
    function: ir.Function, pattern: aliasing.Pattern, *, paged: bool = False
) -> ir.Function:
    """The passes that every code generator starts with. `paged` adds `staging`."""
    check = _switches.verify_ir()
    function = aliasing.apply(function, pattern)
    for tile_pass in _TILE_PASSES:
        if tile_pass is staging.run and not paged:
            continue
        if check:
            verifier.verify(function)
        function = tile_pass(function)
        remarks.note("pass", None, (tile_pass.__module__, function))
    if check:
        verifier.verify(function)
    return function


def lower(function: ir.Function, pattern: aliasing.Pattern, panel: int) -> nests.Program:
    """`panel` is the number of columns that the back end's matmul writes at a time."""
    check = _switches.verify_ir()
    # Splitting first, since a copy would lose what inspection puts on a loop.
    function = inspection.run(splitting.run(simplify(function, pattern, paged=True)))
    if check:
        verifier.verify(function)
    program = lowering.run(function, functools.partial(matmuls.lower, panel=panel))
    remarks.note("pass", None, (lowering.__name__, program))
    for nest_pass in _NEST_PASSES:
        if check:
            nest_verifier.verify(program)
        program = nest_pass(program)
        remarks.note("pass", None, (nest_pass.__module__, program))
    if check:
        nest_verifier.verify(program)
    return program
