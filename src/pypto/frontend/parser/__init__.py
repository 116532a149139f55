"""An import path that programs use."""

from pypto.frontend.parser import entry

__all__ = ["entry"]
