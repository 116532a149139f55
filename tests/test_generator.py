import re
import runpy
import sys
from collections import Counter

import children
import pytest
from generator import bugs, coverage, each_pass, foreign, harness, programs

from pypto.passes.tile import zeroing


def test_the_cpu_back_end_agrees_with_the_interpreter(exhaustive):
    seen = set()
    # On another processor, other seeds may be needed to show everything.
    for seed in *coverage.RARE, *range(2000 if exhaustive else 120):
        features, problem = harness.check(seed)
        assert problem is None, f"seed {seed}:\n{programs.generate(seed).source}"
        seen |= features
        if (
            not exhaustive
            and seed >= 24
            and seed not in coverage.RARE
            and seen >= coverage.REQUIRED
        ):
            break
    assert coverage.REQUIRED - seen == set()


def test_whole_tensors_agree_with_pytorch(exhaustive):
    seen = set()
    for seed in range(
        programs.WHOLE_TENSORS, programs.WHOLE_TENSORS + (1000 if exhaustive else 16)
    ):
        for check in harness.check, each_pass.check:
            features, problem = check(seed)
            assert problem is None, f"seed {seed}:\n{programs.generate(seed).source}"
            seen.update(features)
    assert {"tile.tiling", "shared weights", "merged axes", "tile.strides", "fp64"} - seen == set()


def test_each_tile_pass_keeps_the_meaning(exhaustive):
    seen = Counter()
    for seed in range(500 if exhaustive else 12):
        features, problem = each_pass.check(seed)
        assert problem is None, f"seed {seed}:\n{programs.generate(seed).source}"
        seen.update(features)
    assert seen["alloc"] and seen["inspected"]


def test_a_pass_that_drops_needed_zeros_is_named(monkeypatch):
    monkeypatch.setattr(zeroing, "_access", lambda node, state, needed: state)
    problems = (each_pass.check(seed)[1] for seed in range(46, 246))  # The first shows it.
    assert next(filter(None, problems)).endswith("after pypto.passes.tile.zeroing")


@pytest.mark.parametrize("name", foreign.TARGETS)
def test_programs_compile_for_other_processors(name, exhaustive):
    def compile_all():
        seen = Counter()
        for seed in range(3000, 3000 + (100 if exhaustive else 2)):
            seen.update(foreign.check(foreign.TARGETS[name], seed)[0])
        assert seen["fused"]

    children.check(compile_all)


@pytest.mark.parametrize("bug", bugs.BUGS)
def test_a_planted_bug_is_found(bug, exhaustive, capfd):
    """In a process of its own, since the bug may run into a guard page."""
    first = bugs.FOUND_BY[bug]
    first -= first % programs.WHOLE_TENSORS if exhaustive else 0

    def search():
        sys.argv = ["generator", "--threads=1", f"--seed={first}", "--count=2000", f"--plant={bug}"]
        runpy.run_module("generator", run_name="__main__")

    children.status(children.start(search))
    out, err = capfd.readouterr()
    assert ", not " in out or "Segmentation fault" in err, out + err
    seed = int(re.search(r"seed (\d+)", out + err)[1])
    assert harness.check(seed)[1] is None, "the finding is not due to the planted bug"
