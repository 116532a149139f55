"""Turns tensors into the parameters of a trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pypto.error import FeError
from pypto.ir import scalar
from pypto.ir.expr import MAX_EXTENT, ONE, Expr, Sym
from pypto.language import dtypes
from pypto.language.cells import Alias
from pypto.language.interface import Interface, Parameter
from pypto.language.memory import Slot, Storage
from pypto.language.nibbles import PackedStorage
from pypto.language.ops import operands as check
from pypto.language.ops.packing import pack_nibbles
from pypto.language.symbolic import SymbolicScalar, is_free
from pypto.language.tensor import Tensor, dynamic_axis
from pypto.language.trace import Trace, Use
from pypto.language.views import NIBBLES

EXTRA_AXES = "reshape the argument, or end the shape of the annotation with `...`"


class Parameters:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.declared: list[Parameter] = []
        self.memories: dict[int, Storage] = {}  # by the id of the tensor
        self.results: list[Tensor] = []  # the last parameters, which the launch allocates
        self.gaps: list[int] = []  # where the returned tuple has None
        self._result_shapes: list[list[Expr]] = []
        self._holders: list[tuple[int, Tensor]] = []  # parameters that were declared empty

    def add(self, tensor: Tensor) -> None:
        """Makes `tensor` denote the next parameter."""
        trace, kind = self._trace, tensor._handle.type
        if not kind.shape:
            self._holders.append((len(self.declared), tensor))
            self.declared.append(Parameter(kind.dtype, (0,), kind.format))
            trace.builder.parameter(tensor.name, dtypes.storage(kind.dtype), [0])
            return
        shape = [self._axis(size, tensor.name, k) for k, size in enumerate(kind.shape)]
        self._constrain(tensor, shape)
        self.declared.append(Parameter(kind.dtype, tuple(n.value for n in shape), kind.format))
        self._denote(tensor, shape)

    def add_result(self, name: str, dtype: dtypes.DataType, shape: Sequence[Expr]) -> Tensor:
        """Adds a parameter whose shape follows from the dynamic axes of those before."""
        trace, sizes = self._trace, [self._trace.axes.resolved(size) for size in shape]
        if not (sizes and all(size.syms <= {*trace.builder.dims} for size in sizes)):
            text = f"the shape of the result '{name}' is not known before the launch"
            advice = "a result's sizes may depend only on the shapes of the arguments"
            raise FeError(ValueError(f"{text}\nhelp: {advice}"))
        sizes = [scalar.maximum(size, 0) for size in sizes]
        for position, size in enumerate(sizes):
            if size.terms:  # A launch passes each dynamic axis, though the kernel knows this one.
                own = self._axis(dynamic_axis(name, position), name, position)
                trace.axes.require_equal(own, size, f"that is the size of the result '{name}'")
        self.results.append(tensor := Tensor([*map(SymbolicScalar._of, sizes)], dtype, name))
        self.declared.append(Parameter(dtype, tuple(n.value for n in sizes), tensor.format))
        self._result_shapes.append(sizes)
        self._denote(tensor, sizes)
        return tensor

    @property
    def extensions(self) -> Sequence[Use]:
        """Those that the kernel has used."""
        return self._trace.extensions

    def add_results_of(self, other: Parameters) -> None:
        """Adds the results that another trace of the same call has."""
        own = {a: b.expr for a, b in zip(other._trace.builder.dims, self._trace.builder.dims)}
        self.gaps = other.gaps
        for result, shape in zip(other.results, other._result_shapes):
            self.add_result(result.name, result.dtype, [scalar.substitute(n, own) for n in shape])

    def _denote(self, tensor: Tensor, shape: list[Expr]) -> None:
        trace, kind = self._trace, tensor._handle.type
        if kind.dtype in NIBBLES:
            memory = self._packed(tensor, shape)
        else:
            ref = trace.builder.parameter(tensor.name, dtypes.storage(kind.dtype), shape)
            memory = Storage(trace, ref)
        self.memories[tensor.id] = memory
        kind = dataclasses.replace(kind, shape=tuple(shape), conflict="")
        tensor._handle.denote(
            kind, Alias(trace, kind, trace.start, Slot(memory, memory.ref, shape))
        )

    def _axis(self, size: Expr, name: str, position: int) -> Expr:
        """Each dynamic axis gets a symbol of its own, whose value the launch passes."""
        sym, trace = size.atom, self._trace
        if not size.terms:
            return size
        is_extent = (
            isinstance(sym, Sym) and not is_free(sym) and (sym.lo, sym.hi) == (0, MAX_EXTENT)
        )
        if not is_extent or sym in trace.builder.home:
            size = dynamic_axis(name, position)
        (own,) = size.syms
        trace.builder.home[own] = trace.start.block
        trace.builder.dims.append(own)
        return size

    def _constrain(self, tensor: Tensor, shape: list[Expr]) -> None:
        """Binds the names of the axes, and notes which sizes each launch must compare."""
        axes = self._trace.axes
        # A tensor that has served another recording has its names only in its declaration.
        declared = [x._expr if isinstance(x, SymbolicScalar) else ONE for x in tensor._declared[0]]
        for named, size in zip(declared or tensor._handle.type.shape, shape):
            if isinstance(sym := named.atom, Sym) and is_free(sym):
                axes.bind(sym, size)
        for size, example in zip(shape, tensor._example):
            if isinstance(size.atom, Sym) and example is not None:
                axes.examples[size.atom] = example
        if tensor._is_vector:
            reason = f"'{tensor.name}' has more axes than its annotation\nhelp: {EXTRA_AXES}"
            for size in shape[:-1]:
                axes.require_equal(size, ONE, reason)

    def interface(self) -> Interface:
        dims, axes = self._trace.builder.dims, self._trace.axes
        return Interface(
            self.declared, dims, axes.equalities, self._result_shapes, self.gaps, axes.broadcasts
        )

    def _packed(self, tensor: Tensor, shape: list[Expr]) -> Storage:
        """The memory of a 4-bit tensor, in which each row begins at a whole byte."""
        if (last := shape[-1].value) is not None:
            check.whole_bytes("a parameter", [*tensor.shape[:-1], last], tensor.dtype)
        sizes = [*shape[:-1], scalar.ceil_divide(shape[-1], 2)]
        ref = self._trace.builder.parameter(tensor.name, dtypes.storage(tensor.dtype), sizes)
        return PackedStorage.holding(self._trace, ref)

    def write_back(self) -> None:
        """Ends the kernel by storing the parameters that were declared empty."""
        builder = self._trace.builder
        for memory in self.memories.values():
            for check_store in memory.unless_read:
                check_store()
        for position, tensor in self._holders:
            if not tensor.is_empty():
                tile = tensor._tile()
                self.declared[position] = Parameter(tensor.dtype, tile.shape, tensor.format)
                tile = pack_nibbles(tile) if tensor.dtype in NIBBLES else tile
                ref = builder.params[position] = builder.local(tensor.name, tile.dtype, tile.shape)
                builder.store(ref, [0] * tensor.dim, tile)
