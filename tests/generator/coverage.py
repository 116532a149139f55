"""Says what compiling a program exercised, from the remarks that the compiler made."""

from pypto.backends.cpu import target
from pypto.backends.cpu.matmul.nodes import Layout, Stream
from pypto.ir import nests
from pypto.ir import tile as ir

# The suite's programs must show all of these: a kind of node in the buffer IR by its class, a pass
# that changed a program by its module, and the facts that `features` and the harness name.
REQUIRED = {
    *("Allocate", "HostCall", "Sort", "Contraction", "MicroKernel", "Stream"),
    *(layout.value for layout in Layout),
    *("hoisted pack", "passes", "lag", "split parts", "overrun", "loops.interchange"),
    *("tile.forwarding", "tile.inspection", "tile.prepacking", "tile.splitting", "tile.zeroing"),
    *("loops.blocking", "loops.collapsing", "loops.merging", "loops.epilogues"),
    *("tile.store_forwarding", "merged along m", "merged along n", "merged along k"),
    *("fused", "inspected", "threaded", "ragged"),
    *("aliased", "fault", "fp64", "jit", "recorded", "strided", "tile.strides"),
    *("bit field", "words as bytes", "varying shifts", "unchecked columns", "woven totals"),
    *("depthwise", "rejoined", "split scatter", "repeated loads"),
    *["table", "short lookup", "small bias", "hasty rounding"] * target.current().has("avx2"),
}
# These seeds show what the first ones do not.
RARE = (34, 35, 60, 83, 155, 166, 206, 272, 380, 1196, 1250, 2033)


def _traits(node):
    yield type(node).__name__
    if isinstance(node, Stream):
        yield node.layout.value
        if 0 < node.dot.bias < 128:
            yield "small bias"
    elif type(node) is nests.Contraction:
        if node.initial:
            yield "split parts"
        shifts = (x for x in nests.values(node.factors) if getattr(x, "op", None) == "shr")
        if any(type(x.operands[1]) is not nests.Const for x in shifts):
            yield "varying shifts"
        # Both operands are zero where the digits of K run past its end.
        tests = (x.limit.place for x in nests.values(node.factors[:1]) if type(x) is nests.Within)
        if len(node.k) > 1 and nests.position(node.k) in tests:
            yield "overrun"


def features(remarks):
    found, before = set(), None
    for kind, _, detail in remarks:
        if kind == "pass":
            module, result = detail
            # A pass counts if the kinds of node or their order differ after it.
            nodes = list(ir.walk(result.body))
            after = [(type(node), getattr(node, "parallel", None)) for node in nodes]
            if before not in (None, after):
                found.add(".".join(module.split(".")[-2:]))
            before = after
            found.update("strided" for ref in result.params if ref.steps)
            if isinstance(result, nests.Program):
                found.update(trait for node in nodes for trait in _traits(node))
        elif kind == "technique":
            found.add(detail)
        elif kind == "nest":
            # One operation may be several maps, so these must come from different lines.
            if len({tile.position for tile in detail if isinstance(tile, ir.Map)}) > 1:
                found.add("fused")
        elif kind == "tiles":
            found.update(f"merged along {axis}" for axis in detail[1])
        elif kind == "threads":
            loop, least = detail
            if loop.may_be_parallel and loop.count.hi >= least:
                found.add("threaded" if loop.parallel else "inspected")
    return found
