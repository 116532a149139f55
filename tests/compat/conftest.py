import pytest

from pypto.error import PyptoError
from pypto.runtime import hooks


@pytest.fixture(params=["compiled", "debugged"])
def mode(request, monkeypatch):
    """Runs the test with and without PYPTO_DEBUG."""
    monkeypatch.setenv("PYPTO_DEBUG", str(int(request.param == "debugged")))
    return request.param


@pytest.fixture
def traces(monkeypatch):
    """The list of the traces that jit kernels have had."""
    monkeypatch.setattr(hooks, "session", hooks.Session(on_trace=(seen := []).append))
    return seen


@pytest.fixture
def refused(mode):
    """Expects an error that only a whole trace shows. Under PYPTO_DEBUG, that is a warning."""
    if mode == "debugged":
        return lambda text: pytest.warns(UserWarning, match=f"(?s)would refuse.*{text}")
    return lambda text: pytest.raises(PyptoError, match=f"(?s){text}")
