"""An import path that programs use."""

from pypto.runtime.jit import JitCallableWrapper

__all__ = ["JitCallableWrapper"]
