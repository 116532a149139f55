"""Kernels among torch's graphs: a derivative or a captured graph is right, or there is an error."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pypto
from pypto import Tensor
from pypto.error import FeError, PyptoRtError

tracing = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def body(x: Tensor(), out: Tensor()):
    out[:] = x * 2.0


def recorded():
    def call(*tensors):
        pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))

    with pypto.function("body", x := Tensor([4]), out := Tensor([4])):
        body(x, out)
    return call


@pytest.fixture(params=["first", "repeated", "recorded", "debugged", "gpu"])
def double(request, monkeypatch):
    """`double(x, out)` for four floats, by each way that leads to a launch."""
    if request.param == "debugged":
        monkeypatch.setenv("PYPTO_DEBUG", "1")
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    if request.param == "first":
        return lambda x, out: pypto.jit(body)(x, out)
    kernel = recorded() if request.param == "recorded" else pypto.jit(body)
    kernel(torch.ones(4), torch.ones(4))
    return kernel


def leaf(size=4, device="cpu"):
    return torch.ones(size, device=device, requires_grad=True)


def raises_in_backward():
    return pytest.raises(PyptoRtError, match=r"(?s)custom_op.*test_graphs\.py")


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_gradient_cannot_pass_through_a_plain_kernel(double, device):
    x = leaf(device=device)
    for _ in range(2):
        double(hidden := x + 1, out := torch.empty(4, device=device))
        assert out.tolist() == [4] * 4
        with raises_in_backward():
            torch.autograd.grad((out + hidden).sum(), x)
    double(hidden := x + 1, out)
    assert torch.autograd.grad(hidden.sum(), x)[0].tolist() == [1] * 4


def test_calls_that_cut_no_graph_leave_no_node(double):
    double(leaf(), out := torch.empty(4))
    with torch.no_grad():
        double(leaf() + 1, out)
    double((leaf() + 1).detach(), out)
    assert not out.requires_grad


def test_only_a_tensor_that_is_read_counts_and_only_floats_get_a_node():
    @pypto.jit
    def kernel(x: Tensor(), unread: Tensor(), out: Tensor(), whole: Tensor()):
        out[:], whole[:] = x + 1.0, pypto.cast(x, pypto.DT_INT32)

    out, whole = torch.empty(4), torch.empty(4, dtype=torch.int32)
    kernel(torch.ones(4), leaf() + 1, out, whole)
    assert not out.requires_grad
    kernel(leaf() + 1, torch.ones(4), out, whole)
    assert out.requires_grad and not whole.requires_grad


def test_a_write_inside_a_graph_blocks_the_gradient_of_just_that_part(double):
    x = leaf(8)
    double(torch.ones(4), (y := x * 3)[:4])
    assert torch.autograd.grad(y[4:].sum(), x, retain_graph=True)[0].tolist() == [0] * 4 + [3] * 4
    with raises_in_backward():
        y.sum().backward()
    double(y := leaf() + 0, y)
    with raises_in_backward():
        y.sum().backward()


def test_the_chunks_of_one_buffer_can_be_written(double):
    for chunk in (buffer := torch.zeros(8)).chunk(2):
        double(leaf() + 1, chunk)
    assert buffer.tolist() == [4] * 8
    with raises_in_backward():
        buffer.sum().backward()


def test_a_leaf_that_is_computed_by_a_kernel_has_no_gradient(double):
    for write in lambda x: double(x, x), lambda x: double(v := x[:], v), lambda x: double(x + 0, x):
        write(x := leaf())
        assert x.tolist() == [2] * 4
        with raises_in_backward():
            x.sum().backward()
    torch.save(x, io.BytesIO())
    with torch.no_grad():
        x.fill_(1)
    x.sum().backward()


def test_a_kernel_may_initialise_and_update_a_weight(double):
    double(torch.ones(4), weight := leaf())
    for value in 2, 4, 8:
        weight.grad = None
        weight.square().sum().backward()
        assert weight.grad.tolist() == [2 * value] * 4
        double(weight, weight)


def doubled(kernel):
    def function(x):
        kernel(x, out := torch.zeros(4))
        return out + x

    return function


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_does_not_hide_the_cut(double, reentrant):
    y = checkpoint(doubled(double), leaf() + 1, use_reentrant=reentrant)
    with raises_in_backward():
        y.sum().backward()


@tracing
def test_an_autograd_function_may_call_kernels(double):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            double(x.contiguous(), out := torch.empty(4))
            return out

        backward = jvp = forward

    Double.apply((x := leaf()) + 1).sum().backward()
    assert x.grad.tolist() == [2] * 4
    with forward_ad.dual_level():
        y = Double.apply(forward_ad.make_dual(torch.ones(4), torch.ones(4)))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [2] * 4
    traced = torch.jit.trace(lambda x: Double.apply(x), torch.ones(4))
    assert traced(torch.full((4,), 3.0)).tolist() == [6] * 4


def test_a_tangent_is_not_dropped(double):
    with forward_ad.dual_level():
        double(torch.ones(4), torch.ones(4))
        dual = forward_ad.make_dual(torch.ones(4), torch.ones(4))
        for arguments in (dual, torch.ones(4)), (torch.ones(4), dual):
            with pytest.raises(FeError, match="has a tangent"):
                double(*arguments)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


CAPTURES = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "export": lambda f, x: torch.export.export(Module(f), (x,)).module(),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
}
TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x.expand(3, 4).contiguous()),
    "grad": lambda f, x: torch.func.grad(lambda t: f(t).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: torch.func.functionalize(lambda t: f(t.repeat(2)[4:]))(x),
}


@tracing
def test_a_captured_graph_holds_a_plain_kernel_or_there_is_an_error(double, request):
    is_recording = request.node.callspec.params["double"] == "recorded"
    for name, run in (CAPTURES | TRANSFORMS).items():
        if is_recording or name in ("jit.trace", *TRANSFORMS):
            with pytest.raises(FeError, match="custom_op"):
                run(doubled(double), torch.ones(4))
        else:
            assert_close(run(doubled(double), torch.ones(4))(x := torch.rand(4)), x * 3)


def test_a_mode_that_only_watches_lets_a_kernel_run(double):
    with FlopCounterMode(display=False):
        assert doubled(double)(torch.ones(4)).tolist() == [3] * 4


def test_torch_compile_keeps_the_error_for_a_gradient():
    compiled = torch.compile(doubled(pypto.jit(body)), backend="aot_eager")
    for value in 1.0, 2.0:
        assert compiled(torch.full((4,), value)).tolist() == [3 * value] * 4
    with raises_in_backward():
        compiled(leaf() + 1).sum().backward()


def test_torch_compile_does_not_trace_the_launch():
    @pypto.jit
    def first_row(x: Tensor(), out: Tensor()):
        out[:] = x[0:1, :]

    def model(x):
        first_row(x + 1, out := torch.empty(1, 4))
        return out

    assert torch.compile(model, backend="eager")(torch.ones(3, 4)).tolist() == [[2] * 4]


@pypto.jit
def both(x: Tensor(), twice: Tensor(), thrice: Tensor()):
    twice[:], thrice[:] = x * 2.0, x * 3.0


@pypto.jit
def twice_backward(grad_twice: Tensor(), grad_x: Tensor()):
    grad_x[:] = grad_twice * 2.0


@pypto.custom_op("graphs::multiples", both, backward=twice_backward)
def multiples(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x)


@pypto.custom_op("graphs::double_into", pypto.jit(body), mutates_args=["out"])
def double_into(x: torch.Tensor, out: torch.Tensor) -> None: ...


@tracing
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_graph_holds_an_operator(capture):
    graph = CAPTURES[capture](lambda x: multiples(x)[1], torch.ones(4))
    assert_close(graph(x := torch.rand(4)), x * 3)


eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(backend="aot_eager", fullgraph=True)], ids=["eager", "aot"]
)


@eager_and_compiled
def test_the_gradient_of_an_output_is_given_or_refused(wrap):
    function = wrap(lambda x: multiples(x))
    function(x := leaf())[0].sum().backward()
    assert x.grad.tolist() == [2] * 4
    with pytest.raises(PyptoRtError, match="no parameter 'grad_thrice'"):
        sum(function(x)).sum().backward()


@eager_and_compiled
def test_what_an_operator_mutates_has_no_gradient(wrap):
    y = wrap(doubled(double_into))(leaf())
    assert y.tolist() == [3] * 4
    with pytest.raises(PyptoRtError, match="what graphs::double_into mutated"):
        y.sum().backward()


@tracing
def test_an_operator_does_not_drop_a_tangent():
    with pytest.raises(FeError, match="has a tangent"):
        TRANSFORMS["jvp"](multiples, torch.ones(4))
    with forward_ad.dual_level(), pytest.raises(FeError, match="has a tangent"):
        multiples(forward_ad.make_dual(torch.ones(4), torch.ones(4)))


@tracing
def test_forward_mode_leaves_operators_alone_that_need_no_derivative_of_a_kernel():
    ones, index = torch.ones(4).npu(), torch.arange(4).npu()
    with forward_ad.dual_level():
        assert multiples(ones)[0].tolist() == [2] * 4
        y = ones.scatter(0, index, forward_ad.make_dual(ones, ones * 3))
        assert forward_ad.unpack_dual(y).tangent.tolist() == [3] * 4


def test_mutates_args_may_be_unknown():
    @pypto.custom_op("graphs::unknown", pypto.jit(body), mutates_args="unknown")
    def into(x: torch.Tensor, out: torch.Tensor) -> None: ...

    into(torch.ones(1).expand(4), (out := torch.zeros(4, 2))[:, 0])
    assert out.tolist() == [[2, 0]] * 4
