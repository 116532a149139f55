"""Checks the invariants of the tile IR. A failure is a bug in the compiler, never in a kernel."""

import math
from collections.abc import Sequence

from pypto.ir import primitives, reshapes
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.types import Type


class InvalidIR(AssertionError):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidIR(problem)


def verify(function: ir.Function) -> None:
    visible: set[object] = {
        *function.dims,
        *function.floats,
        *(ref.buffer for ref in function.params),
    }
    _block(function.body, visible, set())


def _block(nodes: Sequence[ir.Node], outer: set[object], seen: set[object]) -> None:
    visible = set(outer)
    for node in nodes:
        try:
            _scopes(node, visible, seen)
            _tile(node) if isinstance(node, ir.Tile) else _statement(node)
        except InvalidIR as error:
            raise InvalidIR(f"{type(node).__name__} from {node.position}: {error}") from None
        sym = ir.defined(node)
        for inner in ir.blocks(node):
            _block(inner, visible | {sym}, seen)
        visible.add(node if isinstance(node, ir.For) else sym or node)


def _scopes(node: ir.Node, visible: set[object], seen: set[object]) -> None:
    identity: ir.Node | Sym = ir.defined(node) or node
    require(identity not in seen, "is defined twice")
    seen.add(identity)
    require(visible.issuperset(ir.inputs(node)), "uses a tile that is out of scope")
    for e in ir.scalars(node):
        require(visible.issuperset(e.syms), f"uses {e}, which is out of scope")
    if isinstance(node, ir.Alloc):
        visible.add(node.ref.buffer)
    elif ref := getattr(node, "ref", None):
        require(ref.buffer.size is not None or ref.buffer in visible, "uses an undeclared local")


def _stretches(tiles: Sequence[ir.Tile], shape: Sequence[int]) -> None:
    for x in tiles:
        fits = len(x.shape) == len(shape) and all(a in (1, b) for a, b in zip(x.shape, shape))
        require(fits, f"cannot stretch {x.shape} to {shape}")


def _indices(indices: Sequence[ir.Tile], rank: int, shape: Sequence[int]) -> None:
    require(len(indices) == rank, "needs one index for each axis")
    require(all(x.dtype.is_integer for x in indices), "needs integer indices")
    _stretches(indices, shape)


def check_primitive(op: str, types: list[Type], result: Type) -> None:
    if op == "select":
        typed = types == [Type.BOOL, result, result]
    elif op == "convert":
        typed = len(types) == 1 and primitives.converts(types[0], result)
    elif op == "bitcast":
        typed = [t.size for t in types] == [result.size] and Type.BOOL not in (*types, result)
    else:
        rule = primitives.PRIMITIVES[op]
        typed = types == [types[0]] * rule.arity and types[0] in rule.types
        typed = typed and result is (Type.BOOL if rule.compares else types[0])
    require(typed, f"{op} does not take {types} to {result}")


def _tile(node: ir.Tile) -> None:
    rank = len(node.shape)
    require(rank > 0 and len(node.valid) == rank, "has no axes, or not one valid extent for each")
    for size, valid in zip(node.shape, node.valid):
        require(type(size) is int and size >= 0, "has a capacity that is no size")
        require(valid.value is None or 0 <= valid.value <= size, "is valid beyond its capacity")
    x = node.operands[0] if node.operands else node
    if not isinstance(node, ir.Map | ir.Reinterpret | ir.Matmul):
        require(x.dtype is node.dtype, "changes the type")
    match node:
        case ir.Load():
            require(len(node.offsets) == len(node.ref.shape) == rank, "has the wrong rank")
            require(node.dtype is node.ref.buffer.dtype, "has the wrong type")
        case ir.Splat():
            if isinstance(node.value, Expr):
                is_passed = node.dtype.is_float and node.value.atom is not None
                require(node.dtype is Type.I64 or is_passed, "is not I64")
        case ir.Iota():
            require(node.dtype in (Type.I32, Type.I64) and 0 <= node.axis < rank, "is malformed")
        case ir.Map():
            _stretches(node.operands, node.shape)
            check_primitive(node.op, [y.dtype for y in node.operands], node.dtype)
        case ir.Window():
            require(len(node.offsets) == len(x.shape) == rank, "has the wrong rank")
        case ir.Transpose():
            require(sorted(node.axes) == list(range(len(x.shape))), "is no permutation")
        case ir.Concat():
            k = node.axis
            others = {(y.dtype, y.shape[:k], y.shape[k + 1 :]) for y in (node, *node.operands)}
            require(0 <= k < rank and len(others) == 1, "joins unlike tiles")
        case ir.Reshape():
            require(math.prod(x.shape) == math.prod(node.shape), "changes the element count")
            require(reshapes.keeps_unbounded(x.shape, node.shape), "splits an unbounded axis")
        case ir.Reinterpret():
            require(x.shape[-1] * x.dtype.size == node.shape[-1] * node.dtype.size, "splits bytes")
            require(Type.BOOL not in (x.dtype, node.dtype), "takes no BOOL")
        case ir.Reduce() | ir.Scan():
            require(node.dtype in primitives.NUMBERS and 0 <= node.axis < rank, "is malformed")
        case ir.Sort():
            require(node.dtype is Type.I32, "needs I32 keys")
        case ir.Matmul():
            y = node.operands[1]
            require(x.dtype is y.dtype in ir.FACTORS, f"takes no {x.dtype} by {y.dtype}")
            require(len(x.shape) == len(y.shape) and x.shape[-1] == y.shape[-2], "mismatches K")
        case ir.Gather():
            _indices(node.operands[1:], len(x.shape), node.shape)


def _statement(node: ir.Node) -> None:
    if isinstance(node, ir.Assign | ir.Store | ir.Scatter):
        stored = node.ref.buffer.dtype
        is_sum = isinstance(node, ir.Scatter) and node.combine == "add"
        wanted = Type.F32 if is_sum and stored.is_half else stored
        require(node.value.dtype is wanted, "writes the wrong type")
    match node:
        case ir.Assign():
            require(tuple(n.value for n in node.ref.shape) == node.value.shape, "is not whole")
            require(node.ref.buffer.size == math.prod(node.value.shape), "is not whole")
        case ir.Store():
            ranks = {len(node.offsets), len(node.ref.shape), len(node.value.shape)}
            require(len(ranks) == 1, "has the wrong rank")
        case ir.Scatter():
            _indices(node.indices, len(node.ref.shape), node.shape)
            _stretches([node.value], node.shape)
        case ir.Extract():
            require(node.value.dtype.is_integer, "needs an integer")
