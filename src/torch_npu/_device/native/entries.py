"""The functions that torch calls. The loop IR knows neither exceptions nor structures as results,
so those that have either are LLVM assembly."""

from __future__ import annotations

from collections.abc import Callable

from pypto.backends.cpu.loop import Routine
from pypto.ir.types import Type
from torch_npu._device import memory
from torch_npu._device.native import abi, calls
from torch_npu._device.native.tensors import current_index, npu, select_index


def _constant(name: str, value: int) -> Callable[[Routine], None]:
    def build(r: Routine) -> None:
        r.result = r.const(value)

    build.__name__ = name
    return build


def get_device(r: Routine) -> None:
    r.result = npu(current_index(r))


def exchange_device(r: Routine) -> None:
    _, device = r.parameters(2)
    r.result, index = npu(current_index(r)), (device >> 8).to(Type.I8).to(Type.I64)
    with r.when(index >= 0):
        select_index(r, index)


_CONSTANTS = {"no": 0, "yes": 1, "get_type": abi.NPU, "count_devices": memory.DEVICE_COUNT}
ROUTINES = get_device, exchange_device, *(_constant(*item) for item in _CONSTANTS.items())

# Our methods of three classes, by their slots in the virtual tables.
ALLOCATOR = {
    2: "allocate",
    4: "no",  # `raw_deleter`: the address of the data cannot end a lease.
}
GUARD = {
    0: "get_type",
    1: "exchange_device",
    2: "get_device",
    3: "exchange_device",  # `setDevice`
    4: "exchange_device",  # `uncheckedSetDevice`
    5: "get_stream",
    6: "get_stream",  # `getDefaultStream`
    8: "get_stream",  # `getNewStream`
    9: "get_stream",  # `exchangeStream`
    15: "count_devices",
}
HOOKS = {
    2: "yes",  # `isBuilt`
    3: "yes",  # `isAvailable`
    4: "yes",  # `hasPrimaryContext`
    12: "pinned_allocator",
    16: "resize_storage",
}
EXPORTS = {"boxed", "call_for_object", *ALLOCATOR.values(), *GUARD.values(), *HOOKS.values()}

ASSEMBLY = f"""
declare void @fail(ptr, ptr, i32, i64)
declare void @resize_bytes(ptr, i64)
declare i32 @personality(...)
@nowhere = private constant i8 0

define void @boxed(i64 %plan, i64 %op, i64 %keys, i64 %stack)
    uwtable personality ptr @personality {{
  %bytes = alloca [{calls.FRAME_BYTES} x i8], align 8
  %frame = ptrtoint ptr %bytes to i64
  %found = call i64 @enter(i64 %frame, i64 %plan, i64 %op, i64 %stack)
  %address = inttoptr i64 %found to ptr
  %kernel = load {{ptr, ptr}}, ptr %address
  %functor = extractvalue {{ptr, ptr}} %kernel, 0
  %function = extractvalue {{ptr, ptr}} %kernel, 1
  invoke void %function(ptr %functor, i64 %op, i64 {abi.CPU_KEYS}, i64 %stack)
    to label %returned unwind label %raised
returned:
  %refusal = call i64 @leave(i64 %frame, i64 %stack)
  %is_good = icmp eq i64 %refusal, 0
  br i1 %is_good, label %good, label %refused
good:
  ret void
refused:
  call void @fail(ptr @nowhere, ptr @nowhere, i32 0, i64 %refusal)
  ret void
raised:
  %exception = landingpad {{ptr, i32}} cleanup
  call i64 @leave(i64 %frame, i64 0)
  resume {{ptr, i32}} %exception
}}

; Gives the first word of the object that a function returns.
define i64 @call_for_object(i64 %address, i64 %a, i64 %b, i64 %c) nounwind {{
  %object = alloca [4 x i64]
  %function = inttoptr i64 %address to ptr
  call void %function(ptr sret(ptr) %object, i64 %a, i64 %b, i64 %c)
  %first = load i64, ptr %object
  ret i64 %first
}}

define void @allocate(ptr sret(ptr) %pointer, i64 %allocator, i64 %size) uwtable {{
  %host = call i64 @cpu_allocator()
  %object = inttoptr i64 %host to ptr
  %table = load ptr, ptr %object
  %slot = getelementptr ptr, ptr %table, i64 2
  %method = load ptr, ptr %slot
  call void %method(ptr sret(ptr) %pointer, i64 %host, i64 %size)
  %address = ptrtoint ptr %pointer to i64
  call i64 @adopt(i64 %address, i64 %allocator, i64 %size)
  ret void
}}

; All host memory is as good as pinned. This twin of the CPU's allocator only marks its storages.
define ptr @pinned_allocator() nounwind {{
  ret ptr @pinned
}}

define void @resize_storage(i64 %hooks, ptr %reference, i64 %size) uwtable {{
  %storage = load ptr, ptr %reference
  call void @resize_bytes(ptr %storage, i64 %size)
  %pointer = getelementptr i8, ptr %storage, i64 {abi.POINTER}
  %place = getelementptr i8, ptr %pointer, i64 {abi.PLACE}
  %kind = load i8, ptr %place
  %has_lease = icmp eq i8 %kind, {abi.NPU}
  br i1 %has_lease, label %done, label %empty
empty:
  ; For no bytes torch asks no allocator, and leaves a null pointer of the CPU.
  %field = getelementptr i8, ptr %storage, i64 {abi.ALLOCATOR}
  %allocator = load i64, ptr %field
  call void @allocate(ptr sret(ptr) %pointer, i64 %allocator, i64 0)
  br label %done
done:
  ret void
}}

define {{i64, i64}} @get_stream(i64 %guard, i64 %device) nounwind {{
  %stream = insertvalue {{i64, i64}} zeroinitializer, i64 %device, 0
  ret {{i64, i64}} %stream
}}
"""
