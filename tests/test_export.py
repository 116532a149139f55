"""What needs no C compiler: the files that an export writes, and the names of the C++ headers."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from cpp.spellings import CALLS

import pypto
from pypto.backends.cpu import target
from pypto.backends.cpu.standalone import processors
from pypto.cpp import INCLUDE_DIR
from pypto.export import export
from pypto.tools import cli

MODEL = """
import pypto

@pypto.jit
def scale(x: pypto.Tensor([-1, pypto.STATIC]), out: pypto.Tensor([-1, 8], pypto.DT_BF16), by=1.0):
    for row in pypto.loop(x.shape[0]):
        out[row:, :] = pypto.cast(x[row : row + 1, :] * by, pypto.DT_BF16)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "exported_model.py").write_text(MODEL)
    return lambda *words: cli.main(["export", "exported_model:scale", *words])


@pytest.mark.parametrize("name, machine", [("avx2", 62), ("avx512", 62), ("aarch64", 183)])
def test_the_files_of_abi_version_1(command, name, machine):
    assert command("x=fp32[?,8]", "by=0.5", "--target", name) == 0
    code = Path("scale.o").read_bytes()
    assert code[:4] == b"\x7fELF" and code[18] == machine
    sample = Path(__file__).parent / "cpp" / "scale_v1.h"
    header = re.sub("Target: .*", "Target: aarch64", Path("scale.h").read_text())
    # A header may gain lines, but keeps all that the first of this version had, in order.
    lines = (line.rstrip(",") for line in header.splitlines())
    assert all(line.rstrip(",") in lines for line in sample.read_text().splitlines())


@pytest.mark.parametrize(
    "words, text",
    [
        ([], "leaves its dtype or shape open"),
        (["x=fp32[?,?]"], "axis 1 of argument 'x' is static"),
        (["x=fp31[?,8]"], "there is no dtype"),
        (["x=8"], "describe the tensor x"),
        (["x=fp32[?,8]", "out=fp32[?,8]"], "does not match the dtype"),
        (["x=fp32[?,8]", "--name", "a b"], "cannot be the name of a C function"),
        (["x=fp32[?,8]", "--name", "exp"], "of the C library"),
        (["x=fp32[?,8]", "--same", "x=y"], "none of the kernel's tensors"),
    ],
)
def test_a_bad_command_writes_nothing(command, capsys, tmp_path, words, text):
    assert command(*words) == 2
    assert text in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["exported_model.py"]


def test_a_header_of_the_users_is_kept(command):
    Path("scale.h").write_text("mine")
    assert command("x=fp32[?,8]") == 2
    assert Path("scale.h").read_text() == "mine"


def test_names_in_other_scripts_stay_distinct(tmp_path):
    x, files = pypto.tensor([4]), []
    for name in "加法", "乘法":
        with pypto.function(name, x):
            x[:] = x + 1
        files += export(pypto.get_last_function(), tmp_path)
    assert len(set(files)) == 4 and "int u52A0u6CD5(" in files[1].read_text()


def test_a_recording_with_names_that_c_lacks(tmp_path):
    x, out = pypto.tensor([4], name="*/ x"), pypto.from_torch(torch.ones(4), "int")
    with pypto.function("1 kernel", x, out) as recording:
        out[:] = x + 1.0
    _, header = export(recording, tmp_path)
    assert re.search(r"int _1_kernel\(\s+const float \*___x,.*\s+float \*int_,", header.read_text())


def test_results_come_after_the_parameters(tmp_path):
    rows = pypto.Tensor([n := pypto.frontend.dynamic("n"), 8], pypto.DT_FP32)

    @pypto.jit
    def twice(x: rows) -> rows:
        y = pypto.tensor([n, 8], pypto.DT_FP32)
        for i in pypto.loop(n):
            y[i:, :] = x[i : i + 1, :] * 2
        return y

    _, header = export(twice, tmp_path / "twice")
    assert re.search(r"(?s)int twice\(.*const float \*x,.* float \*y,", header.read_text())


def test_wrappers_describe_a_kernel_without_annotations(tmp_path):
    @pypto.jit
    def fill(value, out):
        for i in pypto.loop(out.shape[0]):
            out[i:] = pypto.full([1], value, pypto.DT_FP32)

    wrapper = pypto.from_torch(torch.empty(3), dynamic_axis=[0])
    _, header = export(fill, tmp_path / "fill", [2.0, wrapper])
    assert re.search(r"(?s)int fill\(\s*float \*out,\s*int64_t", header.read_text())


def test_no_object_needs_amx(monkeypatch):
    features = ("+avx2", "+avx512f", "+amx-tile", "+amx-bf16", "+amx-int8")
    intel = dataclasses.replace(target.current(), triple="x86_64-linux-gnu", features=features)
    monkeypatch.setattr(target, "current", lambda: intel)
    for name in processors.NAMES:
        assert not any(x.startswith("+amx") for x in processors.named(name).features)
    assert processors.named("native").has("avx512f")


def test_cpp_has_every_operation():
    header = (INCLUDE_DIR / "tilefwk" / "tilefwk_op.h").read_text()
    operations = {
        value.__name__
        for value in vars(pypto).values()
        if inspect.isfunction(value) and value.__module__.startswith("pypto.language.ops.")
    }
    # `Compare` and `Range` stand for these.
    operations -= {"eq", "ne", "lt", "le", "gt", "ge", "greater"}
    assert len(operations) > 100
    assert operations - set(re.findall(r"\w+", header)) == set()
    assert operations - set(re.findall(r"\w+", " ".join(CALLS.values()))) == set()
