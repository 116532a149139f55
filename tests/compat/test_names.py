"""The names and keywords that only some releases have."""

import importlib

import pytest
import torch
from compat.evidence import release_of
from forms import FORMS, run
from torch.nn import functional

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT32, DYNAMIC, Element, Tensor, experimental
from pypto.error import FeError, PyptoError
from pypto.runtime import hooks
from pypto.tensor import TensorAnnotation
from pypto.tools.checker import check

SUBMODULES = """math comparison creation indexing joining matmul mutating other reduction verify
    conv quantization random distributed convbp"""
NAN = float("nan")
DUMP = pypto.PassConfigKey.KEY_DUMP_GRAPH


def softmax(x, y):
    return x.softmax(-1)


def rms_norm(x, y):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def holed(x):
    return pypto.where(x > 0.0, x, NAN)


def widened(x):
    return pypto.expand_clone(pypto.cast(x, DT_FP32), [4, 8])


def ignoring(reduce, filler):
    def oracle(x, y):
        return reduce(x.where(x > 0, filler), -1, keepdim=True).float().expand(4, 8)

    return oracle


def part(x):
    return pypto.view(x, [4, 8], [0, 0], valid_shape=[4, 5])


def filled(x, y):
    return functional.pad(x[:, :5], [0, 3], value=2.0)


def places(x):
    return pypto.argsort(x, -1)


# What a kernel computes from two [4, 8] tensors, its oracle, and the release that it implies.
SPELLINGS = {
    "op.add": (lambda x, y: pypto.op.add(x, y), torch.add, "head"),
    "op.math.mul": (lambda x, y: pypto.op.math.mul(x, y), torch.mul, "head"),
    "operator.sigmoid": (lambda x, y: pypto.operator.sigmoid(x), lambda x, y: x.sigmoid(), "head"),
    "operator.softmax": (lambda x, y: pypto.operator.softmax(x, -1), softmax, "head"),
    "operator.rms_norm": (lambda x, y: pypto.operator.rms_norm(x), rms_norm, "head"),
    "operator.sin": (lambda x, y: pypto.operator.sin(x), lambda x, y: x.sin(), "0.2.0"),
    "operator.cos": (lambda x, y: pypto.operator.cos(input=x), lambda x, y: x.cos(), "0.2.0"),
    "ceil of a tensor": (lambda x, y: pypto.ceil(x), lambda x, y: x.ceil(), "head"),
    "ceil of ints": (lambda x, y: x * pypto.ceil(7, 2), lambda x, y: x * 4, "0.1.0"),
    "ceil of scalars": (
        lambda x, y: x * pypto.ceil(a=x.valid_shape[1], b=3),
        lambda x, y: x * 3,
        "0.1.0",
    ),
    "load": (
        lambda x, y: experimental.load(x, places(y)),
        lambda x, y: x[0, y.argsort(-1)],
        "0.1.1",
    ),
    "add(input=)": (lambda x, y: pypto.add(input=x, other=y), torch.add, "0.2.0"),
    "sub(input=)": (lambda x, y: pypto.sub(input=x, other=y), torch.sub, "0.2.0"),
    "mul(input=)": (lambda x, y: pypto.mul(input=x, other=y), torch.mul, "0.2.0"),
    "pow(input=)": (lambda x, y: pypto.pow(input=x, other=2), lambda x, y: x * x, "0.2.0"),
    "sin(input=)": (lambda x, y: pypto.sin(input=x), lambda x, y: x.sin(), "0.2.0"),
    "cos(input=)": (lambda x, y: pypto.cos(input=x), lambda x, y: x.cos(), "0.2.0"),
    "pad(input=)": (
        lambda x, y: pypto.pad(input=x[:, :5], padding=[0, 3], value=2.0),
        filled,
        "0.2.0",
    ),
    "pad(pad=)": (lambda x, y: pypto.pad(x[:, :5], pad=[0, 3], value=2.0), filled, "0.2.0"),
    "Tensor.pad(pad=)": (lambda x, y: x[:, :5].pad(pad=[0, 3], value=2.0), filled, "head"),
    "fillpad(input=)": (lambda x, y: pypto.fillpad(input=part(x), value=2.0), filled, "0.2.0"),
    "add(alpha=)": (lambda x, y: pypto.add(x, y, alpha=3), lambda x, y: x + 3 * y, "0.2.0"),
    "add(alpha=1)": (lambda x, y: pypto.add(x, y, alpha=1), torch.add, "0.2.0"),
    "add of a number": (lambda x, y: pypto.add(x, 2, alpha=0.25), lambda x, y: x + 0.5, "0.2.0"),
    "sub(alpha=)": (
        lambda x, y: pypto.sub(input=x, other=y, alpha=-0.5),
        lambda x, y: x + y / 2,
        "0.2.0",
    ),
    "sub of an Element": (
        lambda x, y: pypto.sub(x, Element(DT_FP32, 2), alpha=3),
        lambda x, y: x - 6,
        "0.2.0",
    ),
    "Tensor.add(alpha=)": (lambda x, y: x.add(y, alpha=2), lambda x, y: x + 2 * y, "0.2.0"),
    "Tensor.sub(alpha=)": (lambda x, y: x.sub(other=y, alpha=2), lambda x, y: x - 2 * y, "0.2.0"),
    "digamma": (
        lambda x, y: pypto.digamma(x * x + 2.0),
        lambda x, y: (x * x + 2).digamma(),
        "0.3.0",
    ),
    "assume_divisible": (
        lambda x, y: x * experimental.assume_divisible(6, 3),
        lambda x, y: x * 6,
        "0.3.0",
    ),
    "maximum": (
        lambda x, y: pypto.maximum(holed(x), y, False),
        lambda x, y: x.where(x > 0, NAN).fmax(y),
        "0.3.0",
    ),
    "minimum": (
        lambda x, y: pypto.minimum(holed(x), y, propagate_nan=False),
        lambda x, y: x.where(x > 0, NAN).fmin(y),
        "0.3.0",
    ),
    "Tensor.amax": (
        lambda x, y: widened(holed(x).amax(-1, True, propagate_nan=False)),
        ignoring(torch.amax, -9),
        "0.3.0",
    ),
    "amin": (
        lambda x, y: widened(pypto.amin(holed(x), -1, True, False)),
        ignoring(torch.amin, 9),
        "0.3.0",
    ),
    "Tensor.argmax": (
        lambda x, y: widened(holed(x).argmax(-1, True, False)),
        ignoring(torch.argmax, -9),
        "0.3.0",
    ),
    "Tensor.argmin": (
        lambda x, y: widened(holed(x).argmin(-1, True, propagate_nan=False)),
        ignoring(torch.argmin, 9),
        "0.3.0",
    ),
    "Tensor.argmax, plain": (
        lambda x, y: widened(x.argmax(-1, True)),
        ignoring(torch.argmax, -9),
        "head",
    ),
    "Tensor.argmax, True": (
        lambda x, y: widened(x.argmax(-1, True, True)),
        ignoring(torch.argmax, -9),
        "0.3.0",
    ),
}


def assert_computes(name, form):
    formula, oracle, _ = SPELLINGS[name]

    def body(x, y, out):
        out[:] = formula(x, y)

    x, y, out = torch.randn(4, 8), torch.randn(4, 8), torch.empty(4, 8)
    x[:, 3].abs_()  # Each row has a number that `holed` keeps.
    run(form, body, x, y, out)
    torch.testing.assert_close(out, oracle(x, y))


@pytest.fixture
def interpreted(monkeypatch):
    """A spelling is settled while tracing, so most tests need not wait for a compiler."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_its_value_in_each_form(interpreted, name):
    for form in FORMS:
        assert_computes(name, form)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_implies_its_release(name):
    formula, _, release = SPELLINGS[name]
    assert release_of(formula, Tensor([4, 8]), Tensor([4, 8])) == release


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_works_under_the_tools(monkeypatch, name):
    with check("ascend910b", raises=False) as report, pypto.options(vec_tile_shapes=[4, 32]):
        assert_computes(name, "jit")
    assert report.launches == 1
    assert [str(x) for x in report.findings if x.severity == "error"] == []
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    assert_computes(name, "jit")


@pytest.mark.parametrize("name", SUBMODULES.split())
def test_a_submodule_of_op_has_the_operations(name):
    module = importlib.import_module(f"pypto.op.{name}")
    assert getattr(pypto.op, name) is (
        getattr(pypto, name) if name in ("matmul", "conv") else module
    )
    for operation in "add", "matmul", "conv", "view", "zeros", "quant_mx", "conv_backward_input":
        assert getattr(module, operation) is getattr(pypto, operation)
    assert module.shmem_put is pypto.distributed.shmem_put


def test_ceil_of_two_scalars_outside_a_kernel():
    assert [pypto.ceil(n, 4) for n in (0, 1, 8, 9)] == [0, 1, 2, 3]
    assert pypto.ceil(pypto.SymbolicScalar(9), 4).concrete() == 3


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_load_reads_a_dynamic_tensor_at_the_valid_offsets(backend, dtype):
    def body(table, offsets, out):
        some = pypto.view(offsets, [2, 8], [0, 0], valid_shape=[2, 5])
        out[0:, 0:] = experimental.load(a=table, offsets=some)

    table, offsets = torch.randn(5, 3, 7), torch.randint(105, (2, 8), dtype=dtype)
    offsets[:, 5:] = 10**6
    run("jit", body, table, offsets, out := torch.zeros(2, 8), dynamic=[0])
    assert torch.equal(out, functional.pad(table.flatten()[offsets[:, :5]], [0, 3]))


def test_load_refuses_other_offsets():
    with pytest.raises(PyptoError, match=r"load.*FP32"):
        release_of(experimental.load, Tensor([4]), Tensor([4]))


def test_the_table_of_a_load_takes_no_room_in_a_tile():
    with check("ascend910b", raises=False) as report, pypto.options(vec_tile_shapes=[1024, 1024]):
        release_of(experimental.load, Tensor([1024, 1024]), Tensor([4, 8], DT_INT32))
    assert not report.findings


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16])
def test_alpha_keeps_the_dtype(backend, dtype):
    def body(x, y, out):
        out[:] = pypto.sub(pypto.add(x, y, alpha=3), 2, alpha=2)

    x, y = torch.randint(-9, 9, (2, 4, 8)).to(dtype)
    run("jit", body, x, y[:1], out := torch.empty_like(x))
    assert torch.equal(out, x + 3 * y[:1] - 4)


@pytest.mark.parametrize("form", FORMS)
def test_cond_takes_labels(interpreted, form):
    def body(out):
        for i in pypto.loop(4):
            if pypto.cond(i == 1, "kernel.py", 7):
                out[i:] = pypto.full([1], 1.0, DT_FP32)
            elif pypto.cond(scalar=i == 3, file=None, lineno=9):
                out[i:] = pypto.full([1], 2.0, DT_FP32)

    run(form, body, out := torch.zeros(4))
    assert out.tolist() == [0, 1, 0, 2]


def test_from_torch_takes_tensor():
    wrapped = pypto.from_torch(tensor=(x := torch.ones(2, 3)), name="x")
    assert (wrapped.shape, wrapped.name, wrapped.data_ptr) == ([2, 3], "x", x.data_ptr())


@pytest.mark.parametrize("level", ["debug", "info", "warn", "error", "fatal", "event"])
def test_a_log_function_takes_message(level, capsys):
    before = pypto.get_log_level()
    pypto.set_log_level(pypto.LogLevel.DEBUG)
    getattr(pypto, f"log_{level}")(message="text")
    pypto.set_log_level(before)
    assert capsys.readouterr().err == f"[{level.upper()}] text\n"


def test_the_pass_configs_take_identifier_and_default_value():
    pypto.set_pass_config(strategy="spelling", identifier="one", key=DUMP, value=True)
    assert pypto.get_pass_configs("spelling", identifier="one").dumpGraph
    assert pypto.get_pass_config("spelling", identifier="one", key=DUMP, default_value=False)
    for default in True, False:
        assert pypto.get_pass_config("spelling", "two", DUMP, default_value=default) is default
        assert pypto.get_pass_default_config(DUMP, default_value=default) is default


def test_an_element_of_a_float_type_holds_a_float():
    dtypes = DT_FP32, DT_FP16, pypto.DT_BF16, pypto.DT_DOUBLE, pypto.DT_FP8E4M3, DT_INT32
    assert [repr(Element(dtype, 2).value) for dtype in dtypes] == ["2.0"] * 5 + ["2"]


# The keywords of jit


def doubling(**keywords):
    @pypto.jit(**keywords)
    def kernel(x: Tensor([4], DT_FP32)):
        x[:] = x * 2.0

    return kernel


@pytest.mark.parametrize(("use_cache", "count"), [(True, 1), (False, 2)])
def test_without_the_cache_equal_kernels_share_nothing(interpreted, monkeypatch, use_cache, count):
    traces, x = [], torch.ones(4)
    monkeypatch.setattr(hooks, "session", hooks.Session(on_trace=traces.append))
    for kernel in [doubling(use_cache=use_cache) for _ in "ab"] * 2:
        kernel(x)
    assert (len(traces), x.tolist()) == (count, [16] * 4)


def test_infer_controlflow_shape_is_never_called(interpreted):
    doubling(infer_controlflow_shape=pytest.fail)(x := torch.ones(4))
    assert x.tolist() == [2] * 4


# TensorAnnotation


def test_to_tensor_gives_what_the_annotation_describes():
    nz = pypto.TileOpFormat.TILEOP_NZ
    annotation = TensorAnnotation([16, 32], DT_FP16, "a", format=nz)
    made = annotation.to_tensor(name="b")
    assert (type(made), made.shape, made.dtype, made.format) == (Tensor, [16, 32], DT_FP16, nz)
    assert (made.name, annotation.to_tensor().name) == ("b", "a")


@pytest.mark.parametrize("new_ir", [True, False])
def test_kernels_of_a_factory_share_an_annotation(interpreted, new_ir):
    rows = TensorAnnotation([DYNAMIC, 8], DT_FP32)

    @pypto.frontend.function
    def scaled(x: TensorAnnotation([1, 8], DT_FP32), factor):
        return x * factor

    def make(factor):
        @pypto.jit(new_ir=new_ir)
        def kernel(x: rows, bias: TensorAnnotation, out: "TensorAnnotation[[DYNAMIC, 8], DT_FP32]"):
            for i in pypto.loop(x.shape[0]):
                out[i:, :] = pypto.cast(scaled(x[i : i + 1, :], factor), rows.dtype) + bias

        return kernel

    for factor, count in (2.0, 3), (3.0, 5), (2.0, 1):
        x, bias = torch.randn(count, 8), torch.randn(1, 8)
        make(factor)(x, bias, out := torch.empty_like(x))
        torch.testing.assert_close(out, x * factor + bias)
    with pytest.raises(FeError, match="does not match the shape"):
        make(2.0)(torch.ones(1, 4), bias, out)


def test_an_annotation_declares_a_result_and_a_local(interpreted):
    row = TensorAnnotation((1, 8), DT_FP32)

    @pypto.jit
    def kernel(x: row) -> (row, row):
        y = row.to_tensor("y")
        y[:] = x + 1.0
        z = y * 2.0
        return y, z

    y, z = kernel(x := torch.randn(1, 8))
    assert torch.equal(y, x + 1) and torch.equal(z, (x + 1) * 2)


# New in 0.3.0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("switch", ["0", "1"])
def test_a_false_promise_of_divisibility_changes_nothing(backend, monkeypatch, switch):
    def body(x, out):
        count = experimental.assume_divisible(expr=x.shape[0], divisor=4)
        for i in pypto.loop(0, count, 4):
            out[i:] = x[i : i + 4] + count % 4

    monkeypatch.setenv("PYPTO_DEBUG", switch)
    run("jit", body, x := torch.randn(7), out := torch.zeros(7), dynamic=[0, 1])
    assert torch.equal(out, x + 3)


def test_assume_divisible_gives_a_scalar_and_checks_constants():
    result = experimental.assume_divisible(12, 4)
    assert isinstance(result, pypto.SymbolicScalar) and result.concrete() == 12
    for expr, divisor in (12, 0), (12, -4), (13, 4), (pypto.SymbolicScalar(13), 4):
        with pytest.raises(ValueError, match="assume_divisible"):
            experimental.assume_divisible(expr, divisor)


@pytest.mark.parametrize(
    ("body", "release"),
    [
        (lambda x: pypto.quant_mx(x, pypto.DT_FP4_E2M1), "0.3.0"),
        (lambda x: x.quant_mx(quant_dtype=pypto.DT_FP4_E2M1), "0.3.0"),
        (lambda x: pypto.quant_mx(x, pypto.DT_FP4_E2M1X2), "head"),
        (lambda x: pypto.conv_backward_input(x, x.shape, x[:, :, :1, :1], *SLIDES), "0.3.0"),
        (lambda x: pypto.conv_backward_filter(x, x, (1, 1, 1, 1), *SLIDES), "0.3.0"),
    ],
)
def test_a_new_operation_implies_its_release(body, release):
    assert release_of(body, Tensor([1, 1, 4, 64], DT_FP16)) == release


SLIDES = DT_FP16, [1, 1], [0] * 4, [1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tool", ["check", "debug"])
def test_the_gradients_and_fp4_work_under_the_tools(monkeypatch, tool):
    @pypto.jit
    def kernel(
        x: Tensor(), w: Tensor(), dx: Tensor(), dw: Tensor(), q: Tensor([], pypto.DT_FP4_E2M1)
    ):
        dx[:] = pypto.conv_backward_input(x, x.shape, w, *SLIDES)
        dw[:] = pypto.conv_backward_filter(x, x, w.shape, *SLIDES)
        q[:] = pypto.quant_mx(pypto.full([1, 64], 6.0, DT_FP16), pypto.DT_FP4_E2M1)[0]

    x, w = torch.randint(-2, 3, (1, 2, 4, 4)).half(), torch.randint(-2, 3, (2, 2, 1, 1)).half()
    dx, dw, q = torch.empty_like(x), torch.empty_like(w), torch.zeros(1, 32, dtype=torch.uint8)
    if tool == "debug":
        monkeypatch.setenv("PYPTO_DEBUG", "1")
        kernel(x, w, dx, dw, q)
    else:
        with check(strict=True):
            kernel(x, w, dx, dw, q)
    assert torch.equal(dx, torch.nn.grad.conv2d_input(x.shape, w, x))
    assert torch.equal(dw, torch.nn.grad.conv2d_weight(x, w.shape, x))
    assert q.unique().tolist() == [0x77]  # 6 is the largest magnitude of E2M1.


def test_quant_hif4_says_that_it_is_not_supported():
    with pytest.raises(FeError, match=r"quant_hif4 of PyPTO 0\.3\.0 is not supported"):
        release_of(lambda x: pypto.quant_hif4(x, pypto.DT_HF4, scale_alg=0, axis=-1), Tensor([64]))


# parallel=True


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("looping", [pypto.loop, pypto.loop_unroll])
def test_up_to_0_2_0_a_parallel_loop_may_depend_on_its_iterations(
    backend, set_threads, form, looping
):
    def body(x):
        for item in looping(1, x.shape[0], parallel=True):
            i = item[0] if isinstance(item, tuple) else item
            x[i:, :] = x[i - 1 : i, :] + x[i : i + 1, :]
        x[:1, :] = pypto.add(x[:1, :], 0, alpha=2)  # Only this line shows the release.

    set_threads(2)
    with pypto.options(runtime_options={"device_sched_parallelism": 8}):
        run(form, body, x := torch.ones(256, 8192))
    assert torch.equal(x, torch.ones_like(x).cumsum(0))


@pytest.mark.parametrize(
    ("older", "is_trusted"), [({}, True), ({"stitch_function_size": 9}, False)]
)
def test_only_later_releases_have_their_parallel_loops_trusted(older, is_trusted):
    options = pypto.options(runtime_options={"device_sched_parallelism": 2, **older})
    with options, pypto.function("k", x := Tensor([4, 8])) as recorded:
        for i in pypto.loop(4, parallel=True):
            x[i:, :] = pypto.zeros(1, 8)
    assert f"parallel={is_trusted}" in recorded.dump()
