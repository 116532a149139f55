"""The native half of the thread pool.

The caller works too. Chunks are claimed from one atomic word, and a job ends when its iterations
are done, not when every worker has reported, so a descheduled worker delays nobody. Sleeping uses
Python's portable locks, which need no GIL.
"""

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

# The pool's state. Words that different threads write have a cache line each.
_CLAIM = 0  # the job's number above the count of unclaimed iterations
_FINISHED = 64
_BUSY = 128
_TASK, _ENVIRONMENT, _CALLER, _STRIDE, _COUNT, _GRAIN, _THREADS = range(192, 248, 8)
# Then a seat for each thread, the caller's first.
SEATS, SEAT_BYTES = 256, 64
SEAT_POOL, SEAT_NUMBER, SEAT_LOCK, _SEAT_ASLEEP = 0, 8, 16, 24

_COUNT_BITS = 41
_WORKER_SPINS = 1500  # some tens of microseconds: longer would fight torch's own threads
_CALLER_SPINS = 20_000


def build(target: Target) -> Module:
    """`fork_join(context, task, environment, count, grain)` and `pool_worker(seat)`.

    A task is `task(environment, context, start, stop)`.
    """
    module = Module()
    run_chunk = module.add(_run_chunk(target))
    module.add(_fork_join(target, run_chunk), export=True)
    module.add(_worker(target, run_chunk), export=True)
    return module


def _word(base: Value, offset: int) -> Value:
    return base.routine.load(Type.I64, 1, base, offset)


def _unclaimed(claim: Value) -> Value:
    return claim & (1 << _COUNT_BITS) - 1


def _run_chunk(target: Target) -> Routine:
    """Returns whether there was work for thread `number`, even if another thread won it."""
    r = Routine("run_chunk", target)
    pool, number = r.parameters(2)
    claim = r.atomic("load", pool + _CLAIM)
    left, threads = _unclaimed(claim), _word(pool, _THREADS)
    offered = (left > 0) & (number < threads)
    with r.when(offered):
        # Shrinking chunks balance ragged work at a small number of claims.
        size = (left / (4 * threads)).max(_word(pool, _GRAIN)).min(left)
        with r.when(r.atomic("cmpxchg", pool + _CLAIM, claim, claim - size).eq(claim)):
            start = _word(pool, _COUNT) - left
            own = _word(pool, _CALLER) + number * _word(pool, _STRIDE)
            r.call(_word(pool, _TASK), _word(pool, _ENVIRONMENT), own, start, start + size)
            r.atomic("add", pool + _FINISHED, size)
    r.result = offered.to(Type.I64)
    return r


def _fork_join(target: Target, run_chunk: str) -> Routine:
    r = Routine("fork_join", target)
    own, task, environment, count, grain = r.parameters(5)
    pool, threads = _word(own, context.POOL), _word(own, context.THREADS)
    r.store(1, own, context.THREADS)
    free = r.cell(r.const(False, Type.BOOL))
    with r.when(count < 2**_COUNT_BITS):
        free.value = r.atomic("cmpxchg", pool + _BUSY, 0, 1).eq(0)
    with r.when(free.value):
        job = (task, environment, own, _word(own, context.STRIDE), count, grain, threads)
        for offset, word in enumerate(job):
            r.store(word, pool, _TASK + 8 * offset)
        r.store(0, pool, _FINISHED)
        r.atomic("add", pool + _CLAIM, count + 2**_COUNT_BITS)
        with r.loop(1, threads.min(count)) as number:
            seat = pool + SEATS + number * SEAT_BYTES
            with r.when(r.atomic("xchg", seat + _SEAT_ASLEEP, 0).ne(0)):
                r.call("PyThread_release_lock", _word(seat, SEAT_LOCK))
        with r.repeat() as again:
            again(r.call(run_chunk, pool, 0).ne(0))
        spins = r.cell(0)
        with r.repeat() as again:
            r.pause()
            spins.value += 1
            with r.when(spins.value > _CALLER_SPINS):
                # Nobody releases the caller's lock, so this is a short sleep.
                r.call("PyThread_acquire_lock_timed", _word(pool, SEATS + SEAT_LOCK), 20, 0)
            again(r.atomic("load", pool + _FINISHED) < count)
        r.atomic("xchg", pool + _BUSY, 0)
    with r.otherwise():
        r.call(task, environment, own, 0, count)
    r.store(threads, own, context.THREADS)
    return r


def _worker(target: Target, run_chunk: str) -> Routine:
    r = Routine("pool_worker", target)
    seat = r.param()
    pool, number = _word(seat, SEAT_POOL), _word(seat, SEAT_NUMBER)
    with r.repeat() as forever:
        idle = r.cell(0)
        with r.repeat() as again:
            r.pause()
            idle.value = (idle.value + 1) * (1 - r.call(run_chunk, pool, number))
            again(idle.value < _WORKER_SPINS)
        r.atomic("xchg", seat + _SEAT_ASLEEP, 1)
        # A job may have come meanwhile. Whoever clears the flag decides: a caller owes a release.
        sleeps = r.cell(r.const(True, Type.BOOL))
        late = _unclaimed(r.atomic("load", pool + _CLAIM)) > 0
        with r.when(late & (number < _word(pool, _THREADS))):
            sleeps.value = r.atomic("xchg", seat + _SEAT_ASLEEP, 0).eq(0)
        with r.when(sleeps.value):
            r.call("PyThread_acquire_lock", _word(seat, SEAT_LOCK), 1)
        forever(r.const(True, Type.BOOL))
    return r
