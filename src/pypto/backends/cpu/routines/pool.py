"""The thread pool. It needs only POSIX threads and `STATE_BYTES` of zeros, and starts its workers.

Each thread, the caller included, gets a contiguous share of a job, so that launches in a row find
their data in the same core's cache. It takes chunks from its own share and then from the others.
A job ends when its iterations are done, not when every worker has reported, so a worker that is
asleep or descheduled delays nobody. Workers take on the caller's floating-point mode, so that a
result does not depend on which thread computes it.
"""

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.routines import checkpoint
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

MAX_THREADS = 256

# The pool's state. Words that different threads write are two cache lines apart.
_BUSY, _JOBS, SEATED = 0, 8, 16
_PENDING = 128  # iterations that have not finished
_TASK, _ENVIRONMENT, _CALLER, _STRIDE, _GRAIN, _THREADS, _FLOAT_MODE = range(256, 312, 8)
# Then a seat for each thread, the caller's first.
_SEATS, _SEAT_BYTES = 384, 384
_CLAIM, _END = 0, 8  # the job's number above the count of unclaimed iterations; where they end
_ASLEEP, _POOL, _NUMBER, _THREAD = range(128, 160, 8)
_MUTEX, _CONDITION = 256, 320
STATE_BYTES = _SEATS + MAX_THREADS * _SEAT_BYTES

_COUNT_BITS = 41

# In nanoseconds. An idle worker spins, then spins while offering its core to others, then sleeps.
_SPIN = 20_000
_LINGER = 1_000_000
_SLOW_YIELD = 200_000  # another thread has taken the offer
_CROWDED = 50_000_000  # for this long afterwards the worker sleeps rather than compete
_CROWDED_SPIN = 3_000
_CALLER_SPIN = 50_000


def build(target: Target) -> Module:
    """`fork_join(context, task, environment, count, grain)`.

    A task is `task(environment, context, start, stop)`.
    """
    pool = _Pool(target)
    pool.module.add(pool.fork_join(), export=True)
    return pool.module


def _word(base: Value, offset: int) -> Value:
    return base.routine.load(Type.I64, 1, base, offset)


def _seat(pool: Value, number: Value | int) -> Value:
    return pool + _SEATS + number * _SEAT_BYTES


def _job(seat: Value) -> Value:
    return seat.routine.atomic("load", seat + _CLAIM) >> _COUNT_BITS


def _within(start: Value, span: Value | int) -> Value:
    """False too if the clock has been set back."""
    elapsed = checkpoint.nanoseconds(start.routine) - start
    return (elapsed >= 0) & (elapsed < span)


class _Pool:
    def __init__(self, target: Target) -> None:
        self.target, self.module = target, Module()
        self.wake = self.module.add(self._wake())
        self.sleep = self.module.add(self._sleep())
        self.drain = self.module.add(self._drain())
        self.work = self.module.add(self._work())
        self.worker = self.module.add(self._worker())
        self.grow = self.module.add(self._grow())

    def _wake(self) -> Routine:
        r = Routine("wake", self.target)
        seat = r.param()
        with r.when(r.atomic("load", seat + _ASLEEP).ne(0)):
            r.atomic("xchg", seat + _ASLEEP, 0)
            r.call("pthread_mutex_lock", seat + _MUTEX)
            r.call("pthread_mutex_unlock", seat + _MUTEX)
            r.call("pthread_cond_signal", seat + _CONDITION)
        return r

    def _sleep(self) -> Routine:
        """Until woken, or a deadline if there is one; not at all if `watched` is not `seen`."""
        r = Routine("sleep", self.target)
        seat, watched, seen, deadline = r.parameters(4)
        r.call("pthread_mutex_lock", seat + _MUTEX)
        r.atomic("xchg", seat + _ASLEEP, 1)
        with r.when(r.atomic("load", watched).eq(seen)):
            with r.when(deadline.eq(0)):
                r.call("pthread_cond_wait", seat + _CONDITION, seat + _MUTEX)
            with r.otherwise():
                time = r.stack(16)
                r.store(deadline / 10**9, time)
                r.store(deadline % 10**9, time, 8)
                r.call("pthread_cond_timedwait", seat + _CONDITION, seat + _MUTEX, time)
        r.atomic("xchg", seat + _ASLEEP, 0)
        r.call("pthread_mutex_unlock", seat + _MUTEX)
        return r

    def _drain(self) -> Routine:
        """Thread `number` runs what is left of the share of `seat`."""
        r = Routine("drain", self.target)
        pool, seat, number = r.parameters(3)
        done = r.cell(0)
        with r.repeat() as again:
            claim = r.atomic("load", seat + _CLAIM)
            left = claim & (1 << _COUNT_BITS) - 1
            offered = (left > 0) & (number < _word(pool, _THREADS))
            with r.when(offered):
                # Shrinking chunks balance ragged work at a small number of claims.
                size = (left / 4).max(_word(pool, _GRAIN)).min(left)
                # Winning a chunk shows that the job is still the one whose words were read.
                with r.when(r.atomic("cmpxchg", seat + _CLAIM, claim, claim - size).eq(claim)):
                    start = _word(seat, _END) - left
                    own = _word(pool, _CALLER) + number * _word(pool, _STRIDE)
                    with r.when(number > 0):
                        r.adopt_float_mode(pool + _FLOAT_MODE)
                    r.call(_word(pool, _TASK), _word(pool, _ENVIRONMENT), own, start, start + size)
                    done.value += size
            again(offered)
        with r.when(done.value > 0):
            is_last = r.atomic("add", pool + _PENDING, -done.value).eq(done.value)
            with r.when(is_last & (number > 0)):
                r.call(self.wake, _seat(pool, 0))
        return r

    def _work(self) -> Routine:
        r = Routine("work", self.target)
        pool, number = r.parameters(2)
        threads = _word(pool, _THREADS)
        # Waking is a system call, so it spreads as a tree.
        with r.loop(2 * number + 1, (2 * number + 3).min(threads)) as child:
            r.call(self.wake, _seat(pool, child))
        step = r.cell(0)
        with r.repeat() as again:
            r.call(self.drain, pool, _seat(pool, (number + step.value) % threads), number)
            step.value += 1
            again((step.value < threads) & (r.atomic("load", pool + _PENDING) > 0))
        return r

    def _worker(self) -> Routine:
        r = Routine("worker", self.target)
        seat = r.param()
        pool, number = _word(seat, _POOL), _word(seat, _NUMBER)
        crowded_at = r.cell(0)
        with r.repeat() as forever:
            job = _job(seat)
            r.call(self.work, pool, number)
            idle_at = checkpoint.nanoseconds(r)
            is_crowded = _within(crowded_at.value, _CROWDED).to(Type.I64)
            with r.repeat() as again:
                r.pause()
                spin = _SPIN + is_crowded * (_CROWDED_SPIN - _SPIN)
                again(_job(seat).eq(job) & _within(idle_at, spin))
            with r.when(_job(seat).eq(job) & is_crowded.eq(0)), r.repeat() as again:
                before = checkpoint.nanoseconds(r)
                r.call("sched_yield")
                is_alone = _within(before, _SLOW_YIELD)
                with r.when(~is_alone):
                    crowded_at.value = before
                again(_job(seat).eq(job) & is_alone & _within(idle_at, _LINGER))
            claim = r.atomic("load", seat + _CLAIM)
            with r.when((claim >> _COUNT_BITS).eq(job)):
                r.call(self.sleep, seat, seat + _CLAIM, claim, 0)
            forever(r.const(True, Type.BOOL))
        return r

    def _grow(self) -> Routine:
        """If a thread cannot be started, the others do its share."""
        r = Routine("grow", self.target)
        pool, threads = r.parameters(2)
        with r.loop(_word(pool, SEATED), threads) as number:
            seat = _seat(pool, number)
            r.store(pool, seat, _POOL)
            r.store(number, seat, _NUMBER)
            r.call("pthread_mutex_init", seat + _MUTEX, 0)
            r.call("pthread_cond_init", seat + _CONDITION, 0)
        with r.loop(_word(pool, SEATED).max(1), threads) as number:
            seat = _seat(pool, number)
            r.call("pthread_create", seat + _THREAD, 0, r.address_of(self.worker), seat)
        r.store(threads, pool, SEATED)
        return r

    def fork_join(self) -> Routine:
        r = Routine("fork_join", self.target)
        own, task, environment, count, grain = r.parameters(5)
        pool, allowed = _word(own, context.POOL), _word(own, context.THREADS)
        threads = allowed.min(MAX_THREADS).min((count + grain - 1) / grain)
        r.store(1, own, context.THREADS)
        free = r.cell(r.const(False, Type.BOOL))
        with r.when((threads > 1) & (count < 2**_COUNT_BITS)):
            free.value = r.atomic("cmpxchg", pool + _BUSY, 0, 1).eq(0)
        with r.when(free.value):
            job = (task, environment, own, _word(own, context.STRIDE), grain, threads)
            for offset, word in enumerate(job):
                r.store(word, pool, _TASK + 8 * offset)
            r.save_float_mode(pool + _FLOAT_MODE)
            with r.when(threads > _word(pool, SEATED)):
                r.call(self.grow, pool, threads)
            self._share_out(pool, count, threads)
            start = checkpoint.nanoseconds(r)
            r.call(self.work, pool, 0)
            with r.when(r.atomic("load", pool + _PENDING) > 0):
                self._join(pool, own, start)
            r.atomic("store", pool + _BUSY, 0)
        with r.otherwise():
            r.call(task, environment, own, 0, count)
        r.store(allowed, own, context.THREADS)
        return r

    def _share_out(self, pool: Value, count: Value, threads: Value) -> None:
        r, job = pool.routine, _word(pool, _JOBS) + 1
        r.store(count, pool, _PENDING)
        # From the last seat down, so that a worker finds the shares of those that it wakes.
        with r.loop(0, threads) as step:
            number = threads - 1 - step
            seat, end = _seat(pool, number), count * (number + 1) / threads
            r.store(end, seat, _END)
            r.atomic("store", seat + _CLAIM, (job << _COUNT_BITS) + end - count * number / threads)
        r.atomic("xchg", pool + _JOBS, job)  # also orders the shares before the look for sleepers

    def _join(self, pool: Value, own: Value, start: Value) -> None:
        """The caller sleeps in the end, so that a descheduled worker can have its core."""
        r = pool.routine
        idle_at = checkpoint.nanoseconds(r)
        patience = (idle_at - start) / 4 + _CALLER_SPIN
        with r.repeat() as again:
            r.pause()
            pending = r.atomic("load", pool + _PENDING)
            with r.when((pending > 0) & ~_within(idle_at, patience)):
                deadline = checkpoint.nanoseconds(r) + checkpoint.PERIOD
                r.call(self.sleep, _seat(pool, 0), pool + _PENDING, pending, deadline)
                r.call("checkpoint", own)
            again(pending > 0)
