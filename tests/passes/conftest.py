import pytest

from pypto.backends.cpu import pipeline
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.runtime import disk_cache


@pytest.fixture
def products(monkeypatch):
    """The matmuls of the kernels that are compiled."""
    found, lower = [], pipeline.lower

    def spy(*arguments):
        program = lower(*arguments)
        found.extend(x for x in ir.walk(program.body) if isinstance(x, nests.Matmul))
        return program

    monkeypatch.setattr(pipeline, "lower", spy)
    monkeypatch.setattr(disk_cache, "load", lambda name: None)
    return found
