"""Each rule of the hardware, with a value that trips it and one that passes."""

import math

import pytest

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT16, DT_INT32, loop, view
from pypto import set_vec_tile_shapes as tile
from pypto.language import options
from pypto.language.observing import observed
from pypto.tools.checker import check

NZ = pypto.TileOpFormat.TILEOP_NZ
FP8 = pypto.DT_FP8E4M3
RULES = []


def rule(finding, bad, good, body=None, target="ascend910b"):
    """A `?` after the finding's name makes it a warning."""
    if body is None:
        return lambda body: rule(finding, bad, good, body, target)
    name = f"{finding.rstrip('?')}-{body.__code__.co_firstlineno}"
    RULES.append(pytest.param(finding, bad, good, body, target, id=name))
    return body


def t(*shape, dtype=DT_FP32, format=None):
    return pypto.tensor(shape, dtype, format=format)


def index(*shape):
    return t(*shape, dtype=DT_INT32)


def part(shape, valid):
    return view(t(*shape), shape, [0] * len(shape), valid_shape=valid)


def tiled(*extents):
    """The operations, under this vector tile."""
    tile(*extents)
    return pypto


def product(m=16, k=16, n=16, *, a=None, b=None, out=DT_FP32, split=False, **more):
    tiles = ([x, x] if isinstance(x, int) else x for x in (m, k, n))
    pypto.set_cube_tile_shapes(*tiles, enable_split_k=split)
    a = t(64, 64, dtype=DT_FP16) if a is None else a
    pypto.matmul(a, t(a.shape[-1], 64, dtype=a.dtype) if b is None else b, out, **more)


def large(*tiles, size=2048, dtype=DT_FP16, **more):
    """A product whose operands clamp no tile."""
    product(*tiles, a=t(size, size, dtype=dtype), b=t(size, size, dtype=dtype), **more)


def findings(body, value, target):
    with check(target, raises=False) as report, pypto.options(), pypto.function("k"):
        body(value)
    return report.findings


# Vector tiles

rule("no-tile", False, True, lambda v: (v and tile(8, 8), pypto.exp(t(8, 8))))
rule("no-tile", 0, 8, lambda v: tiled(v, 8).exp(t(8, 8)))
rule("tile-rank", [8], [8, 8], lambda v: tiled(*v).exp(t(8, 8)))
rule("tile-rank?", [8, 8, 8], [8, 8], lambda v: tiled(*v).exp(t(8, 8)))
rule("tile-rank", [8] * 6, [8, 8], lambda v: tiled(*v).exp(t(8, 8)))
rule("tile-rank", [8, 8, 8], [8, 8], lambda v: tiled(*v).transpose(t(8, 8), 0, 1))
rule("tile-alignment?", 12, 16, lambda v: tiled(8, v).exp(t(8, 48)))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).clone(t(8, 48)))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).concat([t(8, 48), t(8, 48)]))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).argmax(t(8, 48), -1))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).permute(t(8, 48), [0, 1]))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).view(t(8, 48), dtype=DT_INT32))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).assemble([(t(8, 8), [0, 0])], t(8, 8)))
rule("tile-alignment", 12, 16, lambda v: tiled(8, v).reshape(part([8, 8], [3, 8]), [64]))
rule("reduction-tile?", 129, 128, lambda v: tiled(v, 128).sum(t(256, 128), -1))
rule("ub-overflow", 256, 64, lambda v: tiled(v, 256).exp(t(256, 256)))
rule("ub-overflow", 256, 64, lambda v: tiled(256, 256).exp(t(v, 256)))
rule("ub-overflow?", 28, 27, lambda v: tiled(v, 256).digamma(t(256, 256)))
rule("ub-overflow?", 65, 64, lambda v: tiled(v, 256).add(t(256, 256), t(256, 256)))
rule("ub-overflow?", 83, 82, lambda v: tiled(v, 256).add(t(256, 256), t(256, 256)), "ascend950")
rule("ub-overflow?", 28, 27, lambda v: tiled(v, 256).tanh(t(256, 256)))
rule("tile-count?", 9000, 8999, lambda v: tiled(1, 8).exp(t(v, 8)))

# Ranks, sizes and formats

rule("rank", 5, 4, lambda v: tiled(*[8] * v).exp(t(*[2] * v)))
rule("rank", 3, 2, lambda v: tiled(*[8] * v).fillpad(t(*[8] * v)))
rule("size", 2**16, 2**14, lambda v: view(t(8, 8), [v, 2**16], [0, 0]))
rule("size", 0, 1, lambda v: view(t(8, 8), [v, 8], [0, 0]))
rule("size", 7, 8, lambda v: view(t(8, 16, dtype=pypto.DT_FP4_E2M1), [8, v], [0, 0]))
rule("nz", NZ, None, lambda v: tiled(16, 16).exp(t(16, 16, format=v)))
rule("nz", 24, 32, lambda v: view(t(16, 32, dtype=DT_FP16, format=NZ), [16, v], [0, 0]))


@rule("nz?", False, True)
def batched_nz_operand(has_size):
    if has_size:
        pypto.set_matrix_size([64, 64, 64])
    product(a=t(2, 64, 64, dtype=DT_FP16), b=t(2, 64, 64, dtype=DT_FP16, format=NZ))


# Matrix products

rule("no-tile", False, True, lambda v: (v and product(), t(16, 16) @ t(16, 16)))
rule("cube-tile", 48, 64, lambda v: product(m=[32, v]))
rule("cube-tile", 16, 64, lambda v: product(k=[32, 64, v]))
rule("cube-alignment", 24, 32, lambda v: product(k=v))
rule(
    "cube-alignment", 16, 32, lambda v: product(32, 32, v, a=t(64, 64, dtype=DT_INT8), out=DT_INT32)
)
# The operands are smaller than these tiles, which count here as they were set.
rule("cube-alignment", 72, 80, lambda v: product(k=v))
rule("cube-tile", 192, 256, lambda v: product(m=[128, v]))
rule("cube-alignment?", 8, 16, lambda v: product(m=v))
rule("cube-alignment", 8, 16, lambda v: product(m=v, a_trans=True))
rule("cube-alignment", 8, 16, lambda v: product(m=v, a=t(64, 64, dtype=DT_FP16, format=NZ)))
rule("cube-overflow", 272, 256, lambda v: large(128, v))
rule("cube-overflow", 272, 256, lambda v: large(16, v, 128))
rule("cube-overflow", 144, 128, lambda v: large(v, 16, 256))
rule("cube-overflow", 272, 256, lambda v: large(v, 16, 256), "ascend950")
rule("cube-overflow", 1040, 1024, lambda v: large(128, [16, v], 128))
rule(
    "cube-overflow", 272, 256, lambda v: large(16, 16, v, extend_params={"bias_tensor": t(1, 2048)})
)
rule("cube-overflow", 65, 64, lambda v: product(16, 256, 256, a=t(16, 256), b=t(256, v)))
rule("cube-overflow", 65, 64, lambda v: product(256, 256, 16, a=t(v, 256), b=t(256, 16)))
rule(
    "cube-overflow",
    65,
    64,
    lambda v: product(256, 256, 16, a=t(256, v), b=t(256, 16), a_trans=True),
)
rule(
    "cube-overflow", 65, 64, lambda v: product(16, 256, 256, a=t(16, v), b=t(256, v), b_trans=True)
)
rule("cube-alignment", 72, 80, lambda v: product(n=v))  # as it is set, though N is 64
rule("split-k", DT_FP16, DT_FP32, lambda v: product(out=v, split=True))
rule("split-k", True, False, lambda v: product(split=v, extend_params={"bias_tensor": t(1, 64)}))
rule("matmul-operand", 65536, 65535, lambda v: product(a=t(16, v)))
rule("matmul-operand", 32, 64, lambda v: product(a=t(64, 64), b=part([64, 64], [v, 64])))


@rule("cube-overflow", 288, 256)
def scales_outgrow_the_fixpipe(n):
    scales = {"scale_tensor": t(1, 2048, dtype=pypto.DT_UINT64)}
    large(32, 32, n, dtype=DT_INT8, out=DT_FP16, extend_params=scales)


@rule("cube-overflow", 65, 64)
def transposed_batches_have_m_first(m):
    pypto.set_cube_tile_shapes([256, 256], [256, 256], [16, 16])
    pypto.experimental.transposed_batchmatmul(t(m, 2, 256), t(2, 256, 16), DT_FP32)


@rule("split-k?", DT_FP16, DT_FP32)
def split_by_the_fourth_argument(out):
    pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16], True)
    with options.Scope({("hint", "split_k_by_position"): True}):
        pypto.matmul(t(16, 16, dtype=DT_FP16), t(16, 16, dtype=DT_FP16), out)


@rule("cube-alignment", 32, 64, target="ascend950")
def scaled_product(k):
    pypto.set_cube_tile_shapes([32, 32], [k, k], [32, 32])
    a, scale = t(64, 64, dtype=FP8), pypto.DT_FP8E8M0
    pypto.scaled_mm(a, a, DT_FP32, t(64, 1, 2, dtype=scale), t(1, 64, 2, dtype=scale))


# The gradients of conv, which need no tile


def input_gradient(dtype=DT_FP16, paddings=(1, 1, 1, 1), groups=1):
    ones = [1] * (len(paddings) // 2)
    grad, weight = (
        t(1, 4, *[8] * len(ones), dtype=dtype),
        t(4, 4 // groups, *[3] * len(ones), dtype=dtype),
    )
    pypto.conv_backward_input(grad, grad.shape, weight, dtype, ones, paddings, ones, groups=groups)


def filter_gradient(dtype=DT_BF16, groups=1):
    x, size = t(1, 4, 8, 8, dtype=dtype), [4, 4 // groups, 3, 3]
    pypto.conv_backward_filter(x, x, size, dtype, [1, 1], [0, 2, 1, 1], [1, 1], groups=groups)


rule("dtype", DT_FP32, DT_BF16, lambda v: input_gradient(v))
rule("dtype", DT_FP32, DT_FP16, lambda v: filter_gradient(v))
rule("rank", [1, 1], [1, 1, 1, 1], lambda v: input_gradient(paddings=v))
rule("operation", [1, 1, 0, 2], [1, 1, 1, 1], lambda v: input_gradient(paddings=v))
rule("operation", 2, 1, lambda v: input_gradient(groups=v))
rule("operation", 2, 1, lambda v: filter_gradient(groups=v))
rule("operation", True, False, lambda v: v and input_gradient(), "ascend950")
rule("operation", True, False, lambda v: v and filter_gradient(), "ascend950")

# Loops and views


@rule("nested-parallel?", True, False)
def nested_parallel_loops(inner):
    for _ in loop(2, parallel=True):
        for _ in loop(2, parallel=inner):
            pass


@rule("nested-parallel", True, False)
def nested_parallel_loops_that_are_trusted(inner):
    pypto.set_options(runtime_options={"device_sched_parallelism": 2})
    nested_parallel_loops(inner)


@rule("index-name", "i", "j")
def nested_index_names(inner):
    for _ in loop(2, idx_name="i"):
        for _ in loop(2, idx_name=inner):
            pass


@rule("unroll?", ([2], None), (None, [2]))
def unrolled_outer_loop(lists):
    for _ in loop(4, unroll_list=lists[0]):
        for _ in loop(4, unroll_list=lists[1]):
            pass


@rule("unroll?", lambda i: i > 1, pypto.is_loop_end)
def unrolled_condition(test):
    out = t(8, 8)
    for i in loop(8, unroll_list=[4]):
        if pypto.cond(test(i)):
            out[i:, :] = t(1, 8)


@rule("cycle?", 0, 1)
def viewed_and_assembled(target):
    both = t(8, 8), t(8, 8)
    for i in loop(2):
        pypto.assemble(view(both[0], [4, 8], [0, 0]), [i * 4, 0], both[target])


rule("inplace-view?", True, False, lambda v: pypto.reshape(t(8, 8)[0:4], [32], inplace=v))

# Types

rule("dtype", DT_FP16, DT_BF16, lambda v: tiled(8, 16).sum(t(8, 16, dtype=v), -1))
rule("dtype", DT_BF16, DT_FP16, lambda v: tiled(8, 16).sin(t(8, 16, dtype=v)))
rule("dtype", DT_BF16, DT_FP16, lambda v: tiled(8, 16).digamma(t(8, 16, dtype=v)))
rule("dtype", DT_INT16, DT_FP16, lambda v: tiled(16).argmax(t(16, dtype=v), propagate_nan=False))
rule("dtype", DT_INT16, DT_INT32, lambda v: t(8, dtype=v)[0])
rule("dtype", DT_INT8, DT_INT16, lambda v: tiled(32).add(t(32, dtype=v), t(32, dtype=v)))
rule("dtype", FP8, DT_FP16, lambda v: product(32, 32, 32, a=t(64, 64, dtype=v)))
rule("cast", DT_FP32, DT_FP16, lambda v: tiled(32).cast(t(32, dtype=v), DT_INT8))
rule("precision?", DT_INT32, DT_FP32, lambda v: tiled(8).div(t(8, dtype=v), t(8, dtype=v)))
rule("precision?", DT_INT32, DT_FP32, lambda v: tiled(8).cumsum(t(8, dtype=v), 0))


# Single operations


def operation(bad, good, body, target="ascend910b"):
    rule("operation", bad, good, body, target)


RADIX = pypto.TopKAlgo.RADIX_SELECT
SEED = [1], [0, 0], [1], DT_FP32

operation(1, 8, lambda v: tiled(8, 8).where(t(8, 8) > 0.0, t(8, 8), t(1, v)))
operation(1, 8, lambda v: tiled(8, 8).clip(t(8, 8), t(1, v), t(8, 8)))
operation([8], [1, 8], lambda v: tiled(8, 8).gt(t(8, 8), t(*v)))
operation(16, 32, lambda v: tiled(v).isfinite(t(64)))
operation(48, 64, lambda v: tiled(32).isfinite(t(v)))
rule("operation?", 5, 8, lambda v: tiled(8, 8).var(part([8, 8], [8, v]), -1))
operation(8, 16, lambda v: tiled(1, v).topk(t(1, 64), 16))
operation(5632, 5624, lambda v: tiled(1, v).topk(t(1, 8192), 16))
operation(32, 64, lambda v: tiled(1, v).topk(t(1, 64), 8, algo=RADIX), "ascend950")
operation(16, 32, lambda v: tiled(1, v).argsort(t(1, 64)))
operation(4096, 4064, lambda v: tiled(1, 32).argsort(t(1, v)))
operation(0, 1, lambda v: tiled(32, 32, 1, 8).argsort(t(2, 2, 2, 8), v))
operation(1, 2, lambda v: tiled(2, 2, 2, 8).transpose(t(2, 2, 2, 8), 0, v))
operation(2, 3, lambda v: tiled(2, 2, 2, 2, 8).transpose(t(2, 2, 2, 2, 8), v, 4))
rule("operation?", 129, 128, lambda v: tiled(8).concat([t(8)] * v))
rule("operation?", 5, 8, lambda v: tiled(8, 8).concat([part([8, 8], [v, 8]), t(8, 8)]))
rule("operation?", 5, 8, lambda v: tiled(8, 8).concat([part([8, 8], [8, v]), t(8, 8)]))
operation(8, 16, lambda v: tiled(8, v).one_hot(index(8), 16))
operation(8, 16, lambda v: tiled(8, v).gather(t(8, 16), 1, index(8, 8)))
operation(8, 16, lambda v: tiled(8, v).scatter(t(8, 16), 1, index(8, 8), 1.0))
operation(4, 8, lambda v: tiled(4, 16).scatter(t(8, 16), 1, index(v, 8), 1.0))
operation(math.inf, 1.0, lambda v: tiled(8, 16).scatter(t(8, 16), 1, index(8, 8), v))
operation(4, 8, lambda v: tiled(v, 8).index_add_ub(t(8, 8), 0, index(4), t(4, 8)))
operation(8, 16, lambda v: tiled(4, v).scatter_update(t(64, 16), -2, index(2, 4), t(8, 16)))
operation(32, 16, lambda v: tiled(4, v).scatter_update(t(64, 16), -2, index(2, 4), t(8, 16)))
operation(3, 2, lambda v: tiled(v, 16).scatter_update(t(64, 16), -2, index(2, 4), t(8, 16)))
operation(32, 16, lambda v: tiled(8, 16).gathermask(view(t(8, v), [8, 16], [0, 0]), 1))
operation(8, 16, lambda v: tiled(8, v).interleave(t(8, 16), t(8, 16)), "ascend950")
operation(8, 16, lambda v: tiled(8, v).normal([8, 16], *SEED), "ascend950")
rule(
    "operation?",
    30,
    32,
    lambda v: tiled(32).unpack(
        t(64, dtype=pypto.DT_UINT8).view([32], [0], valid_shape=[v]), DT_FP32
    ),
)
# A tile that trips these is also not aligned.
operation(6, 8, lambda v: tiled(8, v).gathermask(t(8, 16), 3))
operation(7, 8, lambda v: tiled(8, v).deinterleave(t(8, 16)), "ascend950")
operation(6, 8, lambda v: tiled(8, v).uniform([8, 16], *SEED), "ascend950")
operation(30, 32, lambda v: tiled(v).unpack(t(64, dtype=pypto.DT_UINT8), DT_FP32))


@pytest.mark.parametrize("finding, bad, good, body, target", RULES)
def test_a_rule(finding, bad, good, body, target):
    wanted = f"ascend-{finding.rstrip('?')}", "warning" if finding.endswith("?") else "error"
    found = {(x.name, x.severity) for x in findings(body, bad, target)}
    assert found - {("ascend-tile-alignment", "warning")} <= {wanted} <= found
    assert findings(body, good, target) == []
    assert findings(body, bad, None) == []


def test_the_arithmetic_is_shown():
    (found,) = findings(lambda v: tiled(v, v).exp(t(v, v)), 256, "ascend910b")
    assert "256 x 256 x 4 B = 256 KiB of the 192 KiB" in found.message


def test_a_reduction_must_still_fit_the_vector_buffer():
    found = findings(lambda v: tiled(v, v).sum(t(v, v), -1), 256, "ascend910b")
    assert [x.name for x in found if x.severity == "error"] == ["ascend-ub-overflow"]


@pytest.mark.parametrize("tile", [[], [8, 8]])
def test_a_call_without_tensors_meets_no_rule(tile):
    hint = observed(lambda size, divisor: size)
    with pypto.options(vec_tile_shapes=tile or None):
        assert findings(lambda v: hint(pypto.SymbolicScalar(v), 4), 8, "ascend910b") == []


def test_the_950_takes_more_types():
    assert findings(lambda v: product(32, 32, 32, a=t(64, 64, dtype=v)), FP8, "ascend950") == []


def test_the_target_is_the_platform_for_a_while():
    with check("ascend950"):
        assert pypto.platform.npuarch == "DAV_3510"
    assert pypto.platform.npuarch == "DAV_2201"
