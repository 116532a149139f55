"""Each device has a generator of its own, so its draws leave the CPU's sequence alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.types import Device

from torch_npu._device import memory, state

__all__ = [
    "default_generators",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


class _Generators(Sequence[torch.Generator]):
    def __len__(self) -> int:
        return memory.DEVICE_COUNT

    def __getitem__(self, index: Any) -> Any:
        return state.generator(range(len(self))[index])


default_generators = _Generators()


def seed() -> None:
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def manual_seed(seed: int) -> None:
    state.seed(memory.selected_index(), int(seed))


def manual_seed_all(seed: int) -> None:
    state.seed_all(int(seed))


def initial_seed() -> int:
    return state.generator(memory.selected_index()).initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return state.generator(state.index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    if state.capture.recording:  # A checkpointed dropout would get another mask in each replay.
        raise RuntimeError("the random state cannot be set while a graph is captured")
    state.generator(state.index_of(device)).set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(memory.DEVICE_COUNT)]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
