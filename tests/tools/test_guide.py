"""The debugging guide shows what the tools print, and its fixes work."""

import re
import runpy
from pathlib import Path

import pytest

from pypto.tools import cli

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "debugging.md").read_text("utf-8")
EXAMPLES = ROOT / "examples" / "debugging"


def shown(command):
    return re.search(rf"^\$ {re.escape(command)}\n(.*?)```", GUIDE, re.M | re.S)[1]


def edited(name, folder, old, new):
    (path := folder / name).write_text((EXAMPLES / name).read_text().replace(old, new, 1))
    return str(path)


@pytest.mark.parametrize("command", ["check wrong_value.py", "explain slow_line.py"])
def test_a_report(command, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLES)
    cli.main(command.split())
    out = capsys.readouterr().out
    for part in shown(f"openpto {command}").split("...\n"):
        assert part in out


def test_the_printed_values(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    line = re.search(r"add `(.*?)`", GUIDE)[1]
    runpy.run_path(edited("wrong_value.py", tmp_path, "2, 2])\n", f"2, 2])\n        {line}\n"))
    assert capsys.readouterr().out == shown("PYPTO_DEBUG=1 python wrong_value.py")


def test_the_fixes(tmp_path, capsys):
    fill, select = re.findall(r"`((?:tile|_, order) = .*?)`", GUIDE)
    mended = edited("wrong_value.py", tmp_path, "pairs =", f"{fill}; pairs =")
    assert cli.main(["check", "--strict", mended]) == 0
    assert capsys.readouterr().out == "got [-1.0, -7.0] wanted [-1.0, -7.0]\n"
    runpy.run_path(edited("slow_line.py", tmp_path, "order =", f"{select}  #"))
