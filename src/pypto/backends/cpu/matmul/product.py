"""The kinds of product that have a routine each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from pypto.ir.tile import FACTORS
from pypto.ir.types import Type


@dataclass(frozen=True)
class Product:
    dtype: Type
    stored: Type  # of B's elements in memory
    transposed: bool  # B's rows run along K
    streamed: bool  # B is read once and in place, which suits few rows

    @property
    def name(self) -> str:
        flags = "_transposed" * self.transposed + "_streamed" * self.streamed
        return f"matmul_{self.dtype}_{self.stored}{flags}"


def products() -> Iterator[Product]:
    for dtype, held in FACTORS.items():
        for stored, transposed, streamed in itertools.product(held, (False, True), (False, True)):
            yield Product(dtype, stored, transposed, streamed)
