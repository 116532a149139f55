"""Traces a kernel from descriptions of its arguments, without memory and without running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pypto.compat import wrappers
from pypto.compat.definition import Binding
from pypto.compat.tracing import DialectCall
from pypto.frontend.recording.function import Function
from pypto.frontend.signature import Annotation
from pypto.frontend.traced import Traced
from pypto.language import dtypes
from pypto.language.interface import Parameter
from pypto.language.tensor import Tensor
from pypto.runtime import arguments
from pypto.runtime.jit import JitCallableWrapper
from pypto.runtime.kernel import prepare_results
from pypto.runtime.prepacked import Argument, outline


def trace(kernel: object, given: Mapping[str, Any] | Sequence[Any]) -> tuple[Traced, list[str]]:
    """The kernel, and the names of its tensors."""
    if isinstance(kernel, Function) and kernel._traced:
        if given:
            raise TypeError("a recording has its types already, and takes no arguments")
        return kernel._traced, [tensor.name for tensor in kernel._tensors]
    if not isinstance(kernel, JitCallableWrapper):
        text = "only a @pypto.jit kernel or a finished pypto.function can be exported"
        raise TypeError(f"{text}, not a {type(kernel).__name__}")
    definition = kernel._definition
    signature = definition.signature
    positional, named = ((), dict(given)) if isinstance(given, Mapping) else (tuple(given), {})
    for name in list(signature.python.parameters)[len(positional) :]:
        if name in signature.tensors:
            named.setdefault(name, None)
    if wrappers.takes_old_path(signature, positional):
        binding = definition.bind(positional, {}, arguments.is_tensor)
    else:
        bound = signature.bind(positional, named)
        signature.check_constants(bound, arguments.is_tensor, unpacks=definition.decorator.new_ir)
        binding = Binding(signature.without_absent(bound.arguments), bound)
    signature, bound, _ = binding
    tensors = signature.declare(
        {name: _parameter(x, bound.arguments[name]) for name, x in signature.tensors.items()}
    )
    with definition.scope():
        traced, _ = DialectCall(definition, binding, tensors).trace()
    prepare_results(traced)
    return traced, [ref.buffer.name for ref in traced.function.params]


def _parameter(annotation: Annotation, given: object) -> Parameter:
    """None leaves everything to the annotation."""
    what = f"argument '{annotation.name}'"
    if isinstance(given, Argument):
        parameter = arguments.describe(annotation, given)
        # Exported code makes no padded copy, so the size without the padding of NZ counts.
        shape: list[Any] = arguments.seen_shape(outline(given), parameter.dtype, arguments.ND)
        parameter = annotation.parameter(parameter.dtype, shape, parameter.format)
    elif isinstance(given, Tensor | None):
        if given is None:
            given = Tensor(() if annotation.is_batched else annotation.axes)
        dtype = given._declared[1] or annotation.dtype
        if dtype is None or not given.shape:
            raise TypeError(f"the annotation of {what} leaves its dtype or shape open: give them")
        annotation.accept(dtype, given.shape)
        parameter = annotation.parameter(dtype, given.shape, annotation.format or arguments.ND)
    else:
        raise TypeError(f"{what} must be a tensor, but is a {type(given).__name__}")
    if unknown := [k for k, n in enumerate(parameter.shape) if not isinstance(n, int | None)]:
        raise TypeError(f"axis {unknown[0]} of {what} is static: give its size")
    blocks = zip(reversed(parameter.shape), (256 // dtypes.bits(parameter.dtype), 16))
    if parameter.format is arguments.NZ and any(n is None or n % block for n, block in blocks):
        raise ValueError(f"{what} is NZ, so its shape must be whole blocks of 16 rows of 32 bytes")
    return parameter
