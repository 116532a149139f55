"""Plain kernels in the graphs of `torch.compile`, `torch.export` and `make_fx`."""

import dataclasses
import gc
import io
import json
import shutil
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import pypto
import torch_npu
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import FeError, PyptoRtError
from pypto.runtime import captured

Rows = Tensor([DYNAMIC, STATIC])
SCALE = 2.0


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch._dynamo.reset()


@dataclasses.dataclass
class Config:
    scale: float
    dtype: pypto.DataType = pypto.DT_FP32


@pypto.jit
def affine(x: Rows, out: Rows, scale=2.0, bias: Tensor() = None):
    for i in pypto.loop(0, x.shape[0], 8):
        tile = x[i : i + 8, :] * scale
        out[i:, :] = tile if bias is None else tile + bias


@pypto.jit
def pairs(x: Rows, config, count: Tensor() = None):
    """Every second row, and the sum of each row."""
    halved = pypto.tensor([(x.shape[0] + 1) // 2, x.shape[1]], config.dtype)
    sums = pypto.tensor([x.shape[0], 1], x.dtype)
    for i in pypto.loop(x.shape[0]):
        sums[i:, :] = x[i : i + 1, :].sum(1, keepdim=True)
        if i % 2 == 0:
            halved[i // 2 :, :] = pypto.cast(x[i : i + 1, :] * config.scale, config.dtype)
    if count is not None:
        count[:] = count + 1.0
    return halved, sums


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.rand(4), requires_grad=False)
        self.register_buffer("count", torch.zeros(1))
        self.config = Config(3.0, pypto.DT_FP16)

    def forward(self, x):
        both = x.new_zeros(2, *x.shape)
        affine(x + 1, both[1], bias=self.bias, scale=0.5)
        affine(both[1], both[0])
        halved, sums = pairs(both[0], self.config, self.count)
        return halved + 1, sums + both[1]

    def expected(self, x):
        y = (x + 1) * 0.5 + self.bias
        return (y * 2 * 3)[::2].half() + 1, (y * 2).sum(1, keepdim=True) + y


def launches(graph):
    names = (str(node.target) for node in graph.nodes)
    return [name.split(".")[1] for name in names if name.startswith("openpto.")]


def compiled(function, backend="eager", **options):
    """The function as one graph, and the list of its compilations."""
    graphs = []

    def keep(module, inputs):
        result = torch._dynamo.lookup_backend(backend)(module, inputs)  # It may start over.
        graphs.append(module.graph)
        return result

    return torch.compile(function, backend=keep, **{"fullgraph": True} | options), graphs


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_one_compiled_graph_serves_all_sizes(compiler, exhaustive):
    if compiler == "inductor" and not (exhaustive and shutil.which("g++")):
        pytest.skip("slow, and needs a C++ compiler")
    function, graphs = compiled(model := Model(), compiler, dynamic=True)
    for rows in 5, 18, 3:
        assert_close(function(x := torch.rand(rows, 4)), model.expected(x))
    assert model.count.item() == 3
    assert list(map(launches, graphs)) == [["affine_rwr0", "affine_ww0", "pairs_rw2"]]


def exported(model, x, **options):
    shapes = [{0: torch.export.Dim("rows", min=3)}]
    return torch.export.export(model, (x,), dynamic_shapes=shapes, **options)


CAPTURES = {
    "export": lambda f, x: exported(f, x, strict=False).module(),
    "strict": lambda f, x: exported(f, x, strict=True).module(),
    "make_fx": lambda f, x: make_fx(f, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
}


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_a_captured_graph_holds_the_launches(capture):
    (model := Model())(x := torch.rand(6, 4))  # The kernels have launchers.
    module = capture(model, x)
    assert launches(module.graph) == ["affine_rwr0", "affine_ww0", "pairs_rw2"]
    assert_close(module(x := torch.rand(11, 4)), model.expected(x))


def test_a_saved_program_finds_its_kernels_by_name_and_meaning(monkeypatch):
    torch.export.save(exported(model := Model(), torch.rand(6, 4)), file := io.BytesIO())
    monkeypatch.setattr(captured, "_calls", {})
    module = torch.export.load(file).module()
    assert_close(module(x := torch.rand(9, 4)), model.expected(x))
    text = next(text for text in captured._calls if len(json.loads(text)["args"]) == 2)
    operator = torch.ops.openpto.affine_rwr0
    for change, error in [
        ({"program": "0"}, "computes the same"),
        ({"args": [["name", "a:b"]]}, "a:b"),
    ]:
        with pytest.raises(PyptoRtError, match=error):
            operator(x, x, x[0], json.dumps(json.loads(text) | change))


def test_fake_and_meta_tensors_give_the_shapes_of_results():
    with FakeTensorMode():
        fake = pairs(torch.empty(7, 4), Config(1.0, pypto.DT_BF16))
    meta = pairs(x := torch.empty(7, 4, device="meta"), Config(1.0, pypto.DT_BF16))
    for results, device in (fake, "cpu"), (meta, "meta"):
        kinds = [(x.shape, x.dtype, x.device.type) for x in results]
        assert kinds == [((4, 4), torch.bfloat16, device), ((7, 1), torch.float32, device)]
    with pytest.raises(FeError, match="only some arguments are on the device 'meta'"):
        affine(x, torch.empty(7, 4))


class Plain:
    def __init__(self, scale):
        self.scale = scale


class Named(NamedTuple):
    scale: float


@pypto.jit
def scaled(x: Tensor(), config):
    return x * config.scale


@pytest.mark.parametrize("kind", [Config, Plain, Named])
def test_a_configuration_may_be_given_or_made_in_the_graph(kind):
    function, _ = compiled(lambda x, given: scaled(scaled(x, given), kind(scale=given.scale + 1)))
    for scale in 2.0, 3.0:
        assert function(torch.ones(2), kind(scale=scale)).tolist() == [scale * (scale + 1)] * 2


def test_other_constants_reach_the_kernel():
    @pypto.jit
    def kernel(x: Tensor(), name, dtype, shape, *, extra=None, **rest):
        y = getattr(pypto, name)(x, rest["other"][0]).reshape(list(shape))
        return pypto.cast(y, pypto.DT_FP16) if dtype is torch.half and extra is None else y

    function, _ = compiled(
        lambda x: kernel(x, "mul", torch.half, x.T.shape, other=[3.0]), dynamic=True
    )
    for x in torch.rand(2, 3), torch.rand(4, 3):
        assert_close(function(x), (x * 3).reshape(3, -1).half())


def test_a_compiled_function_follows_what_its_kernel_reads():
    state = Plain(2.0)
    state.rows = 2

    @pypto.jit
    def kernel(x: Tensor()):
        return x[0 : state.rows] * state.scale

    function, graphs = compiled(lambda x: kernel(x).sum() / len(kernel(x)))
    for state.scale, state.rows, count in (2.0, 2, 1), (3.0, 2, 1), (4.0, 3, 2):
        assert (function(torch.ones(4)).item(), len(graphs)) == (state.scale, count)


def test_a_change_inside_the_compiled_function_reaches_the_kernel(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    table, layer, factor = {"scale": [1.0]}, Plain(1.0), 1.0

    @pypto.jit
    def kernel(x: Tensor(), layer):
        return x * (SCALE * table["scale"][0] * layer.scale * factor)

    def change_global(x):
        global SCALE
        SCALE = 3.0
        return kernel(x, layer)

    def change_item(x):
        table["scale"][0] = 5.0
        return kernel(x, layer)

    def change_attribute(x):
        layer.scale = 7.0
        return kernel(x, layer)

    def change_cell(x):
        nonlocal factor
        factor = 2.0
        return kernel(x, layer)

    changes = change_global, change_item, change_attribute, change_cell
    results = [compiled(f, fullgraph=False)[0](torch.ones(1)).item() for f in changes]
    assert results == [3, 15, 105, 210]


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_write_inside_the_compiled_function_reaches_a_kernel_that_reads_it_from_outside(make):
    table, constant = make(2), make(1)

    @pypto.jit
    def kernel(x: Tensor(), numbers):
        return x * float(numbers.scale[0])

    def change(x, numbers):
        table[0] += 1
        return kernel(x, numbers)

    function, _ = compiled(change, "aot_eager", fullgraph=False)
    changing = Plain(table[:1])
    assert [function(torch.ones(1), changing).item() for _ in range(2)] == [2, 3]
    assert compiled(change)[0](torch.ones(1), Plain(constant)).item() == 1


def test_a_graph_refuses_a_result_whose_shape_stems_from_padding():
    @pypto.jit
    def double(w: Tensor()):
        return w * 2.0

    whole, padded = (torch_npu.npu_format_cast(torch.ones(n, 8).npu(), 29) for n in (16, 20))
    function, _ = compiled(lambda w: double(w))
    assert function(whole).shape == (16, 8)
    with pytest.raises(PyptoRtError, match="padding of an NZ argument"):
        function(padded)


def test_a_kernel_that_counts_its_calls_breaks_the_graph():
    state = Plain(0)

    @pypto.jit
    def kernel(x: Tensor()):
        state.scale += 1
        return x * state.scale

    with pytest.raises(Unsupported, match="must run at each call"):
        compiled(lambda x: kernel(x) + 1)[0](torch.ones(1))
    function, _ = compiled(lambda x: kernel(x) + 1, fullgraph=False)
    assert [function(torch.ones(1)).item() for _ in range(2)] == [2, 3]


def test_an_exported_program_has_the_values_of_its_capture_or_raises():
    def twice(x, config):
        y = scaled(x, config)
        config.scale = 3.0
        return scaled(y, config)

    x = torch.ones(2)
    assert make_fx(lambda x: twice(x, Config(2.0)))(x)(x).tolist() == [6, 6]
    with pytest.raises(PyptoRtError, match="has changed since it was captured"):
        make_fx(lambda x: twice(x, Plain(2.0)))(x)(x)


def test_a_compiled_function_keeps_no_object_alive():
    function, _ = compiled(lambda x, layer: scaled(x, layer))
    reference = weakref.ref(layer := Plain(2.0))
    assert function(torch.ones(1), layer).item() == 2
    del layer
    gc.collect()
    assert reference() is None


def test_aliases_stay_aliases():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = x + 1.0
        out[:] = x * 2.0

    def function(x):
        y = x.clone()
        kernel(y[1], y[1])
        return y

    assert compiled(function, "aot_eager")[0](torch.ones(2, 1)).tolist() == [[1], [4]]


def test_a_mistake_is_reported_by_the_call():
    with pytest.raises(FeError, match="does not match the shape"):
        compiled(lambda x: affine(x + 1, x), fullgraph=False)[0](torch.ones(3))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_gradient_through_a_compiled_kernel_raises_when_it_is_needed(compiler):
    def function(x):
        affine(x, out := torch.empty(2, 2))
        return out + x, scaled(x, Named(2.0))

    function, _ = compiled(function, compiler)
    written, returned = function(leaf := torch.ones(2, 2, requires_grad=True))
    assert torch.autograd.grad(written.sum(), leaf, retain_graph=True)[0].tolist() == [[1, 1]] * 2
    for result in returned, function(leaf + 1)[0]:
        with pytest.raises(PyptoRtError, match="has no derivative"):
            result.sum().backward()


def test_a_returned_tuple_may_have_gaps():
    @pypto.jit
    def kernel(x: Tensor(), both):
        return None, x * 2.0, x * 3.0 if both else None

    def function(x):
        return kernel(x, False), kernel(x, True)

    x = torch.rand(2)
    for run in function, function, compiled(function)[0], make_fx(function)(x):
        assert_close(run(x), ((None, x * 2, None), (None, x * 2, x * 3)))


def test_strided_views_are_read_and_written():
    def function(x):
        out = x.new_zeros(4, 6)
        affine(x.T, out[:, 1:4])
        affine(x[:2], out.T[4:])
        return out

    expected = torch.zeros(4, 6)
    expected[:, 1:4], expected[:, 4:] = (x := torch.rand(3, 4)).T * 2, x[:2].T * 2
    assert_close(compiled(function, "aot_eager")[0](x), expected)


def test_a_kernel_that_only_asserts_is_not_dropped():
    @pypto.jit
    def validate(x: Tensor()):
        assert x[0] > 0, "not positive"

    function, _ = compiled(lambda x: (validate(x), x + 1)[1], "aot_eager")
    assert function(torch.tensor([1])).item() == 2
    with pytest.raises(PyptoRtError, match="not positive"):
        function(torch.tensor([0]))


def test_no_graph_holds_a_kernel_that_calls_the_host():
    @pypto.jit(verify_options={"enable_pass_verify": True})
    def show(x: Tensor()):
        pypto.pass_verify_print(x)

    with pytest.raises(FeError, match="prints or communicates"):
        make_fx(lambda x: show(x))(torch.ones(2))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_changing_float_is_guarded_only_if_it_decides_something(compiler):
    @pypto.jit
    def kernel(x: Tensor(), share, *, rate):
        assert rate > 0, "not positive"
        return x[0 : int(8 * share)] * (1 - rate)

    # The compilers of torch 2.11 fix a float that Python's arithmetic has touched.
    is_old = compiler != "eager" and torch.__version__ < "2.12"
    halved = (lambda rate: rate) if is_old else (lambda rate: rate / 2)
    function, graphs = compiled(lambda x, s, rate: kernel(x, s, rate=halved(rate)), compiler)
    x, counts = torch.rand(8, dtype=torch.double), []
    for share, rate in (0.5, 0.1), (0.5, 0.2), (0.5, 0.3), (0.25, 0.4), (0.25, 0.5), (0.75, 0.6):
        assert torch.equal(function(x, share, rate), x[: int(8 * share)] * (1 - halved(rate)))
        counts.append(len(graphs))
    assert counts == [1, 2, 2, 3, 3, 4]
    with pytest.raises(pypto.error.PyptoError, match="not positive"):
        function(x, 0.75, -1.0)


def test_a_changing_float_may_choose_a_path_with_other_tensors():
    @pypto.jit
    def descend(weights: Tensor(), velocity: Tensor(), count: Tensor(), momentum, share):
        if momentum:
            velocity[:] = velocity * momentum + 1.0
        weights[:] = weights - (velocity if momentum else 1.0)
        if share > 0.9:
            count[:] = count + 1.0

    function, _ = compiled(lambda *args: descend(*args), "aot_eager")
    ours, theirs = torch.zeros(2, 3, 4)
    for momentum, share in (0.9, 0.1), (0.8, 0.1), (0.0, 0.1), (0.5, 0.2), (0.5, 0.95):
        function(*ours, momentum, share)
        descend(*theirs, momentum, share)
        assert torch.equal(ours, theirs)


def test_a_call_without_a_graph_keeps_no_argument_alive():
    class Layer:
        scale, dtype = 2.0, pypto.DT_FP32

    reference, count = weakref.ref(layer := Layer()), len(captured._calls)
    assert pairs(torch.empty(7, 4, device="meta"), layer)[1].shape == (7, 1)
    del layer
    gc.collect()
    assert reference() is None and len(captured._calls) <= count


def test_an_error_of_a_launch_names_the_users_line_and_not_the_graphs():
    graph = make_fx(lambda x, out: affine(x, out))(torch.ones(2, 4), torch.ones(2, 4))
    with pytest.raises(FeError, match=r"(?s)elements overlap.*test_captured\.py"):
        graph(torch.ones(2, 4), torch.ones(4).expand(2, 4))
