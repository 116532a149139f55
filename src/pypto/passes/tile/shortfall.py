"""Checks the accesses to buffers of which only the first elements exist.

The arguments of a recorded function are raw memory, and may be smaller than declared. The launch
pads a copy of such an argument, and runs a version of the function that has these checks.
"""

import dataclasses
from collections.abc import Mapping, Sequence, Set

from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.types import Type
from pypto.passes.tile import dead_code


def checked(
    function: ir.Function, present: Mapping[ir.Buffer, int], packed: Set[ir.Buffer]
) -> ir.Function:
    """`present` counts the elements that exist. For `packed` buffers, errors count 4-bit codes."""
    live = set(ir.walk(dead_code.run(function).body))
    # A gather reads only what its indices name, however much of its table is loaded.
    read = {x for node in live for x in ir.inputs(node)[isinstance(node, ir.Gather) :]}
    sites = list(function.sites)

    def expand(node: ir.Node) -> list[ir.Node]:
        access = node.operands[0] if isinstance(node, ir.Gather) else node
        if (
            not isinstance(access, ir.Load | ir.Store | ir.Scatter)
            or access.ref.buffer not in present
            or node not in (read if isinstance(node, ir.Load) else live)
        ):
            return [node]
        build, buffer = Builder(), access.ref.buffer
        build.sites, size = sites, expr(present[buffer])
        last, box = _last_element(build, node, access)
        subject = f"the elements of {repr(buffer.name) if buffer.name else 'an argument'}"
        op = "read" if isinstance(access, ir.Load) else "write"
        site = ir.Site("argument", op, subject, node.position)
        shown = (2 * last + 1, 2 * size) if buffer in packed else (last, size)
        build.check(site, [(size, last), *box], *shown)
        for new in build.root.nodes:
            new.position = node.position and ir.Position(*node.position)
        return [*build.root.nodes, node]

    return dataclasses.replace(
        function, body=rewriting.expanded(function.body, expand), sites=sites
    )


def _last_element(
    build: Builder, node: ir.Node, access: ir.Load | ir.Store | ir.Scatter
) -> tuple[Expr, Sequence[Expr]]:
    """The highest row-major position that `node` touches, and a box that it needs to touch any."""
    ref = access.ref
    if isinstance(access, ir.Scatter):
        origin = [ZERO] * len(ref.shape)
        return _last_indexed(build, access, access.indices, ref, origin, ref.shape)
    valid = access.valid if isinstance(access, ir.Load) else access.value.valid
    stops = [scalar.minimum(a + n, size) for a, n, size in zip(access.offsets, valid, ref.shape)]
    if isinstance(node, ir.Gather):
        return _last_indexed(build, node, node.operands[1:], ref, access.offsets, stops)
    last = sum(((stop - 1) * stride for stop, stride in zip(stops, ref.strides)), start=ZERO)
    return last, [stop - scalar.maximum(start, 0) for start, stop in zip(access.offsets, stops)]


def _last_indexed(
    build: Builder,
    node: ir.Gather | ir.Scatter,
    indices: Sequence[ir.Tile],
    ref: ir.Ref,
    origin: Sequence[Expr],
    stops: Sequence[Expr],
) -> tuple[Expr, Sequence[Expr]]:
    """The indices count from `origin`, and reach memory only before `stops`."""

    def number(e: Expr) -> ir.Tile:
        return build.splat(e, Type.I64, [1] * len(node.shape))

    flat = build.splat(0, Type.I64, node.shape, node.valid)
    tests = []
    for index, start, stop, stride in zip(indices, origin, stops, ref.strides):
        place = build.map("add", build.convert(index, Type.I64), number(start))
        flat = build.map("add", flat, build.map("mul", place, number(stride)))
        tests.append(build.map("le", number(scalar.maximum(start, 0)), place))
        tests.append(build.map("lt", place, number(stop)))
    for test in tests:
        flat = build.map("select", test, flat, -1, valid=node.valid)
    return build.extreme("max", flat), node.valid
