"""Lines whose meaning depends on the release that a kernel is for."""

import contextlib
import inspect
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DT_INT8, DYNAMIC, SaturationMode, SymbolicScalar, Tensor, loop
from pypto.error import PyptoError
from pypto.language import options
from pypto.tools import cli

pytestmark = [pytest.mark.usefixtures("mode"), pytest.mark.filterwarnings("ignore")]

# Options that only these releases have, of those that are nearest to head.
OPTIONS = {
    "0.1.0": {"host_options": {"only_codegen": True}},
    "0.1.1": {"pass_options": {"vec_nbuffer_mode": 2}},
    "0.2.0": {"runtime_options": {"stitch_function_size": 9}},
    "9.1.0": {"host_options": {"compile_timeout_stage": -1}},
    "head": {},
    "0.3.0": {"codegen_options": {"vf_compiler": False}},
}
RELEASES = list(OPTIONS)
each_release = pytest.mark.parametrize("release", RELEASES)


def is_up_to(release, last):
    return RELEASES.index(release) <= RELEASES.index(last)


@contextlib.contextmanager
def warns_once_if(departs, function, line, advice):
    """A departure from head draws one warning, at the `line` of the function that has this text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        yield
    lines, first = inspect.getsourcelines(function)
    number = first + next(k for k, text in enumerate(lines) if line in text)
    assert [(x.filename, x.lineno) for x in caught] == [(__file__, number)] * departs
    assert all(advice in str(x.message) for x in caught)


@each_release
def test_assignment_carries_round_a_loop_from_head_on(release, backend):
    def kernel(x: Tensor([DYNAMIC, 4]), out: Tensor([DYNAMIC, 4])):
        acc = pypto.ones(1, 4)
        for i in pypto.loop(x.shape[0]):
            acc = acc + x[i : i + 1, :]
            out[i:, :] = acc

    x, out, is_old = torch.randn(5, 4), torch.empty(5, 4), is_up_to(release, "9.1.0")
    with warns_once_if(is_old, kernel, "acc = acc", "acc[:] ="):
        compiled = pypto.jit(kernel, **OPTIONS[release])
        compiled(x, out), compiled(x, out)
    assert_close(out, 1 + (x if is_old else x.cumsum(0)))


@pytest.mark.parametrize("options", [OPTIONS["0.2.0"], {"new_ir": False}])
def test_reading_what_was_not_carried_is_an_error(options):
    @pypto.jit(**options)
    def kernel(x: Tensor([DYNAMIC, 4]), out: Tensor([1, 4])):
        acc = pypto.ones(1, 4)
        for i in loop(x.shape[0]):
            acc = acc + x[i : i + 1, :]
        out[:] = acc

    with pytest.raises(PyptoError, match=r"acc\[:\] ="):
        kernel(torch.ones(5, 4), torch.empty(1, 4))


@each_release
@pytest.mark.filterwarnings("error")
def test_the_advised_spelling_carries_in_every_release(release):
    @pypto.jit(**OPTIONS[release])
    def kernel(x: Tensor([DYNAMIC, 4]), out: Tensor([1, 4])):
        acc = pypto.ones(1, 4)
        for i in loop(x.shape[0]):
            row = x[i : i + 1, :]
            row = row * 2
            acc[:] = acc + row
        out[:] = acc

    kernel(x := torch.randn(5, 4), out := torch.empty(1, 4))
    assert_close(out, 1 + 2 * x.sum(0, True))


WIDE = torch.tensor([-300, -128, 5, 127, 300], dtype=torch.int32)
CLAMPED, WRAPPED = WIDE.clamp(-128, 127).char(), WIDE.char()


@each_release
@pytest.mark.parametrize("source", [torch.int32, torch.float16])
def test_a_narrowing_cast_clamps_up_to_0_1_1(release, source):
    def kernel(x: Tensor(), plain: Tensor(), on: Tensor(), off: Tensor()):
        plain[:] = pypto.cast(x, DT_INT8)
        on[:] = pypto.cast(x, DT_INT8, satmode=SaturationMode.ON)
        off[:] = pypto.cast(x, DT_INT8, pypto.CastMode.CAST_NONE, SaturationMode.OFF)

    out, clamps = torch.empty(3, 5, dtype=torch.int8), is_up_to(release, "0.1.1")
    with warns_once_if(clamps, kernel, "plain[:]", "satmode="):
        pypto.jit(kernel, **OPTIONS[release])(WIDE.to(source), *out)
    assert_close(out, torch.stack([CLAMPED if clamps else WRAPPED, CLAMPED, WRAPPED]))


@each_release
def test_a_slice_past_a_static_axis_is_clamped_in_0_3_0(release):
    def kernel(x: Tensor(), out: Tensor()):
        tail = x[96:160]
        out[0:] = tail + tail.shape[0]

    x, out, clamps = torch.randn(100), torch.zeros(8), release == "0.3.0"
    with warns_once_if(clamps, kernel, "96:160", "pypto.view"):
        pypto.jit(kernel, **OPTIONS[release])(x, out)
    assert_close(out, torch.cat([x[96:] + (4 if clamps else 64), torch.zeros(4)]))


@each_release
def test_a_scalar_that_is_written_negative_counts_from_the_end(release):
    @pypto.jit(**OPTIONS[release])
    def kernel(x: Tensor(), out: Tensor()):
        out[0:, :] = x[SymbolicScalar(-2) : SymbolicScalar(-1), :]
        out[1:, :] = pypto.unsqueeze(x[SymbolicScalar(-1), :], 0)

    kernel(x := torch.randn(5, 3), out := torch.empty(2, 3))
    assert_close(out, x[-2:])


@pytest.mark.parametrize(
    "index",
    [
        lambda i: i - 1,
        lambda i: SymbolicScalar(0) - 1,
        lambda i: SymbolicScalar(-1) + i,
        lambda i: -SymbolicScalar(1),
    ],
)
def test_one_that_only_folds_to_a_negative_number_does_not(index):
    @pypto.jit(**OPTIONS["0.3.0"])
    def kernel(x: Tensor(), out: Tensor()):
        for i in loop(1):
            out[:] = x[index(i), :]

    x, out = torch.ones(5, 3), torch.zeros(3)
    with contextlib.suppress(PyptoError):
        kernel(x, out)
    assert not out.any()


@each_release
def test_rms_norm_adds_epsilon_after_the_root_up_to_0_1_1(release):
    def kernel(x: Tensor(), gamma: Tensor(), out: Tensor()):
        out[:] = pypto.rms_norm(x, gamma, 0.5)

    x, gamma, out = torch.randn(3, 8), torch.randn(8), torch.empty(3, 8)
    with warns_once_if(is_after := is_up_to(release, "0.1.1"), kernel, "rms_norm", "pypto.sqrt"):
        pypto.jit(kernel, **OPTIONS[release])(x, gamma, out)
    mean = x.square().mean(1, True)
    assert_close(out, x * gamma / (mean.sqrt() + 0.5 if is_after else (mean + 0.5).sqrt()))


@each_release
def test_the_input_of_index_add_can_be_read_again_up_to_0_2_0(release, refused):
    def kernel(x: Tensor(), index: Tensor(), source: Tensor(), out: Tensor()):
        added = pypto.index_add(x, 0, index, source)
        out[:] = added - x

    x, index, source, out = torch.ones(3), torch.tensor([2, 2]), torch.ones(2), torch.empty(3)
    compiled = pypto.jit(kernel, **OPTIONS[release])
    if is_up_to(release, "0.2.0"):
        with warns_once_if(True, kernel, "added - x", "index_add_"):
            compiled(x, index, source, out)
        assert (x.tolist(), out.tolist()) == ([1, 1, 1], [0, 0, 2])
    else:
        with refused(r"index_add_.*clone"):
            compiled(x, index, source, out)


@pytest.mark.filterwarnings("error")
def test_index_add_is_no_error_where_its_input_is_replaced_or_cloned():
    @pypto.jit
    def kernel(x: Tensor(), index: Tensor(), source: Tensor(), out: Tensor()):
        total = pypto.index_add(pypto.clone(x), 0, index, source) + x
        for _ in loop(2):
            total = pypto.index_add(total, 0, index, source)
        for _ in loop(2):
            total[:] = pypto.index_add(total, 0, index, source)
        x[:] = pypto.index_add(x, 0, index, source)
        out[:] = total + x

    kernel(torch.ones(3), torch.tensor([2, 2]), torch.ones(2), out := torch.empty(3))
    assert out.tolist() == [3, 3, 15]


@each_release
def test_the_k_of_loop_unroll_is_the_factor_up_to_9_1_0(release):
    def kernel(out: Tensor()):
        for i, k in pypto.loop_unroll(0, 9, 3, unroll_list=[2, 1]):
            out[i:] = pypto.full([1], k, DT_FP32)

    out, scale = torch.zeros(9), 1 if is_up_to(release, "9.1.0") else 3
    with warns_once_if(scale == 1, kernel, "loop_unroll", "step of 1"):
        pypto.jit(kernel, **OPTIONS[release])(out)
    assert out.tolist() == [2 * scale, 0, 0, 0, 0, 0, scale, 0, 0]


@pytest.mark.parametrize(
    ("flags", "splits"), [([True], True), ([True, False], False), ([False, True], True)]
)
def test_the_position_of_split_k_follows_the_number_of_arguments(flags, splits):
    tiles = [16, 16], [32, 64], [16, 32]
    with pypto.options():
        pypto.set_cube_tile_shapes(*tiles, *flags)
        m, k, n, found = pypto.get_cube_tile_shapes()
    assert (m, k[:2], n, found) == (*tiles, splits)


@pytest.mark.parametrize("module", [pypto, pypto.experimental])
def test_both_set_runtime_options_take_any_key(module):
    with pypto.options():
        module.set_runtime_options(stitch_function_size=7, stitch_function_num_per_pool=[1, 2, 3])
        found = pypto.get_runtime_options()
    assert (found["stitch_function_size"], found["stitch_function_num_per_pool"]) == (7, [1, 2, 3])


@pytest.mark.parametrize(
    "use",
    [
        lambda: pypto.distributed.shmem_clear,
        lambda: pypto.distributed.shmem_put(pypto.ones(4), [0], pypto.ones(4), 0, pred=[]),
    ],
)
def test_the_older_distributed_module_is_refused_by_name(use):
    @pypto.jit
    def kernel(x: Tensor()):
        use()

    with pytest.raises(PyptoError, match=r"0\.1\.1"):
        kernel(torch.ones(1))


def narrowed(x, out):
    out[:] = pypto.cast(x, DT_INT8)


def by_wrappers(x, out):
    pypto.jit(narrowed)(pypto.from_torch(x), pypto.from_torch(out))


def by_a_return_annotation(x, out):
    @pypto.jit
    def kernel(x: Tensor()) -> Tensor([5], DT_INT8):
        return pypto.cast(x, DT_INT8)

    out.copy_(kernel(x))


def by_an_inferred_result(x, out):
    @pypto.jit
    def kernel(x: Tensor()):
        return pypto.cast(x, DT_INT8)

    out.copy_(kernel(x))


def by_an_inlined_kernel(x, out):
    @pypto.jit
    def inner(x: Tensor()) -> Tensor([5], DT_INT8):
        return pypto.cast(x, DT_INT8)

    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = inner(x)

    kernel(x, out)


def by_a_later_line(x, out):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        narrowed(x, out)
        pypto.set_pass_options(cube_nbuffer_mode=1)

    kernel(x, out)


def by_an_option_that_was_set_outside(x, out):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        narrowed(x, out)

    kernel(x, out)
    with pypto.options(pass_options={"cube_nbuffer_mode": 1}):
        kernel(x, out)


def by_an_option_that_is_no_longer_set(x, out):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        narrowed(x, out)

    with pypto.options(pass_options={"cube_nbuffer_mode": 1}):
        kernel(x, out)
    kernel(x, out)


def by_a_process_wide_option(x, out, file=__file__):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        narrowed(x, out)

    with mock.patch.object(options._process, "settings", {}):
        exec(compile("pypto.set_pass_options(cube_nbuffer_mode=1)", file, "exec"))
        kernel(x, out)


def by_one_of_another_file(x, out):
    by_a_process_wide_option(x, out, __file__.replace("dialects", "habits"))


def by_a_recording(x, out):
    tensors = pypto.from_torch(x), pypto.from_torch(out)
    with pypto.options(), pypto.function("narrowed", *tensors):
        pypto.set_pass_options(cube_nbuffer_mode=1)
        narrowed(*tensors)
    pypto.runtime._device_run_once_data_from_host(*tensors)


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        (by_wrappers, CLAMPED),
        (by_a_return_annotation, CLAMPED),
        (by_an_inferred_result, WRAPPED),
        (by_an_inlined_kernel, CLAMPED),
        (by_a_later_line, CLAMPED),
        (by_an_option_that_was_set_outside, CLAMPED),
        (by_an_option_that_is_no_longer_set, WRAPPED),
        (by_a_process_wide_option, CLAMPED),
        (by_one_of_another_file, WRAPPED),
        (by_a_recording, CLAMPED),
    ],
)
def test_what_decides_the_dialect(launch, expected):
    launch(WIDE, out := torch.empty(5, dtype=torch.int8))
    assert_close(out, expected)


def test_features_of_no_single_release_matter_only_at_a_line_in_doubt(refused):
    @pypto.jit(**OPTIONS["0.1.1"], **OPTIONS["0.3.0"])
    def kernel(x: Tensor(), out: Tensor(), **mode):
        out[:] = pypto.cast(x, DT_INT8, **mode)

    kernel(WIDE, out := torch.empty(5, dtype=torch.int8), satmode=SaturationMode.ON)
    assert_close(out, CLAMPED)
    with refused(r"vec_nbuffer_mode.*vf_compiler"):
        kernel(WIDE, out)


@pytest.mark.parametrize("mode", ["compiled"], indirect=True)
def test_explain_names_the_dialect_and_its_cause(tmp_path, capsys):
    (script := tmp_path / "old.py").write_text(
        "import pypto, torch\n"
        "@pypto.jit\n"
        "def kernel(x: pypto.Tensor()):\n"
        "    x[:] = pypto.add(x, x, alpha=2)\n"
        "kernel(torch.ones(4))\n"
    )
    assert cli.main(["explain", str(script)]) == 0
    assert f"dialect: 0.2.0, as it uses add(alpha=) ({script}:4)" in capsys.readouterr().out
