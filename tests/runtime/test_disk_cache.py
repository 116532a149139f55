import errno
import multiprocessing
import os
import resource
import signal
import subprocess
import sys

import children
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
assert "pypto.tools" not in sys.modules, "they are imported at their first use"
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


@pytest.mark.slow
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


def test_processes_may_race_on_a_cold_cache(folder):
    barrier = multiprocessing.get_context("fork").Barrier(4)

    def race():
        for factor in range(2, 6):
            barrier.wait(300)
            compilations(factor + 0.5)

    racers = [children.start(race) for _ in range(4)]
    assert list(map(children.status, racers)) == [0] * 4
    assert len(disk_cache.entries()) == 4
    assert [compilations(factor + 0.5) for factor in range(2, 6)] == [0] * 4


def with_room_for_100_bytes(on_overflow):
    signal.signal(signal.SIGXFSZ, on_overflow)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    compilations()


def test_a_kill_in_the_middle_of_a_write_leaves_only_a_draft(folder):
    child = children.start(with_room_for_100_bytes, signal.SIG_DFL)
    assert children.status(child) == -signal.SIGXFSZ
    assert [(x.name[:6], x.stat().st_size) for x in disk_cache.entries()] == [("draft-", 100)]
    assert [compilations(), compilations()] == [1, 0]


def test_a_full_folder_only_costs_time_and_is_left_clean(folder):
    children.check(with_room_for_100_bytes, signal.SIG_IGN)
    assert disk_cache.entries() == []


def test_a_read_only_folder_still_serves_what_it_has(folder, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    compilations(2.0)
    for name in "mkdir", "open", "utime":  # since permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    counts = [compilations(2.0), compilations(3.0), compilations(3.0)]
    monkeypatch.undo()
    assert counts == [0, 1, 1]


@pytest.mark.skipif(not target.current().has("avx2"), reason="needs two instruction sets")
def test_different_processors_share_a_folder_but_no_code(folder, monkeypatch):
    def on(cpu):
        monkeypatch.setenv("PYPTO_CPU", cpu)
        return compilations() > 0

    assert [on("avx2"), on("baseline"), on("avx2"), on("baseline")] == [True, True, False, False]


@pytest.mark.parametrize("level", [0, 1], ids=["shard", "cache"])
def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(folder, level):
    compilations()
    (entry,) = disk_cache.entries()
    entry.parents[level].chmod(0o1777)
    with pytest.warns(UserWarning, match="another user can write"):
        assert [compilations(), compilations()] == [1, 1]


def test_new_folders_are_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        assert [compilations(), compilations()] == [1, 0]
    finally:
        os.umask(before)


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 256 * 3500)
    for age, name in enumerate(["00a", "00b", "00c", "00d"]):
        disk_cache.save(name, compiler.Binary([bytes(1000)], [], []))
        os.utime(folder / "00" / f"{name}.kernel", (age, age))
        assert disk_cache.load("00a")
    assert sorted(path.stem for path in folder.rglob("*.kernel")) == ["00a", "00c", "00d"]
