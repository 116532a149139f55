"""What needs a process of its own: importing, and torch's operator samples."""

import io
import subprocess
import sys
from pathlib import Path

import torch

import torch_npu  # noqa: F401


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_program_that_has_not_asked_for_the_device_does_not_get_it():
    run("-c", """if True:
        import os, pickle, warnings
        import torch
        assert not hasattr(torch, "npu")
        def outcome(function):
            with warnings.catch_warnings(record=True) as shown:
                try:
                    return function(), len(shown)
                except RuntimeError:
                    return "raised"
        def train():
            torch.ones(1, requires_grad=True).sum().backward()
        def choices():
            torch.manual_seed(1)
            accelerator, loader = torch.accelerator, torch.utils.data.DataLoader
            return list(map(outcome, [
                accelerator.current_accelerator, accelerator.is_available, accelerator.synchronize,
                torch.get_device_module, torch.profiler.supported_activities,
                lambda: torch.randn(3).tolist(), lambda: b"npu" in pickle.dumps(torch.Generator()),
                lambda: torch.nn.DataParallel(torch.nn.ReLU()).device_ids,
                lambda: list(loader([1], pin_memory=True)),
            ]))
        before = choices()
        import pypto
        from transformers.utils import is_torch_npu_available
        assert not is_torch_npu_available() and not torch.npu.is_available()
        assert choices() == before
        train()
        if not (child := os.fork()):
            os._exit(outcome(train) == "raised")
        assert os.waitpid(child, 0)[1] == 0
        def later():
            import torch_npu
        later()
        assert torch.npu.is_available() and torch.accelerator.current_accelerator().type == "npu"
        assert torch.Stream().device.type == "npu"
    """)  # fmt: skip


def test_each_first_use_works_and_makes_the_device_available():
    saved = io.BytesIO()
    torch.save(torch.ones(2).npu(), saved)
    run("-c", f"""if True:
        import importlib, io, os, traceback
        import torch, pypto
        for use in [
            "torch.zeros(2, device='npu:1')", "torch.zeros(2, device=0)", "torch.ones(2).to('npu')",
            "torch.tensor([1], device='npu')", "torch.ones(2).pin_memory().npu()",
            "torch.npu.set_device(1)", "torch.Generator('npu')", "torch.load(io.BytesIO(saved))",
            "from torch_npu import npu_swiglu", "from torch_npu.npu import Stream",
            "torch.func.grad(lambda x: x.npu().sum())(torch.ones(2))",
            "import torch_npu.testing", "importlib.import_module('torch_npu')",
        ]:
            if not (child := os.fork()):
                saved = {saved.getvalue()!r}
                try:
                    exec(use)
                    os._exit(not torch.npu.is_available())
                finally:
                    traceback.print_exc()
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0, use
        assert not torch.npu.is_available()
    """)  # fmt: skip


def test_the_first_use_survives_an_interrupt():
    run("-c", """if True:
        import signal, torch, torch_npu
        torch.set_default_device("npu")
        register = torch.library.Library.impl
        def interrupting(*args, **kwargs):
            torch.library.Library.impl = register
            signal.raise_signal(signal.SIGINT)
            register(*args, **kwargs)
        torch.library.Library.impl = interrupting
        try:
            torch.ones(1)
        except KeyboardInterrupt:
            assert (torch.ones(2, 2) @ torch.ones(2)).tolist() == [2, 2]
        else:
            raise SystemExit("the interrupt was lost")
    """)  # fmt: skip


def test_beside_another_accelerator_the_device_waits_for_its_first_use():
    run("-c", """if True:
        import torch
        torch.xpu.device_count = lambda: 1
        import pypto
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert not torch.npu.is_available()
        assert (torch.ones(2).npu() + 1).tolist() == [2, 2] and torch.npu.is_available()
    """)  # fmt: skip


def test_torchs_operator_samples_agree_with_the_cpu(exhaustive):
    run(
        Path(__file__).with_name("sweep.py"), *([] if exhaustive else ["--every=19", "--samples=2"])
    )
