"""The quantisers, against their formulas in FP64."""

import math

import pytest
import torch
import torch.nn.functional as F
from npu.operators import checks
from npu.operators.checks import call, draw, spread
from ops import formats

import torch_npu
from torch_npu import float4_e1m2fn_x2, float4_e2m1fn_x2, hifloat8

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
LARGEST = {torch.int8: 127, torch.quint4x2: 7, E4M3: 448, E5M2: 57344, hifloat8: 32768}


def table(dtype):
    """The value of each code."""
    if dtype == hifloat8:
        return torch.tensor(formats.TABLES["HF8"]).double()
    if dtype in (float4_e2m1fn_x2, float4_e1m2fn_x2):
        magnitudes = FP4 if dtype == float4_e2m1fn_x2 else torch.arange(8.0).double() / 4
        return torch.cat([magnitudes, -magnitudes])
    if dtype == torch.quint4x2:
        return (torch.arange(16.0).double() + 8) % 16 - 8
    return torch.arange(256, dtype=torch.uint8).view(dtype).double()


def values(codes, dtype):
    carrier = {torch.quint4x2: torch.int32}.get(dtype, dtype)
    assert codes.dtype == (carrier if isinstance(carrier, torch.dtype) else torch.uint8)
    numbers, data = table(dtype), codes.view(torch.uint8).long()
    return numbers[
        data if len(numbers) > 16 else torch.stack([data & 15, data >> 4], -1).flatten(-2)
    ]


def assert_nearest(codes, exact, dtype):
    """No code is nearer, give or take FP32's error."""
    got, numbers = values(codes, dtype), table(dtype)
    assert got.shape == exact.shape
    least = (exact[..., None] - numbers[numbers.isfinite()]).abs().amin(-1)
    assert ((got - exact).abs() <= least + 1e-5 * exact.abs() + 1e-30).all()


def assert_dynamic(results, exact, dtype=torch.int8, axes=-1):
    codes, scale = results
    wanted = exact.abs().amax(axes, keepdim=True) / LARGEST[dtype]
    checks.close(
        scale, wanted.view(1) if axes == () else wanted.squeeze(axes), torch.float32, slack=4
    )
    assert_nearest(codes, (exact / wanted).nan_to_num(0), dtype)


def test_hifloat8_decodes_every_code_and_rounds_ties_away_from_zero():
    codes = torch.arange(256, dtype=torch.uint8)
    numbers = call(torch_npu.npu_dtype_cast, codes, torch.float32, input_dtype=hifloat8)
    checks.close(numbers, table(hifloat8), torch.float32, slack=0)
    assert torch.equal(call(torch_npu.npu_dtype_cast, numbers, hifloat8), codes)
    edges = torch.tensor([1.0625, -1.0625, 1.06, 40959, 40960, -1e-9])
    assert call(torch_npu.npu_dtype_cast, edges, hifloat8).tolist() == [9, 0x89, 8, 0x6E, 0x6F, 0]


@pytest.mark.parametrize(
    "dtype", checks.sample(1, [float4_e2m1fn_x2, float4_e1m2fn_x2, torch.quint4x2])
)
def test_dtype_cast_packs_and_unpacks(dtype):
    x = spread(draw(3, 2, 8) * 4, 2)
    assert_nearest(codes := call(torch_npu.npu_dtype_cast, x, dtype), x.double(), dtype)
    numbers = call(torch_npu.npu_dtype_cast, spread(codes), BF16, dtype)
    checks.close(numbers, values(codes, dtype), BF16, slack=0)
    assert call(torch_npu.npu_dtype_cast, x[:0], dtype).shape == codes[:0].shape


def test_dtype_cast_between_torchs_types():
    x = draw(4, 3).T
    for code, dtype in (291, E5M2), (292, E4M3), (293, torch.float8_e8m0fnu), (BF16, BF16):
        cast = call(torch_npu.npu_dtype_cast, x, code)
        checks.close(cast, x.to(dtype), dtype, slack=0)
        held = cast.view(torch.uint8) if dtype.itemsize == 1 else cast
        assert torch.equal(call(torch_npu.npu_dtype_cast, held, torch.float32, code), cast.float())
    y = torch_npu.npu_dtype_cast(leaf := x.npu().requires_grad_(), torch.float16)
    assert torch.equal(torch.autograd.grad(y, leaf, y)[0].cpu(), x.half().float())


@pytest.mark.parametrize(
    ("dtype", "held"),
    checks.sample(
        2,
        [
            (torch.qint8, torch.int8),
            (torch.quint4x2,) * 2,
            (torch.quint8, torch.uint8),
            (292, E4M3),
        ],
    ),
)
def test_quantize_saturates(dtype, held):
    x, scales, zero = spread((draw(2, 3, 8) * 99).bfloat16()), draw(8), draw(8, dtype=BF16)
    codes = call(torch_npu.npu_quantize, x, scales, zero, dtype, -1)
    assert_nearest(codes, x.double() / scales + zero, held)
    assert call(torch_npu.npu_quantize, x[:0], scales, zero, dtype, -1).shape == codes[:0].shape


@pytest.mark.parametrize(
    ("shape", "axis", "divides", "spread_as"),
    [
        ([3], 1, True, [3, 1]),
        ([3], 1, False, [3]),
        ([3], 0, False, [3]),
        ([3], -2, False, [3, 1]),
        ([3], 0, True, [3, 1, 1]),
        ([1], 7, True, [1]),
        ([], 1, False, []),
        ([1, 3], -1, True, [3]),
        ([3, 1, 3], 1, True, [3, 1, 3]),
        ([3, 3], 1, True, [3, 3]),
    ],
)
def test_quantize_along_an_axis(shape, axis, divides, spread_as):
    x, scales = draw(3, 3, 3) * 20, draw(*shape)
    codes = call(torch_npu.npu_quantize, x, scales, None, torch.qint8, axis, divides)
    assert_nearest(codes, x * scales.double().view(spread_as) ** (-1 if divides else 1), torch.int8)


def test_quantize_rounds_ties_to_even():
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 1e10, -1e10]])
    codes = call(torch_npu.npu_quantize, x, torch.ones(1), None, torch.qint32)
    assert codes.tolist() == [[0, 2, 2, 0, -2, 2**31 - 1, -(2**31)]]


@pytest.mark.parametrize("target", LARGEST)
def test_dynamic_quant(target, exhaustive):
    for dtype in checks.FLOATS if exhaustive else [BF16]:
        x, smooth = draw(2, 5, 24, dtype=dtype, strided=True), draw(24, dtype=dtype)
        x[1, 2] = 0
        results = call(torch_npu.npu_dynamic_quant, x, smooth_scales=smooth, dst_type=target)
        assert_dynamic(results, x.double() * smooth, target)


@pytest.mark.parametrize("shape", checks.sample(1, [[5, 1], [], [2, 5, 24]]))
def test_dynamic_quant_broadcasts_its_factors(shape):
    x, smooth = draw(2, 5, 24), draw(*shape)
    assert_dynamic(call(torch_npu.npu_dynamic_quant, x, smooth_scales=smooth), x.double() * smooth)


def test_dynamic_quant_of_groups():
    smooth, groups = draw(4, 24), torch.tensor([1, 1, 1, 2, 2, 3, 0])
    x = draw(7, 24)
    exact = x.double() * smooth[groups]
    x[6], exact[6] = torch.nan, 0  # It is in no group.
    options = {"smooth_scales": smooth, "group_index": torch.tensor([0, 3, 5, 6]).int()}
    assert_dynamic(call(torch_npu.npu_dynamic_quant, x, **options), exact)
    with checks.no_compilation():
        options["group_index"] = torch.tensor([0, 0, 2, 2]).int()
        assert_dynamic(
            call(torch_npu.npu_dynamic_quant, x[:2], **options), x[:2].double() * smooth[2]
        )
        with pytest.raises(RuntimeError, match="npu_dynamic_quant: the groups have 2 rows"):
            call(torch_npu.npu_dynamic_quant, x[:1], **options)


def test_dynamic_quant_with_shared_scales():
    x, smooth = draw(2, 5, 24, dtype=torch.float16, strided=True), draw(5)
    assert_dynamic(
        call(torch_npu.npu_dynamic_quant, x, quant_mode="pertensor"), x.double(), axes=()
    )
    results = call(torch_npu.npu_dynamic_quant, x, smooth_scales=smooth, quant_mode="perchannel")
    assert_dynamic(results, x.double() * smooth[:, None], axes=-2)
    for mode, wanted in ("pertoken", (2, 0)), ("pertensor", (1,)), ("perchannel", (2, 24)):
        codes, scale = call(torch_npu.npu_dynamic_quant, x[:, :0], quant_mode=mode)
        assert codes.shape == (2, 0, 24) and torch.equal(scale, torch.zeros(wanted))


def swiglu(z, swiglu_mode=0, activate_left=False, clamp_limit=7.0, glu_alpha=1.702, glu_bias=1.0):
    a, b = z.chunk(2, -1) if activate_left else z.chunk(2, -1)[::-1]
    if swiglu_mode == 0:
        return F.silu(a) * b
    a, b = (z[..., ::2], z[..., 1::2]) if swiglu_mode == 1 else (a, b)
    a, b = a.clamp(max=clamp_limit), b.clamp(-clamp_limit, clamp_limit)
    return a * torch.sigmoid(glu_alpha * a) * (b + glu_bias)


@pytest.mark.parametrize("bias", checks.sample(1, [torch.int32, None, BF16]))
def test_dequant_swiglu_quant_of_groups(bias):
    def check(sizes, rows):
        x, tokens = spread(torch.randint(-99, 99, (rows, 48)).int()), draw(rows, 1) / 30
        weight, smooth, term = draw(3, 48), draw(3, 24), bias and (draw(48) * 3).to(bias)
        results = call(
            torch_npu.npu_dequant_swiglu_quant,
            x,
            weight_scale=weight,
            activation_scale=tokens,
            bias=term,
            quant_scale=smooth,
            group_index=torch.tensor(sizes),
            activate_left=True,
            quant_mode=1,
        )
        groups, live = torch.arange(3).repeat_interleave(torch.tensor(sizes)), sum(sizes)
        z = (
            (x.double() + (term if bias == torch.int32 else 0))[:live]
            * weight[groups]
            * tokens[:live]
        )
        y = swiglu(z + (term if bias == BF16 else 0), activate_left=True) * smooth[groups]
        assert_dynamic(results, F.pad(y, [0, 0, 0, rows - live]))

    check([2, 0, 3], 7)
    with checks.no_compilation():
        check([0, 70, 1], 71), check([0, 0, 0], 2)
    check([0, 1, 0], 1), check([0, 0, 0], 0)
    for sizes in [2, 0, 3], [3, -1, 0]:
        with pytest.raises(RuntimeError, match=r"npu_dequant_swiglu_quant: .*group"):
            x, sizes = draw(4, 48), torch.tensor(sizes)
            call(torch_npu.npu_dequant_swiglu_quant, x, group_index=sizes, quant_mode=1)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({}, torch.int8),
        ({"swiglu_mode": 1, "clamp_limit": 1.0}, E4M3),
        ({"swiglu_mode": 2, "clamp_limit": 0.5, "glu_alpha": 2.0, "glu_bias": -1.0}, E5M2),
    ],
)
def test_dequant_swiglu_quant_of_floats(options, target):
    x, smooth = draw(2, 3, 40, dtype=BF16, strided=True), draw(20)
    others = {"quant_scale": smooth, "quant_mode": 1, "dst_type": target, "activate_dim": 2}
    results = call(torch_npu.npu_dequant_swiglu_quant, x, **others, **options)
    assert_dynamic(results, swiglu(x.double(), **options) * smooth, target)


def mx(x, axis, top, rounds_up):
    """The quotients and the scales' bytes."""
    rows = x.double().movedim(axis, -1)
    runs = F.pad(rows, [0, -rows.shape[-1] % 64]).unflatten(-1, (-1, 2, 32))
    peak = runs.abs().amax(-1)
    power = (peak / top).log2().ceil() if rounds_up else peak.log2().floor() - int(math.log2(top))
    byte = torch.where(peak.isfinite(), (power + 127).clamp(0, 254), 255)
    quotients = (runs * 2 ** (127 - byte[..., None])).flatten(-3)[..., : rows.shape[-1]]
    return quotients.movedim(-1, axis), byte.movedim(-2, axis % x.dim()).to(torch.uint8)


@pytest.mark.parametrize(
    ("shape", "axis"),
    checks.sample(2, [([70], 0), ([2, 33, 6], 1), ([3, 2, 128], -1), ([0, 64], 1)]),
)
@pytest.mark.parametrize(
    ("target", "algorithm"), checks.sample(1, [(float4_e2m1fn_x2, None), (E4M3, 0), (E5M2, 1)])
)
def test_dynamic_mx_quant(shape, axis, target, algorithm):
    x = spread((draw(*shape) * 2.0 ** torch.randint(-3, 3, shape)).bfloat16())
    options = {"axis": axis, "dst_type": target, "scale_alg": algorithm}
    codes, scale = call(torch_npu.npu_dynamic_mx_quant, x, **options)
    quotients, byte = mx(x, axis, LARGEST.get(target, 6), algorithm)
    checks.close(scale, byte, torch.uint8, slack=0)
    assert_nearest(codes, quotients, target)


@pytest.mark.parametrize("algorithm", [0, 1])
def test_mx_scales_at_the_edges(algorithm):
    edges = torch.tensor([448.0, 256, 2.0**-118, 448 * 2.0**-127, 2.0**-140, 3e38])
    near = [edges.nextafter(torch.tensor(end)) for end in (0.0, math.inf)]
    x = torch.cat([edges, *near, torch.tensor([0, math.inf, math.nan])])[:, None] * torch.tensor(
        [1, -0.3]
    )
    codes, scale = call(torch_npu.npu_dynamic_mx_quant, x, dst_type=292, scale_alg=algorithm)
    quotients, byte = mx(x, -1, 448, algorithm)
    assert torch.equal(scale, byte)
    checks.close(codes, quotients.clamp(-448, 448).to(E4M3), E4M3, slack=0)


def test_mx_ties_of_fp4():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x = torch.cat([ties, -ties, ties.nextafter(torch.tensor(0.0)), torch.tensor([6])])
    for mode, rounded in ("rint", [0, 1, 1, 2, 2, 4, 4]), ("round", FP4[1:].tolist()):
        codes, _ = call(torch_npu.npu_dynamic_mx_quant, x, round_mode=mode)
        assert values(codes, 296).tolist() == [*rounded, *(-n for n in rounded), *FP4.tolist()]


CALLS = [
    ("npu_dynamic_quant", lambda x: (x,), {}),
    ("npu_dtype_cast", lambda x: (x.requires_grad_(), BF16), {}),
    ("npu_dtype_cast", lambda x: (x, float4_e2m1fn_x2), {}),
    ("npu_quantize", lambda x: (x, draw(64), draw(64), torch.quint4x2, -1), {}),
    ("npu_dequant_swiglu_quant", lambda x: (x,), {"quant_mode": 1}),
    ("npu_dynamic_mx_quant", lambda x: (x,), {"axis": 1}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), checks.sample(1, CALLS))
def test_tracing(name, arguments, options):
    def function(*args):
        return getattr(torch_npu, name)(*args, **options)

    first, second = (arguments(draw(2, 3, 64)) for _ in range(2))
    checks.replays(function, first, second)
    checks.opcheck(getattr(torch.ops.npu, name), *first, **options)
    checks.compiles(function, *first, dynamic=True)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("npu_dtype_cast", {"dtype": 299}, "no type code"),
        ("npu_dtype_cast", {"dtype": BF16, "input_dtype": hifloat8}, "is held as"),
        ("npu_quantize", {"scales": torch.ones(5), "zero_points": None, "dtype": 1}, "not fit"),
        ("npu_dynamic_quant", {"dst_type": torch.quint4x2}, "multiple of 8"),
        ("npu_dynamic_quant", {"dst_type": BF16}, "cannot convert"),
        ("npu_dynamic_quant", {"smooth_scales": torch.ones(5)}, "smooth_scales must"),
        ("npu_dynamic_quant", {"smooth_scales": torch.ones(3, 4)}, "need a group_index"),
        ("npu_dynamic_quant", {"quant_mode": "some"}, "no quant_mode"),
        ("npu_dynamic_quant", {"dst_type_max": 1.0}, "not have .*dst_type_max"),
        ("npu_dequant_swiglu_quant", {}, "not have quant_mode"),
        ("npu_dequant_swiglu_quant", {"quant_mode": 1, "dst_type": 296}, "not have dst_type"),
        ("npu_dequant_swiglu_quant", {"quant_mode": 1, "round_mode": 1}, "not have round_mode"),
        ("npu_dequant_swiglu_quant", {"quant_mode": 1, "activate_dim": 0}, "not have an activate"),
        ("npu_dynamic_mx_quant", {"dst_type": 297}, "not have dst_type"),
        ("npu_dynamic_mx_quant", {"scale_alg": 1}, "not have scale_alg"),
        ("npu_dynamic_mx_quant", {"dst_type": 292, "round_mode": "round"}, "not have round_mode"),
        ("npu_dynamic_mx_quant", {"block_size": 64}, "not have .*block_size"),
        ("npu_dynamic_mx_quant", {"axis": 2}, "no axis 2"),
    ],
)
def test_refusals(name, options, error):
    with pytest.raises(RuntimeError, match=f"{name}.*{error}") as raised:
        call(getattr(torch_npu, name), draw(2, 4), **options)
    assert isinstance(raised.value, NotImplementedError) == error.startswith("not have")
