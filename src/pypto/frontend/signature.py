"""Annotations of tensor parameters, and how arguments are checked against them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar, overload

from pypto._locks import cached_property
from pypto.error import FeError
from pypto.frontend import captures
from pypto.language.dtypes import DataType
from pypto.language.enums import StatusType, TileOpFormat
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Axis, Tensor

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Annotation:
    """What a tensor parameter accepts. With `is_open`, static axes may follow the given ones."""

    name: str
    axes: tuple[Axis, ...]
    is_open: bool
    dtype: DataType | None
    format: TileOpFormat | None

    @staticmethod
    def of(name: str, annotation: object) -> Annotation | None:
        if not isinstance(annotation, Tensor):
            return Annotation(name, (), True, None, None) if annotation is Tensor else None
        declared, dtype, format = annotation._declared
        axes = [axis for axis in declared if axis is not ...]
        if any(axis is ... for axis in declared[:-1]):
            raise FeError(ValueError(f"`...` must come last in the shape of parameter '{name}'"))
        is_open = not axes or any(a is ... or isinstance(a, StatusType) for a in declared)
        return Annotation(name, tuple(axes), is_open, dtype, format)

    def is_dynamic(self, k: int) -> bool:
        return (
            k < len(self.axes) and self.axes[k] is not StatusType.STATIC and self._size(k) is None
        )

    def _size(self, k: int) -> int | None:
        axis: Any = self.axes[k]
        if isinstance(axis, StatusType) or (
            isinstance(axis, SymbolicScalar) and not axis.is_concrete()
        ):
            return None
        return None if int(axis) == -1 else int(axis)

    def fits(self, shape: Sequence[Any]) -> bool:
        if len(shape) < len(self.axes) or (len(shape) > len(self.axes) and not self.is_open):
            return False
        wanted = map(self._size, range(len(self.axes)))
        return all(a is None or (isinstance(b, int) and a == b) for a, b in zip(wanted, shape))

    def check_shape(self, shape: Sequence[Any]) -> None:
        if not self.fits(shape):
            axes = [getattr(axis, "name", axis) for axis in self.axes] + ["..."] * self.is_open
            text = f"the shape {list(shape)} of argument '{self.name}' does not match the shape"
            raise FeError(ValueError(f"{text} [{', '.join(map(str, axes))}] of its annotation"))

    def check_dtype(self, dtype: DataType) -> None:
        if self.dtype not in (None, dtype):
            text = f"the dtype {dtype} of argument '{self.name}' does not match the dtype"
            raise FeError(ValueError(f"{text} {self.dtype} of its annotation"))


class Signature:
    """Made where the function is decorated, since annotations may be strings that name locals."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", "kernel")
        self.python = inspect.signature(function)
        self._annotations = {
            name: _evaluated(parameter.annotation, inspect.unwrap(function))
            for name, parameter in self.python.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    @cached_property
    def tensors(self) -> dict[str, Annotation]:
        found = {}
        for name, value in self._annotations.items():
            if isinstance(value, Exception):
                raise FeError(NameError(f"the annotation of parameter '{name}' failed: {value}"))
            if annotation := Annotation.of(name, value):
                found[name] = annotation
        return found

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            listed = ", ".join(self.python.parameters)
            raise FeError(TypeError(f"{self.name}({listed}): {error}")) from None
        bound.apply_defaults()
        return bound


def _evaluated(annotation: object, function: Any) -> object:
    if not isinstance(annotation, str) or not hasattr(function, "__code__"):
        return annotation
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or ())
    names = {name: captures.lookup(cell, None) for name, cell in cells}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            names |= frame.f_locals
            break
        frame = frame.f_back
    try:
        return eval(annotation, function.__globals__ | names)
    except Exception as error:
        # The annotation of any other parameter may name what only a type checker imports.
        return error if "tensor" in annotation.lower() else None


def dynamic(name: str) -> SymbolicScalar:
    """A named dynamic axis for annotations. In the kernel it is the size of the first such axis."""
    if not isinstance(name, str):
        raise FeError(TypeError(f"a dynamic axis needs a name, but got {name!r}"))
    return SymbolicScalar(name)


@overload
def function(func: F) -> F: ...
@overload
def function(func: None = None) -> Callable[[F], F]: ...
def function(func: Any = None) -> Any:
    """Marks a function that kernels call, so that its tensor annotations are checked."""
    if func is None:
        return function
    signature = Signature(func)

    @functools.wraps(func)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check_tensors(signature, args, kwargs)
        return func(*args, **kwargs)

    return checked


def check_tensors(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Checks a call that is inlined into a kernel."""
    arguments = signature.bind(args, kwargs).arguments
    for name, annotation in signature.tensors.items():
        if isinstance(tensor := arguments[name], Tensor):
            annotation.check_shape(tensor.shape)
            annotation.check_dtype(tensor.dtype)
        elif tensor is not None:
            raise FeError(TypeError(f"argument '{name}' must be a tensor, but is {tensor!r}"))
