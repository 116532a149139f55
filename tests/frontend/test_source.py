"""A function runs as it was imported, whatever has happened to its file."""

import doctest
import importlib
import sys
import textwrap

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.error import FeError

HELPER = """
import math

def total(loop, n):
    assert n > 0
    result = 0
    for i in loop(n):
        if i != 1:
            result = result + i * math.floor(2.5)
    return result

def mix(a, b):
    assert b
    return a + b
"""
EDITS = {
    "an operator": lambda path: path.write_text(HELPER.replace("+", "-")),
    "a constant": lambda path: path.write_text(HELPER.replace("!= 1", "!= 2")),
    "lines above": lambda path: path.write_text("\n\n\n" + HELPER),
    "a syntax error": lambda path: path.write_text("def total(:"),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture
def helper(tmp_path, monkeypatch):
    (tmp_path / "edited_helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("edited_helper")
    del sys.modules["edited_helper"]


def define(text):
    """A kernel with code of its own, as a file that is imported for the first time has."""
    text = f"@pypto.jit\ndef kernel(x: pypto.Tensor(), helper):\n{textwrap.indent(text, '    ')}\n"
    example = textwrap.indent(text, "... ").replace("...", ">>>", 1)
    test = doctest.DocTestParser().get_doctest(example, {"pypto": pypto}, "test", None, 0)
    assert not doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed
    return test.globs["kernel"]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_helper_that_is_edited_before_the_first_call_keeps_its_control_flow(
    helper, tmp_path, edit
):
    kernel = define("x[0] = helper.total(pypto.loop, 4)")
    edit(tmp_path / "edited_helper.py")
    kernel(x := torch.zeros(1, dtype=torch.int32), helper)
    assert x.item() == helper.total(range, 4)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_helper_that_is_edited_before_the_kernel_exists_runs_as_imported(helper, tmp_path, edit):
    edit(tmp_path / "edited_helper.py")
    define("x[:] = helper.mix(x, 1.0)")(x := torch.full([1], 3.0), helper)
    assert x.item() == 4


def test_a_helper_whose_text_is_lost_is_refused_where_it_needs_it(helper, tmp_path):
    EDITS["a constant"](tmp_path / "edited_helper.py")
    with pytest.raises(FeError, match=r"source .*not available"):
        define("x[0] = helper.total(pypto.loop, 4)")(torch.zeros(1, dtype=torch.int32), helper)


def test_a_reloaded_helper_runs_its_new_text(helper, tmp_path):
    kernel, x = define("x[0] = helper.total(pypto.loop, 4)"), torch.zeros(1, dtype=torch.int32)
    kernel(x, helper)
    EDITS["a constant"](tmp_path / "edited_helper.py")
    importlib.reload(helper)
    kernel(x, helper)
    assert x.item() == helper.total(range, 4) == 8


def test_a_doctest_has_source():
    kernel = define("n = 0\nfor i in pypto.loop(4):\n    n += i\nx[0] = n")
    kernel(x := torch.zeros(1, dtype=torch.int32), None)
    assert x.item() == 6


def test_a_kernel_whose_asserts_pytest_has_rewritten_has_source():
    @pypto.jit
    def kernel(x: Tensor()):
        assert x.shape == [1] and not x.shape[0] > 1, f"{x.shape}"
        n = 0
        for i in pypto.loop(4):
            n += i
        x[0] = n

    kernel(x := torch.zeros(1, dtype=torch.int32))
    assert x.item() == 6
