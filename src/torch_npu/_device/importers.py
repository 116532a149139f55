"""Tells an `import torch_npu` in the user's own code from one in a library.

Libraries import the package wherever it is installed, and so does `pypto`. The user's import may
therefore come second, and then it runs none of the package's code.
"""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any

# These import on behalf of whoever calls them.
_AGENTS = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "_pytest"}
_OURS = {"pypto", "torch_npu", "torchair"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def watch(module: ModuleType, on_import: Callable[[], None]) -> None:
    """Calls `on_import` whenever the user's code imports `module`, which is loaded already."""

    class Spec(ModuleSpec):
        # An import of a loaded module reads this, to see whether it must wait for another thread.
        @property
        def _initializing(self) -> bool:
            if is_users(sys._getframe().f_back):
                on_import()
            return bool(vars(self).get("_initializing"))

        @_initializing.setter
        def _initializing(self, value: bool) -> None:
            vars(self)["_initializing"] = value

    spec: Any = module.__spec__
    spec.__class__ = Spec


def is_users(importer: FrameType | None) -> bool:
    """Whether the import that this frame takes part in comes from code that is not installed."""
    while importer is not None and _package(importer) in _AGENTS:
        importer = importer.f_back
    if importer is None or _package(importer) in _OURS:
        return False
    file = PurePath(importer.f_code.co_filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    is_standard = file.is_relative_to(_STANDARD_LIBRARY) or str(file).startswith("<frozen")
    return _package(importer) == "__main__" or not (is_installed or is_standard)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
