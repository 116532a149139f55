"""Goldens, printing, saving and the timeline: the only things that may write files."""

import json
import os
from pathlib import Path

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.error import PyptoRtError, VerifyError

pytestmark = pytest.mark.usefixtures("backend")

ON = {"enable_pass_verify": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TILE_FWK_OUTPUT_DIR", "ASCEND_WORK_PATH"):
        monkeypatch.delenv(name, raising=False)
    return Path(pypto.pypto_impl.LogTopFolder())


def double(x: Tensor(), out: Tensor()):
    out[:] = x * 2.0


def test_an_ordinary_call_writes_no_file():
    pypto.set_verify_golden_data(goldens=[None, torch.zeros(2)])
    pypto.jit(double)(torch.ones(2), torch.zeros(2))
    assert not os.listdir()


@pytest.mark.parametrize(("golden", "fails"), [(2.001, False), (2.1, True)])
def test_a_mismatch_with_the_goldens_is_logged_and_not_raised(folder, golden, fails):
    pypto.set_verify_golden_data(goldens=[None, torch.full((2,), golden)])
    pypto.jit(double, verify_options=ON)(torch.ones(2), out := torch.zeros(2))
    log = folder / "verify" / "interpreter.log"
    assert out.tolist() == [2, 2]
    assert "result FAILED" in log.read_text() if fails else not log.exists()


def test_verify_wraps_its_tensors_and_turns_verification_on(folder):
    def program(inputs, outputs):
        with pypto.function("k", *inputs, *outputs):
            double(*inputs, *outputs)
        pypto.runtime._device_run_once_data_from_host(*inputs, *outputs)

    pypto.verify(program, [torch.ones(2)], [torch.zeros(2)], [torch.ones(2)])
    assert "parameter 1" in (folder / "verify" / "interpreter.log").read_text()


def test_goldens_must_be_cpu_tensors():
    with pytest.raises(PyptoRtError):
        pypto.set_verify_golden_data(goldens=[torch.zeros(1, device="meta")])


@pytest.mark.parametrize("enabled", [True, False])
def test_printing_and_saving_happen_at_run_time(folder, capsys, enabled):
    @pypto.jit(verify_options={"enable_pass_verify": enabled})
    def kernel(x: Tensor()):
        for i in pypto.loop(3):
            tile = x[i * 2 : i * 2 + 2]
            pypto.pass_verify_print("tile", i, tile, cond=i > 0)
            pypto.pass_verify_save(tile, "tile_$i_saved", cond=i == 2, i=i)

    kernel(x := torch.arange(5).bfloat16())
    if enabled:
        assert capsys.readouterr().out == f"tile 1 {x[2:4]}\ntile 2 {x[4:]}\n"
        assert os.listdir(folder / "tensor") == ["tile_2_saved"]
        assert torch.equal(torch.load(folder / "tensor" / "tile_2_saved"), x[4:])
    else:
        assert not capsys.readouterr().out and not os.listdir()


def test_a_file_name_needs_a_keyword_for_each_field():
    with pytest.raises(VerifyError, match=r"\$j"):
        pypto.pass_verify_save(pypto.tensor([1]), "t_$i_$j", i=0)


def test_a_simulated_call_leaves_a_timeline(folder):
    kernel = pypto.jit(double, runtime_options={"run_mode": pypto.RunMode.SIM})
    path = folder / "CostModelSimulationOutput" / "merged_swimlane.json"
    for _ in range(2):
        kernel(torch.ones(2), out := torch.zeros(2))
        (event,) = json.loads(path.read_text())["traceEvents"]
        assert event["name"] == "double" and event["dur"] > 0 and out.tolist() == [2, 2]
        path.unlink()
    assert os.listdir("output") == [folder.name] and str(os.getpid()) in folder.name
