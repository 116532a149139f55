"""An import path that programs use. The attribute `pypto.tensor` is the class."""

from pypto.compat.extras import TensorAnnotation
from pypto.language.tensor import Tensor

__all__ = ["Tensor", "TensorAnnotation"]
