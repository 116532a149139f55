"""What the Python runtime does around a kernel: checks, threads and scratch memory."""

import enum
import math
from collections.abc import Sequence

from pypto.backends.cpu import context, kernel
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.routines import affinity, pool
from pypto.backends.cpu.target import Target
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.types import Type


class Status(enum.IntEnum):
    """Part of the exported ABI."""

    OK = 0
    BAD_ARGUMENT = 1
    OVERLAP = 2
    UNSUPPORTED_CPU = 3
    OUT_OF_MEMORY = 4
    OUT_OF_RANGE = 5


_STATUSES = {
    context.DONE: Status.OK,
    context.OTHER_ALIASES: Status.OVERLAP,
    context.TOO_LARGE: Status.BAD_ARGUMENT,
    context.OUT_OF_RANGE: Status.OUT_OF_RANGE,
}


# The state that a program's kernels share. The pool's comes first.
_PROCESSORS = pool.STATE_BYTES  # 0 until it is first needed
_WATCHES_FORKS = _PROCESSORS + 8
_IDLE, _IDLE_SLOTS = _PROCESSORS + 128, 64  # scratch that no launch is using
STATE_BYTES = _IDLE + 8 * _IDLE_SLOTS

_PAGE = 4096
_MAX_BYTES = 2**47


def build(
    function: ir.Function,
    equal: Sequence[tuple[Expr, Expr]],
    generated: kernel.Kernel,
    state: str,
    target: Target,
    uses_threads: bool,
) -> Module:
    """`launch(words, threads)`. The record of a failed check is left in the three words after."""
    module = Module()
    r = Routine("launch", target)
    words, asked = r.parameters(2)
    shared, status = r.address_of(state), r.cell(int(Status.BAD_ARGUMENT))
    with r.when(_are_valid(function, equal, words) & (asked >= 0)):
        threads = _threads(module, state, asked) if uses_threads else r.const(1)
        sizes = (
            -(-size // _PAGE) * _PAGE for size in (generated.shared_bytes, generated.thread_bytes)
        )
        scratch = _borrow(shared, *sizes, threads=threads)
        status.value = r.const(int(Status.OUT_OF_MEMORY))
        with r.when(scratch.ne(0)):
            outcome = r.call(kernel.ENTRY, scratch, words, threads)
            record = words + 8 * (len(function.params) + len(function.dims))
            for word in range(0, context.FAULT_BYTES, 8):
                r.store(_word(scratch, context.FAULT + word), record, word)
            _give_back(shared, scratch)
            for theirs, ours in _STATUSES.items():
                status.value = select(outcome.eq(theirs), r.const(int(ours)), status.value)
    r.result = status.value
    module.add(r, export=True)
    return module


def _word(base: Value, offset: int | Value) -> Value:
    return base.routine.load(Type.I64, 1, base, offset)


def _are_valid(function: ir.Function, equal: Sequence[tuple[Expr, Expr]], words: Value) -> Value:
    r, count = words.routine, len(function.params)
    frame, valid = Frame(r, r.const(0), words), r.const(True, Type.BOOL)
    for slot, dim in enumerate(function.dims, count):
        frame.defined[dim] = size = _word(words, 8 * slot)
        valid &= size >= 0
    for left, right in equal:
        valid &= frame.integer(left).eq(frame.integer(right))
    for slot, ref in enumerate(function.params):
        address, item = _word(words, 8 * slot), ref.buffer.dtype.size
        sizes = (frame.integer(size).to(Type.F64) for size in ref.shape)
        total = math.prod(sizes, start=r.const(item, Type.F64))
        is_memory = address.ne(0) & (address & item - 1).eq(0)
        valid &= (total < _MAX_BYTES) & (is_memory | total.eq(0))
    return valid


def _threads(module: Module, state: str, asked: Value) -> Value:
    r = asked.routine
    shared = r.address_of(state)
    with r.when(r.atomic("load", shared + _PROCESSORS).eq(0)):
        # A forked child has none of the workers.
        forget = Routine("forget_workers", r.target)
        forget.call("memset", forget.address_of(state), 0, pool.STATE_BYTES)
        with r.when(r.atomic("xchg", shared + _WATCHES_FORKS, 1).eq(0)):
            r.call("pthread_atfork", 0, 0, r.address_of(module.add(forget)))
        allowed = affinity.process_mask(module, r.stack(affinity.MASK_BYTES))
        r.atomic("store", shared + _PROCESSORS, allowed.max(1))
    return select(asked > 0, asked, r.atomic("load", shared + _PROCESSORS)).min(pool.MAX_THREADS)


def _borrow(shared: Value, *sizes: int, threads: Value) -> Value:
    """The context of the calling thread, or 0. Scratch only ever grows, as in `runtime.threads`."""
    r = shared.routine
    scratch, slot = r.cell(0), r.cell(0)
    with r.repeat() as again:
        scratch.value = r.atomic("xchg", shared + _IDLE + 8 * slot.value, 0)
        slot.value += 1
        again(scratch.value.eq(0) & (slot.value < _IDLE_SLOTS))
    needs = [*map(r.cell, sizes), r.cell(threads)]
    with r.when(scratch.value.ne(0)):
        is_enough = r.const(True, Type.BOOL)
        for need, offset in zip(needs, (context.SHARED_BYTES, context.STRIDE, context.CONTEXTS)):
            room = _word(scratch.value, offset)
            is_enough &= need.value <= room
            need.value = need.value.max(room)
        with r.when(~is_enough):
            r.call("free", scratch.value)
            scratch.value = r.const(0)
    with r.when(scratch.value.eq(0)):
        scratch.value = _allocate(shared, *(need.value for need in needs))
    return scratch.value


def _allocate(shared: Value, shared_bytes: Value, stride: Value, threads: Value) -> Value:
    r = shared.routine
    memory = r.call("aligned_alloc", _PAGE, stride * threads + shared_bytes)
    header = {
        context.THREADS: r.const(1),
        context.STRIDE: stride,
        context.POOL: shared,
        context.CALLER: memory,
        context.SHARED: memory + stride * threads,
        context.SHARED_BYTES: shared_bytes,
        context.CONTEXTS: threads,
    }
    with r.when(memory.ne(0)), r.loop(0, threads) as thread:
        r.call("memset", own := memory + thread * stride, 0, context.HEADER_BYTES)
        for offset, word in header.items():
            r.store(word, own, offset)
    return memory


def _give_back(shared: Value, scratch: Value) -> None:
    r = shared.routine
    occupant, slot = r.cell(0), r.cell(0)
    with r.repeat() as again:
        occupant.value = r.atomic("cmpxchg", shared + _IDLE + 8 * slot.value, 0, scratch)
        slot.value += 1
        again(occupant.value.ne(0) & (slot.value < _IDLE_SLOTS))
    with r.when(occupant.value.ne(0)):
        r.call("free", scratch)
