"""Puts the call of a jit kernel into the graph of `torch.compile`. Only Dynamo imports this module.

Whatever no graph can hold breaks the graph, and the ordinary call then does it, or reports it.
"""

from __future__ import annotations

import re
import types
from collections.abc import Iterable
from enum import Enum
from typing import Any, NoReturn

import numpy as np
import torch
from torch._dynamo import exc, guards, source, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.base import AttributeMutationNew
from torch._dynamo.variables.tensor import SymNodeVariable

from pypto.error import FeError, for_user
from pypto.runtime import captured, constants, graphs
from pypto.runtime.shortcuts import is_plain_keys

_CONTAINERS = list, tuple, set, dict


def call(kernel: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this function, and runs `_capture` when it gets there."""
    result = None
    comptime(_capture)
    return result, kernel, args, kwargs  # Dynamo would forget variables that are not used again.


def _capture(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame, values = tx.symbolic_locals, _Values(tx)
    given, named = frame["args"].unpack_var_sequence(tx), _items(frame["kwargs"])
    kernel = values.borrow(frame["kernel"].realize())
    args = list(map(values.argument, given))
    kwargs = {key: values.argument(x) for key, x in named}
    tensors = list(map(_fake, values.tensors))
    is_guarded, flat = not tx.output.export, [*given, *(value for _, value in named)]
    changing = [k for k, value in enumerate(flat) if _is_changing_float(value.realize())]
    try:
        borrowed = values.borrowed if is_guarded else ()
        made = captured.Call(
            kernel,
            args,
            kwargs,
            is_guarded=is_guarded,
            borrowed=borrowed,
            changing=changing * is_guarded,
        )
    except Exception as error:
        _break(str(for_user(error, FeError)))
    if _reads_pending(tx.output, made):
        _break(f"the kernel {made.name} reads a value that the compiled function has changed")
    if torch.is_grad_enabled() and any(
        map(graphs.is_of_leaf, made.among(made.preview.written, tensors))
    ):
        _break(f"the kernel {made.name} writes a leaf that requires a gradient")
    for k in {*changing} - {*made.varying}:
        flat[k].evaluate_expr(tx.output)
    operator, text = made.operator(tensors)
    _guard(source.GlobalStateSource(), lambda _: _holds(made), f"what {made.name} reads")
    for variable, tensor in zip(values.tensors, tensors):
        if variable.source and tensor.requires_grad:
            _guard_leaf(variable.source, tensor.is_leaf)
    as_tensor = variables.VariableTracker.build(tx, _as_tensor)
    floats = (as_tensor.call_function(tx, [flat[k]], {}) for k in made.varying)
    operands = [*values.tensors, *floats, variables.ConstantVariable.create(text)]
    function = variables.TorchInGraphFunctionVariable(operator)
    result, interface = function.call_function(tx, operands, {}), made.preview.interface
    if interface.gaps:
        results = result.unpack_var_sequence(tx) if len(interface.results) > 1 else [result]
        gap = variables.ConstantVariable.create(None)
        result = variables.TupleVariable([*interface.returned(results, gap)])
    frame["result"] = result


def _is_changing_float(variable: Any) -> bool:
    number = variable.sym_num if isinstance(variable, SymNodeVariable) else None
    return isinstance(number, torch.SymFloat) and number.node.hint is not None


def _as_tensor(number: float) -> torch.Tensor:
    """Torch's compilers keep a float symbolic only as an operand of arithmetic on tensors."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _holds(made: captured.Call) -> bool:
    try:
        return made.holds({})
    except Exception:
        return False  # An ordinary call will report it.


def _break(reason: str) -> NoReturn:
    exc.unimplemented(gb_type="Call of a PyPTO kernel", context="", explanation=reason, hints=[])


def _guard(origin: Any, holds: Any, what: str) -> None:
    def install(builder: Any, guard: Any) -> None:
        is_global = isinstance(origin, source.GlobalStateSource)
        manager = builder.guard_manager.root if is_global else builder.get_guard_manager(guard)
        manager.add_lambda_guard(holds, [f"{what} has changed"], guard.user_stack)

    guards.install_guard(origin.make_guard(install))


def _guard_leaf(origin: Any, is_leaf: bool) -> None:
    """That decides whether the kernel cuts an autograd graph."""
    _guard(origin, lambda x: getattr(x, "is_leaf", None) is is_leaf, "whether a tensor is a leaf")


def _fake(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def _items(mapping: Any) -> list[tuple[Any, Any]]:
    mapping.install_dict_keys_match_guard()
    return [(key.vt.as_python_constant(), value) for key, value in mapping.items.items()]


class _Values:
    """The values of Dynamo's variables. Data is copied, and other objects must stay the same."""

    def __init__(self, tx: Any) -> None:
        self._tx = tx
        self.tensors: list[Any] = []
        self.borrowed: list[object] = []

    def argument(self, variable: Any) -> Any:
        variable = variable.realize()
        is_array = isinstance(variable, variables.NumpyNdarrayVariable)
        if isinstance(variable, variables.TensorVariable) and not is_array:
            self.tensors.append(variable)
            return _fake(variable)
        if _is_changing_float(variable):
            return float(variable.sym_num.node.hint)  # `_capture` decides about its guard.
        return self._constant(variable)

    def borrow(self, variable: Any) -> Any:
        if not (variable.source and hasattr(variable, "value")):
            _break(f"a kernel gets a {variable.python_type_name()} that no graph can hold")
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
        self.borrowed.append(variable.value)
        return variable.value

    def _constant(self, variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, SymNodeVariable):
            return variable.evaluate_expr(self._tx.output)
        kind = variable.python_type()
        if issubclass(kind, tuple) or kind is list:
            items = list(map(self._constant, variable.unpack_var_sequence(self._tx)))
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if kind is dict:
            return {key: self._constant(value) for key, value in _items(variable)}
        if isinstance(variable, variables.UserDefinedObjectVariable) and not issubclass(kind, Enum):
            return self._object(variable, kind)
        if isinstance(variable, variables.UserFunctionVariable) and variable.source:
            guards.install_guard(variable.source.make_guard(guards.GuardBuilder.FUNCTION_MATCH))
        if variable.is_python_constant():
            return variable.as_python_constant()
        return self.borrow(variable)

    def _object(self, variable: Any, kind: Any) -> Any:
        is_new = isinstance(variable.mutation_type, AttributeMutationNew)
        if is_new and kind.__new__ is object.__new__:
            names = []
        elif constants.is_record(kind) and (is_new or captured.is_plain(variable.value)):
            names = constants.field_names(variable.value)
        else:
            return self.borrow(variable)
        names += self._tx.output.side_effects.store_attr_mutations.get(variable, ())
        fields = {name: self._constant(variable.var_getattr(self._tx, name)) for name in names}
        return constants.record(kind, fields)


def _reads_pending(output: Any, call: captured.Call) -> bool:
    """Whether the kernel reads any of the changes that torch puts off until the graph has run."""
    check, effects = call.preview.guards.check, output.side_effects
    assert check
    text = " ".join([*check.lines, *(x for x in check.constants.values() if isinstance(x, str))])
    words, seen = set(re.findall(r"\w+", text)), _with_contents(check.visited(call.roots({})))
    written = [_memory(x.example) for x in output.graphargs if _is_written(x.fake_tensor)]
    for read in map(_memory, seen.values()):
        if any(max(read.start, x.start) < min(read.stop, x.stop) for x in written):
            return True
    for key, variable in effects.id_to_variable.items():
        if not (variable.source and effects.is_modified(variable)):
            continue
        names = effects.store_attr_mutations.get(variable, ())
        if isinstance(variable, variables.NewGlobalVariable | variables.PythonModuleVariable):
            if words.intersection(names):
                return True
        elif key in seen:
            return True
    return False


def _is_written(fake: torch.Tensor | None) -> bool:
    return fake is not None and (fake.is_inference() or fake._version > 0)


def _memory(value: object) -> range:
    if isinstance(value, np.ndarray):
        return range(*np.lib.array_utils.byte_bounds(value))
    if isinstance(value, torch.Tensor) and is_plain_keys(torch._C._dispatch_keys(value)):
        storage = value.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    return range(0)


def _with_contents(values: Iterable[object]) -> dict[int, object]:
    """By their ids: the values, and what their plain containers hold, except for namespaces."""
    pending, seen = list(values), dict[int, object]()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict):
            pending += () if "__name__" in value else value.values()
        elif isinstance(value, _CONTAINERS):
            pending += value
        elif isinstance(value, types.FunctionType):
            pending += value.__closure__ or ()
    return seen
