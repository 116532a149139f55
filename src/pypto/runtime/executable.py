"""A traced function, ready to run on raw memory with the chosen back end."""

import ctypes
from collections.abc import Sequence

import numpy as np

from pypto import _switches
from pypto.backends import interpreter
from pypto.ir import scalar, verifier
from pypto.ir import tile as ir


def warm_up() -> None:
    """Pays the back end's one-time costs, so that a kernel's first call pays only its own."""


def compile_seconds() -> float:
    """The time that this process has spent compiling."""
    return 0.0


class Executable:
    def __init__(self, function: ir.Function) -> None:
        if _switches.verify_ir():
            verifier.verify(function)
        self._function = function

    def __call__(self, arguments: Sequence[int]) -> None:
        """Runs on the address of each parameter, followed by the value of each dynamic axis.

        The caller vouches that each address has as many bytes as its parameter's shape needs.
        """
        params = self._function.params
        dims = arguments[len(params) :]
        values = dict(zip(self._function.dims, dims))
        memory = []
        for ref, address in zip(params, arguments):
            size = scalar.evaluate(scalar.product(ref.shape), values) * ref.buffer.dtype.size
            data = (ctypes.c_uint8 * size).from_address(address) if size else bytearray()
            memory.append(np.frombuffer(data, np.uint8))
        interpreter.run(self._function, memory, dims)
