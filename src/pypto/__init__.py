"""OpenPTO: an independent compiler and runtime for the PyPTO tile language.

PYTEST_DONT_REWRITE, since a tool imports it before the pytest that it runs.
"""

# ruff: noqa: E402, F401, F403
import typing as _typing

import openpto as _openpto  # isort: skip

# These two are imported first, so that the classes can take their names afterwards.
import pypto.symbolic_scalar as _symbolic_scalar
import pypto.tensor as _tensor
from pypto import (
    _controller,
    converter,
    distributed,
    error,
    experimental,
    frontend,
    op,
    operation,
    operator,
    pypto_impl,
    runtime,
)
from pypto.compat import meanings as _meanings
from pypto.compat import spellings as _spellings
from pypto.compat.config import *
from pypto.compat.extras import quant_hif4
from pypto.compat.log import *
from pypto.compat.options import *
from pypto.compat.platform import *
from pypto.converter import from_torch
from pypto.frontend import jit
from pypto.frontend.recording.function import *
from pypto.language import indexing as _indexing
from pypto.language.arithmetic import *
from pypto.language.control import *
from pypto.language.dtypes import *
from pypto.language.element import *
from pypto.language.enums import *
from pypto.language.ops import *
from pypto.language.symbolic import *
from pypto.language.tensor import Tensor
from pypto.language.verification import *
from pypto.language.views import *
from pypto.runtime import verify
from pypto.runtime.arguments import prepack
from pypto.runtime.custom_ops import custom_op
from pypto.runtime.prepacked import Prepacked

# Programs use the npu device without importing its package.
import torch_npu as _torch_npu  # isort: skip

tensor = Tensor

# A program that imports `*` must keep Python's `any` and `all`, and its own `mean` or `split`.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]

from pypto.language.pytorch import *
from pypto.language.pytorch import forms as _forms

if _typing.TYPE_CHECKING:
    from pypto.tools.performance import explain, profile

_TOOLS = "explain", "profile"  # They are imported at their first use.
_unknown = error.unknown_names(__name__)


def __getattr__(name: str) -> _typing.Any:
    if name not in _TOOLS:
        _unknown(name)
    from pypto.tools import performance

    return getattr(performance, name)


def __dir__() -> list[str]:
    return [*globals(), *_TOOLS]
