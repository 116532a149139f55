"""Graph capture. Work is really done, for its results' shapes, and its writes are then undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_npu._device import memory, state


class Recording:
    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], Any], list[torch.Tensor]]] = []
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage | None]] = {}
        self.is_inside = False

    def record(self, run: Callable[[], Any], written: Iterable[torch.Tensor]) -> Any:
        """Does `run`, which writes to `written` and may return new CPU tensors, and keeps it."""
        if self.is_inside:  # a kernel that an operator launches
            return run()
        for tensor in written:
            storage = tensor.untyped_storage()
            storage = storage if tensor.is_cpu else memory.host_storage(storage)
            if id(storage) not in self._saved:
                self._saved[id(storage)] = storage, storage.clone()  # type: ignore[no-untyped-call]
        self.is_inside = True
        try:
            result = run()
        finally:
            self.is_inside = False
        outputs = _tensors(result)
        for storage in (output.untyped_storage() for output in outputs):
            self._saved.setdefault(id(storage), (storage, None))  # new, so nothing to restore
        self._steps.append((run, outputs))
        return result

    def undo(self) -> None:
        for storage, saved in self._saved.values():
            if saved is not None and saved.nbytes():
                storage[: saved.nbytes()].copy_(saved)
        self._saved.clear()

    def replay(self) -> None:
        if state.selected.recording is not None:
            raise RuntimeError("a graph cannot be replayed during a capture")
        with torch.inference_mode():
            for run, outputs in self._steps:
                for output, fresh in zip(outputs, _tensors(run())):
                    if fresh.shape != output.shape:
                        raise RuntimeError(
                            f"a captured operator gave the shape {list(output.shape)}, but now "
                            f"gives {list(fresh.shape)}: a graph's shapes cannot depend on data"
                        )
                    if fresh is not output:
                        output.copy_(fresh)


def _tensors(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
