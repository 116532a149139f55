"""Ranks that die, signals that never come, races, and what a job leaves behind."""

import importlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import passing, run

import pypto
from pypto import DT_FP32, Tensor
from pypto import distributed as shmem
from pypto.error import PyptoError
from pypto.tools.checker import check

APART = pytest.mark.parametrize("machines", [None, [0, 1]], ids=["together", "apart"])


@pypto.jit
def exchange(x: Tensor(), group: str, signals: int = 1, waits: bool = True, pe: int = 1):
    me, box = shmem.my_symbolic_pe(group), shmem.create_shmem_tensor(group, 2, DT_FP32, x.shape)
    shmem.shmem_put(x, [0, 0], box, pe - me)
    shmem.shmem_signal(box, 0, signals, target_pe=1 - me)
    if waits:
        shmem.shmem_wait_until(box, 0, 1)
    x[:] = shmem.shmem_get(box, me)


def quotes(error, *parts):
    return isinstance(error, PyptoError) and all(part in str(error) for part in parts)


@APART
def test_a_rank_that_is_killed_is_named_and_leaves_no_memory_behind(machines):
    def work(rank, group):
        exchange(torch.ones(2, 2), group)
        mapped = [x for x in Path("/proc/self/maps").read_text().splitlines() if "openpto (" in x]
        assert mapped and all(line.endswith("/memfd:openpto (deleted)") for line in mapped)
        files = [x for x in Path("/proc/self/fd").iterdir() if "memfd:openpto" in str(x.resolve())]
        assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
        dist.barrier()
        if rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        exchange(torch.ones(2, 2), group)

    error, code = run(work, machines=machines)
    counter, line = "counter (src_pe=0, offsets=[0, 0]) to be 1", "shmem_wait_until(box, 0, 1)"
    assert quotes(error, "rank 0", counter, "rank 1 has died", __file__, line), error
    assert code == -signal.SIGKILL


@APART
def test_a_signal_that_cannot_come_any_more_raises_at_once(machines):
    def work(rank, group):
        exchange(torch.ones(2, 2), group, 2, rank == 0)

    error, fine = run(work, machines=machines)
    assert quotes(error, "and it is 2", "no other rank is still in this kernel") and fine is None


def test_a_deadlock_times_out_without_burning_a_core_and_spoils_the_group(monkeypatch):
    monkeypatch.setenv("PYPTO_PEER_TIMEOUT", "60")

    def work(rank, group):
        exchange(torch.ones(2, 2), group, 0, False)
        exchange(torch.ones(2, 2), group)
        os.environ["PYPTO_PEER_TIMEOUT"] = "0.5" if rank == 0 else "60"
        naps, sleep = [], shmem.posix.Bell.sleep
        shmem.posix.Bell.sleep = lambda *arguments: naps.append(sleep(*arguments))
        with pytest.raises(PyptoError, match=["0.5 s have passed", "rank 0 has failed"][rank]):
            exchange(torch.ones(2, 2), group, 0)
        assert naps
        with pytest.raises(PyptoError, match="an earlier kernel has failed"):
            exchange(torch.ones(2, 2), group)

    passing(work)


def test_a_wait_can_be_interrupted():
    def work(rank, group):
        exchange(torch.ones(2, 2), group)
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                exchange(torch.ones(2, 2), group)
        dist.barrier()

    passing(work)


@APART
def test_ranks_that_disagree_about_a_buffer_are_told(machines):
    errors = run(lambda rank, group: exchange(torch.ones(2, 2 + rank), group), machines=machines)
    assert any(quotes(error, "another shape or dtype") for error in errors)
    assert all(map(quotes, errors))


@APART
def test_a_buffer_cannot_span_two_launches(machines):
    @pypto.jit
    def exchanges(x: Tensor(), group: str, count: int):
        for _ in range(count):
            exchange(x, group)

    def work(rank, group):
        for count in 1 + rank, 2 - rank:
            exchanges(torch.ones(2, 2), group, count)

    assert any(quotes(error, "in another launch") for error in run(work, machines=machines))


def test_a_pe_outside_the_group_is_refused():
    errors = run(lambda rank, group: exchange(torch.ones(2, 2), group, pe=2))
    assert quotes(errors[0], "no PE 2 in a group of 2", "shmem_put(x")
    assert quotes(errors[1], "rank 0 has failed")


@pytest.mark.parametrize("backend", ["interpreter", "cpu"], indirect=True)
def test_an_access_that_misses_the_buffer_raises(backend):
    @pypto.jit
    def kernel(x: Tensor(), rows: Tensor(), group: str):
        box = shmem.create_shmem_tensor(group, 1, DT_FP32, [3, 2])
        shmem.shmem_put(x, [rows[0], 0], box, 0)
        x[:] = shmem.shmem_get(box, 0, [2, 2], [rows[1], 0], valid_shape=[2, 2])

    def launched(*rows):
        def work(rank, group):
            kernel(x := torch.ones(2, 2), torch.tensor(rows), group)
            return x[:, 0].tolist()

        return run(work, 1)[0]

    assert launched(2, 2) == [1, 0]
    assert quotes(launched(3, 0), "index 3", "size is 3", "shmem_put(x")
    assert quotes(launched(0, 4), "index 4", "size is 3", "shmem_get(box")


@pytest.mark.sampled(cases=1)
@APART
def test_memory_stays_flat(machines, exhaustive):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def work(rank, group):
        x, sizes = torch.ones(16, 256), []
        for launches in 30, 10_000 if exhaustive or not machines else 60:
            for _ in range(launches):
                exchange(x, group)
            sizes.append(resident())
        return sizes[1] - sizes[0]

    # A single node that leaked in each of 10,000 launches would make 625 KiB.
    assert max(passing(work, machines=machines)) < 400 * 1024


@pytest.mark.parametrize("late", [0, 1])
def test_the_checker_reports_an_unordered_read_however_the_race_went(late):
    def work(rank, group):
        exchange(torch.ones(2, 2), group)
        time.sleep(0.2 * (rank == late))
        exchange(torch.ones(2, 2), group, waits=rank == 1)

    with check(raises=False) as report:
        passing(work)
    [finding] = report.findings
    assert (finding.name, finding.severity, report.launches) == ("unordered-read", "error", 4)
    assert "rank 0 reads [0:2, 0:2]" in finding.message and "shmem_get(box" in str(finding)
    assert finding.notes == (f"{__file__}:{finding.line - 4}: it is written here",)


@pytest.mark.parametrize("relays", [True, False])
def test_the_checker_follows_an_order_through_a_third_rank(relays):
    @pypto.jit
    def kernel(x: Tensor(), group: str):
        me, box = shmem.my_symbolic_pe(group), shmem.create_shmem_tensor(group, 3, DT_FP32, [2, 2])
        if me == 0:
            shmem.shmem_put(x, [0, 0], box, 1)
        elif me == 2 or relays:
            shmem.shmem_wait_until(box, 0, 1)
        if me < 2:
            shmem.shmem_signal(box, 0, 1, target_pe=me + 1)
        else:
            x[:] = shmem.shmem_get(box, 1)
        shmem.shmem_barrier_all(box)
        shmem.shmem_put(x, [0, 0], box, 1)  # after the read, so that is no race

    with check(raises=False) as report:
        passing(lambda rank, group: kernel(torch.ones(2, 2), group), 3)
    assert [finding.name for finding in report.findings] == ["unordered-read"] * (not relays)


def test_the_checker_finds_no_error_in_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "distributed")
    examples = [importlib.import_module(n) for n in ("collectives", "tensor_parallel", "moe")]
    with check() as report:
        passing(lambda rank, _: [example.check(dist.group.WORLD, "cpu") for example in examples])
    assert report.launches == 12


def test_a_forked_child_leaves_alone_the_group_that_its_parent_has_destroyed(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    assert passing(lambda rank, _: rank) == [0, 1]
