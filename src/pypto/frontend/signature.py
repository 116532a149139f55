"""What the annotations of a function accept.

Every argument passes through `Annotation.accept`, whether it is a torch tensor, an example for
`export`, or a tensor of a kernel that inlines the function.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType, NoneType, UnionType
from typing import Any, TypeVar, overload

from pypto._locks import cached_property
from pypto.error import FeError, FeRuntimeError, FeValueError, suggestion
from pypto.ir.expr import Expr, Sym
from pypto.language import symbolic, trace
from pypto.language.calls import public
from pypto.language.dtypes import DataType
from pypto.language.enums import StatusType, TileOpFormat
from pypto.language.interface import Parameter
from pypto.language.parameters import EXTRA_AXES
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Axis, Tensor

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Annotation:
    """What a tensor parameter accepts. With `is_open`, static axes may follow the given ones, and
    with `is_batched`, dynamic ones may precede them."""

    name: str
    axes: tuple[Axis, ...]
    is_open: bool
    dtype: DataType | None
    format: TileOpFormat | None
    is_batched: bool = False

    @staticmethod
    def anything(name: str) -> Annotation:
        return Annotation(name, (), True, None, None)

    @staticmethod
    def of(name: str, annotation: object) -> Annotation | None:
        if not isinstance(annotation, Tensor):
            return Annotation.anything(name) if _is_tensor_class(annotation) else None
        declared, dtype, format = annotation._declared
        axes = [axis for axis in declared if axis is not ...]
        places = [k for k, axis in enumerate(declared) if axis is ...]
        if places not in ([], [0], [len(axes)]):
            text = (
                f"`...` must come first or last in the shape of parameter '{name}', and only once"
            )
            raise FeError(ValueError(text))
        is_open = not axes or places == [len(axes)]
        return Annotation(name, tuple(axes), is_open, dtype, format, bool(places) and not is_open)

    def ranked(self, rank: int) -> Annotation:
        """With as many dynamic axes in front as an argument of this rank has."""
        if not self.is_batched:
            return self
        batch = (StatusType.DYNAMIC,) * (rank - len(self.axes))
        return replace(self, axes=batch + self.axes, is_batched=False)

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

    @property
    def sizes(self) -> list[int | None]:
        """The size that each axis must have, if any."""
        return [self._size(k) for k in range(len(self.axes))]

    def _has_extra_axes(self, shape: Sequence[Any]) -> bool:
        return len(shape) > len(self.axes) and not (self.is_open or self.is_batched)

    def fits(self, shape: Sequence[Any]) -> bool:
        if self._has_extra_axes(shape):
            # In PyPTO a list with markers is only a least rank, and models rely on that to pass a
            # gain of [1, 1, D] for [STATIC, STATIC].
            has_markers = any(isinstance(axis, StatusType) for axis in self.axes)
            if not (has_markers and all(isinstance(n, int) and n == 1 for n in shape[:-1])):
                return False
        sizes = self.ranked(len(shape)).sizes
        return len(shape) >= len(self.axes) and all(
            a is None or (isinstance(b, int) and a == b) for a, b in zip(sizes, shape)
        )

    def accept(self, dtype: DataType, shape: Sequence[Any]) -> None:
        """Raises unless an argument of this dtype and shape matches."""
        if not self.fits(shape):
            given = [getattr(axis, "name", axis) for axis in self.axes]
            axes = ["..."] * self.is_batched + given + ["..."] * self.is_open
            text = f"the shape {list(shape)} of argument '{self.name}' does not match the shape"
            text += f" [{', '.join(map(str, axes))}] of its annotation"
            advice = f"\nhelp: {EXTRA_AXES}" if self._has_extra_axes(shape) else ""
            raise FeValueError(ValueError(text + advice))
        if self.dtype not in (None, dtype):
            text = f"the dtype {dtype} of argument '{self.name}' does not match the dtype"
            raise FeValueError(ValueError(f"{text} {self.dtype} of its annotation"))

    def parameter(self, dtype: DataType, shape: Sequence[Any], format: TileOpFormat) -> Parameter:
        """What a kernel sees of an accepted argument."""
        is_dynamic = self.ranked(len(shape)).is_dynamic
        sizes = (None if is_dynamic(k) else size for k, size in enumerate(shape))
        example = (size if isinstance(size, int) else None for size in shape)
        return Parameter(dtype, tuple(sizes), format, tuple(example))

    def declare(self, parameter: Parameter) -> Tensor:
        """The tensor that the kernel's body gets."""
        axes = self.ranked(len(parameter.shape)).axes
        named = {k: x for k, x in enumerate(axes) if isinstance(x, SymbolicScalar)}
        shape = [named.get(k, -1) if n is None else n for k, n in enumerate(parameter.shape)]
        tensor = Tensor(shape, parameter.dtype, self.name, parameter.format)
        tensor._is_vector, tensor._example = self._has_extra_axes(shape), parameter.example
        return tensor

    def names(self, tensor: Tensor) -> Iterator[tuple[Sym, Expr]]:
        """The symbol of each named axis, with the size of that axis in `tensor`."""
        for axis, size in zip(self.ranked(tensor.dim).axes, tensor._handle.kind.shape):
            sym = axis._expr.atom if isinstance(axis, SymbolicScalar) else None
            if isinstance(sym, Sym) and symbolic.is_free(sym):
                yield sym, size


class Signature:
    """Made where the function is decorated, since annotations may be strings that name locals."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", "kernel")
        self.python = inspect.signature(function)
        written = {
            name: _evaluated(parameter.annotation, inspect.unwrap(function))
            for name, parameter in self.python.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        # The tensors that are annotated as `... | None`, which PyPTO takes for constants.
        self.unions = {k: x for k in written if (x := _tensor_or_none(written[k])) is not None}
        self.annotations = written | self.unions
        self.returns = _evaluated(self.python.return_annotation, inspect.unwrap(function))

    def replace(self, python: inspect.Signature, tensors: dict[str, Annotation]) -> Signature:
        """The signature for a call in which other parameters are tensors."""
        changed = copy.copy(self)
        changed.python, changed.tensors = python, tensors
        return changed

    def is_bare(self, name: str) -> bool:
        """Whether the parameter's annotation is the class `Tensor` itself."""
        return _is_tensor_class(self.annotations[name])

    @cached_property
    def tensors(self) -> dict[str, Annotation]:
        found = (Annotation.of(name, value) for name, value in self.annotations.items())
        return {annotation.name: annotation for annotation in found if annotation}

    @cached_property
    def optional(self) -> list[str]:
        """The tensor parameters that take None too."""
        parameters = self.python.parameters
        return [x for x in self.tensors if x in self.unions or parameters[x].default is None]

    @cached_property
    def late(self) -> list[str]:
        """The tensor parameters that follow a parameter of another kind."""
        following = itertools.dropwhile(self.tensors.__contains__, self.python.parameters)
        return [name for name in following if name in self.tensors]

    def without_absent(self, arguments: Mapping[str, Any]) -> Signature:
        """The signature for a call, in which an optional tensor that is None is a constant."""
        absent = [name for name in self.optional if arguments[name] is None]
        return self.replace(self.python, {k: x for k, x in self.tensors.items() if k not in absent})

    def extended(self, present: Collection[str]) -> list[str]:
        """The optional tensors that PyPTO would not take as they are in a call with these."""
        return [
            x
            for x in self.optional
            if (x in present if x in self.unions else x not in present or x in self.late)
        ]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            listed = ", ".join(known := self.python.parameters)
            advice = next((suggestion(key, known) for key in kwargs if key not in known), "")
            raise FeRuntimeError(TypeError(f"{self.name}({listed}): {error}{advice}")) from None
        bound.apply_defaults()
        return bound

    def check_constants(
        self, bound: inspect.BoundArguments, is_tensor: Callable[[object], bool], *, unpacks: bool
    ) -> None:
        """Raises unless the tensors that are not optional come first, and no constant is a tensor.

        With `unpacks`, that goes for each item of `*args` too.
        """
        others = [name for name in self.python.parameters if name not in self.tensors]
        for name in others:
            is_packed = self.python.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            values = bound.arguments[name] if is_packed and unpacks else [bound.arguments[name]]
            if not any(map(is_tensor, values)):
                continue
            # An annotation may name what only a type checker imports, so one that cannot be
            # evaluated is an error only here, where it had to describe a tensor.
            if isinstance(error := self.annotations.get(name), Exception):
                raise FeError(NameError(f"the annotation of parameter '{name}' failed: {error}"))
            text = f"argument '{name}' is a tensor, but its parameter is not annotated"
            raise FeError(TypeError(f"{text} with pypto.Tensor"))
        if late := [name for name in self.late if name not in self.optional]:
            text = f"the tensor parameter '{late[0]}' must come before '{others[0]}'"
            raise FeError(TypeError(f"{text}, which is no tensor"))

    def declare(self, parameters: Mapping[str, Parameter]) -> dict[str, Tensor]:
        """The tensors that the kernel's body gets."""
        return {name: self.tensors[name].declare(x) for name, x in parameters.items()}

    def inlining(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Checks a call from inside a kernel, and gives the scope of its named axes."""
        arguments, names = self.bind(args, kwargs).arguments, list[tuple[Sym, Expr]]()
        for name, annotation in self.tensors.items():
            if isinstance(tensor := arguments[name], Tensor):
                annotation.accept(tensor.dtype, tensor.shape)
                names += annotation.names(tensor)
            elif tensor is not None and name not in self.unions:
                raise FeError(TypeError(f"argument '{name}' must be a tensor, but is {tensor!r}"))
        return trace.current().axes.inlining(names)


def _is_tensor_class(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Tensor)


def _tensor_or_none(annotation: object) -> object:
    """The tensor annotation `T` in `T | None` or `Optional[T]`, if it is one of those."""
    if typing.get_origin(annotation) not in (typing.Union, UnionType):
        return None
    first, *others = (x for x in typing.get_args(annotation) if x is not NoneType)
    return first if not others and (isinstance(first, Tensor) or _is_tensor_class(first)) else None


def _evaluated(annotation: object, function: Any) -> object:
    """The value of an annotation that may be a string, or the exception that evaluating it gave."""
    if not isinstance(annotation, str) or not hasattr(function, "__code__"):
        return annotation
    code = function.__code__
    names = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            names[name] = cell.cell_contents
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            names |= frame.f_locals
            break
        frame = frame.f_back
    try:
        return eval(annotation, function.__globals__ | names)
    except Exception as error:
        return error.with_traceback(None)  # the frames would keep the caller's locals alive


@public
def dynamic(name: str) -> SymbolicScalar:
    """A dynamic axis for annotations. Axes of one name must have one size, which is its value."""
    if not isinstance(name, str):
        raise FeError(TypeError(f"a dynamic axis needs a name, but got {name!r}"))
    return SymbolicScalar._of(symbolic.named_axis(name).expr, name)


@overload
def function(func: F) -> F: ...
@overload
def function(func: None = None) -> Callable[[F], F]: ...
@public
def function(func: Any = None) -> Any:
    """Marks a function that kernels call, so that its tensor annotations are checked."""
    if func is None:
        return function
    signature = Signature(func)

    @functools.wraps(func)
    def checked(*args: Any, **kwargs: Any) -> Any:
        with signature.inlining(args, kwargs):
            return func(*args, **kwargs)

    return checked
