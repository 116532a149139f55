"""The fused operators, each both `torch_npu.X` and `torch.ops.npu.X`. A module has one family.

They are defined when the first is looked up, since most programs use none.
"""

from __future__ import annotations

import importlib
import pkgutil
import threading
from typing import Any

import torch

_PREFIXES = "npu_", "_npu_", "scatter_update", "_scatter_update", "get_npu_format"
_lock = threading.RLock()
_unfinished: dict[str, Any] | None = None  # Other threads must not find these, but wait for them.


def _define() -> None:
    global _unfinished
    with _lock:
        if _unfinished is not None:
            return
        _unfinished = {}
        try:
            for module in pkgutil.iter_modules(__path__):
                importlib.import_module(f"{__name__}.{module.name}")
        finally:
            vars(torch.ops.npu).update(_unfinished)
            _unfinished = None


class _Namespace(torch._ops._OpNamespace):
    __module__ = torch._ops._OpNamespace.__module__  # A saved graph names its operators by this.

    def __getattr__(self, name: str) -> Any:
        with _lock:
            is_defined = torch._C._jit_get_schemas_for_operator(f"npu::{name}")
            if name.startswith(_PREFIXES) and not is_defined:
                _define()
            found = vars(self).get(name) or (_unfinished or {}).get(name)
            return found or super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        (vars(self) if _unfinished is None else _unfinished)[name] = value


def announce() -> None:
    torch.ops.npu.__class__ = _Namespace


def find(name: str) -> Any:
    """The operator of this name, or None."""
    if not name.startswith(_PREFIXES):
        return None
    _define()
    return getattr(torch.ops.npu, name, None)


def names() -> list[str]:
    _define()
    return [name for name in torch.ops.npu if name.startswith(_PREFIXES)]
