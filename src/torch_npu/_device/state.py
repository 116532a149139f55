"""What the device remembers between operators."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from torch_npu._device import memory

if TYPE_CHECKING:
    from torch_npu._device.capture import Recording


class _Selection(threading.local):
    index = 0
    recording: Recording | None = None  # of the graph that this thread is capturing


selected = _Selection()
generators: dict[int, torch.Generator] = {}
_seed: int | None = None
# A child must not inherit the device half installed, nor torch's generator on loan.
lock = threading.RLock()
os.register_at_fork(
    before=lock.acquire,
    after_in_parent=lock.release,
    after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
)


def index_of(device: torch.types.Device) -> int:
    """The index that an int, a string or a device names; the current one if it names none."""
    if isinstance(device, str):
        device = int(device) if device.isdecimal() else torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"expected an npu device, but got {device}")
        device = device.index
    return selected.index if device is None else memory.device(device).index


def generator(index: int) -> torch.Generator:
    if index not in generators:
        generators[index] = torch.Generator()
        generators[index].manual_seed(torch.initial_seed() if _seed is None else _seed)
    return generators[index]


def seed_all(seed: int) -> None:
    global _seed
    _seed = seed
    for each in generators.values():
        each.manual_seed(seed)


@contextlib.contextmanager
def drawing_from(index: int) -> Iterator[None]:
    """Lends a device's random state to CPU operators that take no generator. Needs the lock."""
    own, default = generator(index), torch.default_generator
    saved = default.get_state()
    default.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(default.get_state())
        default.set_state(saved)
