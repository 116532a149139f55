"""Python builtins, generated like any other routine. Every launch goes through one of these two:

    run(plan, idle, threads, arguments)     `arguments` are the packed addresses and sizes
    enter(plan, idle, threads, *tensors)    checks the tensors against the plan, and reads them

Any floats that the plan counts follow the tensors.

Both take a scratch from the list `idle`, run the plan's kernel with the GIL released, and give its
status, or one of those below. For a failed check they give the bytes of its record instead. They
use only the stable part of Python's C API, and DLPack's.

    screen(sieve, *values)                  whether these are tensors that need no dispatcher
"""

import ctypes
import functools
import itertools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pypto.backends.cpu import context, target
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.routines import pool
from pypto.ir.types import Type
from pypto.runtime import bridge_strides, dlpack, graphs, libtorch, linker
from pypto.runtime.bridge_strides import SEEN_BYTES, Seen, word

OTHER_TENSORS = context.OTHER_ALIASES
NOT_RUN = 16  # the tensors match, but may overlap, or there is no kernel or no scratch for it
UNSURE = 17  # the tensors match, but `graphs.is_concerned` must be asked about the launch
PLAIN, NEEDS_GRADIENT, SPECIAL = range(3)  # what `screen` gives
_STACK_BYTES = 8192  # `enter` keeps the addresses and sizes of a longer call on the heap.

# A plan is I64 words: these, then those of each tensor and each tie, and any of `bridge_strides`.
_ENTRY, _SHARED_BYTES, _THREAD_BYTES, _HOST, _SCREENS, _HAS_STRIDES = range(0, 48, 8)
_FIRST_FLOAT, _FLOATS, _TIES, _TENSORS = range(48, 80, 8)
_TIED, _SOURCE, _FACTOR, _OFFSET, _TIE_BYTES = range(0, 40, 8)
_CLASS, _DEVICE, _DTYPE, _IS_STRIDED, _RANK, _SIZES = range(0, 48, 8)
# Those of a sieve.
_OPTIONAL, _OTHER_KEYS, _NONE, _TENSOR, _PARAMETER = range(0, 40, 8)
# And these are what all builtins are bound to.
_ADDRESS_NAME, _READ_TENSOR, _IS_NEGATED, _TRUE, _MAIN_THREAD = range(0, 40, 8)
_IS_GRAD_ENABLED, _REQUIRES_GRAD, _IS_KEY_INCLUDED = range(40, 64, 8)
_CLASS_OF_OBJECT, _SIZE_OF_OBJECT = object.__basicsize__ - 8, object.__basicsize__
_VALUE_OF_FLOAT = object.__basicsize__
_FASTCALL = 0x80


Outcome = int | bytes


class Code(NamedTuple):
    entry: int = 0
    shared_bytes: int = 0
    thread_bytes: int = 0
    host: int = 0


class Tie(NamedTuple):
    """Admits only calls in which `dims[tied] == dims[source] * factor + offset`."""

    tied: int
    source: int
    factor: int
    offset: int


def plan(
    code: Code,
    tensors: Sequence[int] = (),
    ties: Sequence[Tie] = (),
    strides: Sequence[int] = (),
    floats: range = range(0),
    *,
    screens: bool = False,
) -> bytes:
    """Whoever keeps the plan must keep the code and the tensors' classes alive.

    With a plan that `screens`, `enter` gives `UNSURE` in place of a launch that may concern torch.
    `floats` are the positions of those among the words that the kernel gets.
    """
    head = *code, screens, bool(strides), floats.start, len(floats), len(ties)
    words = (*head, *tensors, *itertools.chain(*ties), *strides)
    return struct.pack(f"{len(words)}q", *words)


def tensor_words(model: torch.Tensor, sizes: Sequence[int]) -> list[int]:
    """Admits tensors of the class, device and dtype of `model`, which are contiguous if it is.

    A size of `-n` is a dynamic axis, which the kernel sees `n` times as long as torch does.
    """
    seen = dlpack.read(model)
    return [id(type(model)), seen.device, seen.dtype, not model.is_contiguous(), len(sizes), *sizes]


def sieve(keys: int, optional: int) -> bytes:
    """Admits tensors with no dispatch keys but these, and None for the first `optional` values."""
    return struct.pack("5q", optional, ~keys, id(None), id(torch.Tensor), id(torch.nn.Parameter))


class Builtins(NamedTuple):
    run: Callable[..., Outcome]
    enter: Callable[..., Outcome]
    screen: Callable[..., int]


_bound = (ctypes.c_int64 * 8)()


def note_main_thread() -> None:
    _bound[_MAIN_THREAD // 8] = threading.main_thread().ident or 0


@functools.cache
def builtins() -> Builtins:
    cpu = target.current()
    name = f"bridge {sys.version} {torch.__version__}"
    library = linker.resident(name, cpu, lambda: _build(cpu)).library
    _bound[5:] = [libtorch.IS_GRAD_ENABLED, libtorch.REQUIRES_GRAD, libtorch.IS_KEY_INCLUDED]
    _bound[:4] = [id(sys.intern("address")), dlpack.READ_TENSOR, id(torch.Tensor.is_neg), id(True)]
    note_main_thread()
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    made = []
    for name in Builtins._fields:
        text = ctypes.create_string_buffer(name.encode())
        method = (ctypes.c_int64 * 4)(ctypes.addressof(text), library[name], _FASTCALL, 0)
        linker.keep_for_ever((text, method, _bound))
        made.append(make(method, ctypes.addressof(_bound), None))
    return Builtins(*made)


def _build(cpu: target.Target) -> Module:
    module = Module()
    execute = module.add(_execute(cpu, module.add(_poll(cpu))))
    module.add(_run(cpu, execute), export=True)
    match, place = module.add(_match(cpu)), bridge_strides.build(module, cpu)
    module.add(_enter(cpu, execute, match, place), export=True)
    module.add(_screen(cpu), export=True)
    return module


def _run(cpu: target.Target, execute: str) -> Routine:
    r = Routine("run", cpu)
    self, args, _ = r.parameters(3)
    plan, arguments = (r.call("PyBytes_AsString", word(args, 8 * k)) for k in (0, 3))
    r.result = r.call(execute, r.call("PyLong_AsVoidPtr", self), plan, args, arguments)
    return r


def _enter(cpu: target.Target, execute: str, match: str, place: str) -> Routine:
    r = Routine("enter", cpu)
    self, args, total = r.parameters(3)
    bound, plan = r.call("PyLong_AsVoidPtr", self), r.call("PyBytes_AsString", word(args))
    first_float, floats = word(plan, _FIRST_FLOAT), word(plan, _FLOATS)
    count = total - floats
    # A plan has at least a word for each address, size and stride, so its length is room enough.
    described = SEEN_BYTES * (count - 3)
    room = described + word(word(args), _SIZE_OF_OBJECT) + 8 * (first_float + floats)
    heap = r.cell(0)
    with r.when(room > _STACK_BYTES, rare=True):
        heap.value = r.call("PyMem_Malloc", room)
    seen = select(room > _STACK_BYTES, heap.value, r.stack(_STACK_BYTES))
    arguments, wanted = seen + described, r.cell(plan + _TENSORS)
    dims = r.cell(select(seen.eq(0), 0, arguments + 8 * (count - 3)))
    with r.loop(3, count) as k, r.when(dims.value.ne(0)):
        slots = seen + SEEN_BYTES * (k - 3), arguments + 8 * (k - 3), dims.value
        dims.value = r.call(match, bound, word(args, 8 * k), wanted.value, *slots)
        wanted.value += 8 * word(wanted.value, _RANK) + _SIZES
    with r.when(dims.value.ne(0)), r.loop(0, word(plan, _TIES)):
        dims.value = select(_is_kept(wanted.value, arguments + 8 * (count - 3)), dims.value, 0)
        wanted.value += _TIE_BYTES
    verdict = r.cell(select(dims.value.ne(0), r.const(bridge_strides.FITS), bridge_strides.DIFFERS))
    with r.when(dims.value.ne(0) & word(plan, _HAS_STRIDES).ne(0)):
        verdict.value = r.call(place, wanted.value, seen, dims.value)
    result = r.cell(0)
    with r.when(verdict.value.eq(bridge_strides.FITS)):
        with r.when(_may_concern_torch(bound, plan, args, count)):
            result.value = r.call("PyLong_FromSsize_t", UNSURE)
        with r.otherwise():
            with r.loop(0, floats) as k:
                bits = word(word(args, 8 * (count + k)), _VALUE_OF_FLOAT)
                r.store(bits, arguments, 8 * (first_float + k))
            result.value = r.call(execute, bound, plan, args, arguments)
    with r.otherwise():
        r.call("PyErr_Clear")
        status = select(verdict.value.eq(bridge_strides.DIFFERS), r.const(OTHER_TENSORS), NOT_RUN)
        result.value = r.call("PyLong_FromSsize_t", status)
    with r.when(heap.value.ne(0), rare=True):
        r.call("PyMem_Free", heap.value)
    r.result = result.value
    return r


def _is_kept(tie: Value, dims: Value) -> Value:
    tied, source = (word(dims, 8 * word(tie, field)) for field in (_TIED, _SOURCE))
    return tied.eq(source * word(tie, _FACTOR) + word(tie, _OFFSET))


def _may_concern_torch(bound: Value, plan: Value, args: Value, count: Value) -> Value:
    """Whether a tracer may be at work, or a tensor needs a gradient."""
    r, ask = bound.routine, functools.partial(_ask, bound)
    answer = r.cell(r.const(False, Type.BOOL))
    with r.when(word(plan, _SCREENS).ne(0)):
        for key in graphs.TRACING_KEYS:
            answer.value |= ask(_IS_KEY_INCLUDED, int(key))
        with r.when(ask(_IS_GRAD_ENABLED)), r.loop(3, count) as k:
            answer.value |= ask(_REQUIRES_GRAD, word(word(args, 8 * k), libtorch.IMPLEMENTATION))
    return answer.value


def _ask(bound: Value, function: int, *arguments: Value | int) -> Value:
    """A function of torch's that gives a C++ bool, which is one byte."""
    return (bound.routine.call(word(bound, function), *arguments) & 1).ne(0)


def _screen(cpu: target.Target) -> Routine:
    r = Routine("screen", cpu)
    self, args, count = r.parameters(3)
    bound, sieve = r.call("PyLong_AsVoidPtr", self), r.call("PyBytes_AsString", word(args))
    verdict, records = r.cell(PLAIN), _ask(bound, _IS_GRAD_ENABLED)
    with r.loop(1, count) as k:
        kind = word(value := word(args, 8 * k), _CLASS_OF_OBJECT)
        with r.when(kind.eq(word(sieve, _TENSOR)) | kind.eq(word(sieve, _PARAMETER))):
            tensor = word(value, libtorch.IMPLEMENTATION)
            with r.when((word(tensor, libtorch.KEYS) & word(sieve, _OTHER_KEYS)).ne(0)):
                verdict.value = r.const(SPECIAL)
            with r.when(records), r.when(_ask(bound, _REQUIRES_GRAD, tensor)):
                verdict.value = verdict.value.max(NEEDS_GRADIENT)
        with r.otherwise(), r.when(value.ne(word(sieve, _NONE)) | (k > word(sieve, _OPTIONAL))):
            verdict.value = r.const(SPECIAL)
    r.result = r.call("PyLong_FromSsize_t", verdict.value)
    return r


def _match(cpu: target.Target) -> Routine:
    """Stores the tensor's description, `address` and dynamic sizes. Gives their end, or 0."""
    r = Routine("match", cpu)
    bound, tensor, wanted, description, address, first_dim = r.parameters(6)
    seen, end = Seen(description), r.cell(0)
    with (
        r.when(word(tensor, _CLASS_OF_OBJECT).eq(word(wanted, _CLASS))),
        r.when(r.call(word(bound, _READ_TENSOR), tensor, description).to(Type.I32).eq(0)),
        r.when(
            seen["device"].eq(word(wanted, _DEVICE))
            & seen["dtype"].eq(word(wanted, _DTYPE))
            & (rank := seen["rank"]).eq(word(wanted, _RANK))
        ),
    ):
        fits, is_dense = r.cell(r.const(True, Type.BOOL)), r.cell(r.const(True, Type.BOOL))
        count, dims = r.cell(1), r.cell(first_dim)
        with r.loop(0, rank) as axis:
            size, declared = seen.size(axis), word(wanted, 8 * axis + _SIZES)
            with r.when(declared < 0):
                r.store(size * -declared, dims.value)
                dims.value += 8
            fits.value &= (declared < 0) | declared.eq(size)
            size, stride = seen.size(rank - 1 - axis), seen.stride(rank - 1 - axis)
            is_dense.value &= size.eq(1) | stride.eq(count.value)
            count.value *= size
        r.store(seen.start, address)
        is_strided = count.value.ne(0) & ~is_dense.value
        fits.value &= is_strided.to(Type.I64).eq(word(wanted, _IS_STRIDED))
        fits.value &= count.value.eq(0) | seen["data"].ne(0)
        # DLPack ignores the lazy sign of `z.conj().imag`, which is contiguous at this size only.
        with r.when(fits.value & (is_strided | count.value.eq(1))):
            answer = r.call("PyObject_CallOneArg", word(bound, _IS_NEGATED), tensor)
            fits.value = answer.ne(0) & answer.ne(word(bound, _TRUE))
            r.call("Py_DecRef", answer)
        end.value = select(fits.value, dims.value, 0)
    r.result = end.value
    return r


def _execute(cpu: target.Target, poll: str) -> Routine:
    """Gives the status as a Python object, or 0 if a signal's handler has raised."""
    r = Routine("execute", cpu)
    bound, plan, args, arguments = r.parameters(4)
    idle, entry = word(args, 8), word(plan, _ENTRY)
    threads = r.call("PyLong_AsSsize_t", word(args, 16)).min(pool.MAX_THREADS)
    fault = r.stack(context.FAULT_BYTES)
    status, count = r.cell(NOT_RUN), r.call("PyList_Size", idle)
    with r.when(entry.ne(0) & (count > 0)):
        scratch = r.call("PyList_GetItem", idle, count - 1)
        number = r.call("PyObject_GetAttr", scratch, word(bound, _ADDRESS_NAME))
        own = r.call("PyLong_AsVoidPtr", number)
        r.call("Py_DecRef", number)
        with r.when(
            (word(own, context.SHARED_BYTES) >= word(plan, _SHARED_BYTES))
            & (word(own, context.STRIDE) >= word(plan, _THREAD_BYTES))
            & (word(own, context.CONTEXTS) >= threads)
        ):
            r.call("Py_IncRef", scratch)
            r.call("PyList_SetSlice", idle, count - 1, count, 0)
            is_main = r.call("PyThread_get_thread_ident").eq(word(bound, _MAIN_THREAD))
            r.store(select(is_main, r.address_of(poll), 0), own, context.POLL)
            r.store(word(plan, _HOST), own, context.HOST)
            saved = r.call("PyEval_SaveThread")
            status.value = r.call(entry, own, arguments, threads)
            r.call("PyEval_RestoreThread", saved)
            for offset in range(0, context.FAULT_BYTES, 8):
                r.store(word(own, context.FAULT + offset), fault, offset)
            r.call("PyList_Append", idle, scratch)
            r.call("Py_DecRef", scratch)
            with r.when(word(own, context.RAISED).ne(0)):
                r.call("PyErr_Restore", *(word(own, context.RAISED + 8 * k) for k in range(3)))
                r.store(0, own, context.RAISED)
    result = r.cell(0)
    with r.when(r.call("PyErr_Occurred").eq(0)):
        with r.when(status.value.eq(context.OUT_OF_RANGE)):
            result.value = r.call("PyBytes_FromStringAndSize", fault, context.FAULT_BYTES)
        with r.otherwise():
            result.value = r.call("PyLong_FromSsize_t", status.value)
    r.result = result.value
    return r


def _poll(cpu: target.Target) -> Routine:
    """Runs Python's signal handlers. What they raise waits until the kernel has stopped."""
    r = Routine("poll", cpu)
    own = r.param()
    state = r.call("PyGILState_Ensure")
    with r.when(r.call("PyErr_CheckSignals").to(Type.I32).ne(0)):
        r.call("PyErr_Fetch", *(own + context.RAISED + 8 * k for k in range(3)))
        r.atomic("store", own + context.STATUS, context.STOPPED)
    r.call("PyGILState_Release", state)
    return r
