"""Traces a kernel from descriptions of its arguments, without memory and without running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pypto.frontend.recording import Function
from pypto.frontend.signature import Annotation
from pypto.frontend.traced import Traced
from pypto.frontend.tracing import trace_kernel
from pypto.language import dtypes, options
from pypto.language.parameters import Parameter
from pypto.language.tensor import Tensor
from pypto.runtime import arguments
from pypto.runtime.jit import JitCallableWrapper


def trace(kernel: object, given: Mapping[str, Any] | Sequence[Any]) -> tuple[Traced, list[str]]:
    """The kernel, and the names of its tensors."""
    if isinstance(kernel, Function) and kernel._traced:
        if given:
            raise TypeError("a recording has its types already, and takes no arguments")
        return kernel._traced, [tensor.name for tensor in kernel._tensors]
    if not isinstance(kernel, JitCallableWrapper):
        text = "only a @pypto.jit kernel or a finished pypto.function can be exported"
        raise TypeError(f"{text}, not a {type(kernel).__name__}")
    signature = kernel._signature
    positional, named = ((), dict(given)) if isinstance(given, Mapping) else (tuple(given), {})
    for name in list(signature.tensors)[len(positional) :]:
        named.setdefault(name, None)
    bound = signature.bind(positional, named)
    tensors = {
        name: arguments.declare(annotation, _parameter(annotation, bound.arguments[name]))
        for name, annotation in signature.tensors.items()
    }
    with options.scope(**kernel._groups):
        traced, _ = trace_kernel(kernel._function, bound, tensors, new_ir=kernel._new_ir)
    return traced, list(tensors)


def _parameter(annotation: Annotation, given: object) -> Parameter:
    """None leaves everything to the annotation."""
    what = f"argument '{annotation.name}'"
    dtype, format = annotation.dtype, annotation.format or arguments.ND
    if isinstance(given, torch.Tensor):
        own = dtypes.from_torch_dtype(given.dtype)
        dtype = dtype if dtype in arguments._RELABELLINGS.get(own, ()) else own
        shape: list[Any] = arguments.seen_shape(given, dtype or own, arguments.ND)
    elif isinstance(given, Tensor):
        dtype, shape = given._declared[1] or dtype, given.shape
    elif given is None:
        shape = Tensor(annotation.axes).shape
    else:
        raise TypeError(f"{what} must be a tensor, but is a {type(given).__name__}")
    if dtype is None or not shape:
        raise TypeError(f"the annotation of {what} leaves its dtype or shape open: give them")
    annotation.check_shape(shape)
    annotation.check_dtype(dtype)
    sizes = [None if annotation.is_dynamic(k) else n for k, n in enumerate(shape)]
    if unknown := [k for k, n in enumerate(sizes) if not isinstance(n, int | None)]:
        raise TypeError(f"axis {unknown[0]} of {what} is static: give its size")
    blocks = zip(reversed(sizes), (256 // dtypes.bits(dtype), 16))
    if format is arguments.NZ and any(n is None or n % block for n, block in blocks):
        raise ValueError(f"{what} is NZ, so its shape must be whole blocks of 16 rows of 32 bytes")
    return Parameter(dtype, tuple(sizes), format)
