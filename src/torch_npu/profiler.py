"""`torch_npu.profiler`, over torch's profiler. The device's work shows as CPU time."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any

import torch.profiler
from torch.profiler import ProfilerAction

from torch_npu import _missing

__all__ = [
    "AiCMetrics",
    "ExportType",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "tensorboard_trace_handler",
]

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Text Db")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB "
    "ResourceConflictRatio L2Cache MemoryAccess",
)


class _ExperimentalConfig:
    """Settings for Ascend's hardware counters, which are stored and have no effect."""

    def __init__(self, **settings: object) -> None:
        vars(self).update(settings)


class profile(torch.profiler.profile):
    def __init__(
        self,
        *,
        activities: Iterable[object] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def schedule(
    *, wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], ProfilerAction]:
    return torch.profiler.schedule(
        wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip_first
    )


def tensorboard_trace_handler(
    dir_name: str = "result",
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Any:
    """Writes each trace to `dir_name`, in Chrome's format."""
    return torch.profiler.tensorboard_trace_handler(dir_name, worker_name)


__getattr__ = _missing.attributes_of("torch_npu.profiler")
