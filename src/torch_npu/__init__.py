"""OpenPTO's `torch_npu`: the `npu` device of PyTorch, on host memory.

PYTEST_DONT_REWRITE, since a tool imports it before the pytest that it runs.
"""

# ruff: noqa: F401, F403
import sys as _sys

import torch as _torch

import openpto as _openpto
from torch_npu import _hccl, _missing, npu, profiler
from torch_npu._device import importers as _importers
from torch_npu._device import registration as _registration
from torch_npu._formats import *
from torch_npu._operators import *

_registration.announce(npu)
_hccl.register()
if _importers.is_users(_sys._getframe(1)):
    _registration.want()
for _module in _sys.modules[__name__], npu:
    _importers.watch(_module, _registration.want)
__version__ = _torch.__version__.partition("+")[0]  # the real package is numbered like its torch
__getattr__ = _missing.attributes_of("torch_npu")
