"""An import path that programs use. The attribute `pypto.tensor` is the class."""

from pypto.compat.extras import TensorAnnotation
from pypto.error import unknown_names
from pypto.language.tensor import Tensor

__all__ = ["Tensor", "TensorAnnotation"]
__getattr__ = unknown_names(__name__)
