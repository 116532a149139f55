"""OpenPTO's `torch_npu`: the `npu` device of PyTorch, on host memory.

PYTEST_DONT_REWRITE, since a tool imports it before the pytest that it runs.
"""

# ruff: noqa: F401, F403
import sys as _sys
import typing as _typing

import torch as _torch

import openpto as _openpto
from torch_npu import _hccl, _missing, _operators, npu, profiler
from torch_npu._codes import *
from torch_npu._device import importers as _importers
from torch_npu._device import registration as _registration
from torch_npu._formats import *

_registration.announce(npu)
_hccl.register()
_operators.announce()
if _importers.is_users(_sys._getframe(1)):
    _registration.want()
for _module in _sys.modules[__name__], npu:
    _importers.watch(_module, _registration.want)
__version__ = _torch.__version__.partition("+")[0]  # the real package is numbered like its torch


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":
        return [x for x in __dir__() if not x.startswith("_")]
    found = globals()[name] = _operators.find(name) or _missing.attributes_of(__name__)(name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_operators.names()})
