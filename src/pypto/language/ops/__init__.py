"""The operations on tensors, by family. Each is a type rule and a composition of IR nodes.

To add one, write it in its family's file under `@operation`, and give it an entry in the tests'
catalogue. `value` has the formulas' vocabulary, and `operands` the checks.
"""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from pypto.language.ops.binary import *
from pypto.language.ops.casting import *
from pypto.language.ops.convolution import *
from pypto.language.ops.creation import *
from pypto.language.ops.gathering import *
from pypto.language.ops.logic import *
from pypto.language.ops.matrix import *
from pypto.language.ops.quantization import *
from pypto.language.ops.rearranging import *
from pypto.language.ops.reductions import *
from pypto.language.ops.registry import NAMES as NAMES
from pypto.language.ops.sampling import *
from pypto.language.ops.scattering import *
from pypto.language.ops.sorting import *
from pypto.language.ops.unary import *

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = sorted(NAMES)
