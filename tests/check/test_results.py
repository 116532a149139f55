"""Checked and debug runs give the compiled results, on random programs."""

import pytest
from generator import harness, programs

from pypto.tools.checker import check


@pytest.mark.parametrize("way", ["checked", "debugged"])
def test_results_are_those_of_compiled_code(way, exhaustive, monkeypatch):
    for seed in range(3000, 3400 if exhaustive else 3006):
        program = programs.generate(seed)
        wanted = harness.run(program, seed, "cpu")
        with monkeypatch.context() as patches:
            if way == "checked":
                with check(raises=False) as report:
                    got = harness.run(program, seed, "cpu")
                assert report.launches
            else:
                patches.setenv("PYPTO_DEBUG", "1")
                got = harness.run(program, seed, "cpu")
        assert harness.other_value(program, got, wanted) is None, f"seed {seed}"
