"""Helpers for tests that compare the npu with the CPU."""

from torch_npu._device import registration as _registration

_registration.initialize()
