"""What processes need of Linux to share memory: a file, locks, wake-ups and news of an exit."""

import ctypes
import errno
import os
import time

from pypto import _switches

BYTES = 128  # enough for either, and two cache lines
# Its calls release the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_PROCESS_SHARED = _ROBUST = _CLOSE_ON_EXEC = 1
_PIDFD_OPEN = 434  # on every architecture
_TRIES = 200  # before a thread sleeps, which would cost more than most critical sections


# `os` has these two only in some builds of Python, and not in conda's.
def nameless_file() -> int:
    return _descriptor(_libc.memfd_create(b"openpto", _CLOSE_ON_EXEC))


def watch(pid: int) -> int:
    """A descriptor that becomes readable when the process ends."""
    return _descriptor(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def give_way() -> None:
    """Offers the core to another process, and the GIL to another thread."""
    _libc.sched_yield()


def _deadline(seconds: float) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))


class Mutex:
    """A context manager. It raises if its holder has died, since what it guards may be torn."""

    def __init__(self, address: int, *, is_new: bool) -> None:
        self._at = ctypes.c_void_p(address)
        if is_new:
            settings = ctypes.create_string_buffer(BYTES)
            _libc.pthread_mutexattr_init(settings)
            _libc.pthread_mutexattr_setpshared(settings, _PROCESS_SHARED)
            _libc.pthread_mutexattr_setrobust(settings, _ROBUST)
            _libc.pthread_mutex_init(self._at, settings)

    def __enter__(self) -> None:
        if status := _libc.pthread_mutex_trylock(self._at):
            self._contend(status)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _libc.pthread_mutex_unlock(self._at)

    def _contend(self, status: int) -> None:
        for _ in range(_TRIES):
            if status == errno.EBUSY:
                give_way()
                status = _libc.pthread_mutex_trylock(self._at)
            else:
                break
        if status == errno.EBUSY:
            status = _libc.pthread_mutex_timedlock(self._at, _deadline(_switches.peer_timeout()))
        if status == errno.EOWNERDEAD:
            _libc.pthread_mutex_unlock(self._at)  # which leaves it unusable for all
        if status:
            what = "stalled" if status == errno.ETIMEDOUT else "died"
            raise RuntimeError(f"a rank has {what} in the middle of an operation")


class Bell:
    """Any process may ring it, and one sleeps on it."""

    def __init__(self, address: int, *, is_new: bool) -> None:
        self._at = ctypes.c_void_p(address)
        if is_new:
            _libc.sem_init(self._at, _PROCESS_SHARED, 0)

    def ring(self) -> None:
        _libc.sem_post(self._at)

    def sleep(self, seconds: float) -> None:
        """It may return early for no reason."""
        _libc.sem_timedwait(self._at, _deadline(seconds))
