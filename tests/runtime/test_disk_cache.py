import os
import subprocess
import sys

import pytest
import torch

import pypto
from pypto.backends.cpu import compiler, target
from pypto.runtime import disk_cache, linker

SCRIPT = """
import pypto, sys, torch
from pypto.runtime import linker

@pypto.jit
def kernel(x: pypto.Tensor([pypto.DYNAMIC, 64]), w: pypto.Tensor(), out: pypto.Tensor()):
    for row in pypto.loop(0, x.shape[0], 32):
        out[row:, :] = pypto.topk(x[row : row + 32, :] @ w, 4)[0]

x, w, out = torch.randn(100, 64), torch.randn(64, 64), torch.empty(100, 4)
kernel(x, w, out)
torch.testing.assert_close(out, (x @ w).topk(4).values, rtol=1e-4, atol=1e-4)
kernel(x.bfloat16(), w.bfloat16(), out.bfloat16())
assert "ml_dtypes" not in sys.modules, "it is slow to import"
print(linker.statistics.compilations)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations(factor=2.0):
    """How many it takes to run a newly defined kernel."""

    @pypto.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = x * factor

    type(kernel)._kernel_module_cache.clear()
    before, x, out = linker.statistics.compilations, torch.randn(9), torch.empty(9)
    kernel(x, out)
    assert torch.equal(out, x * factor)
    return linker.statistics.compilations - before


def test_a_second_process_compiles_nothing_and_neither_needs_a_c_compiler(folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (work := tmp_path / "work").mkdir()
    command = [sys.executable, tmp_path / "script.py"]
    counts = [
        int(subprocess.check_output(command, cwd=work, env=os.environ | {"PATH": ""}))
        for _ in range(2)
    ]
    assert counts[0] > 0 == counts[1]
    assert not list(work.iterdir())


def test_the_key_tells_constants_targets_and_compilers_apart(folder, monkeypatch):
    assert [compilations(2.0), compilations(2.0), compilations(3.0)] == [1, 0, 1]
    monkeypatch.setattr(disk_cache, "compiler_version", lambda: b"another")
    assert compilations() == 1
    other = target.Target(target.current().triple, "generic", (), 4, 16)
    assert disk_cache.key("", other) != disk_cache.key("", target.current())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:200] + b"?" + path.read_bytes()[201:]),
        lambda path: path.chmod(0o666),
    ],
    ids=["empty", "truncated", "altered", "writable by others"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    compilations()
    (entry,) = folder.rglob("*.kernel")
    damage(entry)
    assert [compilations(), compilations()] == [1, 0]


def test_an_unusable_folder_only_costs_time(folder):
    folder.write_text("a file in the way")
    assert [compilations(), compilations()] == [1, 1]


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 256 * 3500)
    for age, name in enumerate(["00a", "00b", "00c", "00d"]):
        disk_cache.save(name, compiler.Binary(bytes(1000), [], []))
        os.utime(folder / "00" / f"{name}.kernel", (age, age))
        assert disk_cache.load("00a")
    assert sorted(path.stem for path in folder.rglob("*.kernel")) == ["00a", "00c", "00d"]
