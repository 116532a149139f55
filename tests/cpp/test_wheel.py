"""Both features from an installed wheel, outside the checkout, as docs/cpp.md shows them."""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def test_the_documented_steps(sh, tmp_path, monkeypatch):
    for name in "OPENPTO_PYTHON", "PYTHONPATH":
        monkeypatch.delenv(name, raising=False)
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    sh(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
    shutil.rmtree(source)
    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,), (packages,) = tmp_path.glob("*.whl"), venv.glob("lib/*/site-packages")
    sh(sys.executable, "-m", "pip", "--python", venv, "install", "--no-deps", wheel)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=":")
    assert sh("openpto", "info", "--cmake-dir").startswith(str(venv))

    (tmp_path / "double.cpp").write_text(blocks("cpp.md", "cpp")[0])
    (tmp_path / "CMakeLists.txt").write_text(blocks("cpp.md", "cmake")[0])
    assert sh("bash", "-ec", blocks("cpp.md", "sh")[0]).endswith("2 4 6 8 10 12\n")

    (tmp_path / "model.py").write_text(blocks("export.md", "python")[0])
    (tmp_path / "main.c").write_text(blocks("export.md", "c")[0])
    assert sh("bash", "-ec", blocks("export.md", "sh")[0]).endswith("0.25 0.75\n")
