"""Binds arguments, compiles kernels and launches them."""

from pypto.error import unknown_names
from pypto.language.enums import RunMode
from pypto.language.verification import set_verify_golden_data
from pypto.runtime.recorded import (
    _device_fini,
    _device_init,
    _device_run_once_data_from_host,
    _device_synchronize,
    verify,
)

__all__ = [
    "RunMode",
    "_device_fini",
    "_device_init",
    "_device_run_once_data_from_host",
    "_device_synchronize",
    "set_verify_golden_data",
    "verify",
]
__getattr__ = unknown_names(__name__)
