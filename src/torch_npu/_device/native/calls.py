"""Routines that run an operator on npu tensors by running a kernel on their CPU aliases.

`enter` puts the aliases on the dispatcher's stack, and notes a *pair* for each tensor. `leave`
passes on what became of them, and moves the results to the device.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pypto.backends.cpu.loop import Routine, Value, select
from pypto.ir.types import Type
from pypto.runtime.bridge_strides import word
from torch_npu._device import memory
from torch_npu._device.native import abi
from torch_npu._device.native.tensors import (
    current_index,
    index_of,
    is_dense,
    references,
    retain,
    select_index,
    storage_of,
)

# A plan is the functor of the boxed kernel. It has a number of arguments and a kernel's key.
_ARGUMENTS, _KEY = 16, 24
# A frame. `_FIRST` is where the arguments begin, and later the results.
_PAIRS, _FIRST, _INDEX, _SELECTED, _REFUSAL, _AUTOCAST_OFF, FRAME_BYTES = range(0, 56, 8)
# A pair has a reference to each of its tensors, and to any list in whose `_SLOT` the alias stands.
_NEXT, _TENSOR, _ALIAS, _HOST, _LIST, _SLOT, _PAIR_BYTES = range(0, 56, 8)
_NO_INDEX, _ELSEWHERE = -1, -2

REFUSALS = {
    "no_such_device": b"there is no such device; the last is npu:%d" % (memory.DEVICE_COUNT - 1),
    "not_dense": b"the npu device has no sparse, quantized or nested tensors",
}


def _has(value: Value, tag: int) -> Value:
    return value.routine.load(Type.I32, 1, value, abi.TAG).eq(tag)


def _is_tensor(value: Value) -> Value:
    return _has(value, abi.TENSOR_TAG) & word(value).ne(value.routine.address_of("undefined"))


@contextmanager
def _each_pair(frame: Value) -> Iterator[Value]:
    """The body may free the pair."""
    r = frame.routine
    rest = r.cell(word(frame, _PAIRS))
    with r.when(rest.value.ne(0)), r.repeat() as again:
        pair, rest.value = rest.value, word(rest.value, _NEXT)
        yield pair
        again(rest.value.ne(0))


def _fill(record: Value, *fields: Value | int) -> None:
    for k, field in enumerate(fields):
        record.routine.store(field, record, 8 * k)


def _elements(value: Value) -> list[Value]:
    return [word(word(value), abi.ELEMENTS + end) for end in (abi.BEGIN, abi.END)]


def _replace(value: Value, tensor: Value) -> None:
    old = word(value)
    value.routine.store(tensor, value)
    value.routine.call("release", old)


def inward(r: Routine) -> None:
    """Takes the values between two addresses, which lie in a list or on the stack."""
    frame, begin, end, owner = r.parameters(4)
    with r.loop(begin, end, abi.VALUE_BYTES) as value:
        with r.when(_is_tensor(value)):
            _pair(frame, value, owner)
        with r.when(_has(value, abi.LIST_TAG)):
            r.call("inward", frame, *_elements(value), word(value))
        with r.when(_has(value, abi.DEVICE_TAG)):
            kind, index = (r.load(Type.I8, 1, value, k).to(Type.I64) for k in range(2))
            with r.when(kind.eq(abi.NPU)):
                r.store(select(index < 0, word(frame, _SELECTED), index), frame, _INDEX)
                r.store(abi.CPU, value)
            with r.otherwise():
                r.store(_ELSEWHERE, frame, _INDEX)


def _pair(frame: Value, value: Value, owner: Value) -> None:
    """A tensor that is not on the device is its own alias."""
    r, tensor = frame.routine, word(value)
    alias = r.cell(tensor)
    with r.when(is_dense(tensor, abi.NPU_KEYS)):
        index = word(frame, _INDEX)
        r.store(select(index.eq(_NO_INDEX), index_of(tensor), index), frame, _INDEX)
        alias.value = r.call("to_host", tensor)
        # Kernels ask whether two arguments are one tensor. Only the lease and the new alias
        # refer to the host storage of most.
        with (
            r.when(references(storage_of(alias.value)) > 2),
            _each_pair(frame) as pair,
            r.when(word(pair, _TENSOR).eq(tensor)),
        ):
            r.call("release", alias.value)
            alias.value = retain(word(pair, _ALIAS))
    with r.otherwise():
        retain(tensor)
    r.store(retain(alias.value), value)
    with r.when(owner.ne(0)):
        retain(owner)
    pair = r.call("malloc", _PAIR_BYTES)
    _fill(pair, word(frame, _PAIRS), tensor, alias.value, storage_of(alias.value), owner, value)
    r.store(pair, frame, _PAIRS)


def enter(r: Routine) -> None:
    """Gives the `KernelFunction` to call. Without a plan, the whole stack is arguments."""
    frame, plan, op, stack = r.parameters(4)
    begin, end = word(stack, abi.BEGIN), word(stack, abi.END)
    first, key = r.cell(begin), r.cell(abi.key("CPU"))
    with r.when(plan.ne(0)):
        first.value, key.value = end - abi.VALUE_BYTES * word(plan, _ARGUMENTS), word(plan, _KEY)
    selected = current_index(r)
    # The CPU's autocast must not reach the aliases.
    was_off = r.call("is_excluded", abi.key("AutocastCPU")) & 1
    r.call("set_excluded", abi.key("AutocastCPU"), 1)
    _fill(frame, 0, first.value - begin, _NO_INDEX, selected, 0, was_off)
    r.call("inward", frame, first.value, end, 0)
    index = select(word(frame, _INDEX).eq(_NO_INDEX), selected, word(frame, _INDEX))
    r.store(index, frame, _INDEX)
    with r.when(index >= memory.DEVICE_COUNT, rare=True):
        r.store(r.address_of("no_such_device"), frame, _REFUSAL)
        r.store(_ELSEWHERE, frame, _INDEX)
    # A random operator draws from the generator of the selected device.
    with r.otherwise(), r.when(index.ne(selected) & (index >= 0)):
        select_index(r, index)
    r.result = r.call("find_kernel", word(op), r.call("dispatcher"), key.value)


def outward(r: Routine) -> None:
    frame, begin, end = r.parameters(3)
    with r.loop(begin, end, abi.VALUE_BYTES) as value:
        with r.when(_is_tensor(value)):
            _result(frame, value)
        with r.when(_has(value, abi.LIST_TAG)):
            r.call("outward", frame, *_elements(value))


def _result(frame: Value, value: Value) -> None:
    """It is an argument, a view of one, or new."""
    r, result, index = frame.routine, word(value), word(frame, _INDEX)
    same, base = r.cell(0), r.cell(0)
    with r.when(is_dense(result, abi.CPU_KEYS)):
        storage = storage_of(result)
        with r.when(references(result) + references(storage) > 2), _each_pair(frame) as pair:
            tensor, alias = word(pair, _TENSOR), word(pair, _ALIAS)
            same.value = select(alias.eq(result), tensor, same.value)
            is_base = alias.ne(tensor) & storage_of(alias).eq(storage)
            base.value = select(is_base, tensor, base.value)
        with r.when(same.value.ne(0)):
            _replace(value, retain(same.value))
        with r.otherwise(), r.when(index >= 0):
            with r.when(base.value.ne(0)):
                _replace(value, r.call("view", result, storage_of(base.value)))
            with r.otherwise():
                _replace(value, r.call("to_device", result, index))
    with r.otherwise(), r.when((index >= 0) & ~is_dense(result, abi.NPU_KEYS), rare=True):
        r.store(r.address_of("not_dense"), frame, _REFUSAL)


def leave(r: Routine) -> None:
    """Gives the text of an error, or 0. After an exception there is no `stack`."""
    frame, stack = r.parameters(2)
    with _each_pair(frame) as pair, r.when(word(pair, _ALIAS).ne(word(pair, _TENSOR))):
        r.call("follow", *(word(pair, field) for field in (_TENSOR, _ALIAS, _HOST)))
    with r.when(stack.ne(0)):
        first = word(stack, abi.BEGIN) + word(frame, _FIRST)
        r.call("outward", frame, first, word(stack, abi.END))
    with _each_pair(frame) as pair:
        with r.when((owner := word(pair, _LIST)).ne(0)):
            # The caller may use the list again.
            _replace(word(pair, _SLOT), retain(word(pair, _TENSOR)))
            with r.when((r.atomic("add", owner + abi.COUNT, -1) & 0xFFFFFFFF).eq(1)):
                r.call(word(word(owner), 8), owner)  # its virtual destructor
        for field in _ALIAS, _TENSOR:
            r.call("release", word(pair, field))
        r.call("free", pair)
    select_index(r, word(frame, _SELECTED))
    r.call("set_excluded", abi.key("AutocastCPU"), word(frame, _AUTOCAST_OFF))
    r.result = word(frame, _REFUSAL)


ROUTINES = inward, enter, outward, leave
