"""An import path that programs use. The attribute `pypto.symbolic_scalar` is the class."""

from pypto.error import unknown_names
from pypto.language.enums import SatStatus
from pypto.language.symbolic import SymbolicScalar, SymInt

__all__ = ["SatStatus", "SymInt", "SymbolicScalar"]
__getattr__ = unknown_names(__name__)
