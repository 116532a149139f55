"""Generates the function that serves repeated calls: a straight line of checks, then the launch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from types import CellType, CodeType
from typing import Any

import torch

from pypto.frontend.captures import MISSING, Capture, is_plain
from pypto.language.parameters import Parameter
from pypto.runtime.fingerprints import fingerprint
from pypto.runtime.kernel import Kernel

# Takes a call's positional and keyword arguments, and says whether it has served the call.
Launcher = Callable[[tuple[Any, ...], dict[str, Any]], bool]


class LauncherBuilder:
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._constants: dict[str, Any] = {"kept": [], "fingerprint": fingerprint}
        self._setup = ["[{}] = args".format(", ".join(f"a{k}" for k in range(len(args))))]
        self._setup += [f"a{k} = kwargs[{key!r}]" for k, key in enumerate(kwargs, len(args))]
        self._checks = [f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs"]
        self._tensors: list[str] = []
        self._dims: list[str] = []
        self._is_padded = False

    def constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def require(self, expression: str) -> None:
        self._checks.append(expression)

    def require_equal(self, expression: str, value: object) -> None:
        self.require(f"{expression} == {self.constant(copy.deepcopy(value))}")

    def require_value(self, name: str, value: object) -> None:
        """A compile-time argument must give the same kernel as `value` does."""
        if is_plain(value) and not isinstance(value, tuple) and value != 0.0:  # -0.0 is equal too
            self.require(f"type({name}) is {self.constant(type(value))}")
            self.require_equal(name, value)
        else:
            same = f"{name} is {self.constant(value)} or " * is_plain(value)
            text = self.constant(fingerprint(value, self._constants["kept"]))
            self.require(f"({same}fingerprint({name}, []) == {text})")

    def require_captures(self, captures: Iterable[Capture]) -> None:
        unique = {(id(c.holder), c.key, c.contents is None): c for c in captures}
        for capture in unique.values():
            holder, value = self.constant(capture.holder), self.constant(capture.value)
            if not isinstance(capture.holder, CellType):
                key = self.constant(capture.key)
                found = (
                    f"{holder}.get({key}, {value})"
                    if capture.value is MISSING
                    else f"{holder}[{key}]"
                )
                self.require(f"{found} is {value}")
            elif capture.value is not MISSING:
                self.require(f"{holder}.cell_contents is {value}")
            if capture.contents is not None:
                self.require_equal(value, capture.contents)

    def require_tensor(self, name: str, tensor: torch.Tensor, parameter: Parameter) -> None:
        """The next tensor argument must be like this one, but for its dynamic axes."""
        self._tensors.append(name)
        self.require(f"type({name}) is {self.constant(type(tensor))}")
        self.require(f"{name}.dtype is {self.constant(tensor.dtype)}")
        self.require(f"{name}.is_cpu and {name}.is_contiguous()")
        sizes = tuple(tensor.shape)
        if None in parameter.shape and sizes:
            axes = [f"{name}_{k}" for k in range(len(sizes))]
            self._setup.append(f"[{', '.join(axes)}] = {name}.shape")
            for axis, size, declared in zip(axes, sizes, parameter.shape):
                if declared is None:
                    self._dims.append(axis)
                else:
                    self.require(f"{axis} == {size}")
        else:
            self.require(f"{name}.shape == {sizes}")
            self._dims += ["1"] * parameter.shape.count(None)
        self._is_padded |= any(n not in (None, size) for n, size in zip(parameter.shape, sizes))
        self.require(f"((p{name} := {name}.data_ptr()) or not {name}.numel())")

    def build(self, kernel: Kernel) -> Launcher:
        if kernel.executable and kernel.is_direct and not self._is_padded:
            run, values = (
                kernel.executable.__call__,
                [f"p{name}" for name in self._tensors] + self._dims,
            )
        else:
            run, values = kernel.launch, self._tensors  # type: ignore[assignment]
        text = f"""
def launch(args, kwargs):
    try:
        {"; ".join(self._setup)}
        if not ({" and ".join(self._checks)}):
            return False
    except Exception:
        return False
    {self.constant(run)}([{", ".join(values)}])
    return True
"""
        exec(_compiled(text), self._constants)
        launcher: Launcher = self._constants["launch"]
        return launcher


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, f"{__file__}:generated", "exec")
