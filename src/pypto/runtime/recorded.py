"""Launches what the recording form has recorded."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from openpto._dynamo import hide_from_dynamo
from pypto.compat import options
from pypto.error import PyptoRtError, boundary
from pypto.frontend.recording.function import Function, get_last_function
from pypto.language import trace
from pypto.language.tensor import Tensor
from pypto.language.verification import set_verify_golden_data
from pypto.runtime import launcher
from pypto.runtime.arguments import ND, contiguous, from_torch, prepack, unblocked, usable
from pypto.runtime.kernel import Kernel

# Many programs record what they never run, so compiling waits for the first launch.
kernels: WeakKeyDictionary[Function, Kernel] = WeakKeyDictionary()
_launchers: WeakKeyDictionary[Function, launcher.Launcher] = WeakKeyDictionary()


def _device_init() -> None:
    """Does nothing: a CPU needs no setting up."""


def _device_fini() -> None:
    """Does nothing: a CPU needs no shutting down."""


def _device_synchronize() -> None:
    """Waits for the GPU, if one is in use. A launch on the CPU is complete when it returns."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        from pypto.runtime import gpu_faults

        torch.cuda.synchronize()
        gpu_faults.table().raise_fault()


@boundary(PyptoRtError)
def _device_run_once_data_from_host(*tensors: Tensor) -> None:
    """Runs the last recorded function on results of `from_torch`, as raw memory, by position."""
    function = get_last_function()
    if function is None or function._traced is None:
        raise PyptoRtError(RuntimeError("nothing has been recorded with pypto.function"))
    if (quick := _launchers.get(function)) and quick(tensors, {}) is not False:
        return
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor._torch is None:
            text = f"argument {position} must be a result of pypto.from_torch"
            raise PyptoRtError(TypeError(f"{text}, but is a {type(tensor).__name__}"))
        contiguous(usable(tensor._torch, what := f"argument {position}"), what)
    parameters = function._traced.interface.parameters
    if len(tensors) != (count := len(parameters)):
        text = f"{function.raw_name} has {count} parameters, but got {len(tensors)} arguments"
        raise PyptoRtError(TypeError(text))
    with trace.lock():
        if function not in kernels:
            kernels[function] = Kernel(function._traced)
    kernel, memory = kernels[function], [x._torch for x in tensors]
    found = (unblocked(x, p.shape, p.format) for x, p in zip(memory, parameters))
    stand_ins = {position: x for position, x in enumerate(found) if x}
    given = [stand_ins[k].tensor if k in stand_ins else x for k, x in enumerate(memory)]
    kernel.launch(given, [x.format for x in tensors], stand_ins)
    triples = zip(tensors, memory, parameters)
    plain = all(
        x.format is ND and len(t.shape) == len(p.shape) and x.dtype is p.dtype
        for x, t, p in triples
    )
    if plain:
        named = {f"a{position}": tensor for position, tensor in enumerate(tensors)}
        listed = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in named]
        builder = launcher.LauncherBuilder(inspect.Signature(listed).bind(*tensors), tensors, {})
        for name, tensor in named.items():
            builder.require_tensor(name, tensor, tensor._torch)
        if builder.is_ready(kernel):
            _launchers[function] = builder.build(kernel)


hide_from_dynamo(from_torch, prepack, _device_run_once_data_from_host)


def verify(
    func: Callable[..., Any],
    inputs: Sequence[torch.Tensor | Tensor],
    outputs: Sequence[torch.Tensor | Tensor],
    goldens: Sequence[torch.Tensor | None],
    *args: Any,
    codegen_options: Mapping[str, Any] | None = None,
    host_options: Mapping[str, Any] | None = None,
    pass_options: Mapping[str, Any] | None = None,
    verify_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    """Calls `func(inputs, outputs, *args, **kwargs)` on wrapped tensors, with verification on.

    There is a golden for each output, or for each input and output.
    """
    wrapped = [
        [x if isinstance(x, Tensor) else from_torch(x) for x in xs] for xs in (inputs, outputs)
    ]
    skipped = [None] * (len(inputs) + len(outputs) - len(goldens))
    with options.options(
        codegen_options=codegen_options,
        host_options=host_options,
        pass_options=pass_options,
        verify_options={**(verify_options or {}), "enable_pass_verify": True},
    ):
        set_verify_golden_data(goldens=[*skipped, *goldens])
        func(*wrapped, *args, **kwargs)
