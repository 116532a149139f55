"""The thread pool. It needs only POSIX threads and `STATE_BYTES` of zeros, and starts its workers.

Each thread, the caller included, gets a contiguous share of a job, so that jobs in a row find
their data in the same core's cache. It takes chunks from its own share and then from the others.
A job ends when its iterations are done, not when every worker has reported, so a worker that is
asleep or descheduled delays nobody. Workers take on the caller's floating-point mode, so that a
result does not depend on which thread computes it.

A job with fewer iterations than threads divides the threads into teams of consecutive numbers. The
first of each team runs an iteration, and starts jobs for its team from the loops inside. While it
waits for those it takes no other work, because its scratch holds the locals of its iteration.

OpenMP's threads spin for milliseconds after each of torch's operators, on the cores that workers
need. So once a worker has lost its core to them, jobs run on those threads if the host offers them.
OpenMP waits for every thread. On a busy machine that stalls, and the workers then take over again.
"""

from typing import NamedTuple

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.routines import affinity, checkpoint
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

MAX_THREADS = 256

# The pool's state begins with the context of the launch that has it, and the number of threads.
_OWNER, SEATED = 0, 8
# The host may give the addresses of `GOMP_parallel` and `omp_get_thread_num`.
OPENMP_PARALLEL, OPENMP_NUMBER = 16, 24
_IS_RUNNING = 32  # A job is, so any that starts is inside it.
IS_BORROWING = 64  # The latest job has run on OpenMP's threads.
# Then, as times: that job's end, the start of the spell of such jobs, the moment when their stalls
# will have been paid off, and the last at which a worker lost its core: to anything, and to OpenMP.
BORROWED_AT, SPELL_BEGAN, PAID_AT, _CROWDED_AT, DISPLACED_AT = range(72, 112, 8)
_OPENMP_CLOCK = 112  # It counts the processor time of one of OpenMP's threads, once that is known.
# Then each thread has a seat, the caller's first. What different threads write is two lines apart.
_SEATS, _SEAT_BYTES = 128, 512
# One cache line tells a thread all about its share, which ends at the iteration `_END`.
_CLAIM, _END, _ROSTER, _CONTEXT, _TASK, _ENVIRONMENT, _GRAIN, _FLOAT_MODE = range(0, 64, 8)
_JOBS = 64  # The thread has started so many.
_PENDING = 128  # See `_Roster.pending`.
_ASLEEP, _POOL, _NUMBER, _THREAD = range(256, 288, 8)
_MUTEX, _CONDITION = 384, 448
STATE_BYTES = _SEATS + MAX_THREADS * _SEAT_BYTES

# A claim is a job's tag above the count of unclaimed iterations. A tag is a serial number above the
# number of the thread that started the job, so that jobs which run at once have different tags.
_COUNT_BITS = 24
_MAX_COUNT = 2**_COUNT_BITS - 1

_FINISHED_AT = 56  # OpenMP's threads share the arguments of `run_job`, and then this time.

_FEW_ROUNDS = 8  # With more iterations than this for each thread, idling at the end matters little.

# In nanoseconds. An idle worker spins, then spins while offering its core to others, then sleeps.
_SPIN = 20_000
_LINGER = 1_000_000
_SLOW_YIELD = 200_000  # another thread has taken the offer
_CROWDED = 50_000_000  # for this long afterwards the worker sleeps rather than compete
_CROWDED_SPIN = 3_000
_CALLER_SPIN = 50_000
_STILL_SPINNING = 3_000_000  # OpenMP's threads are awake for about this long after a job.
_SPELL, _PAUSE = 500_000_000, 15_000_000
# A longer wait for them is a stall. Stalls may take one part in so many of the time, beyond a
# credit that covers a thread's move to another core.
_STALL, _STALL_PARTS, _CREDIT = 500_000, 100, 12_000_000


def build(target: Target) -> Module:
    """`fork_join(context, task, environment, count, grain, width)`.

    A task is `task(environment, context, start, stop)`. A thread claims at least `grain` iterations
    at a time. If `width` is over 1, the loops in one iteration can keep so many threads busy.
    """
    pool = _Pool(target)
    pool.module.add(pool.fork_join(), export=True)
    return pool.module


def _word(base: Value, offset: int) -> Value:
    return base.routine.load(Type.I64, 1, base, offset)


def _seat(pool: Value, number: Value | int) -> Value:
    return pool + _SEATS + number * _SEAT_BYTES


def _is_lent(seat: Value) -> Value:
    """Whether a thread of OpenMP's has the seat. It never sleeps, and the worker stays asleep."""
    is_borrowing = seat.routine.atomic("load", _word(seat, _POOL) + IS_BORROWING).ne(0)
    return is_borrowing & _word(seat, _NUMBER).ne(0)


def _is_old(claim: Value, seen: Value, number: Value) -> Value:
    """Whether the thread of this number has seen the job, or has started it itself."""
    tag = claim >> _COUNT_BITS
    return tag.eq(seen) | (tag & MAX_THREADS - 1).eq(number)


class _Roster(NamedTuple):
    """A job has `threads` threads from number `first` on, which form `teams` teams."""

    first: Value
    threads: Value
    teams: Value

    def packed(self, rank: Value) -> Value:
        """One word holds it and the rank of a team, so that a late worker reads no mixture."""
        return self.first + (self.threads << 16) + (self.teams << 32) + (rank << 48)

    @staticmethod
    def unpacked(word: Value) -> tuple["_Roster", Value]:
        first, threads, teams, rank = (word >> shift & 0xFFFF for shift in range(0, 64, 16))
        return _Roster(first, threads, teams), rank

    def leader(self, rank: Value | int) -> Value:
        """The number of the first thread of a team."""
        return self.first + self.threads * rank / self.teams

    def pending(self, pool: Value) -> Value:
        """The address of the count of unfinished iterations.

        It is in the second leader's seat: a thread may be the first in many jobs at once, but the
        second in only one.
        """
        return _seat(pool, self.leader(1)) + _PENDING


def _within(start: Value, span: Value | int) -> Value:
    """False too if the clock has been set back."""
    elapsed = checkpoint.nanoseconds(start.routine) - start
    return (elapsed >= 0) & (elapsed < span)


def _openmp_time(pool: Value) -> Value:
    """The nanoseconds for which one of OpenMP's threads has run, or -1 if none is known."""
    r = pool.routine
    clock, time, used = r.atomic("load", pool + _OPENMP_CLOCK), r.stack(16), r.cell(-1)
    with r.when(clock.ne(0)), r.when(r.call("clock_gettime", clock, time).to(Type.I32).eq(0)):
        used.value = _word(time, 0) * 10**9 + _word(time, 8)
    return used.value


def _note_clock(pool: Value) -> None:
    """Makes the running thread the one to watch. Without one, borrowing was only a guess."""
    r = pool.routine
    r.call("pthread_getcpuclockid", r.call("pthread_self"), found := r.stack(8))
    clock = r.load(Type.I32, 1, found).to(Type.I64)
    with r.when(r.atomic("load", pool + _OPENMP_CLOCK).ne(clock)):
        r.atomic("store", pool + _OPENMP_CLOCK, clock)
        r.atomic("store", pool + SPELL_BEGAN, checkpoint.nanoseconds(r) - _SPELL)


def _should_borrow(pool: Value) -> Value:
    """Borrowing keeps OpenMP's threads spinning, so it pauses to see whether anything else does."""
    r = pool.routine
    now, since = checkpoint.nanoseconds(r), _word(pool, SPELL_BEGAN)
    is_displaced = _within(r.atomic("load", pool + DISPLACED_AT), _CROWDED)
    is_pause = _within(since + _SPELL, _PAUSE)
    is_due = ~is_pause & (is_displaced | _within(_word(pool, BORROWED_AT), _STILL_SPINNING))
    with r.when(is_due & ~_within(since, _SPELL)):
        r.store(now, pool, SPELL_BEGAN)
    with r.when(~is_due):
        # The workers look again, and until they find something no job need read the clock.
        r.atomic("store", pool + _CROWDED_AT, 0)
        r.atomic("store", pool + DISPLACED_AT, 0)
    return is_due & ((_word(pool, PAID_AT) - now) / _STALL_PARTS < _CREDIT)


def _even_part(count: Value, threads: Value, width: Value) -> Value:
    """How many of `count` iterations to run in one job, so that few threads are left idle.

    Nine iterations on eight threads run as eight and then one. Six on sixteen run as five in teams
    of three, and then one.
    """
    whole_rounds = select(count < _FEW_ROUNDS * threads, count - count % threads, count)
    team = threads / count.max(1)
    is_uneven = (8 * team * count < 7 * threads) & (2 * team < width)
    return select(count >= threads, whole_rounds, select(is_uneven, threads / (team + 1), count))


class _Pool:
    """Its routines spend their time on atomics and on waiting, so LLVM need not optimise them."""

    def __init__(self, target: Target) -> None:
        self.target, self.module = target, Module()
        self.wake = self.module.add(self._wake())
        self.sleep = self.module.add(self._sleep())
        self.work = self.module.add(self._work())
        self.worker = self.module.add(self._worker())
        self.grow = self.module.add(self._grow())
        self.run_job = self.module.add(self._run_job())
        self.guest = self.module.add(self._guest())
        self.start_job = self.module.add(self._start_job())

    def _wake(self) -> Routine:
        r = Routine("wake", self.target, is_hot=False)
        seat = r.param()
        with r.when(r.atomic("load", seat + _ASLEEP).ne(0)), r.when(~_is_lent(seat)):
            r.atomic("xchg", seat + _ASLEEP, 0)
            r.call("pthread_mutex_lock", seat + _MUTEX)
            r.call("pthread_mutex_unlock", seat + _MUTEX)
            r.call("pthread_cond_signal", seat + _CONDITION)
        return r

    def _sleep(self) -> Routine:
        """Until woken, or a deadline if there is one; not at all if `watched` is not `seen`."""
        r = Routine("sleep", self.target, is_hot=False)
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

    def _work(self) -> Routine:
        """The thread of `seat` runs what it can claim of the job `tag`, from its own share on.

        The job may be over, and the seat may describe a later one. That does no harm, because only
        a thread that wins a chunk acts on what it has read, and then the job was not over.
        """
        r = Routine("work", self.target, is_hot=False)
        pool, seat, tag = r.parameters(3)
        roster, rank = _Roster.unpacked(r.atomic("load", seat + _ROSTER))
        own, task, environment, grain = (
            _word(seat, word) for word in (_CONTEXT, _TASK, _ENVIRONMENT, _GRAIN)
        )
        team, pending = roster.leader(rank + 1) - roster.leader(rank), roster.pending(pool)
        # Waking is a system call, so it spreads as a tree.
        with r.loop(2 * rank + 1, (2 * rank + 3).min(roster.teams)) as child:
            r.call(self.wake, _seat(pool, roster.leader(child)))
        step = r.cell(0)
        with r.repeat() as next_share:
            share, done = _seat(pool, roster.leader((rank + step.value) % roster.teams)), r.cell(0)
            with r.repeat() as again:
                claim = r.atomic("load", share + _CLAIM)
                left = claim & _MAX_COUNT
                offered = (left > 0) & (claim >> _COUNT_BITS).eq(tag)
                with r.when(offered):
                    # Shrinking chunks balance ragged work at a small number of claims.
                    start, size = _word(share, _END) - left, (left / 4).max(grain).min(left)
                    with r.when(r.atomic("cmpxchg", share + _CLAIM, claim, claim - size).eq(claim)):
                        with r.when(rank > 0):
                            r.adopt_float_mode(seat + _FLOAT_MODE)
                        r.store(team, own, context.THREADS)
                        r.call(task, environment, own, start, start + size)
                        done.value += size
                again(offered)
            with r.when(done.value > 0):
                is_last = r.atomic("add", pending, -done.value).eq(done.value)
                with r.when(is_last & (rank > 0)):
                    r.call(self.wake, _seat(pool, roster.first))
            step.value += 1
            next_share((step.value < roster.teams) & (r.atomic("load", pending) > 0))
        return r

    def _worker(self) -> Routine:
        r = Routine("worker", self.target, is_hot=False)
        seat = r.param()
        pool, number = _word(seat, _POOL), _word(seat, _NUMBER)
        seen = r.cell(0)

        def is_idle() -> Value:
            return _is_old(r.atomic("load", seat + _CLAIM), seen.value, number)

        with r.repeat() as forever:
            idle_at = checkpoint.nanoseconds(r)
            is_crowded = _within(r.atomic("load", pool + _CROWDED_AT), _CROWDED).to(Type.I64)
            with r.repeat() as again:
                r.pause()
                spin = _SPIN + is_crowded * (_CROWDED_SPIN - _SPIN)
                again(_within(idle_at, spin) & is_idle())
            with r.when(is_idle() & is_crowded.eq(0)):
                used = _openmp_time(pool)
                with r.repeat() as again:
                    before = checkpoint.nanoseconds(r)
                    r.call("sched_yield")
                    is_alone = _within(before, _SLOW_YIELD)
                    with r.when(~is_alone):
                        r.atomic("store", pool + _CROWDED_AT, before)
                        with r.when((used < 0) | (_openmp_time(pool) - used > _SLOW_YIELD // 2)):
                            r.atomic("store", pool + DISPLACED_AT, before)
                    again(is_alone & _within(idle_at, _LINGER) & is_idle())
            claim = r.atomic("load", seat + _CLAIM)
            # The flag is set before a borrowed job is offered, so no worker takes part in one.
            with r.when(_is_old(claim, seen.value, number) | _is_lent(seat)):
                r.call(self.sleep, seat, seat + _CLAIM, claim, 0)
            with r.otherwise():
                seen.value = claim >> _COUNT_BITS
                r.call(self.work, pool, seat, seen.value)
            forever(r.const(True, Type.BOOL))
        return r

    def _grow(self) -> Routine:
        """If a thread cannot be started, the others do its share."""
        r = Routine("grow", self.target, is_hot=False)
        pool, threads = r.parameters(2)
        with r.loop(_word(pool, SEATED), threads) as number:
            seat = _seat(pool, number)
            r.store(pool, seat, _POOL)
            r.store(number, seat, _NUMBER)
            r.call("pthread_mutex_init", seat + _MUTEX, 0)
            r.call("pthread_cond_init", seat + _CONDITION, 0)
        is_linux, mask = "linux" in self.target.triple, r.stack(affinity.MASK_BYTES)
        if is_linux:
            affinity.process_mask(self.module, mask)
        with r.loop(_word(pool, SEATED).max(1), threads) as number:
            seat = _seat(pool, number)
            error = r.call("pthread_create", seat + _THREAD, 0, r.address_of(self.worker), seat)
            if is_linux:
                with r.when(error.to(Type.I32).eq(0)):
                    thread = _word(seat, _THREAD)
                    r.call("pthread_setaffinity_np", thread, affinity.MASK_BYTES, mask)
        r.store(threads, pool, SEATED)
        return r

    def fork_join(self) -> Routine:
        r = Routine("fork_join", self.target, is_hot=False)
        own, task, environment, count, grain, width = r.parameters(6)
        pool, caller, allowed = (
            _word(own, word) for word in (context.POOL, context.CALLER, context.THREADS)
        )
        has_teams = (width > 1) & grain.eq(1)
        threads = select(has_teams, allowed, allowed.min((count + grain - 1) / grain))
        # The pool serves one launch at a time, and any other runs on its own thread.
        owner = r.cell(-1)
        with r.when(threads > 1):
            owner.value = r.atomic("cmpxchg", pool + _OWNER, 0, caller)
        with r.when(owner.value.eq(0) | owner.value.eq(caller)):
            with r.when(threads > _word(pool, SEATED)):
                r.call(self.grow, pool, threads)
            start = r.cell(0)
            with r.repeat() as again:
                left = (count - start.value).min(_MAX_COUNT)
                size = select(has_teams, _even_part(left, threads, width), left)
                with r.when(size > 1):
                    job = task, environment, start.value, size, grain, threads
                    r.call(self.start_job, own, *job, allowed)
                with r.otherwise():
                    r.store(select(has_teams, threads, 1), own, context.THREADS)
                    r.call(task, environment, own, start.value, start.value + size)
                start.value += size
                again((start.value < count) & _word(caller, context.STATUS).eq(context.DONE))
            with r.when(owner.value.eq(0)):
                r.atomic("store", pool + _OWNER, 0)
        with r.otherwise():
            r.store(1, own, context.THREADS)
            r.call(task, environment, own, 0, count)
        r.store(allowed, own, context.THREADS)
        return r

    def _start_job(self) -> Routine:
        """Runs a job on the workers or on OpenMP's threads, of which there are `everyone`."""
        r = Routine("start_job", self.target, is_hot=False)
        *job, everyone = r.parameters(8)
        own, borrows = job[0], r.cell(0)
        pool = _word(own, context.POOL)
        is_outermost = r.atomic("load", pool + _IS_RUNNING).eq(0)
        with r.when(is_outermost):
            r.store(1, pool, _IS_RUNNING)
            # Each thread of the host has an OpenMP team of its own, so only the main one borrows.
            may_borrow = _word(pool, OPENMP_PARALLEL).ne(0) & _word(own, context.POLL).ne(0)
            with r.when(may_borrow & r.atomic("load", pool + DISPLACED_AT).ne(0)):
                borrows.value = _should_borrow(pool).to(Type.I64)
            with r.when(_word(pool, IS_BORROWING).ne(borrows.value)):
                r.atomic("store", pool + IS_BORROWING, borrows.value)
        with r.when(borrows.value.eq(0)):
            r.call(self.run_job, *job)
        with r.otherwise():
            shared = r.stack(_FINISHED_AT + 8)
            for k, word in enumerate([*job, r.const(0)]):
                r.store(word, shared, 8 * k)
            # With fewer than torch's number of threads, OpenMP would end the others.
            r.call(_word(pool, OPENMP_PARALLEL), r.address_of(self.guest), shared, everyone, 0)
            r.store(now := checkpoint.nanoseconds(r), pool, BORROWED_AT)
            waited = now - r.atomic("load", shared + _FINISHED_AT)
            with r.when(waited > _STALL):
                owed = waited.min(_CREDIT) * _STALL_PARTS
                r.store(_word(pool, PAID_AT).max(now) + owed, pool, PAID_AT)
        with r.when(is_outermost):
            r.store(0, pool, _IS_RUNNING)
        return r

    def _guest(self) -> Routine:
        """Each of OpenMP's threads takes the seat of its number, for one job."""
        r = Routine("guest", self.target, is_hot=False)
        shared = r.param()
        own, *_, threads = job = [_word(shared, offset) for offset in range(0, _FINISHED_AT, 8)]
        pool = _word(own, context.POOL)
        number = r.call(_word(pool, OPENMP_NUMBER)).to(Type.I32).to(Type.I64)
        with r.when(number.eq(0)):
            r.call(self.run_job, *job)
            r.atomic("store", shared + _FINISHED_AT, checkpoint.nanoseconds(r))
        if "linux" in self.target.triple:
            with r.when(number.eq(1)):
                _note_clock(pool)
        with r.when((number > 0) & (number < threads)):
            seat, seen, float_mode = _seat(pool, number), r.cell(0), r.stack(8)
            r.save_float_mode(float_mode)
            with r.repeat() as again:
                claim = r.atomic("load", seat + _CLAIM)
                with r.when(_is_old(claim, seen.value, number)):
                    r.pause()
                with r.otherwise():
                    seen.value = claim >> _COUNT_BITS
                    r.call(self.work, pool, seat, seen.value)
                again(r.atomic("load", shared + _FINISHED_AT).eq(0))
            r.adopt_float_mode(float_mode)
        return r

    def _run_job(self) -> Routine:
        """Runs `count` iterations from `start` on, on this thread and those that follow it."""
        r = Routine("run_job", self.target, is_hot=False)
        own, task, environment, start, count, grain, threads = r.parameters(7)
        pool, caller, stride = (
            _word(own, word) for word in (context.POOL, context.CALLER, context.STRIDE)
        )
        roster = _Roster((own - caller) / stride, threads, threads.min(count))
        home, pending = _seat(pool, roster.first), roster.pending(pool)
        r.store(serial := _word(home, _JOBS) + 1, home, _JOBS)
        tag = (serial * MAX_THREADS + roster.first) & 2 ** (63 - _COUNT_BITS) - 1
        r.store(count, pending)
        # The last seat comes first, so that a worker finds the shares of those that it wakes.
        with r.loop(0, roster.teams) as step:
            rank = roster.teams - 1 - step
            number = roster.leader(rank)
            seat, end = _seat(pool, number), count * (rank + 1) / roster.teams
            words = {
                _END: start + end,
                _ROSTER: roster.packed(rank),
                _CONTEXT: caller + number * stride,
                _TASK: task,
                _ENVIRONMENT: environment,
                _GRAIN: grain,
            }
            for offset, word in words.items():
                r.store(word, seat, offset)
            r.save_float_mode(seat + _FLOAT_MODE)
            share = end - count * rank / roster.teams
            r.atomic("store", seat + _CLAIM, (tag << _COUNT_BITS) + share)
        r.atomic("add", home + _CLAIM, 0)  # This orders the shares before the look for sleepers.
        began = checkpoint.nanoseconds(r)
        r.call(self.work, pool, home, tag)
        with r.when(r.atomic("load", pending) > 0):
            self._join(home, pending, own, began)
        return r

    def _join(self, seat: Value, counter: Value, own: Value, start: Value) -> None:
        """The caller sleeps in the end, so that a descheduled worker can have its core."""
        r = seat.routine
        idle_at = checkpoint.nanoseconds(r)
        patience = (idle_at - start) / 4 + _CALLER_SPIN
        with r.repeat() as again:
            r.pause()
            pending = r.atomic("load", counter)
            with r.when((pending > 0) & ~_within(idle_at, patience)), r.when(~_is_lent(seat)):
                deadline = checkpoint.nanoseconds(r) + checkpoint.PERIOD
                r.call(self.sleep, seat, counter, pending, deadline)
                r.call("checkpoint", own)
            again(pending > 0)
