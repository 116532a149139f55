"""Kernels as `torch.library` operators."""

import contextlib
import copy
import pickle
import shutil

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import FeError

Rows = Tensor([DYNAMIC, ...])


@pypto.jit
def norm_kernel(x: Rows, weight: Tensor(), out: Rows, inverse: Rows, eps: float):
    for i in pypto.loop(0, x.shape[0], 8):
        tile = x[i : i + 8, :]
        scale = pypto.rsqrt(pypto.sum(tile * tile, -1, keepdim=True) / x.shape[1] + eps)
        inverse[i:, :] = scale
        out[i:, :] = tile * scale * weight


@pypto.jit
def norm_backward(
    x: Rows, weight: Tensor(), inverse: Rows, grad_out: Rows, grad_x: Rows, grad_weight: Tensor()
):
    for i in pypto.loop(0, x.shape[0], 8):
        scale, incoming = inverse[i : i + 8, :], grad_out[i : i + 8, :]
        unit, scaled = x[i : i + 8, :] * scale, incoming * weight
        mean = pypto.sum(scaled * unit, -1, keepdim=True) / x.shape[1]
        grad_x[i:, :] = (scaled - unit * mean) * scale
        grad_weight[:] = grad_weight + pypto.sum(incoming * unit, 0, keepdim=True)


@pypto.custom_op("test::norm", norm_kernel, backward=norm_backward)
def norm(
    x: torch.Tensor, weight: torch.Tensor, *, eps: float = 0.01
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), x.new_empty(x.shape[0], 1)


def eager_norm(x, weight, eps=0.01):
    return (nn.functional.rms_norm(x, x.shape[1:], weight[0], eps),)


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(4, 16), nn.Linear(16, 1), norm
        self.weight = nn.Parameter(torch.rand(1, 16) + 0.5)

    def forward(self, x):
        return self.last(self.norm(self.first(x), self.weight, eps=0.5)[0].relu())


def twins():
    model = copy.deepcopy(twin := Model(eager_norm))
    model.norm = norm
    return model, twin


def gradients(model, x):
    return [g.cpu() for g in torch.autograd.grad(model(x).square().sum(), [*model.parameters()])]


def test_opcheck_passes_on_a_strided_argument():
    @pypto.jit
    def scale(x: Rows, out: Rows, by: float):
        for i in pypto.loop(0, x.shape[0], 8):
            out[i:, :] = x[i : i + 8, :] * by

    def backward(grad_out, grad_x, by):
        scale(grad_out, grad_x, by)

    @pypto.custom_op("test::scale", scale, backward=backward)
    def scaled(x: torch.Tensor, *, by: float) -> torch.Tensor:
        return torch.empty_like(x)

    x = torch.randn(16, 11).T.requires_grad_()
    assert set(torch.library.opcheck(scaled, (x,), {"by": 0.1}).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_gradients_are_those_of_the_eager_twin(device):
    (model, twin), x = twins(), torch.randn(21, 4)
    assert_close(gradients(model.to(device), x.to(device)), gradients(twin, x))


def test_a_model_trains():
    model, x = Model(norm), torch.randn(64, 4)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(loss := (model(x) - x[:, :1].abs()).square().mean())
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_model_compiles_as_one_graph(compiler, exhaustive):
    if compiler == "inductor" and not (exhaustive and shutil.which("g++")):
        pytest.skip("slow, and needs a C++ compiler")
    model, twin = twins()
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
    for x in torch.randn(21, 4), torch.randn(9, 4):
        assert_close(gradients(compiled, x), gradients(twin, x))


@pypto.jit
def increase(total: Tensor(), x: Tensor()):
    total[:] = total + x


def test_a_mutated_argument_must_be_declared():
    def signature(total: torch.Tensor, x: torch.Tensor) -> None: ...

    total, x = torch.zeros(4, 2), torch.ones(4)
    declared = pypto.custom_op("test::increase", increase, mutates_args=["total"])(signature)
    declared(total[:, 1], x)
    assert total.tolist() == [[0, 1]] * 4
    with pytest.raises(FeError, match="writes to 'total', which is not in mutates_args"):
        pypto.custom_op("test::undeclared", increase)(signature)(torch.zeros(4), x)


def test_kernels_that_do_not_fit_the_operator_are_refused():
    def one_output(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return torch.empty_like(x)

    x, weight = torch.ones(2, 16), torch.ones(1, 16, requires_grad=True)
    with pytest.raises(FeError, match=r"allocates 1 outputs.*\['out', 'inverse'\]"):
        pypto.custom_op("test::short", norm_kernel)(one_output)(x, weight, 0.1)
    with pytest.raises(FeError, match="backward kernel of test::odd"):
        pypto.custom_op("test::odd", norm_kernel, backward=increase)(one_output)
    partial = pypto.custom_op("test::partial", lambda x, out: 0, backward=lambda grad_x: 0)
    with pytest.raises(FeError, match="no parameter 'grad_weight'"):
        partial(one_output)(x, weight, 0.1).sum().backward()


Row = Tensor([pypto.STATIC])


@pypto.jit
def affine_gradients(x: Rows, weight: Row, grad_output: Rows, scale, bias: Row = None):
    grad = grad_output * scale
    gradients = grad * weight, (grad * x).sum(0, keepdim=True)
    return gradients if bias is None else (*gradients, grad.sum(0))


@pypto.custom_op("test::returning", backward=affine_gradients)
@pypto.jit
def returning(x: Rows, weight: Row, scale=2.0, *, bias: Row | None = None):
    return (x * weight if bias is None else x * weight + bias) * scale


@pypto.jit
def affine_into(x: Rows, weight: Row, scale, bias: Row = None, out: Rows = None):
    out[:] = (x * weight if bias is None else x * weight + bias) * scale


absences = []


@pypto.jit
def write_gradients(
    x: Rows,
    weight: Row,
    grad_out: Rows,
    grad_x: Rows,
    grad_weight: Row | None,
    grad_bias: Row | None,
    scale,
):
    absences.append((grad_weight is None, grad_bias is None))
    grad_x[:] = (grad := grad_out * scale) * weight
    if grad_weight is not None:
        grad_weight[:] = (grad * x).sum(0)
    if grad_bias is not None:
        grad_bias[:] = grad.sum(0)


@pypto.custom_op("test::writing", affine_into, backward=write_gradients)
def writing(
    x: torch.Tensor, weight: torch.Tensor, scale: float = 2.0, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.empty_like(x)


def eager_affine(x, weight, scale=2.0, bias=None):
    return (x * weight + (0 if bias is None else bias)) * scale


both_styles = pytest.mark.parametrize("op", [returning, writing], ids=["returning", "writing"])


@both_styles
@pytest.mark.parametrize("has_bias", [False, True])
def test_gradcheck_passes_in_fp64(op, has_bias):
    shapes = [(3, 2), (2,), (2,)][: 2 + has_bias]
    inputs = [torch.rand(shape, dtype=torch.double, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda x, w, b=None: op(x, w, bias=b), inputs)


def test_an_optional_gradient_is_absent_unless_it_is_needed():
    x, weight, bias = torch.rand(3, 5, requires_grad=True), torch.rand(5), torch.rand(5)
    absences.clear()
    writing(x, weight).sum().backward()
    writing(x, weight, 2.0, bias).sum().backward()
    writing(x, weight, 2.0, bias.requires_grad_()).sum().backward()
    assert absences == [(True, True), (True, False)]
    assert_close((x.grad, bias.grad), (weight.expand(3, 5) * 6, torch.full((5,), 6.0)))


@both_styles
def test_an_operator_with_an_optional_tensor_trains_in_a_compiled_graph(op):
    def loss(op, x, weight, bias):
        return op(op(x, weight), weight, 0.5, bias=bias).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    inputs = [torch.rand(shape, requires_grad=True) for shape in ((3, 5), 5, 5)]
    found, expected = compiled(op, *inputs), loss(eager_affine, *inputs)
    assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs))


class Seen(torch.Tensor):
    calls: list = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function)
        return super().__torch_function__(function, types, args, kwargs)


def note(self, function, types, args=(), kwargs=None):
    Seen.calls.append(function)
    return function(*args, **kwargs or {})


def test_whatever_watches_sees_the_operator():
    x, weight, operator = torch.rand(3, 5), torch.rand(5), torch.ops.test.returning.default
    for mode, given in [
        (type("Mode", (TorchFunctionMode,), {"__torch_function__": note})(), x),
        (type("Mode", (TorchDispatchMode,), {"__torch_dispatch__": note})(), x),
        (contextlib.nullcontext(), x.as_subclass(Seen)),
    ]:
        Seen.calls.clear()
        with mode:
            returning(given, weight)
        assert Seen.calls[0] is operator
    with torch.profiler.profile() as profile:
        returning(x, weight)
    assert "test::returning" in [event.name for event in profile.events()]
    assert returning(x.to("meta"), weight.to("meta")).shape == (3, 5)
    assert_close(returning(torch._neg_view(x), weight), x * weight * -2)


@both_styles
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_unwatched_call_needs_no_dispatcher(op, mode, monkeypatch):
    monkeypatch.setattr(op, "_record", None)
    monkeypatch.setattr(op, "_backend_fns", None)
    x, weight = torch.rand(3, 5), nn.Parameter(torch.rand(5))
    with mode():
        found, expected = op(x + 1, weight, scale=3), eager_affine(x + 1, weight, 3)
    assert_close(found, expected)
    assert found.requires_grad == expected.requires_grad


def test_what_is_registered_later_takes_effect():
    @pypto.custom_op("test::later", backward=lambda grad_y: grad_y)
    @pypto.jit
    def op(x: Tensor()):
        return x * 2.0

    x = torch.ones(2)
    op.register_autograd(lambda ctx, grad: grad * 5)
    assert torch.autograd.grad(op(x.requires_grad_()).sum(), x)[0].tolist() == [5, 5]
    op.register_autocast("cpu", torch.bfloat16)
    with torch.autocast("cpu"):
        assert op(x).dtype is torch.bfloat16
    op.register_kernel("cpu", lambda x: x * 7)
    assert op(x.detach()).tolist() == [7, 7]


def test_a_function_that_calls_kernels_can_be_the_operator():
    @pypto.jit
    def both(x: Rows):
        return x * 2.0, pypto.exp(x)

    def backward(x, power, grad_twice, grad_power):
        return grad_twice * 2 + grad_power * power

    @pypto.custom_op("test::function", backward=backward)
    def op(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        twice, power = (y.view(x.shape) for y in both(x.flatten(0, 1)))
        return twice, power

    x = torch.rand(2, 3, 4, requires_grad=True)
    for run in op, torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True):
        assert_close(torch.autograd.grad(sum(run(x)).sum(), x)[0], 2 + x.exp())


def test_results_and_gradients_that_do_not_fit_are_refused():
    @pypto.jit
    def product(x: Tensor(), y: Tensor()):
        return x * y

    @pypto.jit
    def largest(x: Tensor()):
        return pypto.topk(x, 1)

    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    for backward, text in [
        (lambda y, grad_out: grad_out * y, "'y' requires a gradient, but .* returns none"),
        (lambda grad_out: (grad_out[:1], grad_out), r"of shape \[1\] for 'x'"),
        (lambda grad_out: (grad_out,) * 3, "returns 3 gradients"),
    ]:
        with pytest.raises(FeError, match=text):
            pypto.custom_op("test::product", backward=backward)(product)(x, y).sum().backward()
    with pytest.raises(FeError, match=r"must return 1 tensors, but returns 2\nhelp: annotate"):
        pypto.custom_op("test::largest")(largest)(torch.ones(2))
    with pytest.raises(FeError, match="not an operator yet"):
        pypto.custom_op("test::product", product)(x, y)

    def itself(x: torch.Tensor) -> torch.Tensor:
        return x

    with pytest.raises(FeError, match="shares memory with an argument"):
        pypto.custom_op("test::itself", lambda out: None)(itself)(torch.ones(2))


def test_a_backward_kernel_may_return_none_for_an_argument():
    @pypto.jit
    def backward(mask: Row, grad_y: Rows):
        return None, grad_y * mask

    @pypto.custom_op("test::masked", backward=backward)
    @pypto.jit
    def masked(mask: Row, x: Rows):
        return x * mask

    mask, x = torch.rand(4), torch.rand(3, 4, requires_grad=True)
    for _ in range(2):
        assert_close(torch.autograd.grad(masked(mask, x).sum(), x)[0], mask.expand(3, 4))
    with pytest.raises(FeError, match="'mask' requires a gradient"):
        masked(mask.requires_grad_(), x).sum().backward()


def test_a_kernel_gets_its_arguments_where_they_lie():
    def kernel(x, out):
        addresses.append(x.data_ptr())
        affine_into(x, torch.ones(4), 2.0, None, out)

    @pypto.custom_op("test::in_place", kernel)
    def op(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    for x in torch.rand(3, 8)[:, 4:], torch.rand(4, 3).T:
        addresses = []
        assert_close(op(x).view(-1), x.flatten() * 2)
        assert addresses == [x.data_ptr()]


def test_the_constants_of_a_kernel_get_the_types_of_their_annotations_or_defaults():
    @pypto.jit
    def kernel(x: Tensor(), by, dtype=torch.half, shape: list[int] = None):  # noqa: RUF013
        y = pypto.cast(x * by, pypto.DT_FP16 if dtype is torch.half else pypto.DT_BF16)
        return y.reshape(shape) if shape else y

    op, x = pypto.custom_op("test::constants")(kernel), torch.rand(4)
    for call in op, torch.ops.test.constants:
        assert_close(call(x, 2), (x * 2).half())
        assert_close(call(x, 0.5, torch.bfloat16, (2, 2)), (x / 2).bfloat16().view(2, 2))
    with pytest.raises(FeError, match=r"Parameter dtype has .*unsupported"):
        pypto.custom_op("test::unsupported")(pypto.jit(lambda dtype=pypto.DT_FP32: None))


def test_a_module_that_holds_an_operator_is_copied_and_pickled():
    @pypto.custom_op("test::held")
    @pypto.jit
    def held(x: Rows):
        """Doubles."""
        return x * 2.0

    (module := nn.Module()).op = held
    assert copy.deepcopy(module).op is pickle.loads(pickle.dumps(module)).op is held
    assert (held.__name__, held.__doc__) == ("held", "Doubles.")


def test_a_backward_kernel_cannot_mistake_one_result_for_another():
    def flipping(x: Rows, flips=False):
        u, v = x * 2.0, x * 3.0
        return (v, u) if flips else (u, v)

    def converting(x: Rows):
        u, v = x * 2.0, x * 3.0
        return v.float(), u.float()

    for kernel in flipping, converting:
        with pytest.raises(FeError, match=r"returns '[uv]' in another place"):
            pypto.custom_op("test::pair", backward=lambda grad_u, grad_v: grad_u)(pypto.jit(kernel))


def test_an_undeclared_write_is_refused_in_a_graph_for_inference():
    @pypto.custom_op("test::undeclared")
    @pypto.jit
    def undeclared(x: Rows):
        x[:] = x + 1.0
        return x * 2.0

    with torch.inference_mode(), pytest.raises(FeError, match="'x', which is not in mutates_args"):
        make_fx(lambda x: undeclared(x), tracing_mode="fake")(torch.ones(2, 4))


def test_compiled_autograd_takes_the_node_of_a_plain_call():
    @pypto.custom_op("test::tripled", backward=lambda grad_y: grad_y * 3.0)
    @pypto.jit
    def tripled(x: Rows):
        return x * 3.0

    loss = tripled(x := torch.ones(2, 4, requires_grad=True)).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch._dynamo.reset()
    assert_close(x.grad, torch.full((2, 4), 3.0))
