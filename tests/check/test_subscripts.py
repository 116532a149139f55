"""Subscripts with an index, which make padding valid on Ascend."""

import pytest
import torch
from forms import run

import pypto
from pypto.tools.checker import check


def stored(x, out):
    out[1, 2:, :] = x[0:1, 0:8, :].sum(0)


def summed(x, out):
    out[0, 0, 0:] = (x[1, 0:8, :] * 2.0).transpose(0, 1).sum(1)


def summed_in_a_loop(x, out):
    tile = x[1, 0:8, :]
    for i in pypto.loop(2):
        out[i, 0, 0:] = tile[:, 0:8].sum(0)


def filled(x, out):
    out[0, 0:, :] = pypto.fillpad(x[1, 0:8, :], value=1.0)


def overhanging(x, out):
    out[0, 16 - x.shape[1] :, :] = x[1, 0:8, :]


def overwritten(x, out):
    out[1, 0:, :] = x[1, 0:8, :]
    out[1, x.shape[1] :, :] = pypto.zeros(8, 8)


def narrowed(x, out):
    rows = pypto.view(x[1, 0:8, :], [8, 8], [0, 0], valid_shape=[x.shape[1], 8])
    out[0, 0, 0:] = rows.sum(0)


def assembled(x, out):
    pypto.assemble(x[1:2, 0:8, :], [1, 2, 0], out)


def findings(body, rows, target):
    with check(target, raises=False) as report, pypto.options(vec_tile_shapes=[1, 8, 8]):
        run("jit", body, torch.ones(2, rows, 8), torch.zeros(2, 16, 8))
    return [x for x in report.findings if "padding" in x.name]


@pytest.mark.parametrize(
    ("body", "severity", "fix"),
    [
        (stored, "error", "assemble"),
        (summed, "error", "view"),
        (summed_in_a_loop, "error", "view"),
        (filled, "error", "view"),
        (overhanging, "warning", "assemble"),
    ],
)
def test_padding_that_would_change_a_result_is_reported(body, severity, fix):
    (found,) = findings(body, 3, "ascend910b")
    assert (found.name, found.severity) == ("ascend-padding", severity) and fix in found.help
    assert found.line == body.__code__.co_firstlineno + 1
    assert not findings(body, 8, "ascend910b") and not findings(body, 3, None)


@pytest.mark.parametrize("body", [overwritten, narrowed, assembled])
def test_padding_that_reaches_no_result_is_not(body):
    assert not findings(body, 3, "ascend910b")
