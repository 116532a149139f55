"""An import path that programs use."""

from pypto.compat.releases import TO_0_2_0
from pypto.compat.spellings import alias
from pypto.error import unknown_names
from pypto.language import ops
from pypto.language.ops import rms_norm, sigmoid, softmax

__all__ = ["cos", "rms_norm", "sigmoid", "sin", "softmax"]
__getattr__ = unknown_names(__name__)

sin = alias("operator.sin", ops.sin, TO_0_2_0)
cos = alias("operator.cos", ops.cos, TO_0_2_0)
