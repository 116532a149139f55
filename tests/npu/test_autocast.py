"""Autocast on the npu, against torch's own for CUDA, which runs on fake tensors."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_npu  # noqa: F401

CUDAS = [
    name.removeprefix("aten::")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    if not any(
        word in name for word in ("cudnn", "miopen", "flash_attention", "torchvision", "name")
    )
]
SAMPLES = {"int": 1, "float": 1.0, "number": 1, "bool": False, "str": "i", "List[int]": [1]}


class Casts(TorchDispatchMode):
    """Stops the operator at its first step after the casts."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype):
            self.seen.add(kwargs.get("dtype") or args[1])
        elif op is not torch.ops.prim.device.default:
            self.seen |= {x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)}
            raise StopIteration
        return op(*args, **kwargs)


def casts(name, device, dtypes):
    """The dtypes that autocast asks for, if the first tensor has one dtype and the rest another."""
    base, _, variant = name.partition(".")
    op, args = getattr(getattr(torch.ops.aten, base), variant or "default"), []
    with torch.inference_mode(), FakeTensorMode():  # so that composite operators stay whole
        for parameter in op._schema.arguments:
            kind = str(parameter.type).replace("Optional[Tensor]", "Tensor")
            if not parameter.has_default_value():
                tensor = torch.empty(1, dtype=dtypes[bool(args)], device=device)
                args.append({"Tensor": tensor, "List[Tensor]": [tensor], **SAMPLES}.get(kind))
        args = [[] if x is None and base == "index_put" else x for x in args]
        torch.set_autocast_enabled(device, True)
        try:
            with Casts() as mode, contextlib.suppress(StopIteration):
                op(*args)
        except RuntimeError as error:
            return "unsafe to autocast" in str(error) or error
        finally:
            torch.set_autocast_enabled(device, False)
    return mode.seen


@pytest.mark.parametrize("first", [torch.float16, torch.float32])
@pytest.mark.parametrize("rest", [torch.float16, torch.float32])
def test_each_operator_is_cast_as_on_cuda(first, rest):
    torch.npu.init()
    # CUDA's `norm` asks for FP32 even where it has it.
    names = [x for x in CUDAS if first == torch.float16 or not x.startswith("norm.")]
    expected = {name: casts(name, "cuda", (first, rest)) for name in names}
    assert {name: casts(name, "npu", (first, rest)) for name in names} == expected
    assert expected["mm"] == ({torch.float16} if torch.float32 in (first, rest) else set())


def test_autocast_takes_keywords_and_leaves_what_is_not_its_own():
    x = torch.randn(4, 4).npu()
    with torch.autocast("npu", torch.bfloat16):
        low = F.linear(x, weight=x, bias=x[0])
        assert low.dtype == torch.bfloat16 and low.softmax(0).dtype == torch.float32
        assert low.softmax(0, dtype=torch.bfloat16).dtype == torch.bfloat16
        assert low.sum(dtype=torch.float16).dtype == torch.float16
        assert (x.double() @ x.double()).dtype == torch.float64
        assert (x.cpu() @ x.cpu()).dtype == torch.float32 and x.long().sum().dtype == torch.int64
        assert torch.nn.LSTM(4, 4).npu()(x)[0].dtype == torch.bfloat16


def test_a_weight_is_lowered_once_in_a_region():
    layer, x = torch.nn.Linear(256, 256, bias=False).npu(), torch.ones(1, 256).npu().half()
    with torch.autocast("npu"):
        with torch.no_grad():
            layer(x)
        before = torch.npu.memory_allocated()
        loss = sum(layer(x.requires_grad_()).sum() for _ in range(50))
        assert torch.npu.memory_allocated() - before < layer.weight.nbytes
    loss.backward()
    assert torch.equal(layer.weight.grad.cpu(), torch.full((256, 256), 50.0))
    layer.weight.data.zero_()
    with torch.autocast("npu"):
        assert not layer(x).any()
