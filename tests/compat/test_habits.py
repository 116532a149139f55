"""What programs for the older releases do, which head would refuse."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_BOOL, DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC, Tensor, from_torch, loop
from pypto.error import FeError, PyptoError

pytestmark = pytest.mark.usefixtures("mode")

OLD = {"pass_options": {"pg_upper_bound": 1}}  # a key of the releases to 0.2.0
NZ = pypto.TileOpFormat.TILEOP_NZ
shift = 5.0


def test_a_kernel_may_read_an_outer_name_and_then_assign_it():
    def make(scale):
        @pypto.frontend.jit
        def kernel(x: Tensor()):
            scale = scale * 2  # noqa: F823
            shift += 1  # noqa: F823
            x[:] = x * scale + shift

        return kernel, lambda: scale

    for scale in 2.0, 3.0, 2.0:
        kernel, outer = make(scale)
        for _ in range(2):
            kernel(x := torch.ones(3))
            assert x.tolist() == [2 * scale + 6] * 3
        assert (outer(), shift) == (scale, 5)


def test_such_a_kernel_sees_a_global_change(monkeypatch):
    @pypto.frontend.jit
    def kernel(x: Tensor()):
        for _ in range(1):
            if x.dim == 1:
                shift = shift  # noqa: F823
        x[:] = x + shift

    for value in 1.0, 1.0, 2.0:
        monkeypatch.setitem(globals(), "shift", value)
        kernel(x := torch.zeros(1))
        assert x.item() == value


def test_a_name_that_is_nowhere_stays_an_error():
    @pypto.frontend.jit
    def kernel(x: Tensor()):
        missing = missing + 1  # noqa: F821
        x[:] = x + missing

    with pytest.raises(PyptoError, match="missing"):
        kernel(torch.zeros(1))


def test_a_parameter_may_be_reused_for_a_value_of_another_size():
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        w[:] = x @ w
        out[:] = w + w.shape[0]

    x, w, out = torch.randn(2, 4), torch.randn(4, 3), torch.empty(2, 3)
    expected = x @ w + 2
    kernel(x, w, out)
    assert_close(out, expected)


def blocked(matrix, has_row_blocks):
    """The NZ layout: runs of 32 bytes of each row, a column of such runs at a time."""
    width = 32 // matrix.element_size()
    runs = matrix.unflatten(-1, (-1, width)).transpose(-3, -2).contiguous()
    return runs.unflatten(-2, (-1, 16)) if has_row_blocks else runs


@pytest.mark.parametrize("form", ["jit", "recording"])
@pytest.mark.parametrize("has_row_blocks", [False, True])
@pytest.mark.parametrize(("dtype", "batch"), [(DT_FP16, []), (DT_INT8, []), (DT_FP32, [3])])
def test_bytes_that_are_blocked_by_hand_are_converted_both_ways(form, has_row_blocks, dtype, batch):
    shape = [*batch, 32, 64]

    def body(x, ramp, out):
        out[:] = x + ramp

    like = pypto.converter._torch_dtype_from(dtype)
    x, ramp = torch.randint(-50, 50, [2, *shape]).to(like)
    types = [Tensor(shape, dtype, format=NZ), Tensor(shape, dtype), Tensor(shape, dtype, format=NZ)]
    arguments = blocked(x, has_row_blocks), ramp, blocked(torch.zeros_like(x), has_row_blocks)
    for _ in range(2):
        arguments[2].zero_()
        if form == "jit":
            body.__annotations__ = dict(zip(["x", "ramp", "out"], types))
            pypto.jit(body)(*arguments)
        else:
            with pypto.function("blocked", *types):
                body(*types)
            pypto.runtime._device_run_once_data_from_host(*map(from_torch, arguments))
        assert torch.equal(arguments[2], blocked(x + ramp, has_row_blocks))


@dataclasses.dataclass(frozen=True)
class Context:
    x: Tensor
    out: Tensor
    i: int = 0
    j: int = 0
    tile: Tensor | None = None


def each_column(ctx):
    for j in loop(ctx.x.shape[1]):
        ctx = dataclasses.replace(ctx, j=j)
        ctx = dataclasses.replace(ctx, tile=ctx.x[ctx.i : ctx.i + 1, ctx.j : ctx.j + 1])
        ctx.out[ctx.j :, ctx.i :] = ctx.tile


@pytest.mark.parametrize("options", [{}, OLD], ids=["head", "old"])
def test_an_object_may_be_rebound_from_itself_in_a_loop(options):
    @pypto.jit(**options)
    def kernel(x: Tensor([DYNAMIC, 3]), out: Tensor([3, DYNAMIC])):
        ctx = Context(x, out)
        for i in loop(x.shape[0]):
            ctx = dataclasses.replace(ctx, i=i)
            each_column(ctx)

    kernel(x := torch.randn(4, 3), out := torch.empty(3, 4))
    assert_close(out, x.T)


@pytest.mark.parametrize("options", [{}, OLD], ids=["head", "old"])
def test_but_not_from_the_old_value_of_a_field_that_it_replaces(options, refused):
    @pypto.jit(**options)
    def kernel(x: Tensor([DYNAMIC, 3]), out: Tensor([DYNAMIC, 3])):
        ctx, row = Context(x, out), x[0:1, :]
        for i in loop(x.shape[0]):
            row = row + 1  # In an older dialect, this alone would have the paths replayed.
            out[i:, :] = row
        for i in loop(x.shape[0]):
            ctx = dataclasses.replace(ctx, i=ctx.i + 1)
            out[i:, :] = x[i : i + 1, :] + ctx.i

    with refused(r"ctx\.i"):
        kernel(torch.ones(4, 3), torch.empty(4, 3))


@pytest.mark.filterwarnings("ignore:each iteration of this loop", "ignore:without PYPTO_DEBUG")
@pytest.mark.parametrize("reads_replaced_field", [False, True])
def test_such_an_object_outlasts_a_loop_that_is_replayed(reads_replaced_field):
    @pypto.jit(**OLD)
    def kernel(x: Tensor([DYNAMIC, 3]), gain: Tensor(), out: Tensor([DYNAMIC, 3])):
        ctx = Context(x, out)
        for i in loop(x.shape[0]):
            ctx = dataclasses.replace(ctx, i=i)
            gain = gain * 2.0
            ctx.out[ctx.i :, :] = ctx.x[ctx.i : ctx.i + 1, :] * gain
        for j in loop(x.shape[0]):
            ctx = dataclasses.replace(ctx, j=j)
            row = ctx.i if reads_replaced_field else ctx.j
            ctx.out[row:, :] = ctx.out[row : row + 1, :] + 1.0

    arguments = x, _, out = torch.randn(4, 3), torch.ones(1, 3), torch.empty(4, 3)
    if reads_replaced_field:
        with pytest.raises(PyptoError, match=r"ctx\.i"):
            kernel(*arguments)
    else:
        kernel(*arguments)
        assert_close(out, x * 2 + 1)


def test_such_an_object_may_be_changed_after_the_loop():
    @dataclasses.dataclass
    class Cursor:
        row: int = 0

    @pypto.jit(**OLD)
    def kernel(x: Tensor([DYNAMIC, 3])):
        at = Cursor()
        for i in loop(x.shape[0]):
            at = dataclasses.replace(at, row=i)
            x[at.row :, :] = x[at.row : at.row + 1, :] + 1.0
        for j in loop(x.shape[0]):
            at.row = j
            x[at.row :, :] = x[at.row : at.row + 1, :] * 3.0

    kernel(x := torch.ones(4, 3))
    assert_close(x, torch.full((4, 3), 6.0))


def test_an_integer_tensor_takes_whole_floats_only():
    @pypto.jit
    def kernel(x: Tensor(), factor):
        x[:] = x * factor + 1.0

    kernel(x := torch.tensor([2**24 + 1], dtype=torch.int32), 3.0)
    assert x.item() == 3 * (2**24 + 1) + 1
    with pytest.raises(PyptoError, match=r"0\.5"):
        kernel(x, 0.5)


@pytest.mark.parametrize(
    ("flags", "dtype", "advice"),
    [(torch.bool, torch.float16, "Element"), (torch.uint8, torch.float32, "BOOL")],
)
def test_where_still_refuses_with_advice(flags, dtype, advice):
    @pypto.jit(**OLD)
    def kernel(mask: Tensor(), x: Tensor()):
        x[:] = pypto.where(mask, x, 0.0)

    with pytest.raises(PyptoError, match=f"help: .*{advice}"):
        kernel(torch.ones(8, dtype=flags), torch.ones(8, dtype=dtype))


@pytest.mark.filterwarnings("error")
def test_a_parameters_name_may_be_rebound_without_writing_it():
    @pypto.jit(**OLD)
    def kernel(x: Tensor(), out: Tensor()):
        x = pypto.reshape(x, [6]) * 2
        x = x + 1
        out[:] = x

    kernel(x := torch.ones(2, 3), out := torch.empty(6))
    assert_close((x, out), (torch.ones(2, 3), torch.full([6], 3.0)))


def test_uint8_stands_for_bool(backend):
    @pypto.jit
    def kernel(mask: Tensor([4], DT_BOOL), x: Tensor([4], DT_INT32), out: Tensor([4], DT_BOOL)):
        x[:] = pypto.where(mask, x, 0) + pypto.cast(mask, DT_INT32)
        out[:] = pypto.logical_and(pypto.logical_not(mask), x == 0)

    for _ in range(2):
        mask, out = torch.tensor([[0, 1, 2, 128], [9] * 4], dtype=torch.uint8)
        kernel(mask, x := torch.full([4], 10, dtype=torch.int32), out)
        assert (x.tolist(), out.tolist()) == ([0, 11, 11, 11], [1, 0, 0, 0])


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ([], RuntimeError),
        ([torch.ones(2, 3)] * 2, RuntimeError),
        ([torch.ones(6)], ValueError),
        ([torch.ones(2, 4)], ValueError),
        ([torch.ones(2, 3).int()], ValueError),
        ([torch.ones(3).expand(2, 3)], FeError),
    ],
)
def test_wrong_arguments_are_errors_of_the_older_classes_too(arguments, kind):
    @pypto.jit(**OLD)
    def kernel(x: Tensor([2, 3], DT_FP32)):
        x[:] = x + 1

    with pytest.raises(kind) as caught:
        kernel(*arguments)
    assert isinstance(caught.value, FeError)
