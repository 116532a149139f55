"""`pypto.explain` and `pypto.profile` as context managers."""

import json
import linecache
import threading

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.runtime import hooks, linker
from pypto.tools.checker import check

X = torch.arange(24.0).reshape(3, 8)
TOOLS = pytest.mark.parametrize("tool", ["explain", "profile"])


@pypto.jit
def doubled(x: Tensor([DYNAMIC, 8]), out: Tensor([DYNAMIC, 8])):
    for row in pypto.loop(x.shape[0]):
        out[row:, :] = x[row : row + 1, :] * 2.0


@pypto.jit
def negated(x: Tensor()):
    return x * -1.0


def double():
    doubled(X, out := torch.empty_like(X))
    assert torch.equal(out, X * 2)


def names(report):
    return sorted(kernel.name for kernel in report.kernels)


def calls(report):
    return {kernel.name: kernel.calls for kernel in report.kernels}


@TOOLS
def test_an_earlier_kernel_is_reported_and_is_as_before_afterwards(
    tool, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    double()
    launcher, traces = doubled._latest, set(doubled._kernel_module_cache)
    with getattr(pypto, tool)() as report:
        double()
        double()
    assert capsys.readouterr().out == f"{report}\n" and "out[row:, :] =" in repr(report)
    (kernel,) = report.kernels
    assert kernel.signature == "doubled(x: f32[?, 8], out: f32[?, 8])"
    first = doubled.__wrapped__.__code__.co_firstlineno
    assert (__file__, first + 3) in {(x.file, x.line) for x in kernel.lines}

    monkeypatch.setattr(linker, "link", None)
    assert doubled._latest is launcher and launcher((X, torch.empty_like(X)), {}) is None
    assert report.kernels == [kernel] and set(doubled._kernel_module_cache) == traces
    assert not list(tmp_path.iterdir())


def test_a_kernel_that_is_first_called_in_a_block_is_not_counted_after_it():
    @pypto.jit
    def grown(x: Tensor()):
        x[:] = x + 1.0

    x = torch.zeros(4)
    with pypto.profile(quiet=True) as report:
        grown(x), grown(x)
    grown(x), grown(x)
    assert calls(report) == {"grown": 2} and x.tolist() == [4] * 4


def test_what_only_a_trace_knows_is_kept_for_a_later_block(tmp_path):
    @pypto.jit(use_cache=True)
    def shifted(x: Tensor(), shift: int):
        pypto.set_semantic_label("smear")
        rows = pypto.tensor([4096, 64], pypto.DT_FP32)
        rows[0:, :] = x
        for i in pypto.loop(4095):
            rows[i + 1 :, :] = rows[i : i + 1, :] + shift
        x[:] = rows

    shifted(x := torch.zeros(4096, 64), 1)
    with pypto.explain(quiet=True) as explained, pypto.profile(timeline=True, quiet=True) as timed:
        shifted(x, 1)
        shifted(x, 2)
    assert torch.equal(x[:, 0], torch.arange(4096.0) * 2)
    old, new = explained.kernels
    assert [note[:14] for note in old.notes] == ["dialect: 0.2.0"]
    assert new.notes[1:] == ("compiled again: argument shift was 1, and is 2",)
    assert "same part of rows" in str(explained)
    timed.save_timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"shifted", "smear"} <= {event["name"] for event in events}


def test_a_recording():
    tensors = [pypto.from_torch(x) for x in (X, torch.empty_like(X))]
    with pypto.function("halved", *tensors):
        tensors[1][:] = tensors[0] * 0.5
    launch = pypto.runtime._device_run_once_data_from_host
    launch(*tensors)
    with pypto.explain(quiet=True) as explained, pypto.profile(quiet=True) as timed:
        launch(*tensors), launch(*tensors)
    launch(*tensors)
    assert names(explained) == ["halved"] and calls(timed) == {"halved": 2}


def test_an_operator_that_has_been_called_before():
    @pypto.custom_op("blocks::doubled", doubled)
    def operator(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    operator(X), operator(X)
    with pypto.profile(quiet=True) as report:
        assert torch.equal(operator(X), X * 2)
    operator(X)
    assert calls(report) == {"doubled": 1}


def test_the_replay_of_an_earlier_graph():
    x, out = X.npu(), torch.empty_like(X).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        doubled(x, out)
    with pypto.profile(quiet=True) as report:
        graph.replay()
    graph.replay()
    assert calls(report) == {"doubled": 1} and torch.equal(out.cpu(), X * 2)


def test_a_kernel_that_has_run_on_the_gpu_back_end(gpu):
    kernel = pypto.jit(negated.__wrapped__)
    kernel(X), kernel(X)
    with pypto.explain(kernel, quiet=True) as report:
        assert torch.equal(kernel(X), -X)
    (found,) = report.kernels
    assert [title[:7] for title, _ in found.listings] == ["host", "kernel0"]


@TOOLS
def test_a_kernel_from_a_cell(tool, monkeypatch):
    text = "@pypto.jit\ndef cell(x: pypto.Tensor()):\n    return pypto.exp(x)\n"
    name = f"<ipython-input-7-{tool}>"
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    exec(compile(text, name, "exec"), scope := {"pypto": pypto, "__name__": "__main__"})
    with getattr(pypto, tool)(quiet=True) as report:
        torch.testing.assert_close(scope["cell"](X), X.exp())
    lines = [(x.file, x.line, x.source) for x in report.kernels[0].lines if x.file]
    assert lines == [(name, 3, "return pypto.exp(x)")]


@TOOLS
def test_a_block_that_raises_still_reports(tool, capsys):
    with pytest.raises(ZeroDivisionError), getattr(pypto, tool)():
        double()
        1 / 0  # noqa: B018
    assert "doubled(" in capsys.readouterr().out and hooks.session is None


def test_nested_and_repeated_blocks():
    with pypto.profile(quiet=True) as outer, pypto.explain(quiet=True) as whole:
        double()
        with pypto.explain(quiet=True) as part, pypto.profile(quiet=True) as inner:
            double(), negated(X)
        double()
    assert calls(outer) == {"doubled": 3, "negated": 1}
    assert calls(inner) == {"doubled": 1, "negated": 1}
    assert names(whole) == names(part) == ["doubled", "negated"]
    with inner:
        negated(X)
    assert calls(inner) == {"doubled": 1, "negated": 2} and calls(outer)["negated"] == 1


def test_blocks_of_two_threads_that_overlap():
    entered, may_leave = threading.Event(), threading.Event()

    def work():
        with second:
            entered.set()
            may_leave.wait()

    first, second = pypto.profile(quiet=True), pypto.profile(quiet=True)
    with first:
        double()
        (thread := threading.Thread(target=work)).start()
        entered.wait()
        double()
    negated(X)
    may_leave.set()
    thread.join()
    double()
    assert (calls(first), calls(second)) == ({"doubled": 2}, {"doubled": 1, "negated": 1})
    assert hooks.session is None


def test_launches_that_overlap_are_all_counted():
    def work():
        x, out = torch.ones(20_000, 8), torch.empty(20_000, 8)
        for _ in range(100):
            doubled(x, out)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with pypto.profile(quiet=True) as report:
        [x.start() for x in threads], [x.join() for x in threads]
    (kernel,) = report.kernels
    assert (kernel.calls, kernel.flops) == (400, 400 * 20_000 * 8)
    assert 0 < kernel.fastest <= kernel.seconds / kernel.calls


def test_a_check_inside_a_block_keeps_its_findings():
    @pypto.jit
    def idle(x: Tensor(), out: Tensor()):
        out = x * 2.0  # noqa: F841

    with pypto.explain(quiet=True) as report, check(raises=False) as checked:
        idle(X, X.clone())
    assert [x.name for x in checked.errors] == ["output-not-written"] and not report.kernels


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="a kernel or its name"):
        pypto.explain(3)
    with pytest.raises(TypeError, match="save_timeline"):
        pypto.profile(timeline="trace.json")
    with pytest.raises(RuntimeError, match="timeline=True"):
        pypto.profile().save_timeline(tmp_path / "trace.json")
    with pytest.raises(AttributeError, match="did you mean 'profile'"):
        pypto.profiler()


def test_copies_and_zeros_count_for_the_lines_that_need_them():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        made = pypto.tensor([64, 8], x.dtype)
        made[0:2, :] = x[0:2, :] + 1.0
        out[0:2, :] = x[2:4, :] * 2.0
        return made

    with pypto.profile(quiet=True) as report:
        kernel(torch.ones(8, 48).T, torch.ones(8, 24).T)
    moved = {x.source: x.bytes for x in report.kernels[0].lines if x.bytes}
    assert moved.keys() == {"made[0:2, :] = x[0:2, :] + 1.0", "out[0:2, :] = x[2:4, :] * 2.0"}
    assert sum(moved.values()) >= (64 + 48 + 2 * 24) * 8 * 4
