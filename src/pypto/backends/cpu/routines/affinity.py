"""Finds the processors that the process may use, as `taskset` and cgroups limit them.

Linux keeps such a mask only for each thread, and a new thread inherits its creator's. A program may
have pinned the thread that calls us, so the mask of the process is the union over all its threads.
"""

from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

MASK_BYTES = 1024  # This is room for 8192 processors.

_THREADS = b"/proc/self/task\0"
_ENTRY_NAME = 19  # This is the offset of `d_name` in a `dirent`.


def process_mask(module: Module, mask: Value) -> Value:
    """Fills in the `MASK_BYTES` at `mask`, and gives the number of processors in them."""
    r = mask.routine
    return r.call(module.add(_process_mask(r.target, module.add(_include(r.target)))), mask)


def _include(target: Target) -> Routine:
    r = Routine("include_thread", target, is_hot=False)
    mask, thread = r.parameters(2)
    own = r.stack(MASK_BYTES)
    r.call("memset", own, 0, MASK_BYTES)
    r.call("sched_getaffinity", thread, MASK_BYTES, own)
    with r.loop(0, MASK_BYTES, 8) as at:
        r.store(r.load(Type.I64, 1, mask, at) | r.load(Type.I64, 1, own, at), mask, at)
    return r


def _process_mask(target: Target, include: str) -> Routine:
    r = Routine("process_mask", target, is_hot=False)
    mask, path = r.param(), r.stack(len(_THREADS))
    r.call("memset", mask, 0, MASK_BYTES)
    r.call(include, mask, r.call("getpid"))  # The main thread must do where there is no /proc.
    for at in range(0, len(_THREADS), 8):
        r.store(int.from_bytes(_THREADS[at : at + 8], "little"), path, at)
    folder = r.call("opendir", path)
    with r.when(folder.ne(0)):
        with r.repeat() as again:
            entry = r.call("readdir", folder)
            with r.when(entry.ne(0)):
                # The names "." and ".." give 0, which stands for the calling thread.
                r.call(include, mask, r.call("atol", entry + _ENTRY_NAME))
            again(entry.ne(0))
        r.call("closedir", folder)
    count = r.cell(0)
    with r.loop(0, MASK_BYTES, 8) as offset:
        count.value += r.instruction(
            "llvm.ctpop.i64", Type.I64, 1, r.load(Type.I64, 1, mask, offset)
        )
    r.result = count.value
    return r
