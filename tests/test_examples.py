"""Every example runs and passes its own comparison with PyTorch."""

import importlib
import runpy
from pathlib import Path

import pytest

from pypto.runtime import linker
from pypto.tools import cli
from pypto.tools.checker import check

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BASICS = sorted(EXAMPLES.glob("basics/*.py"))

# Small, but ragged enough to reach the tails and both sides of each branch.
REDUCED = {
    "sparse_attention": {"lengths": (2, 700, 1500), "heads": 8, "kv_rank": 128, "top_k": 1024},
    "lightning_indexer": {"lengths": (2, 2048, 2800), "heads": 4},
    "moe_w8a8": {"tokens": 75, "hidden": 256, "inner": 96, "experts": 6, "top_k": 3},
    "gated_delta_rule": {"lengths": (1, 64, 150), "key_heads": 2, "value_heads": 4},
}


@pytest.fixture
def load(monkeypatch):
    """Imports an example afresh, so that its kernel has not chosen a back end yet."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: importlib.reload(importlib.import_module(name))


@pytest.mark.parametrize("script", BASICS, ids=lambda path: path.stem)
def test_basic_example(backend, script):
    runpy.run_path(str(script), run_name="__main__")


def test_demo(capsys):
    assert cli.main(["demo"]) == 0
    assert "agree with PyTorch" in capsys.readouterr().out


@pytest.mark.sampled
@pytest.mark.parametrize("name", REDUCED)
def test_layer_at_reduced_size(backend, load, name):
    example = load(name)
    example.Problem(example.Config(**REDUCED[name])).check()


@pytest.mark.sampled(cases=2)
@pytest.mark.parametrize("name", REDUCED)
def test_the_checker_finds_nothing_in_a_layer(load, name):
    example = load(name)
    with check(strict=True):
        example.Problem(example.Config(**REDUCED[name])).check()


@pytest.mark.parametrize("name", REDUCED)
def test_layer_at_real_size(exhaustive, load, name):
    if not exhaustive:
        pytest.skip("real sizes run with --all")
    example = load(name)
    example.Problem(example.Config()).check()


@pytest.mark.slow
def test_mla_prolog_serves_every_batch_from_one_compilation(load):
    example = load("mla_prolog")
    problem = example.Problem(example.Config(tokens=1))
    problem.check()
    compilations = linker.statistics.compilations
    for tokens in (7, 64):
        problem.draw_batch(tokens)
        problem.check()
    assert linker.statistics.compilations == compilations


def test_no_example_is_left_out():
    others = {"layers", "mla_prolog"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*REDUCED, *others}
