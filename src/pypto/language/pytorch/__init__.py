"""What PyTorch's users reach for and PyPTO lacks, as compositions of the operations in `ops`.

A function here has the name, the parameters and the defaults that it has in torch, and its result
is torch's for the valid boxes of its operands. `methods` has what is only a method, and `forms`
lets PyPTO's own operations be called as torch's are.
"""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from pypto.language.pytorch.activations import *
from pypto.language.pytorch.einstein import *
from pypto.language.pytorch.parts import *
from pypto.language.pytorch.pointwise import *
from pypto.language.pytorch.products import *
from pypto.language.pytorch.registry import NAMES as NAMES
from pypto.language.pytorch.shapes import *
from pypto.language.pytorch.statistics import *

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = sorted(NAMES)
