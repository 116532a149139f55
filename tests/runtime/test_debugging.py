"""`PYPTO_DEBUG=1`. The idioms and random programs run under it too."""

import pdb
import sys
from io import StringIO

import pytest
import torch

import pypto


@pytest.fixture(autouse=True)
def debugging(monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", "1")


def test_print_shows_data_valid_shapes_and_indices_at_every_launch(capsys):
    @pypto.jit
    def kernel(x: pypto.Tensor([-1]), out: pypto.Tensor([-1])):
        for i in pypto.loop(0, x.shape[0], 2):
            tile = x[i : i + 2] * 2.0
            print(i, f"{i + 1}", tile.valid_shape, tile)
            out[i:] = tile

    kernel(torch.tensor([1.0, 2, 3]), out := torch.empty(3))
    kernel(torch.tensor([5.0]), torch.empty(1))
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(" Tensor")[0] for line in lines[::2]] == [
        "0 1 [2]",
        "2 3 [1]",
        "0 1 [1]",
    ]
    assert [line.strip(" )") for line in lines[1::2]] == ["[2., 4.]", "[6.]", "[10.]"]
    assert out.tolist() == [2, 4, 6]


def test_only_the_side_that_is_taken_runs():
    seen = []

    @pypto.jit
    def kernel(flags: pypto.Tensor()):
        for i in pypto.loop(3):
            if flags[i] > 0:
                seen.append(str(i))

    kernel(torch.tensor([1, 0, 1], dtype=torch.int32))
    assert seen == ["0", "2"]


def test_a_debugger_stops_at_the_line_and_sees_the_values(monkeypatch):
    commands, screen = StringIO("p i, half\nc\n"), StringIO()
    debugger = pdb.Pdb(stdin=commands, stdout=screen, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))

    @pypto.jit
    def kernel(x: pypto.Tensor()):
        for i in pypto.loop(3):
            half = pypto.cast(x[i : i + 1] / 2.0, pypto.DT_BF16)
            if i == 2:
                breakpoint()
            x[i:] = pypto.cast(half, pypto.DT_FP32)

    kernel(x := torch.tensor([1.0, 2, 3]))
    text = screen.getvalue()
    assert f"> {__file__}(" in text and "(2," in text and "[1.5]" in text
    assert x.tolist() == [0.5, 1, 1.5]


def test_an_error_names_the_line_and_the_next_launch_works():
    @pypto.jit
    def kernel(x: pypto.Tensor(), flag: pypto.Tensor()):
        if flag[0] > 0:
            x[:] = x + pypto.ones(3)
        x[:] = x + 1.0

    with pytest.raises(pypto.error.FeError, match=r"x \+ pypto.ones\(3\)"):
        kernel(torch.zeros(2), torch.ones(1, dtype=torch.int32))
    kernel(x := torch.zeros(2), torch.zeros(1, dtype=torch.int32))
    assert x.tolist() == [1, 1]
