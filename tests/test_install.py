"""What an installation holds, and what it may not be installed beside."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import openpto

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize("name", ["pypto", "torch_npu", "torch-npu"])
@pytest.mark.parametrize("module", ["pypto", "torch_npu"])
def test_an_original_in_the_environment_is_refused(name, module, tmp_path, monkeypatch):
    (info := tmp_path / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    imported = importlib.import_module(module)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, openpto.__name__)
    with pytest.raises(ImportError, match=f"pip uninstall openpto {name.replace('-', '_')}"):
        importlib.reload(imported)


def test_an_installed_copy_is_whole_and_runs_the_demo_with_no_compiler(exhaustive, tmp_path):
    if not exhaustive:
        pytest.skip("building needs the package index, and runs with --all")
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(
        ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
    )
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, checkout)
    wanted = {x.relative_to(checkout / "src") for x in (checkout / "src").rglob("*") if x.is_file()}
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, checkout], check=True)
    assert [path for path in wanted if not (site / path).exists()] == []
    settings = os.environ | {"PATH": "", "PYTHONPATH": str(site)}
    command = [sys.executable, site / "bin" / "openpto", "demo"]
    output = subprocess.check_output(command, cwd=tmp_path, env=settings, text=True)
    assert "agree with PyTorch" in output and str(site) in output
