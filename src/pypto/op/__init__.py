"""An import path that programs use. It has every operation, and so has each of its submodules."""

import sys
from types import ModuleType

import pypto.distributed
import pypto.experimental
from pypto.compat.extras import quant_hif4
from pypto.error import unknown_names
from pypto.language import arithmetic, ops, verification, views

_SOURCES = ops, views, arithmetic, verification, pypto.distributed, pypto.experimental
_SUBMODULES = """math comparison creation indexing joining matmul mutating other reduction verify
    conv convbp quantization random distributed"""


def _populate() -> None:
    operations = {name: getattr(source, name) for source in _SOURCES for name in source.__all__}
    operations["quant_hif4"], package = quant_hif4, sys.modules[__name__]
    submodules = {name: ModuleType(f"{__name__}.{name}") for name in _SUBMODULES.split()}
    vars(package).update(submodules)  # The functions `matmul` and `conv` then take their names.
    for module in package, *submodules.values():
        sys.modules[module.__name__] = module
        missing = unknown_names(module.__name__)
        vars(module).update(operations, __all__=sorted(operations), __getattr__=missing)


_populate()
