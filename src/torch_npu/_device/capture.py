"""Graph capture. Work is really done, for its results' shapes, and its writes are then undone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._device import memory, state

aten = torch.ops.aten
_UNREADABLE = "a value on the npu cannot be read while a graph is captured"


class Recording(TorchDispatchMode):
    """Keeps the operators on npu tensors that its thread calls."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[tuple[Callable[[], Any], list[torch.Tensor]]] = []
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage | None]] = {}
        self.is_inside = False
        self._selected = memory.selected_index()
        generators = map(state.generator, range(memory.DEVICE_COUNT))
        self._random = [(x, x.get_state()) for x in generators]
        self._hook = register_optimizer_step_pre_hook(_require_capturable)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Torch would import Dynamo for it.

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = [x.device for x in _tensors((args, kwargs))]
        if not any(x and x.type == "npu" for x in (*devices, kwargs.get("device"))):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            op = aten.clone.default  # Each replay starts from the constant.
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        given = dict(zip((x.name for x in op._schema.arguments), args), **kwargs)
        if _reads_on_host(op, given):
            raise RuntimeError(_UNREADABLE)
        written = _tensors([given.get(x.name) for x in op._schema.arguments if x.is_write])
        if op.namespace == "c10d":  # Their schemas do not say what they write.
            op, written = functools.partial(_finished, op), _tensors(args)
        result = self._do(functools.partial(op, *args, **kwargs), written)
        storages = {id(x.untyped_storage()) for x in _tensors((args, kwargs))}
        for storage in (output.untyped_storage() for output in _tensors(result)):
            if id(storage) not in storages:
                self._saved.setdefault(id(storage), (storage, None))  # new, so nothing to restore
        # The tensors themselves may get another geometry later.
        args, kwargs, outputs = tree_map_only(torch.Tensor, aten.alias, (args, kwargs, result))
        self._steps.append((functools.partial(op, *args, **kwargs), _tensors(outputs)))
        return result

    def launch(self, run: Callable[[], None], written: Iterable[torch.Tensor]) -> None:
        """Does the launch of a kernel, and keeps it unless it is part of an operator."""
        if self.is_inside:
            run()
        else:
            with _disable_current_modes():
                self._do(run, written)
            self._steps.append((run, []))

    def _do(self, run: Callable[[], Any], written: Iterable[torch.Tensor]) -> Any:
        for storage in (tensor.untyped_storage() for tensor in written):
            if id(storage) not in self._saved:
                self._saved[id(storage)] = storage, storage.clone()  # type: ignore[no-untyped-call]
        self.is_inside = True
        try:
            return run()
        finally:
            self.is_inside = False

    def undo(self) -> None:
        self._hook.remove()
        for generator, before in self._random:
            generator.set_state(before)
        for storage, saved in self._saved.values():
            if saved is not None and saved.nbytes():
                storage[: saved.nbytes()].copy_(saved)
        self._saved.clear()

    def replay(self) -> None:
        device = torch.accelerator.device_index(self._selected)
        with device, torch.inference_mode(), torch._C._DisableAutocast():
            for run, outputs in self._steps:
                for output, fresh in zip(outputs, _tensors(run())):
                    if fresh.shape != output.shape:
                        raise RuntimeError(
                            f"a captured operator gave the shape {list(output.shape)}, but now "
                            f"gives {list(fresh.shape)}: a graph's shapes cannot depend on data"
                        )
                    if fresh.data_ptr() != output.data_ptr():
                        output.copy_(fresh)


def _item(x: torch.Tensor) -> Any:
    """`torch.tensor([x])` reads its elements where no mode can see that."""
    if (recording := state.capture.recording) and not recording.is_inside:
        raise RuntimeError(_UNREADABLE)
    return x.item()


KERNELS = {"_local_scalar_dense": _item}


def _reads_on_host(op: Any, given: dict[str, Any]) -> bool:
    """What the host does with such a value would be missing from a replay."""
    if op is aten._to_copy.default or op is aten.copy_.default:
        target = given.get("device") or given["self"].device
        return target.type == "cpu" and not given.get("non_blocking")
    return torch.Tag.data_dependent_output in op.tags


def _finished(collective: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A replay has no one to wait for the work."""
    result = collective(*args, **kwargs)
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject):
            torch.distributed.Work.unbox(work).wait()
    return result


def _require_capturable(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    """Otherwise it counts its steps on the host, and every replay would be the same step."""
    groups = optimizer.param_groups if state.capture.recording else []
    if not all(group.get("capturable", True) or group.get("fused") for group in groups):
        raise RuntimeError(f"in a graph, {type(optimizer).__name__} needs capturable=True")


def _tensors(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
