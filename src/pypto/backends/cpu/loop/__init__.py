"""The loop IR: scalar and vector instructions in structured loops, in SSA form."""

from pypto.backends.cpu.loop.builder import Cell, Routine
from pypto.backends.cpu.loop.values import Operand, Value, fma, select

__all__ = ["Cell", "Operand", "Routine", "Value", "fma", "select"]
