"""What all operators share: how they are found, called, traced and refused."""

import concurrent.futures
import contextlib
import subprocess
import sys

import pytest
import torch
from npu.operators import checks
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

import pypto
import torch_npu
from pypto.tools.checker import check

X, GAMMA = torch.randn(2, 3, 24, generator=torch.Generator().manual_seed(0)), torch.arange(24.0)


def norm(x, gamma):
    return torch_npu.npu_rms_norm(x, gamma)[0]


def formula(x, gamma):
    return x * (x.square().mean(-1, True) + 1e-6).rsqrt() * gamma


def assert_right(result, x=X, gamma=GAMMA):
    checks.close(result, formula(x.cpu().double(), gamma.cpu().double()), x.dtype)


FIRST_USES = {
    "by torch.ops": "found = torch.ops.npu.npu_swiglu.default(x)",
    "by torch_npu": "from torch_npu import npu_swiglu; found = npu_swiglu(x)",
    "in threads": """
import concurrent.futures, threading
names = ["npu_swiglu", "npu_rms_norm", "npu_fusion_attention", "scatter_update"] * 2
owners, barrier = [torch_npu] * 4 + [torch.ops.npu] * 4, threading.Barrier(8)
def use(owner, name):
    barrier.wait()
    getattr(owner, name)
    y = owner.npu_swiglu(x.clone().requires_grad_())
    y.sum().backward()
    return y.detach(), owner.npu_fused_infer_attention_score.out
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    found = [*pool.map(use, owners, names)][-1][0]
""",
    **{
        f"compiled, by {owner}": f"""
function = lambda x: {owner}.npu_swiglu(x)
found = torch.compile(function, fullgraph=True, backend="eager")(x)
"""
        for owner in ("torch_npu", "torch.ops.npu")
    },
}


@checks.slow
@pytest.mark.parametrize("way", FIRST_USES)
def test_operators_are_defined_at_their_first_use(way):
    program = f"""
import sys, torch, torch_npu
assert "torch_npu._operators.definition" not in sys.modules
x = torch.randn(3, 8)
{FIRST_USES[way]}
torch.testing.assert_close(found, torch.nn.functional.silu(x[:, :4]) * x[:, 4:])
for name in torch_npu._operators.names():
    assert getattr(torch_npu, name) is getattr(torch.ops.npu, name) or 'format' in name, name
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


@pytest.mark.parametrize("owner", [torch_npu, torch.ops.npu], ids=["torch_npu", "torch.ops"])
def test_an_unknown_name_is_no_attribute(owner):
    assert not hasattr(owner, "npu_no_such_operator")


@pytest.mark.parametrize(
    "call",
    [
        lambda x, g: torch_npu.npu_rms_norm(x, g, 1e-6),
        lambda x, g: torch_npu.npu_rms_norm(epsilon=1e-6, gamma=g, input=x),
        lambda x, g: torch.ops.npu.npu_rms_norm.default(x, g),
        lambda x, g: torch_npu.npu_rms_norm(x, torch.nn.Parameter(g), torch.tensor(1e-6)),
        lambda x, g: torch_npu.npu_rms_norm(torch._neg_view(-x), g),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_each_way_to_call(call, device):
    assert_right(call(X.to(device), GAMMA.to(device))[0])


@pytest.mark.parametrize("wrong", [None, 1.0, [GAMMA], GAMMA.numpy()])
def test_what_is_no_tensor_is_refused(wrong):
    with pytest.raises(RuntimeError, match="npu_rms_norm"):
        norm(X, wrong)


def test_modes_see_the_operator():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    with Watching():
        result = norm(X, GAMMA)
    assert seen == [torch.ops.npu.npu_rms_norm.default]
    assert_right(result)


def test_an_operator_without_a_derivative_says_so():
    x = X.clone().requires_grad_()
    y = torch_npu.npu_interleave_rope(x, GAMMA, GAMMA)
    with pytest.raises(Exception, match="npu_interleave_rope, which has no derivative"):
        y.sum().backward()


def test_a_gradient_has_no_gradient():
    x = X.clone().requires_grad_()
    (dx,) = torch.autograd.grad(norm(x, GAMMA).sum(), x, create_graph=True)
    with pytest.raises(Exception, match="no derivative"):
        dx.sum().backward()


def test_a_write_outdates_what_autograd_has_saved():
    query, key, weight = X.clone(), X.clone(), GAMMA.clone().requires_grad_()
    loss = (query * weight).sum()
    torch_npu.npu_apply_rotary_pos_emb(query, key, GAMMA, GAMMA)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_fake_tensors_get_no_guards_on_their_lengths():
    with FakeTensorMode(shape_env=(sizes := ShapeEnv())):
        batch, length = sizes.create_unbacked_symint(), sizes.create_unbacked_symint()
        x = torch.empty(batch, length, 24, device="npu")
        y, inverse = torch_npu.npu_rms_norm(x, torch.empty(24, device="npu"))
    assert [str(n) for n in (*y.shape, *inverse.shape)] == ["u0", "u1", "24", "u0", "u1", "1"]
    assert y.device == x.device and not sizes.guards


def test_meta_tensors():
    y = norm(X.to("meta"), GAMMA.to("meta"))
    assert y.is_meta and y.shape == X.shape


def test_an_exported_program_takes_any_length():
    class Model(torch.nn.Module):
        def forward(self, x):
            return norm(x, GAMMA)

    program = torch.export.export(Model(), (X,), dynamic_shapes=[{1: torch.export.Dim("n")}])
    assert_right(program.module()(x := torch.randn(2, 9, 24)), x)


@contextlib.contextmanager
def debugging():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYPTO_DEBUG", "1")
        yield


CONTEXTS = {
    "options": lambda: pypto.options(
        host_options={"compile_stage": pypto.CompStage.TENSOR_GRAPH},
        runtime_options={"run_mode": pypto.RunMode.SIM},
        verify_options={"enable_pass_verify": True},
        debug_options={"runtime_debug_mode": 4},
    ),
    "debugger": debugging,
    "checker": lambda: check("ascend910b", strict=True),
    "explain": pypto.explain,
    "profile": pypto.profile,
    "autocast": lambda: torch.autocast("npu", torch.bfloat16),
    "inference": torch.inference_mode,
    "profiler": torch.profiler.profile,
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_what_the_program_has_turned_on_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    width = 3 + list(CONTEXTS).index(name)  # a new one, so that the kernel is traced in there
    x, gamma = X[..., :width].contiguous().npu(), GAMMA[:width].npu()
    with CONTEXTS[name]():
        results = norm(x, gamma), norm(x, gamma)
    for result in *results, norm(x, gamma):
        assert_right(result, x, gamma)
    assert not list(tmp_path.iterdir())


def test_a_kernel_that_is_being_traced_may_call_an_operator():
    small = X[0, :, :13].contiguous(), GAMMA[:13]

    @pypto.jit
    def scaled(x: pypto.Tensor()):
        return x * norm(*small).sum().item()

    torch.testing.assert_close(scaled(GAMMA), GAMMA * formula(*small).sum())


def test_a_format_tag_pads_nothing():
    tagged = torch_npu.npu_format_cast(X.npu(), torch_npu.Format.FRACTAL_NZ)
    for x in tagged, X.npu(), tagged:
        assert_right(norm(x, GAMMA.npu()))


def test_threads_call_at_once():
    inputs = [torch.randn(k + 1, 3, 24) for k in range(32)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(norm, inputs, [GAMMA] * 32)):
            assert_right(result, x)
