"""Memory statistics. Tensors come from the host's allocator, so the device keeps no pool."""

import os
from typing import Any

from torch.types import Device
from torch.utils._pytree import tree_flatten_with_path

from torch_npu._device import memory, state

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]


def empty_cache() -> None:
    """Has no effect: memory is returned when its last tensor goes."""


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Has no effect."""


def memory_allocated(device: Device = None) -> int:
    """The bytes of the device's live tensors."""
    return int(memory.shared.usage[state.index_of(device)].now)


def max_memory_allocated(device: Device = None) -> int:
    return int(memory.shared.usage[state.index_of(device)].peak)


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    """The counts of bytes that `torch.cuda` has, for all pools together."""
    usage = memory.shared.usage[state.index_of(device)]
    counts = {"current": usage.now, "peak": usage.peak}
    counts |= {"allocated": usage.allocated, "freed": usage.freed}
    kinds = "active", "allocated", "requested", "reserved"
    stats = {f"{kind}_bytes": {"all": dict(counts)} for kind in kinds}
    return {**stats, "num_alloc_retries": 0, "num_ooms": 0}


def memory_stats(device: Device = None) -> dict[str, int]:
    leaves, _ = tree_flatten_with_path(memory_stats_as_nested_dict(device))
    return {".".join(step.key for step in path): count for path, count in leaves}  # type: ignore[attr-defined]


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    counts = memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return ", ".join(f"{name}: {count:,} bytes" for name, count in counts.items())


def reset_accumulated_memory_stats(device: Device = None) -> None:
    usage = memory.shared.usage[state.index_of(device)]
    usage.allocated = usage.freed = 0


def reset_peak_memory_stats(device: Device = None) -> None:
    usage = memory.shared.usage[state.index_of(device)]
    usage.peak = usage.now


def reset_max_memory_allocated(device: Device = None) -> None:
    reset_peak_memory_stats(device)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes of the machine."""
    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
