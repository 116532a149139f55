"""Ctrl-C stops whatever is going on, and leaves the library usable."""

import _thread
import contextlib
import functools
import gc
import operator
import os
import signal
import subprocess
import threading
import time

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.backends.cpu import assembler, llvm
from pypto.ir.expr import expr


@contextlib.contextmanager
def interrupted(after=0.1):
    gc.collect()  # Python drops an interrupt that meets a finalizer of some earlier test
    timer = threading.Timer(after, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()


def test_a_trace_stops():
    @pypto.jit
    def kernel(x: Tensor(), is_endless):
        for _ in pypto.loop(2):
            while is_endless:
                pass
            x[:] = x + 1.0

    x = torch.zeros(1)
    with interrupted():
        kernel(x, True)
    kernel(x, False)
    assert x.item() == 2


def test_an_interrupt_is_not_lost_while_expressions_are_freed():
    doomed = [expr(10**9 + k) for k in range(100)]
    with pytest.raises(KeyboardInterrupt):
        # No Python code runs between the two, unless the deaths run some.
        list(map(operator.call, [_thread.interrupt_main, doomed.clear]))
        time.sleep(1)
    assert not doomed


def test_a_long_run_of_llvm_is_another_process_which_is_ended(monkeypatch, tmp_path):
    @pypto.jit
    def kernel(x: Tensor()):
        x[:] = x * 1.03125

    (endless := tmp_path / "endless.py").write_text("import time; time.sleep(600)")
    x, started, popen = torch.ones(1), [], subprocess.Popen
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(llvm, "LONG_TEXT", 0)

    def start_and_interrupt(*args, **kwargs):
        started.append(popen(*args, **kwargs))
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        return started[0]

    with monkeypatch.context() as patch, interrupted(after=300):
        patch.setattr(assembler, "__file__", str(endless))
        patch.setattr(subprocess, "Popen", start_and_interrupt)
        kernel(x)
    assert started[0].wait(300) == -signal.SIGKILL
    kernel(x)
    assert x.item() == 1.03125


@pytest.mark.parametrize("parallel", [False, True])
def test_an_endless_loop_stops(backend, parallel):
    @pypto.jit(runtime_options={"device_sched_parallelism": 2})
    def kernel(trips: Tensor(), x: Tensor()):
        for i in pypto.loop(trips[0], parallel=parallel):
            x[i:, :] = x[i : i + 1] + 1.0

    kernel(torch.tensor([1]), x := torch.zeros(2, 64))
    with interrupted():
        kernel(torch.tensor([2**40]), torch.zeros(2, 64))
    kernel(torch.tensor([2]), x)
    assert x.mean(1).tolist() == [2, 1]


def test_a_single_matmul_stops_before_its_end(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # many cores would be done before the interrupt

    @pypto.jit
    def kernel(a: Tensor(), rows: Tensor(), out: Tensor()):
        out[:] = pypto.view(a, a.shape, [0, 0], valid_shape=[rows[0], a.shape[1]]) @ a

    a, out = torch.ones(2, 6000, 6000)
    kernel(a, torch.tensor([0]), out)
    with interrupted():
        kernel(a, torch.tensor([6000]), out)
    assert not out.eq(6000).all()
