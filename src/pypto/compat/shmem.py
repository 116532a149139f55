"""Recognises programs for `pypto.distributed` of release 0.1.1, which is not supported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from pypto import error
from pypto.compat import dialect
from pypto.compat.releases import TO_0_1_1, Release
from pypto.error import FeError, PyptoError
from pypto.language.calls import translate

_OPERATIONS = """create_shmem_tensor create_shmem_signal shmem_put shmem_get shmem_signal
    shmem_wait_until shmem_barrier_all my_symbolic_pe"""
_TYPE_ERROR = PyptoError.of(TypeError()).code
_NOTE = "pypto.distributed of PyPTO 0.1.1 has other signatures and results, and is not supported"


def refuse_pair(*_: object) -> NoReturn:
    raise FeError(TypeError(f"create_shmem_tensor gives one object, and no pair\nnote: {_NOTE}"))


def unknown_names(module: str) -> Callable[[str], NoReturn]:
    unknown = error.unknown_names(module)

    def __getattr__(name: str) -> NoReturn:
        if name == "shmem_clear":
            advice = "use shmem_clear_data or shmem_clear_signal"
            raise AttributeError(f"there is no shmem_clear: {_NOTE}\nhelp: {advice}")
        unknown(name)

    return __getattr__


def _naming_release(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as failure:
        is_mistyped = isinstance(failure, TypeError) or getattr(failure, "code", 0) == _TYPE_ERROR
        if is_mistyped or TO_0_1_1.has(dialect.current().release or Release.HEAD):
            failure.args = (f"{failure}\nnote: {_NOTE}",)
        raise


for _name in _OPERATIONS.split():
    translate(_name, _naming_release)
