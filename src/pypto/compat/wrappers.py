"""The `pypto.jit` of releases to 0.1.1, whose tensors are the arguments that `from_torch` wrapped.

    scale(pypto.from_torch(a, dynamic_axis=[0]), 2.0, pypto.from_torch(b))

Such a call gets a signature of its own, which is then bound like any other.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from pypto.error import FeError
from pypto.frontend.signature import Annotation, Signature
from pypto.language.enums import StatusType
from pypto.language.tensor import Tensor

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def is_wrapper(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value._torch is not None


def takes_old_path(signature: Signature, args: Sequence[Any]) -> bool:
    """Whether the call has wrappers, and the annotations do not make it one of the newer form."""
    if not any(map(is_wrapper, args)):
        return False
    names = [x.name for x in signature.python.parameters.values() if x.kind in _POSITIONAL]
    described = [name for name in signature.tensors if not signature.is_bare(name)]
    wrapped = [k for k, value in enumerate(args) if is_wrapper(value)]
    are_described = all(k < len(names) and names[k] in described for k in wrapped)
    required = [name for name in signature.tensors if name not in signature.unions]
    return not (are_described and all(x in names and x not in signature.late for x in required))


def old_signature(signature: Signature, args: Sequence[Any]) -> Signature:
    """The one in which each positional argument has a parameter, and only wrappers are tensors."""
    parameters: list[inspect.Parameter] = []
    for parameter in signature.python.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            kind, count = _POSITIONAL[1], len(args) - len(parameters)
            names = (f"{parameter.name}_{k}" for k in range(count))
            parameters += [inspect.Parameter(name, kind, default=None) for name in names]
        else:
            parameters.append(parameter)
    positional = (x.name for x in parameters if x.kind in _POSITIONAL)
    wrapped = (name for name, value in zip(positional, args) if is_wrapper(value))
    tensors = {name: Annotation.anything(name) for name in wrapped}
    return signature.replace(inspect.Signature(parameters), tensors)


def with_dynamic_axes(signature: Signature, arguments: Mapping[str, Any]) -> Signature:
    """The signature in which each axis is dynamic that a wrapper has made so."""
    tensors = dict(signature.tensors)
    for name, annotation in tensors.items():
        if is_wrapper(wrapper := arguments[name]) and wrapper._dynamic_axes:
            annotation = annotation.ranked(wrapper.dim)
            axes = list(annotation.axes)
            axes += [StatusType.STATIC] * (wrapper.dim - len(axes)) * annotation.is_open
            for k in wrapper._dynamic_axes:
                if k < len(axes) and not annotation.is_dynamic(k):
                    axes[k] = StatusType.DYNAMIC
            tensors[name] = dataclasses.replace(annotation, axes=tuple(axes))
    return signature.replace(signature.python, tensors)


def refuse_strays(signature: Signature, arguments: Mapping[str, Any], is_old_jit: bool) -> None:
    """A tensor among the compile-time values would be neither read nor written.

    A kernel with annotations may keep its own locals in a container that it is given.
    """
    has_annotations = bool(signature.tensors) and not is_old_jit
    for name, value in arguments.items():
        for tensor in () if name in signature.tensors else _tensors_in(value):
            if is_wrapper(tensor):
                text = "a result of from_torch by keyword or in a container"
                advice = "give each tensor a position of its own"
            elif has_annotations and tensor is not value:
                continue
            else:
                text = "a pypto.Tensor without data"
                advice = "wrap a torch tensor with pypto.from_torch"
            raise FeError(TypeError(f"argument '{name}' passes {text}\nhelp: {advice}"))


def _tensors_in(value: object) -> Iterator[Tensor]:
    pending, seen = [value], set()
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            yield item
        elif isinstance(item, list | tuple | set | dict) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item
