"""Whole layers for release 0.1.1 agree with PyTorch, compiled and under every tool."""

import re

import pytest

from benchmarks.harness.loading import EXAMPLES
from benchmarks.releases import launch
from benchmarks.releases.layers import LAYERS, problem
from benchmarks.releases.problem import SIZES, SPELLINGS
from pypto.compat.dialect import Dialect
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools import cli

pytestmark = pytest.mark.filterwarnings("ignore:.*since the kernel is for PyPTO 0.1.1")
each_layer = pytest.mark.parametrize("layer", LAYERS)

KERNELS = JitCallableWrapper._kernel_module_cache


@pytest.fixture(autouse=True)
def traced_afresh(monkeypatch):
    """The layers are modules, whose kernels would otherwise serve the next test too."""
    monkeypatch.chdir(EXAMPLES.parent)
    KERNELS.clear()
    yield
    KERNELS.clear()


def under(tool, layer):
    """Gives the status of a program that verifies the old spelling at both sizes."""
    program = ["-m", "benchmarks.releases", "--small", "--layers", layer, "--check", "old"]
    return cli.main([*tool, *program])


@pytest.mark.sampled
@each_layer
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_compiled_kernel_serves_decode_and_prefill(layer, spelling):
    for size in SIZES:
        problem(layer, size, small=True).verify(spelling)
    assert len(KERNELS) == 1


@pytest.mark.sampled(cases=1)
@each_layer
def test_under_pypto_debug(layer, monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    for size in SIZES:
        problem(layer, size, small=True).verify("old")


@pytest.mark.sampled
@each_layer
@pytest.mark.parametrize(
    "options",
    ["", "--target ascend910b", "--release 0.1.1", "--target ascend910b --release 0.1.1"],
)
def test_the_checker_finds_nothing(layer, options, capsys):
    assert under(["check", *options.split()], layer) == 0
    assert "0 errors, 0 warnings in 2 launches" in capsys.readouterr().err


@pytest.mark.slow
@each_layer
def test_the_profile_has_lines_of_each_file(layer, capsys):
    assert under(["profile"], layer) == 0
    report = capsys.readouterr().out
    assert re.search(rf"^{layer}_kernel +2 ", report, re.MULTILINE)
    assert re.search(r"^stages\.py:\d+ .* pypto\.matmul\(", report, re.MULTILINE)
    assert re.search(r"^old\.py:\d+ .* pypto\.rms_norm\(", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("layer", "line"), [("attention", "cast"), ("attention", "rms_norm"), ("experts", "rms_norm")]
)
def test_the_data_would_expose_the_meaning_of_head(layer, line, monkeypatch):
    departs = Dialect.departs
    monkeypatch.setattr(
        Dialect, "departs", lambda self, x, *at: line not in x.meaning and departs(self, x, *at)
    )
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    with pytest.raises(AssertionError):
        problem(layer, "decode", small=True).verify("old")


def test_the_spellings_of_the_tiny_kernel_agree():
    assert launch.calls()
