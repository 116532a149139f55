"""The few functions of torch's C++ that a launch calls directly.

Through Python these questions would add a quarter to the time of a small launch.
"""

import ctypes
import sys

import torch

_SOFTLY = 1  # omp_pause_soft
_word = ctypes.c_uint64.from_address
_library = ctypes.CDLL(torch._C.__file__)  # a look-up also searches what this library links to


def address(symbol: str) -> int:
    return ctypes.cast(_library[symbol], ctypes.c_void_p).value or 0


def _offset_of_implementation() -> int:
    tensor = torch.empty(0, device="cpu")
    words = (ctypes.c_uint64 * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(tensor))
    return 8 * list(words).index(tensor._cdata)


def _offset_of_keys() -> int:
    tensor = torch.empty(0, device="cpu")
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return next(k for k in range(0, 512, 8) if _word(tensor._cdata + k).value == keys)


# Where a `TensorImpl` keeps its dispatch keys.
KEYS = _offset_of_keys()

# bool c10::GradMode::is_enabled()
IS_GRAD_ENABLED = address("_ZN3c108GradMode10is_enabledEv")
# bool c10::TensorImpl::requires_grad() const
REQUIRES_GRAD = address("_ZNK3c1010TensorImpl13requires_gradEv")
# bool c10::impl::tls_is_dispatch_key_included(c10::DispatchKey)
IS_KEY_INCLUDED = address("_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE")
# Where the Python object of a tensor keeps the address of its `TensorImpl`.
IMPLEMENTATION = _offset_of_implementation()

# The pool can tell only on Linux whether OpenMP's threads are in its way.
_OPENMP = "GOMP_parallel", "omp_get_thread_num", "omp_pause_resource_all"
_HAS_OPENMP = sys.platform == "linux" and all(hasattr(_library, name) for name in _OPENMP)
OPENMP_PARALLEL, OPENMP_NUMBER = (address(name) if _HAS_OPENMP else 0 for name in _OPENMP[:2])


def end_openmp_threads() -> None:
    """They start again when they are needed."""
    _library.omp_pause_resource_all(_SOFTLY)
