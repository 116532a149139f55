"""The two ways to write a kernel: `@jit`, and recording with `pypto.function`."""

from pypto.error import unknown_names
from pypto.frontend import parser
from pypto.frontend.signature import dynamic, function
from pypto.runtime.jit import jit

__all__ = ["dynamic", "function", "jit", "parser"]
__getattr__ = unknown_names(__name__)
