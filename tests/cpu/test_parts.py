"""LLVM compiles a kernel in parts, on threads of its own, and optimises only what is hot."""

import ctypes
import threading

import children
import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor, _tuning
from pypto.backends.cpu import assembler, llvm, target
from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.ir import scalar
from pypto.ir.expr import Sym
from pypto.runtime import disk_cache, linker


@pytest.fixture
def softmax(monkeypatch, tmp_path):
    """Defines and checks a kernel in which each routine is a part. Gives the compilations."""
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))

    def run():
        @pypto.jit
        def kernel(x: Tensor([DYNAMIC, 40]), out: Tensor([DYNAMIC, 40])):
            for row in pypto.loop(0, x.shape[0], 8):
                out[row:, :] = pypto.softmax(x[row : row + 8, :], -1)

        type(kernel)._kernel_module_cache.clear()
        x, before = torch.linspace(-9, 9, 2001 * 40).view(-1, 40), linker.statistics.compilations
        with _tuning.tuned(part_length=1):
            kernel(x, out := torch.empty_like(x))
        torch.testing.assert_close(out, x.softmax(-1))
        return linker.statistics.compilations - before

    return run


def test_parts_call_each_other_and_come_back_from_the_disk(softmax):
    assert softmax() > 0
    assert max(len(disk_cache.load(path.stem).objects) for path in disk_cache.entries()) > 3
    assert softmax() == 0


def test_a_process_that_may_have_no_more_threads_compiles(softmax, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert softmax() > 0


def test_a_fork_waits_for_a_part_that_nobody_else_waits_for(monkeypatch):
    is_released, object_code = threading.Event(), assembler.Machine.object_code

    def held(machine, module):
        is_released.wait()
        return object_code(machine, module)

    def check():
        assert code.done()

    monkeypatch.setattr(assembler.Machine, "object_code", held)
    code = llvm.start_object_code("", target.current())
    threading.Timer(0.05, is_released.set).start()
    children.check(check)


@pytest.mark.parametrize("divisor", [2, 64, 2**40])
def test_division_by_a_power_of_two_rounds_toward_zero(divisor):
    r, module, x = Routine("run", target.current(), is_hot=False), Module(), Sym("x")
    frame, (argument, results) = Frame(r, r.const(0), r.const(0)), r.parameters(2)
    frame.defined[x] = argument
    for k, function in enumerate([scalar.divide, scalar.remainder]):
        r.store(frame.integer(function(x.expr, divisor)), results, 8 * k)
    module.add(r, export=True)
    library = llvm.Library([llvm.object_code(module.text(), r.target)], ["run"], {})
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(library["run"])
    out = torch.empty(2, dtype=torch.int64)
    for value in -(2**63), -divisor - 1, -divisor, -1, 0, 1, divisor - 1, divisor, 2**63 - 1:
        run(value, out.data_ptr())
        sign = -1 if value < 0 else 1
        assert out.tolist() == [sign * part for part in divmod(abs(value), divisor)]
