import json
import re

import pytest
import torch

import pypto
from pypto.tools import cli
from pypto.tools.performance.timeline import Timeline

LABEL = 'a "quoted"/label\n投影'
PROGRAM = f"""\
import pypto, torch

@pypto.jit
def layer(x: pypto.Tensor([-1, 256]), w: pypto.Tensor(), out: pypto.Tensor([-1, 256])):
    for row in pypto.loop(0, x.shape[0], 64):
        pypto.set_semantic_label({LABEL!r})
        product = x[row : row + 64, :] @ w
        pypto.set_semantic_label("")
        shifted = product + 1.0
        out[row:, :] = pypto.tanh(shifted)

x, w, out = torch.randn(1000, 256), torch.randn(256, 256) / 16, torch.empty(1000, 256)
for _ in range(3):
    layer(x, w, out)
torch.testing.assert_close(out, (x @ w + 1).tanh())
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "k.py").write_text(PROGRAM, encoding="utf-8")
    return str(tmp_path / "k.py")


def test_the_report_and_the_timeline(program, tmp_path, capsys):
    assert cli.main(["profile", "-o", str(tmp_path / "trace.json"), program]) == 0
    report = capsys.readouterr().out
    assert re.search(r"^layer +3 ", report, re.MULTILINE)
    assert re.search(r"^k\.py:7 +[\d.]+ .s +\d+% +[\d.]+ +[\d.]+ +product = ", report, re.MULTILINE)
    assert re.search(r"^k\.py:9 +in 10 +shifted = ", report, re.MULTILINE)
    assert sum(map(int, re.findall(r"(\d+)%", report))) == pytest.approx(100, abs=3)

    spans = [
        x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in x
    ]
    launches = [x for x in spans if x["cat"] == "kernel"]
    assert [x["name"] for x in launches] == ["layer"] * 3
    assert {x["name"] for x in spans if x["args"].get("line") == 7} == {LABEL}
    for span in spans:
        assert any(0 <= span["ts"] - x["ts"] <= x["dur"] - span["dur"] + 1e-3 for x in launches)


@pytest.mark.parametrize("timeline", [False, True])
def test_work_is_counted_exactly(timeline):
    @pypto.jit
    def kernel(x: pypto.Tensor([-1, 64]), bias: pypto.Tensor(), out: pypto.Tensor([-1, 64])):
        for row in pypto.loop(0, x.shape[0], 1):
            out[row:, :] = x[row : row + 1, :] * 2.0 + bias

    x, bias, out = torch.randn(5001, 64), torch.randn(1, 64), torch.empty(5001, 64)
    with pypto.profile(timeline=timeline, quiet=True) as report:
        kernel(x, bias, out)
        kernel(x[:7], bias, out[:7])
    (found,) = report.kernels
    assert torch.equal(out, x * 2 + bias) and found.calls == 2
    assert found.flops == sum(line.flops for line in found.lines) == 5008 * 64 * 2
    assert found.bytes == sum(line.bytes for line in found.lines) == 5008 * 64 * 3 * 4


def test_a_full_timeline_says_so(program, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Timeline, "CAPACITY", 2)
    assert cli.main(["profile", "-o", str(tmp_path / "trace.json"), program]) == 0
    assert "only the first 2 spans" in capsys.readouterr().out
    assert (tmp_path / "trace.json").read_text().count('"ts"') == 2


def test_a_bad_output_path_is_refused_before_the_program_runs(tmp_path, capsys):
    (tmp_path / "k.py").write_text("print('ran')")
    assert cli.main(["profile", "-o", str(tmp_path / "no" / "t.json"), str(tmp_path / "k.py")]) == 2
    assert capsys.readouterr().out == ""


def test_a_failing_program_keeps_its_status_and_gets_a_report(tmp_path, capsys):
    (tmp_path / "k.py").write_text("raise SystemExit(5)")
    assert cli.main(["profile", str(tmp_path / "k.py")]) == 5
    assert capsys.readouterr().out.startswith("No kernel ran")
