"""The "hccl" process group, which is Gloo's, and collectives on npu tensors in either."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist

from torch_npu._device import dispatch, registration


class Backend(dist.ProcessGroupGloo):
    name_for_kernels: str

    def get_hccl_comm_name(self, rank: int = 0, init_comm: bool = True) -> str:
        """The name by which kernels know the group: its `group_name`."""
        return self.name_for_kernels


class _Plugins(dict[str, Any]):
    """If torch finds any key here, it leaves a group such as "cpu:gloo" with no default."""

    def keys(self) -> Any:
        return [name for name in self if name != "HCCL"]


def register() -> None:
    dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu", "cpu"])


def _create(settings: Any, options: object) -> Backend:
    from pypto.distributed import groups

    registration.initialize()
    registration.want()
    size = settings.group_size
    backend = Backend(settings.store, settings.group_rank, size, settings.timeout)
    backend.name_for_kernels = settings.group_id
    # Now, while all ranks are here anyway, so that no kernel has to wait for a latecomer. This
    # also keeps the Python object alive, of which torch holds only the C++ part.
    groups.join(backend, settings.group_id, settings.global_ranks_in_group or list(range(size)))
    return backend


def install_collectives() -> None:
    """Each runs as the CPU's, on the same memory."""
    library = registration.library("c10d")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
                library.impl(op, functools.partial(dispatch.on_host, op), "PrivateUse1")
