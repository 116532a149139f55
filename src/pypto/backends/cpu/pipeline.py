"""The passes of the CPU back end, in order."""

from pypto.backends.cpu.matmul import lowering as contractions
from pypto.backends.cpu.matmul import orientation
from pypto.backends.cpu.target import Target
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.passes.bufferize import lowering
from pypto.passes.loops import blocking, collapsing, epilogues, interchange, merging
from pypto.passes.tile import (
    accumulating,
    aliasing,
    checks,
    coarsening,
    copies,
    dead_code,
    flattening,
    forwarding,
    inspection,
    prepacking,
    splitting,
    store_forwarding,
    strides,
    tiling,
    updates,
    zeroing,
)


def lower(function: ir.Function, pattern: aliasing.Pattern, target: Target) -> nests.Program:
    function = aliasing.apply(function, pattern)
    # The later passes count on this one to see through variables and first iterations.
    function = forwarding.run(function)
    function = dead_code.run(function)
    function = flattening.run(function, pattern.spacings)
    function = tiling.run(function)
    function = store_forwarding.run(function)
    function = dead_code.run(function)
    function = coarsening.run(function)
    # Every load has a say in the layout of a constant, so dead ones must be gone.
    function = prepacking.run(function, pattern.constants)
    function = updates.run(function)
    function = copies.run(function)
    # Only a read makes zeros necessary, so dead loads must be gone.
    function = zeroing.run(function)
    function = splitting.run(function)
    function = inspection.run(function)
    function = checks.run(function)
    # The passes above see better through one scatter than through its parts.
    function = accumulating.run(function)
    function = strides.run(orientation.run(function), pattern.spacings)

    program = lowering.run(function, for_cpu=True)

    # An epilogue is one nest, so its parts must have been merged.
    program = merging.run(program)
    program = epilogues.run(program)
    program = contractions.run(program, target)
    # Packing joins the nest that computes the operand. Blocking would give them different ranges.
    program = merging.run(program)
    program = blocking.run(program)
    # The loops over blocks are worth moving outwards and collapsing too.
    program = interchange.run(program)
    return collapsing.run(program)
