"""Helpers for tests that compare the npu with the CPU."""

from torch_npu import npu as _npu

_npu.set_device(_npu.current_device())  # which makes the device available
