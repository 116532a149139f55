"""The ways to run the checker: the command, the context manager and the pytest option."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import pypto
import pytest_openpto
from pypto.compat.releases import Release
from pypto.tools import checker, cli
from pypto.tools.checker.ascend.chips import CHIPS

PROGRAM = """\
import pypto, sys, torch

@pypto.jit
def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
    for i in pypto.loop(4, paralel=True):
        out[i:, :] = pypto.log(x[i : i + 1])  # here

def launch(value):
    kernel(torch.full((4, 8), value), torch.empty(4, 8))

if __name__ == "__main__":
    print("from the program")
    launch(float(sys.argv[1]))
"""


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return path


@pytest.mark.parametrize(
    "options, value, status",
    [([], "1", 0), (["--strict"], "1", 1), ([], "-1", 1), (["--target=ascend950"], "1", 1)],
)
def test_the_status(program, options, value, status):
    assert cli.main(["check", *options, str(program), value]) == status


def test_a_finding_comes_once_with_its_line_indices_and_fix(program, capsys):
    cli.main(["check", str(program), "-1"])
    out, err = capsys.readouterr()
    assert out.count("error[") == 1 and "\x1b" not in out
    assert f"{program}:6: error[nan]: log makes NaN in [0, 0:8] of its result: log(-1) (i=0)" in out
    assert "pypto.log(x[i : i + 1])" in out and "help: did you mean 'parallel'?" in out
    assert err == "openpto check: 1 error, 1 warning in 1 launch\n"


@pytest.mark.parametrize("to_file", [False, True])
def test_json(program, to_file, capsys):
    file = program.with_suffix(".json")
    cli.main(["check", "--format", "json", *["-o", str(file)] * to_file, str(program), "-1"])
    found = json.loads(file.read_text() if to_file else capsys.readouterr().out)
    assert [(x["name"], x["severity"], x["file"], x["line"]) for x in found] == [
        ("unknown-loop-keyword", "warning", str(program), 5),
        ("nan", "error", str(program), 6),
    ]
    assert set(found[0]) == {"name", "severity", "file", "line", "message", "help", "notes"}


@pytest.mark.parametrize("names, status", [("nan", 0), ("race, nan", 0), ("race", 1)])
def test_a_comment_silences_one_finding(program, names, status):
    program.write_text(PROGRAM.replace("# here", f"# openpto: ignore[{names}]"))
    assert cli.main(["check", str(program), "-1"]) == status


def test_a_program_that_fails_still_gets_its_report(program, capsys):
    program.write_text(PROGRAM + "    sys.exit(7)")
    assert cli.main(["check", str(program), "1"]) == 7
    assert "unknown-loop-keyword" in capsys.readouterr().out


def test_a_block_raises_and_checks_only_what_is_inside():
    @pypto.jit
    def root(x: pypto.Tensor()):
        x[:] = pypto.sqrt(x)

    root(torch.ones(4))
    with pytest.raises(checker.CheckError, match=r"error\[nan\]") as caught, checker.check():
        root(x := torch.tensor([4.0, -1, 9, 0]))
    assert x.nan_to_num(7).tolist() == [2, 7, 3, 0]
    root(-torch.ones(4))
    assert caught.value.report.launches == 1


@pytest.mark.slow
def test_the_pytest_option(program):
    (program.parent / "test_it.py").write_text(
        "import pytest\n"
        "from program import launch\n"
        "@pytest.fixture\n"
        "def launched(): launch(-1.0)\n"
        "def test_right(): launch(1.0)\n"
        "def test_wrong(): launch(-1.0)\n"
        "def test_wrong_fixture(launched): pass\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "pytest_openpto", "--openpto-check"]
    out = subprocess.run(command, cwd=program.parent, capture_output=True, text=True).stdout
    assert re.findall(r"^FAILED \S+::(\w+)", out, re.M) == ["test_wrong", "test_wrong_fixture"]
    assert "1 passed" in out and "warning[unknown-loop-keyword]" in out.split("= openpto check")[1]


SUM = """\
import pypto, torch

@pypto.jit
def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(4, 16)
    out[:] = pypto.sum(x, -1, True)

def test_sum():
    kernel(torch.ones(4, 16).half(), torch.empty(4, 1).half())

if __name__ == "__main__":
    test_sum()
"""


@pytest.mark.sampled(cases=1)
@pytest.mark.parametrize("release, status", [("0.2.0", 0), ("9.1.0", 1)])
def test_the_release_on_the_command_line_and_under_pytest(program, release, status):
    program.write_text(SUM)
    assert cli.main(["check", "--target=ascend910b", "--release", release, str(program)]) == status
    options = ["--openpto-target=ascend910b", f"--openpto-release={release}"]
    command = [sys.executable, "-m", "pytest", "-p", "pytest_openpto", *options, program.name]
    done = subprocess.run(command, cwd=program.parent, capture_output=True, text=True)
    assert done.returncode == status and f"in release {release}" in done.stdout


def test_pytest_offers_every_chip_and_release():
    parser = mock.Mock()
    pytest_openpto.pytest_addoption(parser)
    options = parser.getgroup().addoption.call_args_list
    offered = [call.kwargs["choices"] for call in options if "choices" in call.kwargs]
    assert offered == [list(CHIPS), [release.value for release in Release]]


def test_the_npu_devices_own_kernels_are_left_alone():
    with checker.check("ascend910b", strict=True) as report:
        x = torch.zeros(2, 4).npu().scatter(1, torch.tensor([[1], [3]]).npu(), 1.0)
    assert x.cpu().tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]] and report.launches == 0


def test_every_finding_has_an_entry_in_the_docs():
    sources = "".join(x.read_text() for x in Path(checker.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'"([a-z]+(?:-[a-z]+\d*)+)"', sources)) | {"nan", "race"}
    page = (Path(__file__).parents[2] / "docs" / "checker.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([a-z][a-z\d-]+)` \|", page, re.M)) == names
