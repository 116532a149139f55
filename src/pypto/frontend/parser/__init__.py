"""An import path that programs use."""

from pypto.error import unknown_names
from pypto.frontend.parser import entry

__all__ = ["entry"]
__getattr__ = unknown_names(__name__)
