"""The passes, in order."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

from pypto import _switches
from pypto.ir import nest_verifier, nests, remarks, verifier
from pypto.ir import tile as ir
from pypto.passes import (
    accumulating,
    aliasing,
    blocking,
    checks,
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

_Level = TypeVar("_Level", ir.Function, nests.Program)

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


def made_by(name: str, result: _Level) -> _Level:
    """The result of every pass comes through here, for the verifier and for `explain`."""
    if _switches.verify_ir():
        if isinstance(result, ir.Function):
            verifier.verify(result)
        else:
            nest_verifier.verify(result)
    remarks.note("pass", None, (name, result))
    return result


def _through(passes: Iterable[Callable[[_Level], _Level]], subject: _Level) -> _Level:
    for run in passes:
        subject = made_by(run.__module__, run(subject))
    return subject


def simplify(
    function: ir.Function, pattern: aliasing.Pattern, *, paged: bool = False
) -> ir.Function:
    """The passes that every code generator starts with. `paged` adds `staging`."""
    function = made_by(aliasing.__name__, aliasing.apply(function, pattern))
    return _through((x for x in _TILE_PASSES if paged or x is not staging.run), function)


def bufferize(function: ir.Function, multiply: lowering.Multiply) -> nests.Program:
    """The step from the tile IR to the buffer IR, for every code generator."""
    # This comes last, since the other passes see better through one scatter than through its parts.
    function = _through([accumulating.run], function)
    return made_by(lowering.__name__, lowering.run(function, multiply))


def lower(function: ir.Function, pattern: aliasing.Pattern, panel: int) -> nests.Program:
    """`panel` is the number of columns that the back end's matmul writes at a time."""
    function = simplify(function, pattern, paged=True)
    # Splitting precedes inspection, since a copy would lose what that puts on a loop.
    function = _through([splitting.run, inspection.run, checks.run], function)
    program = bufferize(function, functools.partial(matmuls.lower, panel=panel))
    return _through(_NEST_PASSES, program)
