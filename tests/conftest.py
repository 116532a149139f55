import os
import shutil
import tempfile

import pytest
import torch

os.environ["PYPTO_VERIFY_IR"] = "1"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run slow suites whole, not a sample")


def pytest_configure(config):
    os.environ["PYPTO_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="openpto-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def exhaustive(request):
    """Whether slow suites run whole."""
    return request.config.getoption("--all")


@pytest.fixture(params=["interpreter", "cpu"])
def backend(request, monkeypatch):
    """Runs the test on each back end. A kernel keeps the back end of its first call."""
    monkeypatch.setenv("PYPTO_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
