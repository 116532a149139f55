import argparse
import subprocess
import sys

import pytest
from _pytest.assertion.rewrite import AssertionRewriter

from pypto.tools import cli, script, terminal


@pytest.mark.parametrize("command", [[], *([name] for name in cli.COMMANDS)], ids=str)
def test_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([*command, "--help"])
    assert stop.value.code == 0
    assert capsys.readouterr().out.startswith(" ".join(["usage: openpto", *command]))


def test_info_names_the_cache_and_has_no_colour_in_a_pipe(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path))
    assert cli.main(["info"]) == 0
    text = capsys.readouterr().out
    assert str(tmp_path) in text
    assert terminal.paint("plain", "red", sys.stdout) == "plain"


def test_clearing_the_cache_removes_only_its_own_files(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PYPTO_CACHE_DIR", str(tmp_path))
    ours = tmp_path / "ab" / f"{'ab' * 32}.kernel"
    others = [tmp_path / "ab" / "mine.kernel", tmp_path / "notes.txt"]
    ours.parent.mkdir()
    for path in ours, *others:
        path.write_bytes(bytes(2048))
    assert cli.main(["cache"]) == 0
    assert "1 (2.0 KiB)" in capsys.readouterr().out
    assert cli.main(["cache", "clear"]) == 0
    assert not ours.exists() and all(path.exists() for path in others)


def run(*words):
    parser = argparse.ArgumentParser()
    parser.add_argument("-o")
    script.add_arguments(parser)
    return script.run(parser.parse_args(words))


@pytest.mark.parametrize("program", [["a_program.py"], ["-m", "a_program"]], ids=str)
def test_a_program_gets_its_arguments_and_gives_its_status(program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a_program.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(3)")
    before = sys.argv[:], sys.path[:]
    assert run("-o", "ours", *program, "-o", "its", "-m", "x", "--help") == 3
    assert capsys.readouterr().out == "__main__ ['-o', 'its', '-m', 'x', '--help']\n"
    assert (sys.argv, sys.path) == before


def test_a_failing_program_shows_only_its_own_frames(tmp_path, capsys):
    (tmp_path / "fails.py").write_text("1 / 0")
    assert run(str(tmp_path / "fails.py")) == 1
    text = capsys.readouterr().err
    assert text.count("File ") == 1 and "ZeroDivisionError" in text


@pytest.mark.parametrize("words", [[], ["-m"], ["absent.py"], ["-m", "absent.module"]], ids=str)
def test_a_missing_program_is_a_message(words):
    with pytest.raises(terminal.CommandError):
        run(*words)


RUNNERS = ["check", "profile", "explain"]


@pytest.mark.parametrize("tool", RUNNERS)
@pytest.mark.parametrize(
    "output, program",
    [
        ("job", ["job"]),
        ("app/../job", ["./job"]),
        ("soft", ["job"]),
        ("job", ["soft"]),
        ("hard", ["job"]),
        ("helper.py", ["job"]),
        ("entry", ["app"]),
        ("entry", ["-m", "app"]),
    ],
    ids=str,
)
def test_no_report_replaces_the_program(tool, output, program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    for name in "job", "helper.py", "app/__main__.py":
        (tmp_path / name).write_text("print('ran')")
    (tmp_path / "soft").symlink_to("job")
    (tmp_path / "hard").hardlink_to("job")
    (tmp_path / "entry").hardlink_to("app/__main__.py")
    assert cli.main([tool, "-o", output, *program]) == 2
    assert (tmp_path / output).read_text() == "print('ran')"
    out, err = capsys.readouterr()
    assert not out and "would replace the source file" in err


KERNEL = """\
import concurrent.futures, multiprocessing, threading, time, torch, pypto

@pypto.jit
def root(x: pypto.Tensor()):
    x[:] = pypto.sqrt(x)

def launch():
    root(-torch.ones(4))

def later():
    time.sleep(0.3)
    launch()
"""


@pytest.mark.parametrize("tool", ["check", "profile"])
@pytest.mark.parametrize(
    "ending, is_kept", [("1 / 0", True), ("launch(); 1 / 0", False), ("", False)]
)
def test_a_run_that_fails_before_any_kernel_keeps_the_old_report(tool, ending, is_kept, tmp_path):
    (program := tmp_path / "k.py").write_text(KERNEL + ending)
    (report := tmp_path / "report").write_text("earlier")
    assert cli.main([tool, "-o", str(report), str(program)]) == bool(ending)
    assert (report.read_text() == "earlier") == is_kept


@pytest.mark.parametrize("tool", RUNNERS)
def test_a_tool_waits_for_threads_that_are_no_daemons(tool, tmp_path, capsys):
    (program := tmp_path / "k.py").write_text(
        KERNEL
        + "(idle := concurrent.futures.ThreadPoolExecutor()).submit(int)\n"
        + "threading.Timer(0.1, threading.Thread(target=later).start).start()"
    )
    cli.main([tool, str(program)])
    assert "sqrt" in capsys.readouterr().out


@pytest.mark.sampled(cases=1)
@pytest.mark.parametrize(
    "ending",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), launch())).start()",
        "pypto.pool = concurrent.futures.ThreadPoolExecutor(); pypto.pool.submit(later)",
        "multiprocessing.get_context('fork').Process(target=later).start()",
        "threading.Thread(target=threading.Event().wait, daemon=True).start(); launch()",
    ],
    ids=["waits for main", "idle executor", "child", "daemon"],
)
def test_the_command_ends_when_python_would(ending, tmp_path):
    (program := tmp_path / "k.py").write_text(KERNEL + ending)
    command = [sys.executable, "-m", "pypto.tools", "check", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "error[nan]" in done.stdout, done.stderr


def test_pytest_does_not_warn_that_a_tool_has_imported_our_packages():
    for name in "openpto", "pypto", "torch_npu":
        assert AssertionRewriter.is_rewrite_disabled(sys.modules[name].__doc__)
