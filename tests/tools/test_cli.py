import argparse
import sys

import pytest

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
    assert terminal.paint("plain", "red") == "plain"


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
