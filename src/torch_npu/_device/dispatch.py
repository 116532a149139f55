"""Runs an operator on npu tensors by running a function on their CPU aliases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from torch_npu._device import memory, state

Function = Callable[..., Any]
_C: Any = torch._C


class Operator:
    """The device's kernel for `op`: `function` on the same memory, by default torch's CPU kernel.

    A `function` that returns NotImplemented leaves the call to that kernel.
    """

    def __init__(self, op: OpOverload[..., Any], function: Function | None = None) -> None:
        self._op, self._function = op, function
        arguments = op._schema.arguments
        self._written = [
            (k, a.name) for k, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write
        ]
        self._tensors = [k for k, a in enumerate(arguments) if isinstance(a.type, torch.TensorType)]
        self._generator = next((k for k, a in enumerate(arguments) if a.name == "generator"), None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call()
        host_args = [call.inward(x) for x in args]
        host_kwargs = {name: call.inward(x) for name, x in kwargs.items()}
        index = call.index if call.index is not None else state.selected.index
        written = [
            tensor
            for k, name in self._written
            for tensor in _listed(host_args[k] if k < len(args) else host_kwargs.get(name))
        ]
        try:
            if state.selected.recording is None:
                result = self._run(index, host_args, host_kwargs)
            else:
                run = functools.partial(self._run, index, host_args, host_kwargs)
                result = state.selected.recording.record(run, written)
        finally:
            for alias in written:
                call.update(alias)
        leaves = (device := kwargs.get("device")) is not None and device.type != "npu"
        return result if leaves else call.outward(result, index)

    def _run(self, index: int, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A random operator draws from its device's generator, unless it is given another."""
        if (position := self._generator) is not None:
            if position < len(args):
                given = args[position] or state.generator(index)
                args = [*args[:position], given, *args[position + 1 :]]
            else:
                kwargs = {**kwargs, "generator": kwargs.get("generator") or state.generator(index)}
        return self._compute(args, kwargs)

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(args[k], (int, float, complex)) for k in self._tensors if k < len(args)):
            return self._with_numbers(args, kwargs)
        if self._function and (result := self._function(*args, **kwargs)) is not NotImplemented:
            return result
        return self._op._handle.redispatch_boxed(memory.CPU_KEYS, *args, **kwargs)

    def _with_numbers(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Torch unwraps the tensors that it made of Python numbers, but only some overloads take
        numbers back. For the others, a 0-d tensor of the promoted type does the same."""
        op = self._op
        if not _C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            args = list(args)
            for k in self._tensors:
                if k < len(args) and isinstance(args[k], (int, float, complex)):
                    dtype = torch.result_type(tensors[-1], args[k]) if tensors else None
                    args[k] = _number(args[k], dtype, any(x.dim() for x in tensors))
        return op(*args, **kwargs)


def with_out(function: Function) -> Function:
    """The `out=` form of a function. An `out` that does not suit is for torch to complain about."""

    def into(*args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result is NotImplemented or result.dtype != out.dtype:
            return NotImplemented
        if result.shape != out.shape:
            return NotImplemented if out.numel() else out.resize_(result.shape).copy_(result)
        return out.copy_(result)

    return into


def _number(value: complex, dtype: torch.dtype | None, is_weak: bool) -> torch.Tensor:
    wide = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(type(value), dtype)
    exact = torch.tensor(value, dtype=wide, device=memory.HOST)
    # Beside a tensor with axes a 0-d one does not widen the result, so it can keep its digits.
    return exact if dtype is None or (is_weak and wide is torch.int64) else exact.to(dtype)


def _listed(value: Any) -> list[torch.Tensor]:
    return [] if value is None else value if isinstance(value, list) else [value]


class _Call:
    """The correspondence between one call's npu tensors and their aliases."""

    __slots__ = ("_aliases", "_originals", "_storages", "index")

    def __init__(self) -> None:
        self.index: int | None = None
        self._aliases: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}
        self._storages: dict[int, memory.Storage] = {}

    def inward(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (alias := self._aliases.get(id(value))) is None:
                alias = value
                if not value.is_cpu and (device := value.device).type == "npu":
                    alias = memory.to_host(value)
                    self._storages[id(alias.untyped_storage())] = value.untyped_storage()
                    if self.index is None:
                        self.index = device.index
                self._aliases[id(value)], self._originals[id(alias)] = alias, value
            return alias
        if isinstance(value, (list, tuple)):
            return [self.inward(x) for x in value]
        if isinstance(value, torch.device) and value.type == "npu":
            self.index = state.index_of(value)
            return memory.HOST
        return value

    def update(self, alias: torch.Tensor) -> None:
        """Passes on that the operator has resized an argument."""
        tensor = self._originals[id(alias)]
        if tensor is not alias and _geometry(tensor) != _geometry(alias):
            memory.reshape_like(tensor, alias)

    def outward(self, value: Any, index: int) -> Any:
        if isinstance(value, torch.Tensor):
            if (original := self._originals.get(id(value))) is not None:
                return original
            if value.layout is not torch.strided:
                return memory.to_device(value, index)
            key = id(value.untyped_storage())
            tensor = memory.to_device(value, index, self._storages.get(key))
            self._storages[key] = tensor.untyped_storage()
            return tensor
        if isinstance(value, (list, tuple)):
            results = [self.outward(x, index) for x in value]
            return results if isinstance(value, list) else tuple(results)
        return value


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    storage = tensor.untyped_storage()
    return tensor.shape, tensor.stride(), tensor.data_ptr(), storage.nbytes()


_operators: dict[OpOverload[..., Any], Operator] = {}


def fallback(op: OpOverload[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if op not in _operators:
        _operators[op] = Operator(op)
    return _operators[op](*args, **kwargs)
