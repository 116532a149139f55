"""Runs the tile IR on NumPy arrays. This defines the meaning of every node."""

from pypto.backends.interpreter.machine import run

__all__ = ["run"]
