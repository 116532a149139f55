import shutil

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture
def cuda(monkeypatch):
    """CUDA tensors work, with no switch set. It is the mock, or None where there is a real GPU."""
    monkeypatch.delenv("PYPTO_BACKEND", raising=False)
    if torch.cuda.is_available():
        yield None
        return
    if not shutil.which("cc"):
        pytest.skip("Triton builds its launcher with a C compiler")
    from gpu import mock_cuda

    with mock_cuda.machine().installed() as mock:
        yield mock
