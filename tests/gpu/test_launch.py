"""Launches on CUDA tensors: real ones where there is a GPU, and otherwise those of a mock."""

import importlib.util
import os
import subprocess
import sys
import threading

import pytest
import torch
from gpu import running

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import PyptoError

FP32 = pypto.DT_FP32
real = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
mocked = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the mock")


@pypto.jit
def double(x: Tensor([DYNAMIC], FP32), out: Tensor([DYNAMIC], FP32)):
    for i in pypto.loop(0, x.shape[0], 64):
        out[i:] = x[i : i + 64] * 2.0


@pypto.jit
def mirror(x: Tensor([512, 512], FP32)):
    """Takes two launches, with scratch memory between them."""
    x[:] = pypto.transpose(x, 0, 1) + 1.0


def doubles(x):
    out = torch.zeros(x.shape).cuda()
    double(x, out)
    return torch.equal(out.cpu(), 2 * x.cpu())


def test_one_kernel_serves_any_length_and_alignment(cuda):
    x = torch.randn(300).cuda()
    assert all(doubles(part) for part in (x, x[:260], x[4:], x[1:], x[:0], x[2:], x))


def test_calls_on_the_cpu_and_the_gpu_take_turns(cuda):
    for _ in range(2):
        x, out = torch.randn(300), torch.zeros(300)
        double(x, out)
        assert torch.equal(out, 2 * x)
        assert doubles(x.cuda())


def test_a_repeated_call_notices_overlap(cuda):
    for shift in 300, 0, 64, 300:
        memory = torch.randn(600)
        on_device = memory.cuda()
        double(on_device[:300], on_device[shift : shift + 300])
        for i in range(0, 300, 64):
            memory[shift : shift + 300][i : i + 64] = 2 * memory[:300][i : i + 64]
        assert torch.equal(on_device.cpu(), memory)


def test_stages_pass_through_scratch(cuda):
    x = torch.randn(512, 512)
    mirror(on_device := x.cuda())
    assert torch.equal(on_device.cpu(), x.T + 1)
    assert cuda is None or len(cuda.launches) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x, "argument 1 is on 'cpu', but argument 0 is on 'cuda:0'"),
        (lambda x: x.cuda()[:1].expand(300), "overlap"),
        (lambda x: x.half().cuda(), "FP16"),
        (lambda x: x.view(3, 100).cuda(), "out"),
    ],
)
def test_a_repeated_call_still_refuses_bad_tensors(cuda, make, message):
    x = torch.randn(300)
    assert doubles(x.cuda())
    with pytest.raises(PyptoError, match=message):
        double(x.cuda(), make(x))


def test_strided_tensors_stay_on_the_device(cuda):
    @pypto.frontend.jit
    def shift(x: pypto.Tensor([pypto.DYNAMIC, 16]), out: pypto.Tensor([pypto.DYNAMIC, 16])):
        for i in pypto.loop(x.shape[0]):
            out[i : i + 1, :] = x[i : i + 1, :] + 1

    for rows, width, step in (3, 40, 1), (4, 48, 1), (4, 48, 2), (3, 40, 1):
        wanted = torch.randn(rows, width + 16)
        memory = wanted.cuda()
        shift(memory[:, width:], memory[:, : 16 * step : step])
        wanted[:, : 16 * step : step] = wanted[:, width:] + 1
        assert torch.equal(memory.cpu(), wanted)
    with pytest.raises(PyptoError, match="overlaps"):
        shift(memory[:, 8:24], memory[:, :16])


def test_autograd_notices_what_a_launch_writes(cuda):
    x, out = torch.randn(300).cuda(), torch.zeros(300).cuda()
    for _ in range(2):
        before = x._version, out._version
        double(x, out)
        assert (x._version, out._version) == (before[0], before[1] + 1)


def test_the_recording_form_takes_cuda_tensors(cuda):
    x, out = pypto.tensor([8], FP32), pypto.tensor([8], FP32)
    with pypto.function("negate", x, out):
        out[0:] = x[0:5] * -1.0
    short, result = torch.randn(5), torch.ones(8).cuda()  # the first is padded on the device
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, (short.cuda(), result)))
    assert result.cpu().tolist() == [*(-short).tolist(), 1, 1, 1]


def test_a_fault_is_raised_once_by_its_call_or_a_later_one(cuda):
    x = torch.randn(300).cuda()
    assert doubles(x)
    with pytest.raises(PyptoError, match=r"out of range for axis 0 of 'out', whose size is 100"):
        double(x, torch.zeros(100).cuda())
        pypto.runtime._device_synchronize()
    assert doubles(x)


def test_copies_on_the_device_keep_their_overlap(cuda, monkeypatch):
    """This is how the other tests reach a real GPU."""
    monkeypatch.setenv("PYPTO_BACKEND", "gpu")

    @pypto.jit
    def add(x: Tensor([8], FP32), out: Tensor([8], FP32)):
        out[:] = x + out

    memory = torch.arange(12.0)
    with running.on_copies():
        add(memory[1:9], memory[3:11])
    assert memory.tolist() == [0, 1, 2, *range(4, 20, 2), 11]


@mocked
def test_launches_go_to_the_current_stream_of_their_device(cuda):
    for index, stream in (0, 5), (1, 7), (0, 9), (1, 0):
        cuda.streams[index] = stream
        x, out = torch.ones(300).cuda(index), torch.zeros(300).cuda(index)
        double(x, out)
        assert (cuda.launches[-1][:2], cuda.current, out.sum()) == ((index, stream), 0, 600)
    with pytest.raises(PyptoError, match="'cuda:1', but argument 0 is on 'cuda:0'"):
        double(torch.ones(300).cuda(0), out)


@mocked
def test_what_waits_for_the_device_cannot_be_captured(cuda):
    @pypto.jit
    def sized_by_data(count: Tensor([1]), out: Tensor([4], FP32)):
        local = pypto.tensor([count[0], 4], FP32)
        local[0:, :] = pypto.ones(1, 4)
        out[:] = local[0]

    count, out = torch.tensor([3]).cuda(), torch.zeros(4).cuda()
    sized_by_data(count, out)
    assert out.tolist() == [1] * 4
    cuda.is_capturing = True
    assert doubles(out)
    with pytest.raises(PyptoError, match="cannot be captured"):
        sized_by_data(count, out)


@mocked
def test_an_old_gpu_is_refused_by_name(cuda):
    cuda.properties.major, cuda.properties.name = 7, "Tesla T4"
    with pytest.raises(PyptoError, match=r"8\.0 or more, not Tesla T4"):
        double(torch.ones(5000).cuda(), torch.ones(5000).cuda())


def test_a_missing_triton_is_named(cuda, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "triton" else find(x))
    with pytest.raises(PyptoError, match="needs Triton"):
        double(torch.ones(70000).cuda(), torch.ones(70000).cuda())


def test_the_interpreter_refuses_cuda_tensors(cuda, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    with pytest.raises(PyptoError, match="cannot take CUDA tensors"):
        pypto.jit(double.__wrapped__)(torch.ones(4).cuda(), torch.ones(4).cuda())


def test_cpu_tensors_need_tritons_interpreter(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "gpu")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(PyptoError, match="TRITON_INTERPRET=1"):
        pypto.jit(double.__wrapped__)(torch.ones(70000), torch.ones(70000))


@real
def test_launches_follow_the_work_on_their_stream(cuda):
    x, late, out = (torch.full((300,), value).cuda() for value in (0.0, 3.0, 0.0))
    double(x, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.copy_(late)
        double(x, out)
    torch.cuda.synchronize()
    assert out.tolist() == [6] * 300


@real
def test_a_graph_replays_launches_with_their_scratch(cuda):
    x, graph = torch.zeros(512, 512).cuda(), torch.cuda.CUDAGraph()
    mirror(x)
    with torch.cuda.graph(graph):
        mirror(x)
    start = torch.randint(100, (512, 512)).float()
    x.copy_(start)
    for _ in range(3):
        graph.replay()
    assert torch.equal(x.cpu(), start.T + 3)


@real
def test_threads_launch_on_streams_of_their_own(cuda):
    starts = torch.randint(100, (4, 512, 512)).float()
    tensors = starts.cuda()
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                mirror(x)

    threads = [threading.Thread(target=work, args=[x]) for x in tensors]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    torch.cuda.synchronize()
    assert torch.equal(tensors.cpu(), starts + 50)


@pytest.mark.slow
def test_explain_shows_the_source_where_little_is_installed(tmp_path):
    """`make gpu-check` installs nothing, so it does without two of the dependencies."""
    (script := tmp_path / "script.py").write_text(
        "import pypto, torch\n"
        "@pypto.jit\n"
        "def größe(x: pypto.Tensor()):\n"
        "    x[:] = pypto.exp(x)\n"
        "größe(x := torch.zeros(4))\n"
        "print(x.tolist())\n",
        encoding="utf-8",
    )
    for name in "platformdirs", "expecttest":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env = os.environ | {"PYPTO_BACKEND": "gpu", "TRITON_INTERPRET": "1", "PYTHONPATH": path}
    command = [sys.executable, "-m", "pypto.tools", "explain", script]
    shown = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    for text in "[1.0, 1.0, 1.0, 1.0]", "kernel0(1, p0)", "def pypto_gr__e_4(", "libdevice.exp(":
        assert text in shown
