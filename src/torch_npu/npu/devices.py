"""Choosing and describing devices. All of them are this machine."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch
from torch.types import Device

from openpto._dynamo import constant_for_dynamo
from torch_npu._device import memory, registration, state
from torch_npu.npu.memory import mem_get_info

__all__ = [
    "can_device_access_peer",
    "config",
    "conv",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_limit",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "is_tf32_supported",
    "matmul",
    "set_compile_mode",
    "set_device",
    "set_device_limit",
    "set_option",
    "set_sync_debug_mode",
    "synchronize",
]


@dataclass
class _Config:
    allow_internal_format: bool = False  # formats are only tags, so they are always allowed


@dataclass
class _Precision:
    allow_hf32: bool = False  # FP32 keeps all its digits either way


@dataclass(frozen=True)
class _Chip:
    name: str
    soc_version: int
    cube_core_num: int
    vector_core_num: int


@dataclass(frozen=True)
class _Properties(_Chip):
    total_memory: int
    multi_processor_count: int
    # Code for CUDA asks for at least 8.0 before it uses BF16 or fused attention.
    major: int = 8
    minor: int = 0


config, matmul, conv = _Config(), _Precision(), _Precision()
_CHIPS = {
    "DAV_1001": _Chip("Ascend910A", 101, 32, 32),
    "DAV_2201": _Chip("Ascend910B1", 220, 24, 48),
    "DAV_3510": _Chip("Ascend950", 260, 32, 64),
}
_limits: dict[int, dict[str, int]] = {}


def is_available() -> bool:
    """Whether the user's own code has imported `torch_npu`, or the device has been used.

    Libraries import `torch_npu` wherever it is installed, and take Ascend's paths if this is true.
    """
    if memory.shared.is_wanted and not registration.is_named:
        registration.initialize()
    return bool(memory.shared.is_wanted)


def is_initialized() -> bool:
    return registration.is_initialized


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return memory.DEVICE_COUNT


def current_device() -> int:
    return memory.selected_index()


constant_for_dynamo(is_available, current_device)


def set_device(device: Device) -> None:
    """Selects a device for this thread. A negative number changes nothing."""
    registration.initialize()
    registration.want()
    if not (isinstance(device, int) and device < 0):
        memory.select_index(state.index_of(device))


class device:
    """A context in which a device is selected."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._outer = current_device()
        set_device(self._device)

    def __exit__(self, *exception: object) -> None:
        set_device(self._outer)


class device_of(device):
    """A context in which the device of a tensor or a storage is selected, if that is an npu."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    return state.index_of(device) != state.index_of(peer_device)


def synchronize(device: Device = None) -> None:
    """Returns at once: work is complete when its call returns."""


def _chip() -> _Chip:
    """The chip that `pypto.platform.npuarch` names."""
    pypto = sys.modules.get("pypto")
    return _CHIPS[pypto.platform.npuarch if pypto else "DAV_2201"]


def get_device_name(device: Device = None) -> str:
    return _chip().name


def get_soc_version() -> int:
    return _chip().soc_version


def get_device_properties(device: Device = None) -> _Properties:
    chip, (_, total) = _chip(), mem_get_info()
    return _Properties(**vars(chip), total_memory=total, multi_processor_count=chip.cube_core_num)


def get_device_capability(device: Device = None) -> tuple[int, int]:
    return _Properties.major, _Properties.minor


def limited(limits: dict[str, int], cube_num: int = -1, vector_num: int = -1) -> dict[str, int]:
    """The core counts after storing new limits. They are only reported; -1 keeps a count."""
    given = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    limits.update({name: count for name, count in given.items() if count != -1})
    return {name: limits.get(name, getattr(_chip(), name)) for name in given}


def set_device_limit(device: Device, cube_num: int = -1, vector_num: int = -1) -> None:
    limited(_limits.setdefault(state.index_of(device), {}), cube_num, vector_num)


def get_device_limit(device: Device) -> dict[str, int]:
    return limited(_limits.get(state.index_of(device), {}))


def set_compile_mode(jit_compile: bool = False) -> None:
    """Has no effect."""


def set_option(option: dict[str, object]) -> None:
    """Has no effect."""


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Has no effect: nothing ever waits."""


def ipc_collect() -> None:
    """Has no effect."""


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_tf32_supported() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
