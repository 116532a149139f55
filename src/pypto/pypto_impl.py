"""The names that programs take from PyPTO's native module."""

from collections.abc import Mapping

from pypto._switches import output_folder as LogTopFolder
from pypto.compat import config
from pypto.compat.options_tiles import ConvBpTileL0Info, ConvBpTileL1Info, TileL0Info, TileL1Info
from pypto.error import ExternalError, unknown_names
from pypto.language import ops
from pypto.language.calls import public
from pypto.language.element import Element
from pypto.language.enums import ConvReLuType, LogBaseType
from pypto.language.tensor import Tensor
from pypto.runtime.executable import compile_seconds as GetCompilerMonitorTotalElapsed

__all__ = [
    "ConvBpTileL0Info",
    "ConvBpTileL1Info",
    "ConvReLuType",
    "DeviceInit",
    "Element",
    "ExternalError",
    "GetCompilerMonitorTotalElapsed",
    "LogBaseType",
    "LogTopFolder",
    "ScalarDivS",
    "SetGlobalConfig",
    "TileL0Info",
    "TileL1Info",
]
__getattr__ = unknown_names(__name__)


@public
def ScalarDivS(tensor: Tensor, element: Element, reverse: bool = False) -> Tensor:
    """`tensor / element`, or `element / tensor` if `reverse`."""
    if not reverse:
        return ops.div(tensor, element)
    numerator = ops.full(tensor.shape, element, tensor.dtype, valid_shape=tensor.valid_shape)
    return ops.div(numerator, tensor)


def SetGlobalConfig(values: Mapping[str, object]) -> None:
    """Calls `set_global_config` for each dotted key."""
    for key, value in values.items():
        config.set_global_config(key, value)


def DeviceInit() -> None:
    """Does nothing: a CPU needs no setting up."""
