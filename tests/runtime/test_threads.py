import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import children
import pytest
import torch

import pypto
from pypto.backends.cpu import target
from pypto.frontend.jit.rewriting import source
from pypto.runtime import linker, threads


@pypto.jit
def layer(x: pypto.Tensor([pypto.DYNAMIC, 256]), w: pypto.Tensor(), out: pypto.Tensor([-1, 256])):
    for row in pypto.loop(0, x.shape[0], 128):
        out[row:, :] = pypto.softmax(x[row : row + 128, :] @ w, -1)


def run(x, w):
    out = torch.empty_like(x)
    layer(x, w, out)
    return out


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("rows", [100, 2100], ids=["within operations", "across iterations"])
def test_results_have_the_same_bits_on_any_number_of_threads(set_threads, rows):
    x, w = torch.randn(rows, 256), torch.randn(256, 256) / 16
    wanted = (x @ w).softmax(-1)
    set_threads(1)
    alone = run(x, w)
    torch.testing.assert_close(alone, wanted)
    for count in 2, 3, 16:
        set_threads(count)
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


def test_workers_treat_subnormals_as_the_caller_does(set_threads):
    @pypto.jit
    def twice(x: pypto.Tensor([pypto.DYNAMIC]), out: pypto.Tensor([pypto.DYNAMIC])):
        for i in pypto.loop(0, x.shape[0], 1024):
            out[i:] = x[i : i + 1024] * 2.0

    set_threads(2)
    x, out = torch.ones(2**22, dtype=torch.int32).view(torch.float32), torch.empty(2**22)
    for flushes in [False, True] * 4:
        torch.set_flush_denormal(flushes)
        try:
            twice(x, out)
        finally:
            torch.set_flush_denormal(False)
        assert (out.view(torch.int32) == (0 if flushes else 2)).all()


def test_the_pool_runs_each_iteration_once_and_on_several_threads():
    word = ctypes.c_int64
    fork_join = linker.routine("fork_join", target.current()).library["fork_join"]
    seen, contexts = [], set()

    @ctypes.CFUNCTYPE(*[word] * 5)
    def task(environment, context, start, stop):
        seen.extend(range(start, stop))
        contexts.add(context)
        os.sched_yield()
        return 0

    scratch = threads.Scratch(0, 4096, 4)
    scratch.words[0, 0] = 4
    for count in range(1, 300):
        seen.clear()
        address = ctypes.cast(task, ctypes.c_void_p).value
        ctypes.CFUNCTYPE(*[word] * 7)(fork_join)(scratch.address, address, 0, count, 1, 1)
        assert sorted(seen) == list(range(count))
    assert 1 < len(contexts) <= 4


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
def test_a_forked_child_starts_workers_of_its_own(set_threads):
    set_threads(2)
    x, w = torch.randn(1000, 256), torch.randn(256, 256)
    wanted = run(x, w).numpy()
    if (child := os.fork()) == 0:
        status = 1
        try:
            fresh = threads.seated() == 0
            status = not (fresh and (run(x, w).numpy() == wanted).all())
        finally:
            os._exit(status)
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
