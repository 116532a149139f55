"""Routines that show one memory as a CPU tensor and as an npu tensor.

The context of an npu storage is a *lease*, which holds a CPU tensor, and so the *host* storage
that owns the memory. A tensor is the address of its `TensorImpl`, and a *handle* is a cell on the
heap that holds a reference to one.
"""

from __future__ import annotations

from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.values import Operand
from pypto.ir.types import Type
from pypto.runtime.bridge_strides import word
from torch_npu._device import memory
from torch_npu._device.native import abi

_HOLDER, _CHARGED, _INDEX, _LEASE_BYTES = range(0, 32, 8)
# An allocator's words.
_OWN_INDEX, ALLOCATOR_BYTES = 8, 16


def retain(counted: Value) -> Value:
    """The caller has a reference already, so the life of a Python object does not depend on it."""
    counted.routine.atomic("add", counted + abi.COUNT, 1)
    return counted


def references(counted: Value) -> Value:
    return word(counted, abi.COUNT) & 0xFFFFFFFF


def storage_of(tensor: Value) -> Value:
    return word(tensor, abi.STORAGE)


def is_dense(tensor: Value, keys: int) -> Value:
    return (word(tensor, abi.KEYS) & keys).eq(keys)


def index_of(tensor: Value) -> Value:
    return tensor.routine.load(Type.I8, 1, tensor, abi.DEVICE + 1).to(Type.I64)


def npu(index: Value) -> Value:
    return (index << 8) | abi.NPU


def current_index(r: Routine) -> Value:
    return r.call("pthread_getspecific", word(r.address_of("shared"), memory.Shared.key.offset))


def select_index(r: Routine, index: Operand) -> None:
    r.call("pthread_setspecific", word(r.address_of("shared"), memory.Shared.key.offset), index)


def release(r: Routine) -> None:
    """Gives up a reference to a tensor, by torch's own destructor."""
    tensor, handle = r.param(), r.call("new", 8)
    r.store(tensor, handle)
    r.call("delete_tensor", handle)


def _place(tensor: Value, device: Operand) -> None:
    r = tensor.routine
    r.call("change_keys", tensor, device)
    r.store(r.lift(device).to(Type.I16), tensor, abi.DEVICE)


def _blank(r: Routine) -> Value:
    """The handle of a new tensor. Its storage is new too, and owns nothing."""
    handle = r.stack(8)
    r.call("from_blob", 0, 1, r.zeros(), r.zeros(), 0, 0, 0, 0, handle)
    return word(handle)


def _copy(tensor: Value) -> Value:
    """A new tensor on the same storage."""
    r = tensor.routine
    r.store(tensor, cell := r.stack(8))
    return r.call("call_for_object", r.address_of("alias"), cell, 0, 0)


def _exchange_storages(a: Value, b: Value) -> None:
    first, second = storage_of(a), storage_of(b)
    a.routine.store(second, a, abi.STORAGE)
    a.routine.store(first, b, abi.STORAGE)


def _point(pointer: Value, data: Value, context: Value, deleter: str, device: Operand) -> None:
    r = pointer.routine
    r.store(data, pointer, abi.DATA)
    r.store(context, pointer, abi.CONTEXT)
    r.store(r.address_of(deleter), pointer, abi.DELETER)
    r.store(device, pointer, abi.PLACE)


def _size(storage: Value, size: Value, allocator: Operand) -> None:
    r = storage.routine
    r.store(size, storage, abi.BYTES)
    r.store(allocator, storage, abi.ALLOCATOR)
    r.store(r.lift(allocator).ne(0).to(Type.I8), storage, abi.IS_RESIZABLE)


def _host(lease: Value) -> Value:
    return storage_of(word(word(lease, _HOLDER)))


def charge(r: Routine) -> None:
    """Makes a lease count for so many bytes."""
    lease, size = r.parameters(2)
    shared, change = r.address_of("shared"), size - word(lease, _CHARGED)
    r.store(size, lease, _CHARGED)
    usage = shared + memory.Shared.usage.offset + word(lease, _INDEX) * memory.USAGE_BYTES
    now = r.atomic("add", usage + memory.Usage.now.offset, change) + change
    with r.repeat() as again:
        peak = r.atomic("load", address := usage + memory.Usage.peak.offset)
        again(r.atomic("cmpxchg", address, peak, peak.max(now)).ne(peak))
    total = select(change > 0, r.const(memory.Usage.allocated.offset), memory.Usage.freed.offset)
    r.atomic("add", usage + total, change.max(-change))
    r.store(1, shared, memory.Shared.is_wanted.offset)


def end_lease(r: Routine) -> None:
    lease = r.param()
    r.call("charge", lease, 0)
    r.call("delete_tensor", word(lease, _HOLDER))
    r.call("free", lease)


def _lease(pointer: Value, holder: Value, index: Value) -> None:
    """Makes a `DataPtr` that of the device, on the storage of `holder`."""
    r = pointer.routine
    lease, host = r.call("calloc", 1, _LEASE_BYTES), storage_of(word(holder))
    r.store(holder, lease, _HOLDER)
    r.store(index, lease, _INDEX)
    r.call("charge", lease, word(host, abi.BYTES))
    _point(pointer, word(host, abi.POINTER + abi.DATA), lease, "end_lease", npu(index))


def adopt(r: Routine) -> None:
    """Turns the `DataPtr` that the CPU's allocator has made into one of the device."""
    pointer, allocator, size = r.parameters(3)
    holder = _blank(r)
    host = storage_of(word(holder))
    r.call("memcpy", host + abi.POINTER, pointer, abi.POINTER_BYTES)
    _size(host, size, r.call("cpu_allocator"))
    own = word(allocator, _OWN_INDEX)
    _lease(pointer, holder, select(own < 0, current_index(r), own) & (memory.DEVICE_COUNT - 1))


def view(r: Routine) -> None:
    """A new tensor with the geometry of one, on a storage and its device."""
    model, storage = r.parameters(2)
    r.result = tensor = _copy(model)
    # The model still has the storage that this one gives up.
    r.atomic("add", storage_of(tensor) + abi.COUNT, -1)
    r.store(retain(storage), tensor, abi.STORAGE)
    _place(tensor, word(storage, abi.POINTER + abi.PLACE))


def _on_new_storage(model: Value) -> tuple[Value, Value]:
    """A tensor with the geometry of `model` on a blank storage, and a holder of the model's."""
    r = model.routine
    tensor, holder = _copy(model), _blank(r)
    _exchange_storages(tensor, word(holder))
    return tensor, holder


def to_device(r: Routine) -> None:
    model, index = r.parameters(2)
    r.result, holder = _on_new_storage(model)
    storage = storage_of(r.result)
    _lease(storage + abi.POINTER, holder, index)
    allocator = r.address_of("allocators") + ALLOCATOR_BYTES * index
    _size(storage, word(storage_of(model), abi.BYTES), allocator)
    _place(r.result, npu(index))


def _is_leased(storage: Value) -> Value:
    return word(storage, abi.POINTER + abi.DELETER).eq(storage.routine.address_of("end_lease"))


def to_host(r: Routine) -> None:
    model, result = r.param(), r.cell(0)
    storage = storage_of(model)
    with r.when(_is_leased(storage)):
        result.value = r.call("view", model, _host(word(storage, abi.POINTER + abi.CONTEXT)))
    with r.otherwise():
        # A slice of another storage, or memory of someone else's.
        result.value, holder = _on_new_storage(model)
        borrowed, data = storage_of(result.value), word(storage, abi.POINTER + abi.DATA)
        _point(borrowed + abi.POINTER, data, holder, "delete_tensor", abi.CPU)
        _size(borrowed, word(storage, abi.BYTES), 0)
        _place(result.value, abi.CPU)
    r.result = result.value


def follow(r: Routine) -> None:
    """Gives an npu tensor what an operator has done to its alias, which was on `host`."""
    tensor, alias, host = r.parameters(3)
    storage, index = storage_of(tensor), index_of(tensor)
    with r.when(_is_leased(storage)):
        lease = word(storage, abi.POINTER + abi.CONTEXT)
        data, size = word(_host(lease), abi.POINTER + abi.DATA), word(_host(lease), abi.BYTES)
        has_moved = data.ne(word(storage, abi.POINTER + abi.DATA)) | size.ne(word(lease, _CHARGED))
        with r.when(has_moved, rare=True):
            r.store(data, storage, abi.POINTER + abi.DATA)
            r.store(size, storage, abi.BYTES)
            r.call("charge", lease, size)
    with r.when(storage_of(alias).ne(host), rare=True):
        _exchange_storages(tensor, other := r.call("to_device", alias, index))
        r.call("release", other)
    with r.when(_differ(tensor, alias), rare=True):
        r.call("copy_geometry", alias, tensor)
        _place(tensor, npu(index))


def _differ(a: Value, b: Value) -> Value:
    r = a.routine

    def both(getter: str) -> list[Value]:
        cells = [r.stack(16) for _ in (a, b)]
        for tensor, cell in zip((a, b), cells):
            r.store(tensor, cell)
            r.call(getter, cell, cell + 8)
        return [word(cell, 8) for cell in cells]

    ranks, offsets = both("get_rank"), both("get_offset")
    differs = r.cell(ranks[0].ne(ranks[1]) | offsets[0].ne(offsets[1]))
    for first, second in both("get_sizes"), both("get_strides"):
        with r.loop(0, ranks[0].min(ranks[1])) as axis:
            differs.value |= word(first, 8 * axis).ne(word(second, 8 * axis))
    return differs.value


ROUTINES = release, charge, end_lease, adopt, view, to_device, to_host, follow
