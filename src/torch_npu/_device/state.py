"""What the device remembers between operators."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

import torch

from torch_npu._device import memory

if TYPE_CHECKING:
    from torch_npu._device.capture import Recording


class _Capture(threading.local):
    recording: Recording | None = None  # of the graph that this thread is capturing


_SALT = 0x9E3779B9  # a generator uses only the low 32 bits of a seed
_SEED_BYTES = 8  # its state begins with the seed that it reports

capture = _Capture()
generators: dict[int, torch.Generator] = {}
_seed: int | None = None
# A child must not inherit the device half installed.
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
    return memory.selected_index() if device is None else memory.device(device).index


def generator(index: int) -> torch.Generator:
    with lock:
        if index not in generators:
            generators[index] = torch.Generator()
            seed(index, torch.initial_seed() if _seed is None else _seed)
        return generators[index]


def seed(index: int, number: int) -> None:
    """Starts another sequence than the CPU's for this seed. Otherwise noise that is drawn on the
    device would equal data that was drawn on the CPU."""
    own = generator(index)
    reported = own.manual_seed(number).get_state()[:_SEED_BYTES]
    state = own.manual_seed(own.initial_seed() ^ _SALT).get_state()
    state[:_SEED_BYTES] = reported
    own.set_state(state)


def seed_all(number: int) -> None:
    global _seed
    _seed = number
    for index in list(generators):
        seed(index, number)
