"""These tests need compilers, CMake and QEMU, so they run only when named: `pytest tests/cpp`."""

import subprocess
import sys

import pytest


@pytest.fixture
def sh(tmp_path, monkeypatch):
    """Runs a command in the test's own folder, and gives its output."""
    monkeypatch.setenv("OPENPTO_PYTHON", sys.executable)

    def run(*words, status=0):
        done = subprocess.run(
            list(map(str, words)), cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == status, (done.stdout + done.stderr)[-6000:]
        return done.stdout + done.stderr * bool(status)

    return run
