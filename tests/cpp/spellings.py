"""A call of each operation in C++, and the same in Python."""

import torch

import pypto

_random = torch.Generator().manual_seed(0)


def _floats(*shape):
    return torch.rand(shape, generator=_random) * 0.8 + 0.1


def _ints(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, generator=_random, dtype=dtype)


INPUTS = {
    "a": _floats(4, 32),
    "b": _floats(4, 32),
    "row": _floats(32),
    "column": _floats(4),
    "image": _floats(1, 2, 4, 4),
    "filter": _floats(3, 2, 2, 2),
    "gradient": _floats(1, 3, 3, 3),
    "i": _ints(1, 30, 4, 32),
    "j": _ints(0, 4, 4, 32),
    "picks": torch.tensor([2, 0, 3, 0], dtype=torch.int32),
    "slots": torch.tensor([[3, 1], [0, 2]], dtype=torch.int32),
    "small": _ints(-9, 9, 4, 32, dtype=torch.int8),
    "scales": _ints(125, 129, 4, 1, 2, dtype=torch.uint8).view(torch.float8_e8m0fnu),
    "bytes": _ints(0, 60, 32, dtype=torch.uint8),
}


def _pascal(name):
    return "".join(word.capitalize() for word in name.split("_"))


def _alike(arguments, names, **irregular):
    pairs = {**{_pascal(name): name for name in names.split()}, **irregular}
    return {f"{own}({arguments})": f"{name}({arguments})" for own, name in pairs.items()}


_HALF = "Element(DT_FP32, 0.5)"
_MASK = "Compare(a, b, OpType::LT, OutType::BOOL)"
_FP8 = "Cast(a, DT_FP8E4M3)", "cast(a, DT_FP8E4M3)"
_TABLE = "View(j, {1, 4}, {1, 0})", "j[1:2, 0:4]"

CALLS = {
    **_alike("a", "abs acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1"),
    **_alike("a", "floor isnan log log10 log1p log2 neg reciprocal relu rsqrt sigmoid sign"),
    **_alike("a", "signbit sin sinh sqrt tan tanh trunc pack rms_norm sort32 fillpad round"),
    **_alike("a", "", Assign="clone", Ln="log", IsFinite="isfinite", LReLU="lrelu"),
    **_alike("a + 1", "acosh digamma"),
    **_alike("a, b", "add sub mul div pow fmod remainder maximum minimum atan2 hypot logical_and"),
    **_alike("a, b", "", CopySign="copysign"),
    **_alike("i", "bitwise_not logical_not"),
    **_alike("i, j", "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    **_alike("j, i", "ceil_div floor_div gcd"),
    **_alike("a, 0", "amax amin sum prod softmax unsqueeze var", ArgMax="argmax", ArgMin="argmin"),
    **_alike("a, 1", "round gathermask", CumSum="cumsum", CumProd="cumprod", ArgSort="argsort"),
    **_alike("a, 1", "", TriL="tril", TriU="triu"),
    **_alike("a, 0, picks, b", "index_add index_add_ub"),
    **_alike("a, row, 0.5", "rms_norm"),
    **_alike("picks, 8", "one_hot"),
    **_alike("bytes, DT_FP32", "unpack"),
    **_alike("a, column / 50, DT_INT8, -1", "quantize"),
    **_alike("small, column, DT_FP32, -1", "dequantize"),
    **{f"{_pascal(op)}(a, {_HALF})": f"{op}(a, 0.5)" for op in ("add", "sub", "mul", "div", "pow")},
    **{f"{_pascal(op)}(a, {_HALF})": f"{op}(a, 0.5)" for op in ("maximum", "minimum")},
    **{
        f"Compare(i, j, OpType::{op}, OutType::BOOL)": f"{op.lower()}(i, j)"
        for op in pypto.OpType.__members__
    },
    f"Compare(a, {_HALF}, OpType::GE, OutType::BOOL)": "ge(a, 0.5)",
    "Add(i, Element(DT_INT32, 2.0))": "i + 2",
    "Mul(Cast(a, DT_BF16), Element(DT_BF16, 3))": "cast(a, DT_BF16) * 3",
    "Div(a, b, PrecisionType::HIGH_PRECISION)": "a / b",
    "a * b - a / b": "a * b - a / b",
    "Amax(Ln(Sub(a, b)), -1, true, false)": "amax(log(a - b), -1, True, False)",
    "Minimum(Ln(Sub(a, b)), a, false)": "minimum(log(a - b), a, False)",
    "ExpandExpDif(a, Amax(a, -1, true))": "expand_exp_dif(a, amax(a, -1, True))",
    "PReLU(Neg(a), row)": "prelu(-a, row)",
    "Cast(a * 9, DT_INT32, CAST_CEIL)": "cast(a * 9, DT_INT32, CastMode.CAST_CEIL)",
    "Cast(i * 9, DT_INT8, CAST_NONE, SaturationMode::ON)": (
        "cast(i * 9, DT_INT8, CastMode.CAST_NONE, SaturationMode.ON)"
    ),
    f"Where({_MASK}, a, b)": "where(a < b, a, b)",
    f"Where({_MASK}, {_HALF}, b)": "where(a < b, 0.5, b)",
    f"Where({_MASK}, Element(DT_INT32, 1), Element(DT_INT32, 2))": (
        "where(a < b, Element(DT_INT32, 1), Element(DT_INT32, 2))"
    ),
    f"Clip(a, Element(DT_FP32, 0.25), {_HALF})": "clip(a, 0.25, 0.5)",
    "Sum(a)": "sum(a, -1)",
    "View(a, {2, 8}, {1, int64_t{4}})": "a[1:3, 4:12]",
    "View(a, Shape{2, 8}, Shape{0, 0})": "a[0:2, 0:8]",
    "View(a, {4, 8}, {3, SymbolicScalar(5)}, {0, 0})": "pad(a[0:3, 0:5], [0, 3, 0, 1])",
    "View(a, DT_INT32)": "view(a, dtype=DT_INT32)",
    "Reshape(a, {8, 16})": "reshape(a, [8, 16])",
    "Reshape(a, {8, 16}, {2, 16})": "reshape(a, [8, 16], valid_shape=[2, 16])",
    "Reshape(a, {128}, {}, true)": "reshape(a, [128], inplace=True)",
    "Expand(Sum(a, 0, true), {3, 32}, {2, 32})": (
        "expand_clone(sum(a, 0, True), [3, 32], valid_shape=[2, 32])"
    ),
    f"Full({_HALF}, DT_FP16, {{2, 8}}, {{1, 8}})": "full([2, 8], 0.5, DT_FP16, valid_shape=[1, 8])",
    "Full(GetTensorData(picks, {2}), DT_INT32, {8})": "full([8], picks[2], DT_INT32)",
    "Zeros({2, 8}, DT_INT32)": "zeros([2, 8], dtype=DT_INT32)",
    "Ones({2, 8})": "ones([2, 8])",
    "Range(Element(DT_FP32, 1), Element(DT_FP32, 5), Element(DT_FP32, 0.5))": "arange(1.0, 5, 0.5)",
    "Uniform({8}, {1}, {0, 2}, {1}, DT_FP32)": "uniform([8], [1], [0, 2], [1], DT_FP32)",
    "Normal({8}, {1}, {0, 2}, {1}, DT_FP32)": "normal([8], [1], [0, 2], [1], DT_FP32)",
    "Transpose(a, {0, 1})": "transpose(a, 0, 1)",
    "Transpose(image, std::vector<int>{1, 3})": "transpose(image, 1, 3)",
    "Permute(image, {2, 0, 3, 1})": "permute(image, [2, 0, 3, 1])",
    "Cat({a, b, a}, 1)": "concat([a, b, a], 1)",
    "Cat(std::vector<Tensor>{a, b}, 0)": "concat([a, b], 0)",
    f'Pad(a, {{0, 2, 0, 1}}, "constant", {_HALF})': "pad(a, [0, 2, 0, 1], value=0.5)",
    "std::get<1>(Interleave(a, b))": "interleave(a, b)[1]",
    "std::get<1>(Deinterleave(a))": "deinterleave(a)[1]",
    "std::get<0>(TopK(a, 3))": "topk(a, 3)[0]",
    "std::get<1>(TopK(a, 3, -1, false))": "topk(a, 3, -1, False)[1]",
    "Mrgsort(Sort32(a), 32)": "mrgsort(sort32(a), 32)",
    "Gather(a, picks, 1)": "index_select(a, 1, picks)",
    "GatherElements(a, j, 0)": "gather(a, 0, j)",
    "Scatter(a, j, b, 0, ScatterMode::ADD)": "scatter(a, 0, j, b, reduce='add')",
    f"Scatter(a, i, {_HALF}, 1)": "scatter(a, 1, i, 0.5)",
    'ScatterUpdate(Neg(a), slots, b, -2, "PA_BSND", 1)': "scatter_update(-a, -2, slots, b)",
    "std::get<0>(QuantMX(Cat({a, b}, 1)))": "quant_mx(concat([a, b], 1))[0]",
    "Conv(image, filter, DT_FP32, {1, 1}, {0, 0, 0, 0}, {1, 1})": (
        "conv(image, filter, DT_FP32, [1, 1], [0, 0, 0, 0], [1, 1])"
    ),
    "ConvBackwardInput(gradient, {1, 2, 4, 4}, filter, DT_FP32, {1, 1}, {0, 0, 0, 0}, {1, 1})": (
        "conv_backward_input(gradient, [1, 2, 4, 4], filter, DT_FP32, [1, 1], [0] * 4, [1, 1])"
    ),
    "ConvBackwardFilter(gradient, image, {3, 2, 2, 2}, DT_FP32, {1, 1}, {0, 0, 0, 0}, {1, 1})": (
        "conv_backward_filter(gradient, image, [3, 2, 2, 2], DT_FP32, [1, 1], [0] * 4, [1, 1])"
    ),
    "Matrix::Matmul(DT_FP32, a, b, false, true)": "matmul(a, b, DT_FP32, b_trans=True)",
    "Matrix::BatchMatmul(DT_FP32, image, image, true)": "transpose(image, 2, 3) @ image",
    f"Matrix::MatmulMX({_FP8[0]}, {_FP8[0]}, DT_FP32, scales, scales, false, true, false, true)": (
        f"scaled_mm({_FP8[1]}, {_FP8[1]}, DT_FP32, scales, scales, "
        "b_trans=True, scale_b_trans=True)"
    ),
    "std::get<2>(experimental::OnlineSoftmax(a, 0.5))": "experimental.online_softmax(a, 0.5)[2]",
    f"experimental::GatherInUb(a, {_TABLE[0]}, {_TABLE[0]}, 1, -2)": (
        f"experimental.gather_in_ub(a, {_TABLE[1]}, {_TABLE[1]}, 1, -2)"
    ),
    # These change `t`, which starts as -a.
    "Axpy_(t, b, 2), t": "(axpy_(t, b, 2), t)[1]",
    "Scatter_(t, j, b, 0), t": "(scatter_(t, 0, j, b), t)[1]",
    "IndexAdd_(t, 0, picks, b, 2), t": "(index_add_(t, 0, picks, b, alpha=2), t)[1]",
    "IndexAddUb_(t, 0, picks, b), t": "(index_add__ub(t, 0, picks, b), t)[1]",
    "IndexPut_(t, {picks}, b, true), t": "(index_put_(t, [picks], b, True), t)[1]",
    "AtomicAdd(b, {1, 0}, t), t": "(atomic_add(b, [1, 0], t), t)[1]",
    "Assemble(b, {0, 0}, t, true), t": "b",
    "Assemble({{a, {1, 0}}, {b, {2, 8}}}, t), t": "(assemble([(a, [1, 0]), (b, [2, 8])], t), t)[1]",
    "Assemble({{b, {0, 0}}}, t, true), t": "b",
}
