"""Keeps torch's graphs right around a launch, which torch itself cannot see.

A graph that would replay without the launch is refused, unless `captured.py` has made an operator
of it. In an autograd graph, what a kernel wrote gets a node that raises if a gradient ever reaches
it, so calls that need no gradient still work.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

from pypto.error import FeError, PyptoRtError, user_span

Tensors = Sequence[torch.Tensor]

_C: Any = torch._C
_PROXY_MODE = _C._TorchDispatchModeKey.PROXY
_FAKE_MODE = _C._TorchDispatchModeKey.FAKE
_AS_OPERATOR = "wrap the kernel in pypto.custom_op"
# A thread has one of these while a dispatch mode or TorchScript's tracer is active.
TRACING_KEYS = [_C._parse_dispatch_key(name) for name in ("Python", "PreDispatch", "Tracer")]

# The hook that each overwritten leaf has.
_leaf_hooks = WeakIdKeyDictionary()


def is_concerned(read: Tensors, written: Tensors, sources: Tensors = ()) -> bool:
    """Whether a launch must take the general way, which refuses tracers and tells autograd.

    The `sources` are the arguments of a kernel that returns tensors.
    """
    is_traced = any(map(_C._dispatch_tls_is_dispatch_key_included, TRACING_KEYS))
    return is_traced or bool(_underived(read, written)) or _needs_gradient(sources)


def _needs_gradient(sources: Tensors) -> bool:
    is_wanted = any(tensor.requires_grad for tensor in sources)
    return is_wanted and torch.is_grad_enabled() and not _is_inside_operator()


def is_capturing() -> bool:
    """Whether torch's operators are being recorded, or only imitated on fake tensors."""
    is_active = is_exporting() or _C._get_dispatch_mode(_FAKE_MODE) is not None
    return is_active and not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)


def has_no_data(value: object) -> bool:
    is_meta = isinstance(value, torch.Tensor) and value.is_meta
    return is_meta or isinstance(value, FakeTensor | FunctionalTensor)


def is_only_imitated(values: Sequence[object]) -> bool:
    """Whether a call with these has no data, and is not being recorded either."""
    is_recorded = is_exporting() or any(isinstance(x, FunctionalTensor) for x in values)
    return not is_recorded and any(map(has_no_data, values))


def is_exporting() -> bool:
    return _C._get_dispatch_mode(_PROXY_MODE) is not None or (
        _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
        and torch._ops._get_dispatch_mode_pre_dispatch(_PROXY_MODE) is not None  # type: ignore[no-untyped-call]
    )


def refuse_capture(kernel: str) -> None:
    """Raises if a tracer is recording torch's operators, since its graph would lack the launch."""
    # TorchScript keeps the call of an `autograd.Function`, whose `forward` has tangents turned off.
    is_scripting = _C._is_tracing() and (
        _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
    if is_exporting() or is_scripting:
        tracer = "make_fx or torch.export" if is_exporting() else "torch.jit.trace"
        text = f"the kernel {kernel} is called under {tracer}, whose graph cannot hold a launch"
        raise FeError(RuntimeError(f"{text}\nhelp: {_AS_OPERATOR}"))


def refuse_tangents(what: str, tensors: Iterable[torch.Tensor]) -> None:
    """Raises in forward-mode differentiation, which needs the derivative at once."""
    if forward_ad._current_level < 0 or _is_inside_operator():
        return
    if any(
        forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
        for tensor in tensors
    ):
        text = f"an argument of {what} has a tangent, but kernels have no forward-mode derivative"
        advice = "use reverse mode with pypto.custom_op, or a torch.autograd.Function with a `jvp`"
        raise FeError(RuntimeError(f"{text}\nhelp: {advice}"))


def _is_inside_operator() -> bool:
    """An operator that launches a kernel answers for the derivative itself."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality))


def _underived(read: Tensors, written: Tensors) -> list[torch.Tensor]:
    """Those of `written` that a plain kernel leaves without the derivative that autograd needs."""
    if not torch.is_grad_enabled() or _is_inside_operator():
        return []
    if any(map(_is_computed, read)):
        return list(written)
    # A leaf starts its graph anew when a kernel initialises it, or updates it as an optimizer does.
    return [
        tensor
        for tensor in written
        if tensor.requires_grad
        and (_leaf_of(tensor) is None or (tensor.is_leaf and _is_first_update(tensor, read)))
    ]


def _is_first_update(leaf: torch.Tensor, read: Tensors) -> bool:
    return leaf.grad is None and any(leaf is tensor for tensor in read)


def _is_computed(tensor: torch.Tensor) -> bool:
    """Whether a kernel that reads the tensor cuts an autograd graph.

    Programs pass leaves such as weights to kernels with no thought of training, so those do not
    count. During a backward pass they do: checkpointing makes leaves of computed tensors.
    """
    return tensor.requires_grad and (
        _leaf_of(tensor) is not tensor or _C._current_graph_task_id() != -1
    )


def _leaf_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The leaf that requires a gradient, if `tensor` is one or a view of one."""
    base = tensor._base if tensor._base is not None and tensor._base.requires_grad else tensor
    return base if base.requires_grad and base.is_leaf else None


def is_of_leaf(tensor: torch.Tensor) -> bool:
    return _leaf_of(tensor) is not None


def listed(outputs: Any) -> list[Any]:
    """The tensors that a kernel or an operator has returned."""
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs or ())


def note_launch(
    kernel: str, read: Tensors, written: Tensors, arguments: Tensors, returned: Tensors
) -> None:
    """Tells autograd what a plain kernel has done."""
    results = _underived(read, written)
    if returned and _needs_gradient(arguments):
        results, read = [*results, *returned], arguments
    if results:
        text = f"a gradient has reached what the kernel {kernel} wrote, but it has no derivative"
        advice = f"{_AS_OPERATOR} with a backward kernel, or call it under torch.no_grad()"
        block_gradients(results, read, f"{text}\nhelp: {advice}")


def block_gradients(results: Tensors, read: Tensors, text: str) -> None:
    """Makes a gradient for any of `results`, which were computed from `read`, raise `text`."""
    span = user_span(Exception())
    text = f"{text}\n{span.excerpt()}" if span else text
    sources = [tensor for tensor in read if tensor.requires_grad]
    for tensor in {id(x): x for x in results if x.is_floating_point()}.values():
        if (leaf := _leaf_of(tensor)) is not None:
            _block_leaf(leaf, text)
            continue
        others = [source for source in sources if source is not tensor]
        for view in filter(torch.Tensor._is_view, (tensor, *others)):
            # Torch refuses writes to some views, such as those of `chunk`, for fear of a wrong
            # gradient. Here there will be no gradient.
            _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)
        _Overwritten.apply(tensor, text, *others)  # type: ignore[no-untyped-call]


class _Overwritten(torch.autograd.Function):
    """Joins a written tensor to what it was computed from, so that no path avoids the error."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, text: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.text, ctx.inputs = text, [(x.shape, x.device, x.dtype) for x in (tensor, *sources)]
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        zero = require_zero(gradient, ctx.text)
        own, *others = (zero.to(*kind).expand(shape) for shape, *kind in ctx.inputs)
        return own, None, *others


def _block_leaf(leaf: torch.Tensor, text: str) -> None:
    """A leaf can have no node. Its hook lasts until the leaf is written again."""
    version, reference = leaf._version, weakref.ref(leaf)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def hook(gradient: torch.Tensor | None) -> None:
        if gradient is not None and getattr(reference(), "_version", None) == version:
            require_zero(gradient, text)

    if leaf in _leaf_hooks:
        _leaf_hooks[leaf].remove()
    _leaf_hooks[leaf] = leaf.register_hook(hook)  # type: ignore[no-untyped-call]


def require_zero(gradient: torch.Tensor, text: str) -> torch.Tensor:
    """A zero without axes, or the error `text` if any of `gradient` is not zero.

    A gradient of zeros needs no derivative: that is what the unused part of a tensor gets.
    """
    return _require_zero()(gradient.detach(), text)


@functools.cache
def _require_zero() -> Callable[[torch.Tensor, str], torch.Tensor]:
    """The test is an operator, so that a compiled backward pass makes it when it runs."""

    def check(gradient: torch.Tensor, text: str) -> torch.Tensor:
        if gradient.any():
            raise PyptoRtError(RuntimeError(text))
        return gradient.new_zeros(())

    name = "openpto::require_zero"
    torch.library.define(name, "(Tensor gradient, str text) -> Tensor")
    torch.library.impl(name, "default", check)
    torch.library.register_fake(name, lambda gradient, text: gradient.new_empty(()))
    return torch.ops.openpto.require_zero
