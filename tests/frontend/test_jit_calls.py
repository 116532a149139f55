"""Calling a jit kernel: arguments, caching and errors."""

import collections
import dataclasses
import functools
import pickle
import sys
import threading
import traceback
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.error import FeError
from pypto.frontend.parser.entry import JitCallableWrapper

pytestmark = pytest.mark.usefixtures("backend")

SCALE = 2.0
SETTINGS = {"scale": 2.0}
SIZES = [2]
holder = types.ModuleType("holder")
holder.scale = 2.0


def probe(annotation):
    """A kernel that does nothing, and the shapes that it has been traced for."""
    seen = []

    @pypto.jit
    def kernel(x: annotation, value=None):
        seen.append([size if isinstance(size, int) else None for size in x.shape])

    return kernel, seen


@pytest.mark.parametrize(
    ("annotation", "shape"),
    [
        (Tensor([4, 8], DT_FP32), [4, 8]),
        (Tensor((DYNAMIC, 8), DT_FP32), [None, 8]),
        (Tensor([pypto.DYN, STATIC]), [None, 8]),
        (Tensor([4, -1]), [4, None]),
        (Tensor([pypto.frontend.dynamic("n"), ...]), [None, 8]),
        (Tensor([DYNAMIC, ...]), [None, 8]),
        (Tensor(), [4, 8]),
        (Tensor([], DT_FP32), [4, 8]),
        (Tensor([...], DT_FP32), [4, 8]),
        (Tensor(dtype=DT_FP32), [4, 8]),
        (Tensor[...], [4, 8]),
        (Tensor[(4, 8)], [4, 8]),
        (Tensor["x", DT_FP32, [DYNAMIC, 8], {"format": pypto.TileOpFormat.TILEOP_ND}], [None, 8]),
        (Tensor, [4, 8]),
    ],
)
def test_what_an_annotation_lets_the_kernel_see(annotation, shape):
    kernel, seen = probe(annotation)
    assert kernel(torch.zeros(4, 8)) is None
    assert seen == [shape]


def test_annotations_may_be_strings_that_name_a_factorys_variables():
    def factory(width):
        @pypto.jit
        def kernel(x: "Tensor([width], DT_FP32)", unused: "Unknown" = 0):  # noqa: F821
            x[:] = x + 1.0

        return kernel

    factory(3)(x := torch.zeros(3))
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(FeError, match="does not match the shape"):
        factory(4)(x)


@pytest.mark.parametrize(
    ("args", "kwargs", "text"),
    [
        ((), {}, "missing"),
        ((torch.zeros(4, 8), 1, 2), {}, "too many"),
        ((torch.zeros(4, 8),), {"other": 1}, "other"),
        (([[0.0] * 8] * 4,), {}, "torch tensor"),
        ((torch.zeros(4, 8), torch.zeros(1)), {}, "not annotated"),
        ((torch.zeros(32),), {}, "shape"),
        ((torch.zeros(4, 9),), {}, "does not match the shape"),
        ((torch.zeros(4, 8).half(),), {}, "does not match the dtype"),
        ((torch.zeros(4, 8).to_sparse(),), {}, "not all tensors are contiguous"),
    ],
)
def test_bad_arguments_are_refused_even_after_a_good_call(args, kwargs, text):
    kernel, _ = probe(Tensor([DYNAMIC, 8], DT_FP32))
    kernel(torch.zeros(4, 8))
    with pytest.raises(FeError, match=text):
        kernel(*args, **kwargs)


def test_tensor_parameters_come_first():
    @pypto.jit
    def kernel(scale, x: Tensor()):
        pass

    with pytest.raises(FeError, match="must come before"):
        kernel(1.0, torch.zeros(1))


def test_arguments_may_be_keywords_wrapped_or_the_same_tensor():
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC]), out: Tensor([DYNAMIC]), *, scale=2.0):
        out[0:] = x[0:4] * scale

    x = torch.ones(3)
    for _ in range(2):
        kernel(x, x)
        kernel(x, scale=3.0, out=x)
        kernel(pypto.from_torch(x), x)
    assert x.tolist() == [144] * 3


def test_only_static_sizes_and_dtypes_recompile():
    kernel, seen = probe(Tensor([DYNAMIC, STATIC]))
    for _ in range(2):
        for shape in [(1, 8), (0, 8), (5, 8), (5, 9)]:
            kernel(torch.zeros(shape))
        kernel(torch.zeros(5, 9).half())
    assert seen == [[None, 8], [None, 9], [None, 9]]


@dataclasses.dataclass
class Config:
    scale: float


class Opaque:
    def __init__(self, scale):
        self.scale, self.itself = scale, self


def test_compile_time_values_are_compared_by_type_and_contents():
    def values():
        containers = [[1], (1,), [1.0], {"a": [1]}, {"a": [2]}, np.arange(2000), -np.arange(2000)]
        return [1, 1.0, True, "1", None, 0.0, -0.0, *containers, Config(1), Opaque(1), Opaque(2)]

    seen = []

    @pypto.jit
    def kernel(x: Tensor(), value):
        seen.append(value.scale if isinstance(value, Config | Opaque) else repr(value))

    for value in values() + values():
        kernel(torch.zeros(1), value)
    assert len(seen) == len(values())


@pytest.mark.parametrize("kind", [Config, Opaque])
def test_changing_a_field_of_an_argument_recompiles(kind):
    @pypto.jit
    def kernel(x: Tensor(), config):
        x[:] = x * config.scale

    x, config = torch.ones(1), kind(2.0)
    kernel(x, config)
    config.scale = 5.0
    kernel(x, config)
    assert x.item() == 10


def scaled(x):
    return x * SCALE


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "SCALE", 6.0),
        lambda patch: patch.setitem(globals(), "scaled", lambda x: x * 6.0),
        lambda patch: patch.setattr(scaled, "__code__", (lambda x: x * 6.0).__code__),
        lambda patch: patch.setitem(SETTINGS, "scale", 6.0),
        lambda patch: patch.setattr(holder, "scale", 6.0),
        lambda patch: SIZES.extend([0, 0]),
        lambda patch: patch.setattr(pypto.platform, "npuarch", "DAV_3510"),
    ],
)
def test_a_call_never_runs_a_stale_kernel(change, monkeypatch):
    monkeypatch.setitem(globals(), "SIZES", [2])

    @pypto.jit
    def kernel(out: Tensor()):
        chip = 3 if pypto.platform.npuarch == "DAV_3510" else 1
        out[:] = scaled(pypto.ones(1)) * SETTINGS["scale"] * holder.scale * len(SIZES) * chip

    kernel(out := torch.zeros(1))
    assert out.item() == 8
    change(monkeypatch)
    kernel(out)
    assert out.item() == 24


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls = 2.0, 0

    def forward(self, x):
        return x * self.scale

    def __call__(self, x):
        return self.forward(x)

    @property
    def factor(self):
        return self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


def times_scale(x, owner):
    return x * owner.scale


def ways_to_read(layer, slotted, array, tensor):
    layers, named, parent, method = [layer], {"a": layer}, torch.nn.Module(), layer.forward
    parent.child, stack = layer, torch.nn.Sequential(layer)
    by_default, bound = (
        lambda x, by=layer: x * by.scale,
        functools.partial(times_scale, owner=layer),
    )
    return {
        "method": lambda x: layer.forward(x),
        "bound method": lambda x: method(x),
        "call": lambda x: layer(x),
        "property": lambda x: x * layer.factor,
        "argument": lambda x: times_scale(x, layer),
        "list": lambda x: x * layers[0].scale,
        "dict": lambda x: x * sum(item.scale for item in named.values()),
        "submodule": lambda x: x * parent.child.scale,
        "getattr": lambda x: x * getattr(layer, "scale", 1.0),
        "default": lambda x: by_default(x),
        "partial": lambda x: bound(x),
        "module list": lambda x: x * stack[0].scale,
        "sequential": lambda x: stack(x),
        "slot": lambda x: x * slotted.scale,
        "array": lambda x: x * array[0],
        "tensor": lambda x: x * tensor.item(),
    }


@pytest.mark.parametrize("way", ways_to_read(Layer(), None, None, None))
def test_a_change_inside_an_object_recompiles_only_if_it_could_have_been_read(way):
    layer, slotted, array, tensor = Layer(), Slotted(), np.full(3, 2.0), torch.full([1], 2.0)
    read, traces = ways_to_read(layer, slotted, array, tensor)[way], []

    @pypto.jit
    def kernel(out: Tensor()):
        traces.append(way)
        out[:] = read(pypto.ones(1))

    out = torch.zeros(1)
    for scale in 2.0, 2.0, 3.0, 3.0:
        layer.scale = slotted.scale = array[0] = tensor[0] = scale
        layer.calls += 1
        kernel(out)
        assert out.item() == scale
    assert len(traces) == 2


class Attributes(dict):
    __getattr__ = dict.__getitem__


def activated(owner):
    return owner.activation(2.0)


def configured(**fields):
    vars(made := Opaque(2.0)).update(fields)
    return made


CHANGES = {
    "a field appears": (
        configured,
        lambda c: getattr(c, "cap", 2.0),
        lambda c: setattr(c, "cap", 3.0),
    ),
    "asdict": (
        lambda: Config(2.0),
        lambda c: sum(dataclasses.asdict(c).values()),
        lambda c: setattr(c, "scale", 3.0),
    ),
    "function": (
        lambda: configured(activation=abs),
        activated,
        lambda c: setattr(c, "activation", lambda x: x + 1),
    ),
    "dict of attributes": (
        lambda: Attributes(scale=2.0),
        lambda c: c.scale,
        lambda c: c.update(scale=3.0),
    ),
    "wrapped dict": (
        lambda: collections.UserDict(a=2.0),
        lambda c: c["a"],
        lambda c: c.update(a=3.0),
    ),
    "set": (lambda: {1, 2}, len, lambda c: c.add(5)),
    "deque": (lambda: collections.deque([2.0]), lambda c: c[-1], lambda c: c.append(3.0)),
    "empty tensor": (lambda: [torch.zeros(0), torch.tensor(1)], len, lambda c: c.append(0)),
}


@pytest.mark.parametrize(("make", "read", "change"), CHANGES.values(), ids=CHANGES)
def test_other_kinds_of_settings_recompile(make, read, change):
    settings, out = make(), torch.zeros(1)

    @pypto.jit
    def kernel(out: Tensor()):
        out[:] = pypto.ones(1) * read(settings)

    kernel(out)
    assert out.item() == 2
    change(settings)
    kernel(out)
    assert out.item() == 3


def test_counters_of_the_trace_and_buffers_that_are_only_measured_do_not_recompile():
    class Engine:
        def __init__(self):
            self.traces, self.buffer = 0, torch.zeros(3)

        def length(self):
            self.traces += 1
            return self.buffer.shape[0]

    engine = Engine()

    @pypto.jit
    def kernel(x: Tensor()):
        x[:] = x + engine.length()

    tensors = torch.zeros(1), torch.zeros(2)
    for x in tensors * 3:
        kernel(x)
        engine.buffer.add_(1)
    assert engine.traces == 2 and torch.cat(tensors).tolist() == [9] * 3


def test_a_counter_that_the_program_sets_recompiles():
    settings = configured(layer=0)

    @pypto.jit
    def kernel(out: Tensor()):
        settings.layer += 1
        out[:] = pypto.ones(1) * settings.layer

    kernel(out := torch.zeros(1))
    settings.layer = 4
    kernel(out)
    assert out.item() == 5


def test_what_only_the_owners_forward_uses_does_not_recompile():
    class Owner(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.steps, self.unready = 2.0, 0, torch.nn.LazyLinear(3)
            self.kernel = pypto.jit(self.make())

        def make(self):
            def kernel(x: Tensor()):
                traces.append(self.unready)
                x[:] = times_scale(x, self)

            return kernel

        def forward(self, x):
            self.steps += 1
            self.kernel(x)

    owner, traces, x = Owner(), [], torch.ones(1)
    for _ in range(3):
        owner(x)
    assert (x.item(), len(traces)) == (8, 1)


def test_a_default_that_gets_overridden_and_a_global_behind_a_property(monkeypatch):
    class Settings:
        factor = 1.0
        scale = property(lambda self: SCALE)

    settings, out = Settings(), torch.zeros(1)

    @pypto.jit
    def kernel(out: Tensor()):
        out[:] = pypto.ones(1) * settings.factor * settings.scale

    for settings_now, scale in ({}, 2.0), ({"factor": 5.0}, 2.0), ({}, 3.0):
        vars(settings).update(settings_now)
        monkeypatch.setitem(globals(), "SCALE", scale)
        kernel(out)
        assert out.item() == settings.factor * scale


def test_the_contents_of_a_tensor_whose_shape_is_read_do_not_matter():
    x, traces = torch.ones(3), []

    @pypto.jit
    def kernel(t: Tensor()):
        traces.append(None)
        t[:] = t * x.shape[0]

    for _ in range(3):
        kernel(x)
    assert x.tolist() == [27] * 3 and len(traces) == 1


@pypto.jit
def at_top_level(x: Tensor()):
    x[:] = x + 1


def test_a_kernel_pickles_by_name():
    at_top_level(torch.ones(1))
    assert pickle.loads(pickle.dumps(at_top_level)) is at_top_level


def test_rebinding_a_closure_variable_recompiles_and_counting_traces_does_not():
    scale, traces = 2.0, 0

    @pypto.jit
    def kernel(x: Tensor()):
        nonlocal traces
        traces += 1
        x[:] = x * scale

    x = torch.ones(1)
    for scale in (2.0, float("2"), 3.0):  # noqa: B007
        kernel(x)
    assert (x.item(), traces) == (12, 2)


def test_a_factorys_kernels_are_shared_only_if_their_values_are(capsys):
    def factory(scale):
        @pypto.jit
        def kernel(x: Tensor()):
            print("traced")
            x[:] = x * scale

        return kernel

    x = torch.ones(1)
    for scale in (2.0, 3.0, 2.0):
        factory(scale)(x)
    assert x.item() == 12 and capsys.readouterr().out.count("traced") == 2


def test_clearing_the_cache_forgets_kernels():
    kernel, seen = probe(Tensor())
    kernel(torch.zeros(1))
    JitCallableWrapper._kernel_module_cache.clear()
    kernel(torch.zeros(1))
    assert isinstance(kernel, JitCallableWrapper) and len(seen) == 2


def test_the_decorators_options_are_read_at_each_call_and_overlay_the_callers():
    seen, host = [], {}

    @pypto.jit(host_options=host, runtime_options={"run_mode": pypto.RunMode.NPU})
    def kernel(x: Tensor()):
        seen.append(pypto.get_vec_tile_shapes())
        x[:] = x + 1.0

    x = torch.zeros(1)
    with pypto.options(vec_tile_shapes=[4]):
        kernel(x)
        pypto.set_vec_tile_shapes(8)
        kernel(x)
        host["compile_stage"] = pypto.CompStage.TENSOR_GRAPH
        kernel(x)
    assert x.item() == 2 and seen == [[4], [8], [8]]


def test_an_unknown_run_mode_is_refused_at_decoration():
    with pytest.raises(FeError, match="run_mode"):
        pypto.jit(runtime_options={"run_mode": 7})


def test_an_error_shows_the_users_line_and_leaves_everything_usable():
    @pypto.jit
    def kernel(x: Tensor(), divisor):
        x[:] = x + 1.0
        for i in pypto.loop(2):
            if i > 0:
                x[:] = x * (1 / divisor)

    x = torch.zeros(1)
    with pytest.raises(FeError, match=r"division by zero\n.*\n.*\(1 / divisor\)") as caught:
        kernel(x, 0)
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}
    assert x.item() == 0
    kernel(x, 2)
    assert x.item() == 0.5


def test_one_kernel_is_inlined_into_another():
    @pypto.jit
    def inner(x: Tensor([2])):
        x[:] = x + 1.0

    @pypto.jit
    def outer(x: Tensor()):
        for _ in pypto.loop(3):
            inner(x)

    outer(x := torch.zeros(2))
    assert x.tolist() == [3, 3]


def test_threads_compile_and_launch_at_once():
    @pypto.jit
    def kernel(x: Tensor()):
        for _ in pypto.loop(2):
            x[:] = x + 1.0

    tensors = [torch.zeros(size) for size in (1, 2, 2, 3)]
    threads = [threading.Thread(target=lambda x=x: [kernel(x) for _ in range(20)]) for x in tensors]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert_close(torch.cat(tensors), torch.full((8,), 40.0))
