"""The interface between the micro-kernel's driver and the routines that compute its tiles."""

from typing import NamedTuple

from pypto.backends.cpu.loop import Value
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import STRIP


class Arguments(NamedTuple):
    """Strides are in bytes. `n` is a multiple of a strip, and neither it nor `m` is zero."""

    c: Value
    a: Value
    b: Value
    c_stride: Value
    a_stride: Value
    unit_stride: Value
    strip_stride: Value
    m: Value
    n: Value
    units: Value
    resumes: Value  # If it is not zero, the sums go on from what is in C.

    def column_of_b(self, column: Value, unit: int = UNIT) -> Value:
        return self.b + (column >> 4) * self.strip_stride + (column & STRIP - 1) * unit
