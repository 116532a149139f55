"""An import path that programs use."""

from pypto.error import unknown_names
from pypto.runtime.jit import JitCallableWrapper

__all__ = ["JitCallableWrapper"]
__getattr__ = unknown_names(__name__)
