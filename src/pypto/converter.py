"""An import path that programs use."""

from pypto.error import unknown_names
from pypto.language.dtypes import from_torch_dtype as _dtype_from
from pypto.language.dtypes import to_torch_dtype as _torch_dtype_from
from pypto.runtime.arguments import from_torch

__all__ = ["_dtype_from", "_torch_dtype_from", "from_torch"]
__getattr__ = unknown_names(__name__)
