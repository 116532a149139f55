"""Results that a return annotation declares, as in release 0.1.1.

A name that the kernel returns denotes its result from the start, and assigning to it writes there.
`translation` makes the kernel's text say so, and this module serves its calls.
"""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from pypto.error import FeError
from pypto.ir import scalar
from pypto.ir.expr import Expr
from pypto.ir.prover import at_most
from pypto.language import trace
from pypto.language.cells import Alias, Kind
from pypto.language.dtypes import DT_FP32, DataType
from pypto.language.enums import StatusType
from pypto.language.parameters import Parameters
from pypto.language.symbolic import to_expr
from pypto.language.tensor import Axis, Tensor
from pypto.language.views import clone


class Declared(NamedTuple):
    dtype: DataType
    shape: tuple[Axis, ...]


def declared(annotation: object) -> list[Declared]:
    """What a return annotation declares. That is nothing unless it gives each result a shape."""
    if typing.get_origin(annotation) in (tuple, list):
        annotation = typing.get_args(annotation)
    items: Sequence[Any] = annotation if isinstance(annotation, tuple | list) else [annotation]
    shapes = [x._declared[0] if isinstance(x, Tensor) else () for x in items]
    if not all(shape and not any(axis is ... for axis in shape) for shape in shapes):
        return []
    return [Declared(x._declared[1] or DT_FP32, tuple(x._declared[0])) for x in items]


def _size(axis: Axis, name: str) -> Expr:
    if isinstance(axis, StatusType) or (size := to_expr(axis)).value == -1:
        text = f"an axis of the result '{name}' has no size: no input shares a name with it"
        advice = 'annotate it and an input\'s axis with the same pypto.frontend.dynamic("n")'
        raise FeError(ValueError(f"{text}\nhelp: {advice}"))
    return size


class Results:
    """The declared results in one trace. `names` has the variable of each, if it has one."""

    def __init__(
        self, parameters: Parameters, types: Sequence[Declared], names: Sequence[str | None]
    ) -> None:
        self._results: dict[str, Tensor] = {}
        self._interim: dict[str, Tensor] = {}  # what a name holds that does not suit its result
        for position, (dtype, shape) in enumerate(types):
            own = names[position] if names else None
            name = own or ("result" if len(types) == 1 else f"result{position}")
            sizes = [_size(axis, name) for axis in shape]
            self._results[name] = parameters.add_result(name, dtype, sizes)

    def result(self, name: str) -> Tensor:
        return self._results[name]

    def assign(self, names: Sequence[str], *values: object) -> list[object]:
        """Gives what the names denote after one statement has assigned the values to them."""
        # In `a, b = b, a`, writing the first would change the second.
        held = [self._detached(x, names[:k]) for k, x in enumerate(values)]
        return list(map(self._assign, names, held))

    def _detached(self, value: object, names: Sequence[str]) -> object:
        written = [self._results[name]._handle.storage for name in names]
        if isinstance(value, Tensor) and value._handle.storage in written:
            return clone(value)
        return value

    def _assign(self, name: str, value: object) -> object:
        """A value of another type is only an interim one, which the `return` moves or refuses."""
        result, now = self._results[name], trace.current()
        if not isinstance(value, Tensor) or value._handle.storage is result._handle.storage:
            return value
        kind, cell = _resolved(value), value._handle.cell
        is_nested = now.block is not now.start.block
        wanted, interim = result._handle.kind, self._interim.get(name)
        if cell.is_blank:
            if kind.dtype is wanted.dtype and kind.count is wanted.count:
                # The declaration may have another name too.
                is_same = kind.matches(wanted)
                alias = result if is_same else result.reshape(value.shape, inplace=True)
                value._handle = alias._handle
            self._interim.pop(name, None)
            return result
        if isinstance(cell, Alias) and not (cell.in_parameter or is_nested):
            self._interim[name] = value  # It may yet be filled under another name.
            return value
        if is_nested and interim is not None and _can_carry(interim, kind):
            target = interim
        elif is_nested and kind.dtype is wanted.dtype and _may_be_equal(kind.count, wanted.count):
            target = result
        elif kind.matches(wanted) and _is_full(value):
            target = result
            self._interim.pop(name, None)
        else:
            target = self._interim[name] = Tensor()
        target.move(value)
        return target


def _is_full(tensor: Tensor) -> bool:
    """A result has no valid shape, so padding would count as data there."""
    axes = trace.current().axes
    return all(map(at_most, _resolved(tensor).shape, map(axes.resolved, tensor._handle.valid())))


def _resolved(tensor: Tensor) -> Kind:
    kind, axes = tensor._handle.kind, trace.current().axes
    return Kind(kind.dtype, tuple(map(axes.resolved, kind.shape)))


def _can_carry(tensor: Tensor, kind: Kind) -> bool:
    is_in_scope = tensor._handle.cell.home.block.encloses(trace.current().block)
    return is_in_scope and _resolved(tensor).matches(kind)


def _may_be_equal(a: Expr, b: Expr) -> bool:
    return scalar.equal(a, b).value != 0
