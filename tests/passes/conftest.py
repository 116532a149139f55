import pytest

from pypto.backends import interpreter
from pypto.backends.cpu import pipeline
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.passes.tile import dead_code, forwarding
from pypto.runtime import disk_cache, executable


@pytest.fixture
def products(monkeypatch):
    """The matmuls of the kernels that are compiled."""
    found, lower = [], pipeline.lower

    def spy(*arguments):
        program = lower(*arguments)
        found.extend(x for x in ir.walk(program.body) if isinstance(x, nests.Contraction))
        return program

    monkeypatch.setattr(pipeline, "lower", spy)
    monkeypatch.setattr(disk_cache, "load", lambda name: None)
    return found


@pytest.fixture
def interpreted_after(monkeypatch):
    """Makes the interpreter run kernels after some passes, and gives the list of their results."""
    results, interpret = [], interpreter.run
    executable.warm_up()  # Its kernel must not be among the results.

    def install(*passes):
        def run(function, memory, dims):
            for step in (forwarding, dead_code, *passes, dead_code):
                function = step.run(function)
            results.append(function)
            interpret(function, memory, dims)

        monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
        monkeypatch.setattr(interpreter, "run", run)
        return results

    return install
