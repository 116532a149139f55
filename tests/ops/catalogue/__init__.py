"""Every operation as data: its dtypes, its operands, how to call it, and an oracle.

An oracle maps the valid boxes of the operands, as float64 or int64, to those of the results.
"""

from ops.catalogue.matrix import MATRIX
from ops.catalogue.movement import INDEXING, REARRANGING
from ops.catalogue.pytorch import PYTORCH
from ops.catalogue.vector import CREATING, ELEMENT_WISE, REDUCING

CATALOGUE = [*ELEMENT_WISE, *REDUCING, *CREATING, *REARRANGING, *INDEXING, *MATRIX, *PYTORCH]
