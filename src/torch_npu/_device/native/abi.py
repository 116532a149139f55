"""What generated code must know of torch's C++: its functions, and where its objects keep what.

The offsets differ between releases, so they are found by looking for known values in live objects.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from pypto.runtime import libtorch

_C: Any = torch._C
_Word = ctypes.c_uint64

SYMBOLS = {
    name: libtorch.address(symbol)
    for name, symbol in {
        "alias": "_ZN2at6native5aliasERKNS_6TensorE",
        "change_keys": "_ZN3c1010TensorImpl30_change_backend_component_keysENS_6DeviceE",
        "copy_geometry": "_ZN3c1010TensorImpl28copy_generic_tensor_metadataEPKS0_PS0_",
        "cpu_allocator": "_ZN3c1022GetDefaultCPUAllocatorEv",
        "delete_tensor": "aoti_torch_delete_tensor_object",
        "dispatcher": "_ZN3c1010Dispatcher13realSingletonEv",
        "fail": "_ZN3c106detail14torchCheckFailEPKcS2_jS2_",
        "find_kernel": "_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10Dispatcher"
        "ENS_11DispatchKeyE",
        "find_operator": "_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_",
        "from_blob": "aoti_torch_create_tensor_from_blob",
        "get_offset": "aoti_torch_get_storage_offset",
        "get_rank": "aoti_torch_get_dim",
        "get_sizes": "aoti_torch_get_sizes",
        "get_strides": "aoti_torch_get_strides",
        "guards": "_ZN3c104impl26device_guard_impl_registryE",
        "hooks": "_ZN2at6detail19getPrivateUse1HooksEv",
        "is_excluded": "_ZN3c104impl28tls_is_dispatch_key_excludedENS_11DispatchKeyE",
        "new": "_Znwm",
        "new_library": "aoti_torch_library_init_impl",
        "personality": "__gxx_personality_v0",
        "register_fallback": "_ZNR5torch7Library9_fallbackEONS_11CppFunctionE",
        "register_kernel": "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE",
        "resize_bytes": "_ZN2at6native16resize_bytes_cpuEPN3c1011StorageImplEm",
        "set_allocator": "_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh",
        "set_excluded": "_ZN3c104impl29tls_set_dispatch_key_excludedENS_11DispatchKeyEb",
        "undefined": "_ZN3c1019UndefinedTensorImpl10_singletonE",
        "_Unwind_Resume": "_Unwind_Resume",
    }.items()
}


def call(callee: str | int, *arguments: Any) -> int:
    """Calls one of `SYMBOLS`, or an address, with integers, bytes and ctypes objects."""
    kind = ctypes.PYFUNCTYPE(_Word, *[ctypes.c_void_p] * len(arguments))
    return int(kind(SYMBOLS[callee] if isinstance(callee, str) else callee)(*arguments))


def word(address: int) -> int:
    return _Word.from_address(address).value


def _offset(owner: Any, value: int, start: int = 0) -> int:
    for offset in range(start, 256, 8):
        if word(owner._cdata + offset) == value:
            return offset
    raise RuntimeError(f"the npu device does not work with torch {torch.__version__}")


def key(name: str) -> int:
    return int(_C._parse_dispatch_key(name))


def keys(name: str) -> int:
    return int(_C.DispatchKeySet(_C._parse_dispatch_key(name)).raw_repr())


# A `Device` is a byte for its type and one for its index.
CPU, NPU = 0xFF00, int(_C._autograd.DeviceType.PrivateUse1.value)
CPU_KEYS, NPU_KEYS = keys("CPU"), keys("PrivateUse1")
CPU_ALLOCATOR = call("cpu_allocator")

# An object that is counted begins with its virtual table and its count.
COUNT = 8
# A `std::vector` has its begin and its end. That of a `ListImpl` follows the count.
BEGIN, END, ELEMENTS = 0, 8, 16
# An `IValue`.
PAYLOAD, TAG, VALUE_BYTES = 0, 8, 16

with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableFuncTorch():
    _tensor = torch.empty(5, 7, dtype=torch.uint8, device="cpu")
    _storage = _tensor.untyped_storage()

# A `TensorImpl`.
STORAGE = _offset(_tensor, _storage._cdata)
KEYS = _offset(_tensor, _C._dispatch_keys(_tensor).raw_repr())
DEVICE = _offset(_tensor, 35, _offset(_tensor, 7)) + 10  # after `numel` and the dtype

# A `StorageImpl`, and the `DataPtr` in it.
POINTER, BYTES = _offset(_storage, _storage.data_ptr()), _offset(_storage, 35)
IS_RESIZABLE, ALLOCATOR = BYTES + 9, _offset(_storage, CPU_ALLOCATOR)
DATA, PLACE, POINTER_BYTES = 0, 24, 32
CONTEXT = _offset(_storage, _storage.data_ptr(), POINTER + 8) - POINTER
DELETER = 24 - CONTEXT

# A `CppFunction` has a `KernelFunction`, which begins with a functor and the boxed function.
_KERNEL, KERNEL_WORDS, _FUNCTION_WORDS = 1, 4, 32


def library(namespace: str, key: str) -> int:
    """A `torch::Library` that is never destroyed."""
    handle = _Word()
    call("new_library", namespace.encode(), key.encode(), b"torch_npu", 0, ctypes.byref(handle))
    return handle.value


def function(*kernel: int) -> Any:
    """A `CppFunction` with these first words of a `KernelFunction`. Zeros leave the rest empty."""
    return (_Word * _FUNCTION_WORDS)(*[0] * _KERNEL, *kernel)


def _tags() -> list[int]:
    """Those of three types in an `IValue`, as a boxed kernel sees them."""
    found: list[int] = []

    def look(functor: int, op: int, keys: int, stack: int) -> None:
        values = range(word(stack + BEGIN), word(stack + END), VALUE_BYTES)
        found.extend(word(value + TAG) & 0xFFFFFFFF for value in values)

    kernel = ctypes.CFUNCTYPE(None, *[_Word] * 4)(look)
    defining: Any = torch.library.Library("openpto", "FRAGMENT")  # type: ignore[no-untyped-call]
    defining.define("_tags(Tensor tensor, int[] list, Device device) -> ()")
    boxed = function(0, ctypes.cast(kernel, ctypes.c_void_p).value or 0)
    call("register_kernel", library("openpto", "CPU"), b"_tags", boxed, 0)
    probe = _C._dispatch_find_schema_or_throw("openpto::_tags", "")
    probe.redispatch_boxed(_C.DispatchKeySet(_C.DispatchKey.CPU), _tensor, [], _tensor.device)
    defining._destroy()
    return found


TENSOR_TAG, LIST_TAG, DEVICE_TAG = _tags()
