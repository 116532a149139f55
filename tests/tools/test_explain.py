import re
import textwrap

import pytest

from pypto.tools import cli

PRELUDE = """\
import pypto, torch
from pypto import DYNAMIC, Tensor
"""


@pytest.fixture
def explain(tmp_path, capsys):
    """The report on a program."""

    def run(program, *options):
        (path := tmp_path / "k.py").write_text(PRELUDE + textwrap.dedent(program))
        assert cli.main(["explain", *options, str(path)]) == 0
        return capsys.readouterr().out

    return run


def notes(report, source):
    (found,) = re.findall(rf"k\.py:\d+  {re.escape(source)}.*\n((?: {{6}}.*\n)+)", report)
    return [line.strip() for line in found.splitlines()]


CHAIN = """
    @pypto.jit
    def chain(x: Tensor([DYNAMIC, 512]), out: Tensor([DYNAMIC, 512])):
        for row in pypto.loop(0, x.shape[0], 4):
            scaled = x[row : row + 4, :] * 2.0
            grown = pypto.exp(scaled)
            out[row:, :] = grown + 1.0

    chain(x := torch.randn(9, 512), out := torch.empty(9, 512))
    torch.testing.assert_close(out, (x * 2).exp() + 1)
"""


def test_the_kernels_of_the_npu_are_still_compiled(explain):
    report = explain("""
        x = torch.zeros(2, 3).npu().scatter(1, torch.tensor([[2], [0]]).npu(), 5.0)
        assert x.tolist() == [[0, 0, 5], [5, 0, 0]]
    """)
    assert "scatter_in_blocks(" in report


def test_a_fused_chain(explain):
    report = explain(CHAIN)
    assert report.startswith("chain(x: f32[?, 512], out: f32[?, 512])\n")
    assert notes(report, "for row")[0].startswith("parallel: threads share the iterations")
    assert notes(report, "scaled =") == ["fused into line 9: mul"]
    assert notes(report, "grown =") == ["fused into line 9: exp"]
    assert notes(report, "out[row")[:2] == ["a loop: add", "writes out"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("total = total * x[i : i + 1, :]", "total is carried"),
        ("out[i + 1 :, :] = out[i : i + 1, :] * 2.0", "iterations may touch the same part of out"),
    ],
)
def test_a_sequential_loop(explain, body, reason):
    report = explain(f"""
        @pypto.jit
        def steps(x: Tensor([DYNAMIC, 8]), out: Tensor([DYNAMIC, 8])):
            total = x[0:1, :] + 1.0
            for i in pypto.loop(x.shape[0]):
                {body}
            out[0:, :] = total

        steps(torch.ones(5, 8), torch.ones(6, 8))
    """)
    assert notes(report, "for i") == [f"sequential: {reason}"]


def test_each_recompilation_has_its_reason(explain):
    report = explain("""
        SCALE = 2

        @pypto.jit
        def scale(x: Tensor(), out: Tensor(), shift: int = 0):
            out[:] = x * SCALE + shift

        x, out = torch.ones(2, 8), torch.ones(2, 8)
        scale(x, out)
        scale(x, out)
        scale(x, x)
        scale(x, out, shift=1)
        scale(x, torch.ones(3, 8)[:2])
        with pypto.options(pass_options={"enable_slice": True}):
            scale(x, out)
        SCALE = 3
        scale(x, out)
        scale(x[:1], out[:1])
    """)
    advice = " (annotating axis 0 as pypto.DYNAMIC would allow any size)"
    assert re.findall("compiled again: (.*)", report) == [
        "x and out are the same memory; before, no arguments share memory",
        "argument shift was 0, and is 1",
        "option pass.enable_slice was unset, and is True",
        "SCALE was 2, and is 3",
        f"argument x was DT_FP32[2, 8], and is DT_FP32[1, 8]{advice}",
        f"argument out was DT_FP32[2, 8], and is DT_FP32[1, 8]{advice}",
    ]


def test_a_field_that_has_changed_and_a_kernel_that_no_guard_can_check(explain):
    report = explain("""
        import time, types

        @pypto.jit
        def scale(x: Tensor(), config):
            x[:] = x * config.scale

        @pypto.jit
        def timed(x: Tensor()):
            x[:] = x + (time.time() > 0)

        for factor in 2, 3:
            scale(torch.ones(2), types.SimpleNamespace(scale=factor))
            timed(torch.ones(2))
    """)
    assert re.findall("compiled again: (.*)", report) == ["argument config.scale was 2, and is 3"]
    assert re.findall("traced at each launch: (.*)", report) == ["it calls time.time (k.py:12)"]


def test_the_ir_and_the_assembly_on_request(explain, tmp_path):
    assert explain(CHAIN, "--ir", "--asm", "-o", str(tmp_path / "report")) == ""
    report = (tmp_path / "report").read_text()
    titles = re.findall(r"^--- (?:after )?(\w+)", report, re.MULTILINE)
    assert titles[0] == "tracing" and titles[-1] == "assembly"
    assert titles.index("forwarding") < titles.index("lowering") < titles.index("blocking")
    assert "op=exp" in report and re.search(r"^_?kernel:", report, re.MULTILINE)


def test_a_name_that_matches_nothing(explain):
    assert explain(CHAIN, "-k", "other").startswith("No kernel named 'other'")


def test_whole_tensors_say_how_they_are_cut_and_shared(explain):
    report = explain("""
        @pypto.jit
        def normed(x: Tensor([DYNAMIC, 512])):
            return x * pypto.rsqrt(pypto.sum(x * x, -1, True))

        normed(torch.ones(4, 512))
    """)
    cut, shared, *work = notes(report, "return")
    assert re.fullmatch(r"whole tensors are cut into tiles of length \d+", cut)
    assert shared.startswith("parallel: threads share the iterations")
    assert "writes result" in work and "parallel" not in "".join(work)


def test_a_wide_product_has_tall_tiles_unless_its_rows_wait_in_memory(explain):
    report = explain("""
        @pypto.jit
        def wide(x: Tensor([DYNAMIC, 8]), w: Tensor(), is_summed):
            y = (x @ w).relu()
            return y.sum(1) if is_summed else y

        for is_summed in False, True:
            wide(torch.ones(4, 8), torch.ones(8, 2**15), is_summed)
    """)
    assert re.findall(r"tiles of length (\d+)", report) == ["512", "64"]


def test_strided_arguments(explain):
    report = explain("""
        @pypto.jit
        def pair(x: Tensor(), y: Tensor()):
            return x + pypto.reshape(y, [8, 4], inplace=True).T

        wide, plain = torch.ones(4, 16), torch.ones(4, 8)
        pair(plain, plain)
        pair(wide[:, :8], plain)
        pair(wide[:, ::2], wide[:, 8:])
    """)
    assert re.findall("compiled again: (.*)", report)[0] == (
        "x has the strides [any, dense]; before, all arguments are contiguous"
    )
    assert re.findall(r"(\w+) is not contiguous, and is (.*)", report) == [
        ("x", "used in place"),
        ("x", "copied, since its last axis is not dense"),
        ("y", "copied, since no strides express its shape at k.py:6"),
    ]


def test_a_result_is_written_at_the_return(explain):
    report = explain("""
        @pypto.jit
        def grown(x: Tensor([4, 8])):
            scaled = x * 2.0
            return pypto.exp(scaled)

        grown(torch.ones(4, 8))
    """)
    assert notes(report, "scaled =") == ["fused into line 7: mul"]
    assert "writes result" in notes(report, "return")
    assert "grown(torch" not in report
