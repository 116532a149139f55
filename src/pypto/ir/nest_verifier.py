"""Checks the invariants of the buffer IR."""

import dataclasses
from collections.abc import Sequence

from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.types import Type
from pypto.ir.verifier import InvalidIR, check_primitive, require


def verify(program: nests.Program) -> None:
    _block(program.body, {*program.dims, *program.locals, *(ref.buffer for ref in program.params)})


def _block(nodes: Sequence[ir.Node], outer: set[object]) -> None:
    visible = set(outer)
    for node in nodes:
        try:
            _node(node, visible)
        except InvalidIR as error:
            raise InvalidIR(f"{type(node).__name__} from {node.position}: {error}") from None
        own = {node.index, *node.locals} if isinstance(node, nests.For) else set()
        for inner in ir.blocks(node):
            _block(inner, visible | own)
        if isinstance(node, nests.Let | nests.Allocate):
            visible.add(node.sym if isinstance(node, nests.Let) else node.ref.buffer)


def _affine(e: Expr, indices: Sequence[Sym], visible: set[object]) -> None:
    rest, coefficients = nests.affine(e, indices)
    known = all(visible.issuperset(part.syms) for part in (rest, *coefficients))
    require(known, f"{e} is out of scope, or not affine in the indices")


def _node(node: ir.Node, visible: set[object]) -> None:
    require(not isinstance(node, ir.Tile), "is left over from the tile IR")
    require(visible.issuperset(nests.buffers(node)), "uses a buffer that is out of scope")
    axes = node.axes if isinstance(node, nests.Nest | nests.Sort) else ()
    axes += (node.length, node.count) if isinstance(node, nests.Sort) else ()
    fixed = [*ir.scalars(node), *(bound for axis in axes for bound in (axis.lo, axis.hi))]
    if isinstance(node, nests.Contraction) and node.epilogue:
        _node(node.epilogue, visible)
        node = dataclasses.replace(node, epilogue=None)
    varying: list[Expr] = []
    for value in nests.values([*nests.operands(node), *nests.targets(node)]):
        limits: Sequence[nests.Limit] = ()
        match value:
            case nests.Index():
                varying.append(value.expr)
            case nests.Within():
                limits = [value.limit]
            case nests.Apply(op="dot"):
                require(isinstance(node, nests.Contraction), "has a dot outside a contraction")
            case nests.Apply(op="flush"):  # This rounds to BF16, and may take subnormals for zero.
                check_primitive("convert", [x.dtype for x in value.operands], Type.BF16)
            case nests.Apply(op="fma"):  # This is `a * b + c`, and may round only once.
                check_primitive("mul", [x.dtype for x in value.operands[1:]], value.dtype)
            case nests.Apply():
                check_primitive(value.op, [x.dtype for x in value.operands], value.dtype)
            case nests.Access():
                limits = value.limits
                varying.append(value.offset)
                fixed += [e for lookup in value.lookups for e in (lookup.size, lookup.stride)]
        varying += [limit.place for limit in limits]
        fixed += [limit.size for limit in limits]
    for e in fixed:
        _affine(e, [], visible)
    for e in varying:
        _affine(e, [axis.index for axis in axes], visible)
    if isinstance(node, nests.Nest):
        _outputs(node)
    elif isinstance(node, nests.Sort):
        require(node.keys.dtype is Type.I32 and not node.keys.limits, "has unfit keys")


def _outputs(nest: nests.Nest) -> None:
    for out in nest.outputs:
        require(out.target.dtype is out.value.dtype, "writes the wrong type")
        if out.mode != "store":
            require(out.combine and nest.along is not None, "has nothing to combine along")
