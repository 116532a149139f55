"""The interpreter's state and statements. A tile's value is the array of its valid box."""

import math
import operator
from collections.abc import MutableMapping, Sequence

import numpy as np

from pypto.backends.interpreter import values
from pypto.ir import primitives, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym, wrap
from pypto.ir.faults import Fault
from pypto.ir.types import Array, Type

_JUNK = 123


def run(function: ir.Function, memory: Sequence[Array], dims: Sequence[int]) -> None:
    """Runs `function` on the flat bytes of each parameter."""
    with np.errstate(all="ignore"):
        machine = Machine(function, memory, dims)
        machine.block(function.body)
    machine.raise_fault()


class Machine:
    def __init__(self, function: ir.Function, memory: Sequence[Array], dims: Sequence[int]) -> None:
        self.callbacks, self.sites = function.callbacks, function.sites
        self.fault: Fault | None = None  # the first
        self.syms: dict[Sym, int] = dict(zip(function.dims + function.floats, dims, strict=True))
        self.vars: dict[ir.Var, int] = {}
        self.tiles: MutableMapping[ir.Tile, Array] = {}
        # Arguments that start at one address may share a buffer, which then spans the longest.
        arguments = sorted(zip(function.params, memory, strict=True), key=lambda x: x[1].size)
        self.buffers: MutableMapping[ir.Buffer, Array] = {
            ref.buffer: data.view(ref.buffer.dtype.numpy) for ref, data in arguments
        }

    def raise_fault(self) -> None:
        if self.fault:
            raise self.fault.error(self.sites)

    def note(self, fault: Fault) -> None:
        self.fault = self.fault or fault

    def ints(self, exprs: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(scalar.evaluate(e, self.syms) for e in exprs)

    def array(self, ref: ir.Ref) -> Array:
        """The buffer itself, in this layout."""
        buffer, shape = ref.buffer, self.ints(ref.shape)
        if buffer not in self.buffers:
            self.buffers[buffer] = np.zeros(buffer.size or 0, buffer.dtype.numpy)
        return self.buffers[buffer][: math.prod(shape)].reshape(shape)

    def block(self, nodes: Sequence[ir.Node]) -> None:
        for node in nodes:
            self.execute(node)

    def execute(self, node: ir.Node) -> None:
        inputs = [self.tiles[x] for x in ir.inputs(node)]
        match node:
            case ir.Load():
                offsets, valid = self.ints(node.offsets), self.ints(node.valid)
                self.tiles[node] = values.window(self.array(node.ref), offsets, valid).copy()
            case ir.Tile():
                self.tiles[node] = values.compute(node, inputs, self.ints)
            case ir.Alloc():
                size = math.prod(self.ints(node.ref.shape))
                self.buffers[node.ref.buffer] = _fresh(node.ref, size, isinstance(node, ir.Declare))
            case ir.Assign():
                whole = _fresh(node.ref, math.prod(node.value.shape), node.pads)
                whole.reshape(node.value.shape)[tuple(map(slice, inputs[0].shape))] = inputs[0]
                self.buffers[node.ref.buffer] = whole
            case ir.Store():
                target = self.array(node.ref)
                there, here = values.overlap(target.shape, self.ints(node.offsets), inputs[0].shape)
                target[there] = _combined(node, target[there], inputs[0][here])
            case ir.Scatter():
                self.scatter(node, inputs)
            case ir.Extract():
                self.syms[node.sym] = wrap(int(inputs[0].flat[0])) if inputs[0].size else 0
            case ir.GetVar():
                self.syms[node.sym] = self.vars.get(node.var, 0)
            case ir.SetVar():
                self.vars[node.var] = scalar.evaluate(node.value, self.syms)
            case ir.Check() if all(map(operator.le, self.ints(node.lows), self.ints(node.highs))):
                self.note(Fault(node.site, *self.ints([node.index, node.size])))
            case ir.HostCall():
                result = [self.array(node.result)] if node.result else []
                self.callbacks[node.callback]([*inputs, *result], self.ints(node.scalars))
            case ir.For():
                for index in range(scalar.evaluate(node.count, self.syms)):
                    self.syms[node.index] = index
                    self.block(node.body)
            case ir.If():
                taken = scalar.evaluate(node.condition, self.syms)
                self.block(node.then if taken else node.otherwise)

    def scatter(self, node: ir.Scatter, inputs: Sequence[Array]) -> None:
        target, valid = self.array(node.ref), self.ints(node.valid)
        value, *indices = values.stretched(ir.inputs(node), inputs, node.shape, valid)
        inside, places = values.addresses(target.shape, indices)
        values.scatter(target.reshape(-1), places, value[inside], node.combine)


def _fresh(ref: ir.Ref, size: int, is_zeroed: bool) -> Array:
    """Where any contents would do, the interpreter takes some that show if they are read."""
    dtype = ref.buffer.dtype.numpy
    return np.zeros(size, dtype) if is_zeroed else np.full(size, _JUNK).astype(dtype)


def _combined(node: ir.Store, old: Array, new: Array) -> Array:
    if node.combine is None:
        return new
    wide = Type.F32 if node.value.dtype.is_half else node.value.dtype
    result = primitives.evaluate(node.combine, wide, old.astype(wide.numpy), new.astype(wide.numpy))
    return result.astype(old.dtype)
