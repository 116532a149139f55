"""The findings that depend on the release of PyPTO."""

import contextlib

import pytest
import torch
from check.mistakes import parallel_stores_overlap, parallel_sum_into_an_output
from forms import run

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT16, DT_INT32, DT_INT64
from pypto.compat import dialect
from pypto.compat.releases import FROM_0_3_0, Feature
from pypto.tools.checker import check

RELEASES = "0.1.0", "0.1.1", "0.2.0", "9.1.0", "head", "0.3.0"
TRUSTED = {"device_sched_parallelism": 2}


def t(dtype, *shape):
    return pypto.tensor(shape or [16, 32], dtype)


def biased(*batch):
    x = t(DT_FP16, *batch, 64, 64)
    pypto.matmul(x, x, DT_FP32, extend_params={"bias_tensor": t(DT_FP32, 1, 64)})


def scaled(*batch, k=64):
    a, b = t(pypto.DT_FP8E4M3, *batch, 64, k), t(pypto.DT_FP8E4M3, *batch, k, 64)
    pypto.scaled_mm(a, b, DT_FP32, t(pypto.DT_FP8E8M0, 64, 1, 2), t(pypto.DT_FP8E8M0, 1, 64, 2))


def nested():
    pypto.set_options(runtime_options=TRUSTED)
    for _ in pypto.loop(2, parallel=True):
        for _ in pypto.loop(2, parallel=True):
            pass


def half_sum():
    pypto.sum(t(DT_FP16), -1)


PARAMETERS = {dtype: t(dtype, 4) for dtype in (DT_INT32, DT_INT64)}

# A letter for each release: an error, a warning, or nothing.
TABLE = {
    "sum of FP32": ("......", lambda: pypto.sum(t(DT_FP32), -1)),
    "sum of FP16": ("wwwEEE", half_sum),
    "sum of BF16": ("www...", lambda: pypto.sum(t(DT_BF16), -1)),
    "sum of INT32": ("www...", lambda: pypto.sum(t(DT_INT32), -1)),
    "sum of INT64": ("wwwEEE", lambda: pypto.sum(t(DT_INT64), -1)),
    "sum of INT64, 950": ("wwwEE.", lambda: pypto.sum(t(DT_INT64), -1)),
    "amax of BF16": ("......", lambda: pypto.amax(t(DT_BF16), -1)),
    "amax of INT32": ("www...", lambda: pypto.amax(t(DT_INT32), -1)),
    "div of INT16": ("wwwE..", lambda: t(DT_INT16) / t(DT_INT16)),
    "comparison of BF16": ("...www", lambda: t(DT_BF16) > 0.0),
    "comparison of INT32": ("EEEEEE", lambda: t(DT_INT32) > 0),
    "topk of FP32": ("......", lambda: pypto.topk(t(DT_FP32), 2)),
    "topk of BF16": ("EEE.EE", lambda: pypto.topk(t(DT_BF16), 2)),
    "topk of FP16": ("EEE.EE", lambda: pypto.topk(t(DT_FP16), 2)),
    "matmul with a bias": ("......", biased),
    "batched matmul": ("......", lambda: t(DT_FP16, 2, 64, 64) @ t(DT_FP16, 2, 64, 64)),
    "batched matmul with a bias": ("EEE...", lambda: biased(2)),
    "matmul of rank 4 with a bias": ("EEE...", lambda: biased(2, 2)),
    "scaled_mm, 950": ("......", scaled),
    "batched scaled_mm, 950": ("EEE...", lambda: scaled(2)),
    "scaled_mm of rank 4, 950": ("EEE...", lambda: scaled(2, 2)),
    "scaled_mm with a short K, 950": ("EEE...", lambda: scaled(k=32)),
    "element of INT32": ("......", lambda: PARAMETERS[DT_INT32][0]),
    "element of INT64": ("..E...", lambda: PARAMETERS[DT_INT64][0]),
    "nested parallel loops": ("...EEE", nested),
}


def findings(body, release=None, target="ascend910b"):
    with (
        check(target, release=release, raises=False) as report,
        pypto.options(vec_tile_shapes=[16, 32]),
        pypto.function("k", *PARAMETERS.values()),
    ):
        pypto.set_cube_tile_shapes([64, 64], [64, 64], [64, 64])
        body()
    return report.findings


@pytest.mark.parametrize("name", TABLE)
def test_a_rule_in_each_release(name):
    (letters, body), target = TABLE[name], "ascend950" if "950" in name else "ascend910b"
    for letter, release in zip(letters, RELEASES):
        found = findings(body, release, target)
        assert [x.severity for x in found] == {"E": ["error"], "w": ["warning"], ".": []}[letter]
        assert all((f"in release {release}" in x.message) == (len(set(letters)) > 1) for x in found)
        assert not findings(body, release, None)


@pytest.mark.parametrize(
    "name, ending, note",
    [
        (
            "sum of FP16",
            "in release head (as in 9.1.0 to 0.3.0)",
            "taken with a warning by 0.1.0 to 0.2.0; refused by 9.1.0 to 0.3.0",
        ),
        (
            "topk of BF16",
            "in release head (as in 0.1.0 to 0.2.0 and head to 0.3.0)",
            "taken by 9.1.0; refused by 0.1.0 to 0.2.0 and head to 0.3.0",
        ),
    ],
)
def test_a_finding_says_which_releases_take_the_line(name, ending, note):
    (found,) = findings(TABLE[name][1])
    assert found.message.endswith(ending) and found.notes == (f"this line is {note}",)


def test_a_release_that_refuses_the_line_for_another_reason_does_not_take_it():
    found = findings(lambda: pypto.sum(t(DT_FP16, 2, 16, 32), -1, True))
    assert [x.notes for x in found] == [("this line is refused by 0.1.0 to 0.3.0",), ()]


def old_call():
    pypto.set_runtime_options(run_mode=0)


OLD_LINE = old_call.__code__.co_firstlineno + 1


def test_the_dialect_counts_as_it_is_at_the_end():
    (found,) = findings(lambda: (half_sum(), old_call()))
    assert found.severity == "warning" and "in release 0.1.1" in found.message
    note = f"{OLD_LINE}: the kernel is taken to be for 0.1.1, as it uses set_runtime_options"
    assert found.notes[-1].endswith(note)


@pytest.mark.parametrize(
    "release, given",
    [
        ("0.1.0", {"host_options": {"only_codegen": True}}),
        ("0.1.1", {"pass_options": {"vec_nbuffer_mode": 1}}),
        ("0.2.0", {"use_cache": False}),
        ("9.1.0", {"host_options": {"compile_timeout_stage": -1}}),
        ("head", {}),
        ("0.3.0", {"codegen_options": {"vf_compiler": False}}),
    ],
)
def test_a_jit_kernel_is_judged_by_its_own_release(release, given):
    @pypto.jit(**given)
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(16, 32)
        out[:] = pypto.sum(x, -1, True)

    with check("ascend910b", raises=False) as report:
        kernel(torch.ones(16, 32).half(), out := torch.empty(16, 1).half())
    (found,) = report.findings
    assert found.severity == ("warning" if release in RELEASES[:3] else "error")
    assert f"in release {release}" in found.message and out.unique().tolist() == [32]


def test_a_kernel_of_no_single_release_gets_warnings_where_releases_differ():
    def mixed(body):
        return findings(lambda: (old_call(), pypto.get_generic_options(), body()))

    (found,) = mixed(half_sum)
    assert found.severity == "warning" and "in release head" in found.message
    assert [x.severity for x in mixed(TABLE["comparison of INT32"][1])] == ["error"]


@pytest.mark.parametrize("target", [None, "ascend910b"])
def test_a_feature_that_the_release_lacks(target):
    assert not findings(old_call, None, target) and not findings(old_call, "0.1.0", target)
    (found,) = findings(old_call, "0.2.0", target)
    assert (found.name, found.severity, found.line) == ("not-in-release", "error", OLD_LINE)
    assert "set_runtime_options" in found.message and "in release 0.2.0" in found.message
    assert "taken by 0.1.0 to 0.1.1" in found.notes[0]


def test_a_feature_without_a_line_stands_at_the_kernel():
    feature = Feature("a new function", FROM_0_3_0)
    (found,) = findings(lambda: dialect.current().note(feature, None), "head", None)
    assert (found.name, found.file) == ("not-in-release", __file__)


def test_a_race_is_a_warning_in_a_kernel_for_0_2_0():
    older = pypto.options(runtime_options=TRUSTED | {"stitch_function_size": 1})
    with check(raises=False) as report, older:
        run("jit", parallel_stores_overlap, torch.rand(8, 4), torch.zeros(5, 4))
    assert [(x.name, x.severity) for x in report.findings] == [("race", "warning")]


def test_a_trace_that_is_discarded_leaves_no_findings():
    def abandoned():
        half_sum()
        raise KeyError

    with check("ascend910b", raises=False) as report, contextlib.suppress(pypto.error.FeError):
        run("recording", abandoned)
    assert not report.findings


@pytest.mark.parametrize("release, severity", [("0.2.0", "warning"), ("9.1.0", "error")])
@pytest.mark.parametrize(
    "body, rows", [(parallel_stores_overlap, 5), (parallel_sum_into_an_output, 1)]
)
def test_a_race_is_no_error_where_parallel_is_ignored(body, rows, release, severity):
    with check(release=release, raises=False) as report, pypto.options(runtime_options=TRUSTED):
        run("jit", body, torch.rand(8, 4), torch.zeros(rows, 4))
    (found,) = report.findings
    assert (found.name, found.severity) == ("race", severity)
    assert ("release 0.2.0 ignores" in found.notes[-1]) == (severity == "warning")


@pytest.mark.parametrize("release", ["0.2", "", 9.1])
def test_an_unknown_release(release):
    with pytest.raises(ValueError, match=r"is not one of: 0\.1\.0, "), check(release=release):
        pass


def test_a_reduction_tile_must_still_fit_the_vector_buffer():
    found = findings(lambda: (pypto.set_vec_tile_shapes(256, 256), t(DT_FP32, 256, 256).sum(-1)))
    expected = {("ascend-reduction-tile", "warning"), ("ascend-ub-overflow", "error")}
    assert {(x.name, x.severity) for x in found} == expected
