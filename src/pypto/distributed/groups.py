"""The ranks of a process group, as kernels see them."""

from __future__ import annotations

import ctypes
import datetime
import os
import select
import threading
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pypto import _switches
from pypto.distributed import heap, posix
from pypto.distributed.heap import Heap
from pypto.distributed.link import Link

_joined: dict[str, Group] = {}
_links: list[Link] = []  # of all groups, past ones too


def _after_fork() -> None:
    """Gloo joins its threads when it is freed, and a child has none of them. So it never is."""
    for group in _joined.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


os.register_at_fork(after_in_child=_after_fork)


def _names() -> dict[Any, str]:
    return dist.distributed_c10d._world.pg_names  # type: ignore[return-value]


def process_group(name: str) -> Any:
    """The one whose `group_name` this is, or None."""
    return next((group for group, known in _names().items() if known == name), None)


def find(name: str) -> Group:
    """The first use of a plain Gloo group waits for that of every other rank."""
    group = _joined.get(name)
    if group and group.owner in _names():
        return group
    if (owner := process_group(name)) is None:
        advice = "pass the `group_name` of a Gloo or hccl group, or its `get_hccl_comm_name(rank)`"
        raise RuntimeError(f"this process is in no group named {name!r}\nhelp: {advice}")
    cpu = torch.device("cpu")
    backend = owner._get_backend(cpu) if cpu in owner._device_types else None
    if not isinstance(backend, dist.ProcessGroupGloo):
        raise RuntimeError(f"the group {name!r} is neither a Gloo nor an hccl group")
    if not group or group.backend is not backend:
        group = join(backend, name, dist.get_process_group_ranks(owner))
    group.owner = owner
    return group


def join(backend: Any, name: str, ranks: list[int]) -> Group:
    for destroyed in _joined.keys() - _names().values():
        del _joined[destroyed]
    _joined[name] = Group(backend, name, ranks)
    return _joined[name]


def machine() -> list[int]:
    """Equal for processes that may open one another's files, and so share memory."""
    boot = uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    spaces = (os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "net"))
    return [*divmod(boot.int % 2**126, 2**63), *spaces, os.geteuid()]


class Group:
    def __init__(self, backend: Any, name: str, ranks: list[int]) -> None:
        self.name, self.ranks, self.pe, self.size = name, ranks, backend.rank(), backend.size()
        self.created = 0  # buffers
        self.finished = 0  # how many of them earlier launches created
        self.has_failed = False
        self.heaps: list[Heap | Link] = []
        self.backend, self._links = backend, list[Link]()
        self.owner: object = None  # the process group
        self._processes: dict[int, int] = {}  # of the other PEs on this machine
        file, here = heap.new_file(), machine()
        try:
            self.own = Heap(file, self.size, is_new=True)
            cards = self.gather(torch.tensor([os.getpid(), file, *here], device="cpu"))
            for pe, (pid, their_file, *there) in enumerate(card.tolist() for card in cards):
                if pe == self.pe:
                    self.heaps.append(self.own)
                elif there == here:
                    self._processes[pe] = posix.watch(pid)
                    weakref.finalize(self, os.close, self._processes[pe])
                    with open(f"/proc/{pid}/fd/{their_file}", "r+b", buffering=0) as opened:
                        self.heaps.append(Heap(opened.fileno(), self.size, is_new=False))
                else:
                    self._links.append(Link(backend, pe, self.own))
                    self.heaps.append(self._links[-1])
            self.gather(cards[0])  # so that nobody leaves before all have opened its file
        finally:
            os.close(file)
        if self._links:
            _leave_at_exit(self._links)

    def gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """The tensor of each PE."""
        found = [torch.empty_like(own) for _ in range(self.size)]
        options = torch._C._distributed_c10d.AllgatherOptions()
        options.timeout = datetime.timedelta(seconds=_switches.peer_timeout())
        try:
            self.backend.allgather([found], [own], options).wait()
        except RuntimeError as error:
            text = f"the ranks {self.ranks} of group {self.name!r} have not all come to meet"
            raise RuntimeError(f"{text}: {error}") from None
        return found

    def describe(self, pe: int) -> str:
        return f"rank {self.ranks[pe]}" + f" (PE {pe})" * (self.ranks[pe] != pe)

    def finish(self, has_failed: bool) -> None:
        """Announces, after a launch, how many buffers this rank has done with.

        The number is negative after a failure, which leaves the ranks out of step for good.
        """
        self.has_failed |= has_failed
        self.finished = self.created
        self.own.progress = progress = ~self.own.progress if has_failed else self.created
        for link in self._links:
            link.announce(progress)

    def why_hopeless(self, number: int) -> str | None:
        """Why it is no use to wait for a signal on a buffer, if that is known."""
        are_done = True
        for pe, peer in enumerate(self.heaps):
            if pe != self.pe:
                has_left, progress = self._has_left(pe), peer.progress
                if max(progress, ~progress) <= number:
                    if progress < 0 or has_left:
                        what = "has failed" if progress < 0 else "has died or exited"
                        return f"{self.describe(pe)} {what}"
                    are_done = False
        return "no other rank is still in this kernel" if are_done else None

    def _has_left(self, pe: int) -> bool:
        if isinstance(peer := self.heaps[pe], Link):
            return peer.has_left
        watcher = select.poll()
        watcher.register(self._processes[pe], select.POLLIN)
        return bool(watcher.poll(0))


def _leave_at_exit(links: list[Link]) -> None:
    if not _links:
        # Unlike `atexit`, this also runs in a child that multiprocessing has forked.
        threading._register_atexit(_leave, os.getpid())  # type: ignore[attr-defined]
    _links.extend(links)


def _leave(pid: int) -> None:
    """Ranks on other machines may still need this one's buffers."""
    if os.getpid() == pid:
        for link in _links:
            link.say_goodbye()
        for link in _links:
            link.linger()
