"""Memory statistics. Tensors come from the host's allocator, so the device keeps no pool."""

import os

from torch.types import Device

from torch_npu._device import memory, state

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
]


def empty_cache() -> None:
    """Has no effect: memory is returned when its last tensor goes."""


def memory_allocated(device: Device = None) -> int:
    """The bytes of the device's live tensors."""
    return memory.shared.usage[state.index_of(device)].now


def max_memory_allocated(device: Device = None) -> int:
    return memory.shared.usage[state.index_of(device)].peak


def reset_peak_memory_stats(device: Device = None) -> None:
    usage = memory.shared.usage[state.index_of(device)]
    usage.peak = usage.now


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes of the machine."""
    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
