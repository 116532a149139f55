import ctypes
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import children
import pytest
import torch

import pypto
from pypto.backends.cpu import context, target
from pypto.backends.cpu.routines import pool
from pypto.frontend.jit.rewriting import source
from pypto.runtime import libtorch, linker, threads


@pypto.jit
def layer(x: pypto.Tensor([pypto.DYNAMIC, 256]), w: pypto.Tensor(), out: pypto.Tensor([-1, 256])):
    for row in pypto.loop(0, x.shape[0], 128):
        out[row:, :] = pypto.softmax(x[row : row + 128, :] @ w, -1)


def run(x, w):
    out = torch.empty_like(x)
    layer(x, w, out)
    return out


def crowd():
    """Has the next job run on OpenMP's threads, as it would beside torch's operators."""
    threads.state[[pool.DISPLACED_AT // 8, pool.SPELL_BEGAN // 8]] = time.time_ns()
    threads.state[pool.PAID_AT // 8] = 0


@pytest.fixture(params=["workers", "OpenMP"])
def lender(request):
    return crowd if request.param == "OpenMP" else lambda: None


@pytest.mark.parametrize("rows", [100, 2100], ids=["within operations", "across iterations"])
def test_results_have_the_same_bits_on_any_number_of_threads(set_threads, rows, lender):
    x, w = torch.randn(rows, 256), torch.randn(256, 256) / 16
    wanted = (x @ w).softmax(-1)
    set_threads(1)
    alone = run(x, w)
    torch.testing.assert_close(alone, wanted)
    for count in 2, 3, 16:
        set_threads(count)
        lender()
        assert torch.equal(run(x, w), alone)
        assert threads.seated() >= min(count, 3)


@pytest.mark.parametrize("marked", [pypto.loop, pypto.loop_unroll])
def test_the_parallel_keyword_alone_changes_no_result(set_threads, marked):
    @pypto.jit
    def total(x: pypto.Tensor([pypto.DYNAMIC, 256]), out: pypto.Tensor([1, 256])):
        for item in marked(x.shape[0], parallel=True):
            row = item if marked is pypto.loop else item[0]
            out[:] = out + x[row : row + 1, :]

    set_threads(2)
    x, out = torch.ones(20_000, 256), torch.zeros(1, 256)
    for _ in range(20):
        total(x, out)
    assert torch.equal(out, torch.full((1, 256), 400_000.0))


def test_workers_treat_subnormals_as_the_caller_does(set_threads, lender):
    @pypto.jit
    def twice(x: pypto.Tensor([pypto.DYNAMIC]), out: pypto.Tensor([pypto.DYNAMIC])):
        for i in pypto.loop(0, x.shape[0], 1024):
            out[i:] = x[i : i + 1024] * 2.0

    set_threads(2)
    x, out = torch.ones(2**22, dtype=torch.int32).view(torch.float32), torch.empty(2**22)
    for flushes in [False, True] * 4:
        torch.set_flush_denormal(flushes)
        try:
            lender()
            twice(x, out)
        finally:
            torch.set_flush_denormal(False)
        assert (out.view(torch.int32) == (0 if flushes else 2)).all()
        assert ((x * 2).view(torch.int32) == 2).all()  # Borrowed threads get their own mode back.


Task = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
IDLE = Task(lambda *_: 0)


def launching_context(count):
    scratch = threads.Scratch(0, 4096, count)
    scratch.words[0, context.THREADS // 8] = count
    return scratch


def fork_join(own, task, count, width=1, environment=0):
    address = linker.routine("fork_join", target.current()).library["fork_join"]
    task = ctypes.cast(task, ctypes.c_void_p).value
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(address)(own, task, environment, count, 1, width)


def test_the_pool_runs_each_iteration_once_and_on_several_threads():
    seen, contexts, scratch = [], set(), launching_context(4)

    @Task
    def task(environment, own, start, stop):
        seen.extend(range(start, stop))
        contexts.add(own)
        os.sched_yield()
        return 0

    for count in range(1, 300):
        seen.clear()
        fork_join(scratch.address, task, count)
        assert sorted(seen) == list(range(count))
    assert 1 < len(contexts) <= 4


def test_a_crowded_pool_gives_its_teams_to_the_threads_of_torch():
    scratch, everybody, numbers = launching_context(4), threading.Barrier(4), []
    scratch.words[0, context.POLL // 8] = ctypes.cast(IDLE, ctypes.c_void_p).value

    @Task
    def inner(iteration, own, start, stop):
        numbers.append(ctypes.CFUNCTYPE(ctypes.c_int)(libtorch.OPENMP_NUMBER)())
        everybody.wait(20)
        return 0

    @Task
    def outer(environment, own, start, stop):
        fork_join(own, inner, 2)
        return 0

    fork_join(scratch.address, IDLE, 4)  # This compiles the pool, and starts its workers.
    for _ in range(5):  # The crowding lapses if this thread is held up.
        numbers.clear()
        crowd()
        fork_join(scratch.address, outer, 2, width=4)
        if threads.state[pool.IS_BORROWING // 8]:
            break
    assert sorted(numbers) == [0, 1, 2, 3]


def test_inner_loops_keep_busy_the_threads_that_an_outer_loop_leaves_idle():
    # No task ends before all threads are in one, so a thread that is left out breaks the barrier.
    scratch, everybody, teams = launching_context(64), threading.Barrier(64), {}

    @Task
    def inner(iteration, own, start, stop):
        teams.setdefault(iteration, []).append((own - scratch.address) // scratch.size)
        everybody.wait(20)
        return 0

    @Task
    def outer(environment, own, start, stop):
        team = ctypes.c_int64.from_address(own + context.THREADS).value
        fork_join(own, inner, team, environment=start)
        return 0

    fork_join(scratch.address, outer, 3, width=64)
    assert not everybody.broken
    assert [sorted(teams[k]) for k in range(3)] == [
        [*range(21)],
        [*range(21, 42)],
        [*range(42, 64)],
    ]


@pytest.mark.parametrize("count", [2, 7, 16])
def test_jobs_three_deep_run_each_iteration_once(count):
    scratch, seen, rng = launching_context(count), [], random.Random(count)

    @Task
    def task(path, own, start, stop):
        """`path` has a 1, and then a digit for the iteration of each loop around."""
        for index in range(start, stop):
            if path >= 100:
                seen.append(10 * path + index)
            else:
                fork_join(own, task, counts[len(str(path))], 64, 10 * path + index)
        return 0

    for _ in range(20):
        counts = [rng.randint(1, 9) for _ in range(3)]
        seen.clear()
        fork_join(scratch.address, task, counts[0], 64, 1)
        paths = itertools.product(*map(range, counts))
        assert sorted(seen) == [1000 + 100 * i + 10 * j + k for i, j, k in paths]


def test_teams_work_on_the_locals_of_their_own_iteration(set_threads):
    @pypto.jit
    def normalise(x: pypto.Tensor([pypto.DYNAMIC, 1024]), out: pypto.Tensor([pypto.DYNAMIC, 1024])):
        for row in pypto.loop(0, x.shape[0], 1024):
            weights = pypto.softmax(x[row : row + 1024, :], -1)
            out[row:, :] = pypto.exp(weights / pypto.sum(weights, 0, True))

    x, results = torch.randn(3 * 1024, 1024), []
    weights = x.view(3, 1024, 1024).softmax(-1)
    wanted = (weights / weights.sum(1, keepdim=True)).exp().view_as(x)
    for count in 1, 2, 64:
        set_threads(count)
        normalise(x, out := torch.empty_like(x))
        results.append(out)
    set_threads(1)
    torch.testing.assert_close(results[0], wanted)
    assert all(torch.equal(out, results[0]) for out in results)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
@pytest.mark.parametrize("pinned", ["thread", "process"])
def test_workers_follow_the_pinning_of_the_process_only(pinned):
    allowed = os.sched_getaffinity(0)
    one, scratch, idle = {min(allowed)}, launching_context(2), Task(lambda *_: 0)
    linker.routine("fork_join", target.current())

    def launch():
        os.sched_setaffinity(0, one)
        before = set(os.listdir("/proc/self/task"))
        fork_join(scratch.address, idle, 2)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        return os.sched_getaffinity(int(worker))

    def child():
        if pinned == "process":
            # As `taskset` does, pin every thread: torch may have started one in the child.
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), one)
            assert launch() == one
        else:
            assert ThreadPoolExecutor(1).submit(launch).result() == allowed

    assert children.status(children.start(child)) == 0


def test_many_threads_may_launch_at_once():
    w = torch.randn(256, 256) / 16
    inputs = [torch.randn(50 * k + 1, 256) for k in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: run(x, w), inputs))
    for x, result in zip(inputs, results):
        torch.testing.assert_close(result, (x @ w).softmax(-1))


def test_threads_that_make_the_first_call_at_once_share_one_copy_of_the_code(monkeypatch):
    loads, load = [], linker.kernel

    def slowly(*arguments):
        loads.append(arguments)
        time.sleep(0.1)  # for the other threads to arrive
        return load(*arguments)

    @pypto.jit
    def count(x: pypto.Tensor()):
        x[:] = x + 1.0

    monkeypatch.setattr(linker, "kernel", slowly)
    tensors = [torch.zeros(2) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: [count(x) for _ in range(20)], tensors))
    assert len(loads) == 1
    assert torch.cat(tensors).tolist() == [20] * 8


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_workers_of_its_own(set_threads, lender):
    set_threads(2)
    x, w = torch.randn(1000, 256), torch.randn(256, 256)
    run(x, w)
    lender()
    wanted = run(x, w).numpy()
    if (child := os.fork()) == 0:
        status = 1
        try:
            fresh = threads.seated() == 0
            status = not (fresh and (run(x, w).numpy() == wanted).all())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_torch_has_threads_in_the_child_of_a_process_that_borrowed_them(set_threads):
    set_threads(2)
    x, w = torch.randn(1000, 256), torch.randn(256, 256)
    run(x, w)
    crowd()
    run(x, w)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)  # It would wait for ever for its parent's threads.
        os._exit(int(not (x + x).equal(x * 2)))
    assert os.waitpid(child, 0)[1] == 0


class Rows(torch.utils.data.Dataset):
    """Each item runs a kernel that the parent has used, and compiles one of its own."""

    def __len__(self):
        return 4

    def __getitem__(self, number):
        @pypto.jit
        def shift(x: pypto.Tensor()):
            x[:] = x + number

        shift(out := run(torch.ones(300, 256), torch.ones(256, 256)))
        return out


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_the_workers_of_a_data_loader_compile_and_launch():
    run(torch.ones(1000, 256), torch.ones(256, 256))
    loader = torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork")
    assert [out.unique().tolist() for out in loader] == [[k + 1 / 256] for k in range(4)]


def test_each_thread_runs_what_it_has_recorded():
    recorded = threading.Barrier(2)

    def add(number):
        wrapped = pypto.from_torch(x := torch.zeros(1))
        with pypto.function("add", wrapped):
            wrapped[:] = wrapped + number
        recorded.wait()
        pypto.runtime._device_run_once_data_from_host(wrapped)
        return x.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(add, [1, 2])) == [1, 2]


def test_a_child_that_is_forked_while_a_kernel_is_defined_can_define_its_own(monkeypatch):
    rewriting, forked, rewrite = threading.Event(), threading.Event(), source.rewrite

    def slowly(definition):
        if not rewriting.is_set():
            rewriting.set()
            forked.wait()
        rewrite(definition)

    monkeypatch.setattr(source, "rewrite", slowly)
    (thread := threading.Thread(target=pypto.jit, args=[lambda: None])).start()
    rewriting.wait()
    child = children.start(lambda: pypto.jit(lambda: None))
    forked.set()
    thread.join()
    assert children.status(child) == 0


def test_a_child_that_is_forked_during_a_trace_can_compile():
    tracing, forked = threading.Event(), threading.Event()

    @pypto.jit
    def slow(x: pypto.Tensor()):
        tracing.set()
        forked.wait()

    (thread := threading.Thread(target=slow, args=[torch.ones(1)])).start()
    tracing.wait()
    child = children.start(Rows().__getitem__, 7)
    forked.set()
    thread.join()
    assert children.status(child) == 0
