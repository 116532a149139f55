// The operations. Each passes its arguments to the Python function named in it, which defines it.
#pragma once

#include <tuple>

#include "tensor.h"

namespace openpto::detail {

using npu::tile_fwk::Element;

// A tensor, an `Element` or a scalar. The operation decides which of them it takes.
struct Operand : Message {
    Operand(const Tensor &tensor, OPENPTO_SITE) : site(site) { Encode(*this, tensor); }
    Operand(const Element &element, OPENPTO_SITE) : site(site) { Encode(*this, element); }
    Operand(const SymbolicScalar &scalar, OPENPTO_SITE) : site(site) { Encode(*this, scalar); }
    template <class T, IfNumber<T> = 0>
    Operand(T number, OPENPTO_SITE) : site(site) {
        Encode(*this, number);
    }
    template <class T, IfNumber<T> = 0>
    Operand(npu::tile_fwk::DataType dtype, T number, OPENPTO_SITE) : Operand(Element(dtype, number), site) {}

    Site site;
};

// A number whose type does not matter.
struct Number : Message {
    Number(const Element &element) : Message(element.EncodedNumber()) {}
    Number(const SymbolicScalar &scalar) { Encode(*this, scalar); }
    template <class T, IfNumber<T> = 0>
    Number(T number) {
        Encode(*this, number);
    }
};

// A tensor that may be left out, or empty.
struct Optional : Message {
    Optional() { Encode(*this, nullptr); }
    Optional(const Tensor &tensor) { tensor.IsEmpty() ? Encode(*this, nullptr) : Encode(*this, tensor); }
};

template <class... Arguments>
Tensor Op(Site site, const char *name, const Arguments &...arguments) {
    return Tensor(Call(site, name, arguments...), site);
}

template <class... Arguments>
std::tuple<Tensor, Tensor> TwoResults(Site site, const char *name, const Arguments &...arguments) {
    Answer answer = Call(site, name, arguments...);
    return {Tensor(answer[0], site), Tensor(answer[1], site)};
}

inline Message Valid(const Scalars &shape) {
    return shape.empty() ? Keyword("valid_shape", nullptr) : Keyword("valid_shape", shape);
}

} // namespace openpto::detail

namespace npu::tile_fwk {

struct AssembleItem {
    Tensor tensor;
    pto_::Scalars offsets;
    friend void Encode(pto_::Message &out, const AssembleItem &item) { out.AddAll('l', item.tensor, item.offsets); }
};

// What follows a matrix product or a convolution: Python's `extend_params`.
struct ExtendParams {
    Tensor biasTensor, scaleTensor;
    float scale = 0;
    ReLuType reluType = ReLuType::NO_RELU;
    TransMode transMode = TransMode::CAST_NONE;

    friend void Encode(pto_::Message &out, const ExtendParams &extra) {
        using pto_::Keyword;
        out.AddAll('k', "extend_params",
                   pto_::Tagged('d', Keyword("bias_tensor", extra.biasTensor),
                                Keyword("scale_tensor", extra.scaleTensor), Keyword("scale", extra.scale),
                                Keyword("relu_type", extra.reluType), Keyword("trans_mode", extra.transMode)));
    }
};

// Views and stores

inline Tensor View(const Tensor &x, const pto_::Scalars &shape, const pto_::Scalars &offsets, OPENPTO_SITE) {
    return pto_::Op(site, "view", x, shape, offsets);
}
inline Tensor View(const Tensor &x, const pto_::Scalars &shape, const pto_::Scalars &valid,
                   const pto_::Scalars &offsets, OPENPTO_SITE) {
    return pto_::Op(site, "view", x, shape, offsets, pto_::Valid(valid));
}
inline Tensor View(const Tensor &x, DataType dtype, OPENPTO_SITE) {
    return pto_::Op(site, "view", x, pto_::Keyword("dtype", dtype));
}
inline void Assemble(const Tensor &src, const pto_::Scalars &offsets, Tensor &dst, bool parallel = false,
                     OPENPTO_SITE) {
    pto_::Call(site, "assemble", src, offsets, dst, pto_::Keyword("parallel", parallel));
}
inline void Assemble(const std::vector<AssembleItem> &items, Tensor &dst, bool parallel = false, OPENPTO_SITE) {
    pto_::Call(site, "assemble", items, dst, pto_::Keyword("parallel", parallel));
}
inline void AtomicAdd(const Tensor &src, const pto_::Scalars &offsets, Tensor &dst, OPENPTO_SITE) {
    pto_::Call(site, "atomic_add", src, offsets, dst);
}
inline Tensor Reshape(const Tensor &x, const pto_::Scalars &shape, const pto_::Scalars &valid = {},
                      bool inplace = false, OPENPTO_SITE) {
    return pto_::Op(site, "reshape", x, shape, pto_::Valid(valid), pto_::Keyword("inplace", inplace));
}
template <class Bool, std::enable_if_t<std::is_same_v<Bool, bool>, int> = 0>
Tensor Reshape(const Tensor &x, const pto_::Scalars &shape, Bool inplace, OPENPTO_SITE) {
    return Reshape(x, shape, {}, inplace, site);
}

// Element-wise

#define OPENPTO_UNARY(Name, name)                                                                                      \
    inline Tensor Name(const Tensor &x, OPENPTO_SITE) { return pto_::Op(site, #name, x); }
#define OPENPTO_PRECISE_UNARY(Name, name)                                                                              \
    inline Tensor Name(const Tensor &x, PrecisionType precision = PrecisionType::INTRINSIC, OPENPTO_SITE) {            \
        return pto_::Op(site, #name, x, precision);                                                                    \
    }
#define OPENPTO_BINARY(Name, name)                                                                                     \
    inline Tensor Name(const Tensor &a, const pto_::Operand &b, OPENPTO_SITE) { return pto_::Op(site, #name, a, b); }  \
    inline Tensor Name(const Element &a, const Tensor &b, OPENPTO_SITE) { return pto_::Op(site, #name, a, b); }
#define OPENPTO_BINARY_EXTREME(Name, name)                                                                             \
    inline Tensor Name(const Tensor &a, const pto_::Operand &b, bool propagateNan = true, OPENPTO_SITE) {              \
        return pto_::Op(site, #name, a, b, propagateNan);                                                              \
    }                                                                                                                  \
    inline Tensor Name(const Element &a, const Tensor &b, bool propagateNan = true, OPENPTO_SITE) {                    \
        return pto_::Op(site, #name, a, b, propagateNan);                                                              \
    }
#define OPENPTO_PRECISE_BINARY(Name, name)                                                                             \
    inline Tensor Name(const Tensor &a, const pto_::Operand &b, PrecisionType precision = PrecisionType::INTRINSIC,    \
                       OPENPTO_SITE) {                                                                                 \
        return pto_::Op(site, #name, a, b, precision);                                                                 \
    }                                                                                                                  \
    inline Tensor Name(const Element &a, const Tensor &b, PrecisionType precision = PrecisionType::INTRINSIC,          \
                       OPENPTO_SITE) {                                                                                 \
        return pto_::Op(site, #name, a, b, precision);                                                                 \
    }

OPENPTO_UNARY(Abs, abs)
OPENPTO_UNARY(Acos, acos)
OPENPTO_UNARY(Acosh, acosh)
OPENPTO_UNARY(Asin, asin)
OPENPTO_UNARY(Asinh, asinh)
OPENPTO_UNARY(Atan, atan)
OPENPTO_UNARY(Atanh, atanh)
OPENPTO_UNARY(BitwiseNot, bitwise_not)
OPENPTO_UNARY(Cbrt, cbrt)
OPENPTO_UNARY(Ceil, ceil)
OPENPTO_UNARY(Assign, clone)
OPENPTO_UNARY(Cos, cos)
OPENPTO_UNARY(Cosh, cosh)
OPENPTO_UNARY(Digamma, digamma)
OPENPTO_UNARY(Erf, erf)
OPENPTO_UNARY(Erfc, erfc)
OPENPTO_UNARY(Exp2, exp2)
OPENPTO_UNARY(Expm1, expm1)
OPENPTO_UNARY(Floor, floor)
OPENPTO_UNARY(IsFinite, isfinite)
OPENPTO_UNARY(Isnan, isnan)
OPENPTO_UNARY(Log1p, log1p)
OPENPTO_UNARY(LogicalNot, logical_not)
OPENPTO_UNARY(Neg, neg)
OPENPTO_UNARY(Pack, pack)
OPENPTO_UNARY(Relu, relu)
OPENPTO_UNARY(Sigmoid, sigmoid)
OPENPTO_UNARY(Sign, sign)
OPENPTO_UNARY(Signbit, signbit)
OPENPTO_UNARY(Sin, sin)
OPENPTO_UNARY(Sinh, sinh)
OPENPTO_UNARY(Tan, tan)
OPENPTO_UNARY(Tanh, tanh)
OPENPTO_UNARY(Trunc, trunc)

OPENPTO_PRECISE_UNARY(Exp, exp)
OPENPTO_PRECISE_UNARY(Ln, log)
OPENPTO_PRECISE_UNARY(Log, log)
OPENPTO_PRECISE_UNARY(Log10, log10)
OPENPTO_PRECISE_UNARY(Log2, log2)
OPENPTO_PRECISE_UNARY(Reciprocal, reciprocal)
OPENPTO_PRECISE_UNARY(Rsqrt, rsqrt)
OPENPTO_PRECISE_UNARY(Sqrt, sqrt)

OPENPTO_BINARY(Add, add)
OPENPTO_BINARY(Atan2, atan2)
OPENPTO_BINARY(BitwiseAnd, bitwise_and)
OPENPTO_BINARY(BitwiseLeftShift, bitwise_left_shift)
OPENPTO_BINARY(BitwiseOr, bitwise_or)
OPENPTO_BINARY(BitwiseRightShift, bitwise_right_shift)
OPENPTO_BINARY(BitwiseXor, bitwise_xor)
OPENPTO_BINARY(CeilDiv, ceil_div)
OPENPTO_BINARY(CopySign, copysign)
OPENPTO_BINARY(ExpandExpDif, expand_exp_dif)
OPENPTO_BINARY(FloorDiv, floor_div)
OPENPTO_BINARY(Gcd, gcd)
OPENPTO_BINARY(Hypot, hypot)
OPENPTO_BINARY(LogicalAnd, logical_and)
OPENPTO_BINARY_EXTREME(Maximum, maximum)
OPENPTO_BINARY_EXTREME(Minimum, minimum)
OPENPTO_BINARY(Mul, mul)
OPENPTO_BINARY(PReLU, prelu)
OPENPTO_BINARY(Sub, sub)

OPENPTO_PRECISE_BINARY(Div, div)
OPENPTO_PRECISE_BINARY(Fmod, fmod)
OPENPTO_PRECISE_BINARY(Pow, pow)
OPENPTO_PRECISE_BINARY(Remainder, remainder)

inline Tensor Cast(const Tensor &x, DataType dtype, CastMode mode = CAST_NONE,
                   SaturationMode saturation = SaturationMode::OFF, OPENPTO_SITE) {
    return pto_::Op(site, "cast", x, dtype, mode, saturation);
}
inline Tensor Compare(const Tensor &a, const pto_::Operand &b, OpType op, OutType out, OPENPTO_SITE) {
    return pto_::Op(site, ":compare", a, b, op, out);
}
inline Tensor Where(const Tensor &condition, const pto_::Operand &a, const pto_::Operand &b, OPENPTO_SITE) {
    return pto_::Op(site, "where", condition, a, b);
}
inline Tensor Clip(const Tensor &x, const pto_::Operand &low, const pto_::Operand &high, OPENPTO_SITE) {
    return pto_::Op(site, "clip", x, low, high);
}
inline Tensor Round(const Tensor &x, int decimals = 0, OPENPTO_SITE) { return pto_::Op(site, "round", x, decimals); }
inline Tensor LReLU(const Tensor &x, const pto_::Operand &slope = 0.01, OPENPTO_SITE) {
    return pto_::Op(site, "lrelu", x, slope);
}
inline Tensor Axpy_(Tensor &y, const Tensor &x, const pto_::Number &alpha = 1.0, OPENPTO_SITE) {
    return pto_::Op(site, "axpy_", y, x, alpha);
}

// Creation

inline Tensor Full(const pto_::Operand &value, DataType dtype, const pto_::Scalars &shape,
                   const pto_::Scalars &valid = {}, OPENPTO_SITE) {
    return pto_::Op(site, "full", shape, value, dtype, pto_::Valid(valid));
}
inline Tensor Zeros(const pto_::Scalars &shape, DataType dtype = DT_FP32, OPENPTO_SITE) {
    return pto_::Op(site, "zeros", shape, pto_::Keyword("dtype", dtype));
}
inline Tensor Ones(const pto_::Scalars &shape, DataType dtype = DT_FP32, OPENPTO_SITE) {
    return pto_::Op(site, "ones", shape, pto_::Keyword("dtype", dtype));
}
inline Tensor Range(const pto_::Operand &start, const pto_::Operand &end, const pto_::Operand &step = 1, OPENPTO_SITE) {
    return pto_::Op(site, ":arange", start, end, step);
}
inline Tensor Range(const pto_::Operand &end, OPENPTO_SITE) { return Range(0, end, 1, site); }
inline Tensor OneHot(const Tensor &x, int classes, OPENPTO_SITE) { return pto_::Op(site, "one_hot", x, classes); }
inline Tensor Uniform(const pto_::Scalars &shape, const std::vector<uint64_t> &key,
                      const std::vector<uint64_t> &counter, const pto_::Scalars &alg, DataType dtype, OPENPTO_SITE) {
    return pto_::Op(site, "uniform", shape, key, counter, alg, dtype);
}
inline Tensor Normal(const pto_::Scalars &shape, const std::vector<uint64_t> &key, const std::vector<uint64_t> &counter,
                     const pto_::Scalars &alg, DataType dtype, OPENPTO_SITE) {
    return pto_::Op(site, "normal", shape, key, counter, alg, dtype);
}

// Reductions, scans and sorts

#define OPENPTO_REDUCTION(Name, name)                                                                                  \
    inline Tensor Name(const Tensor &x, int axis = -1, bool keepDim = false, OPENPTO_SITE) {                           \
        return pto_::Op(site, #name, x, axis, keepDim);                                                                \
    }
#define OPENPTO_EXTREME(Name, name)                                                                                    \
    inline Tensor Name(const Tensor &x, int axis = -1, bool keepDim = false, bool propagateNan = true, OPENPTO_SITE) { \
        return pto_::Op(site, #name, x, axis, keepDim, propagateNan);                                                  \
    }
#define OPENPTO_ALONG(Name, name)                                                                                      \
    inline Tensor Name(const Tensor &x, int axis = -1, OPENPTO_SITE) { return pto_::Op(site, #name, x, axis); }

OPENPTO_EXTREME(Amax, amax)
OPENPTO_EXTREME(Amin, amin)
OPENPTO_EXTREME(ArgMax, argmax)
OPENPTO_EXTREME(ArgMin, argmin)
OPENPTO_REDUCTION(Prod, prod)
OPENPTO_REDUCTION(Sum, sum)
OPENPTO_ALONG(CumProd, cumprod)
OPENPTO_ALONG(CumSum, cumsum)
OPENPTO_ALONG(Softmax, softmax)

inline Tensor Var(const Tensor &x, const pto_::Scalars &axes = {}, const pto_::Number &correction = 1,
                  bool keepDim = false, OPENPTO_SITE) {
    return axes.empty() ? pto_::Op(site, "var", x, nullptr, correction, keepDim)
                        : pto_::Op(site, "var", x, axes, correction, keepDim);
}
template <class Axis, pto_::IfInteger<Axis> = 0>
Tensor Var(const Tensor &x, Axis axis, const pto_::Number &correction = 1, bool keepDim = false, OPENPTO_SITE) {
    return pto_::Op(site, "var", x, axis, correction, keepDim);
}
inline Tensor RmsNorm(const Tensor &x, const pto_::Optional &gamma = {}, const pto_::Number &epsilon = 1e-6,
                      OPENPTO_SITE) {
    return pto_::Op(site, "rms_norm", x, gamma, epsilon);
}
inline std::tuple<Tensor, Tensor> TopK(const Tensor &x, int k, int axis = -1, bool isLargest = true,
                                       TopKAlgo algo = TopKAlgo::MERGE_SORT, OPENPTO_SITE) {
    return pto_::TwoResults(site, "topk", x, k, axis, isLargest, algo);
}
inline Tensor ArgSort(const Tensor &x, int axis = -1, bool descending = false, OPENPTO_SITE) {
    return pto_::Op(site, "argsort", x, axis, descending);
}
inline Tensor Sort32(const Tensor &x, const pto_::Number &index = 0, OPENPTO_SITE) {
    return pto_::Op(site, "sort32", x, index);
}
inline Tensor Mrgsort(const Tensor &x, int mergeSize, OPENPTO_SITE) { return pto_::Op(site, "mrgsort", x, mergeSize); }

// Rearranging

inline Tensor Expand(const Tensor &x, const pto_::Scalars &shape, const pto_::Scalars &valid = {}, OPENPTO_SITE) {
    return pto_::Op(site, "expand_clone", x, shape, pto_::Valid(valid));
}
inline Tensor Transpose(const Tensor &x, const pto_::Scalars &twoAxes, OPENPTO_SITE) {
    if (twoAxes.size() != 2) {
        throw Error("Transpose swaps two axes, but got " + std::to_string(twoAxes.size()) + "\nhelp: use Permute",
                    site);
    }
    return pto_::Op(site, "transpose", x, twoAxes[0], twoAxes[1]);
}
inline Tensor Permute(const Tensor &x, const pto_::Scalars &axes, OPENPTO_SITE) {
    return pto_::Op(site, "permute", x, axes);
}
inline Tensor Unsqueeze(const Tensor &x, int axis, OPENPTO_SITE) { return pto_::Op(site, "unsqueeze", x, axis); }
inline Tensor Cat(const pto_::Tensors &parts, int axis = 0, OPENPTO_SITE) {
    return pto_::Op(site, "concat", parts, axis);
}
inline Tensor Pad(const Tensor &x, const pto_::Scalars &padding, const std::string &mode = "constant",
                  const pto_::Operand &value = 0, OPENPTO_SITE) {
    return pto_::Op(site, "pad", x, padding, mode, value);
}
inline Tensor Fillpad(const Tensor &x, const std::string &mode = "constant", const pto_::Operand &value = 0,
                      OPENPTO_SITE) {
    return pto_::Op(site, "fillpad", x, mode, value);
}
inline Tensor TriL(const Tensor &x, const pto_::Number &diagonal = 0, OPENPTO_SITE) {
    return pto_::Op(site, "tril", x, diagonal);
}
inline Tensor TriU(const Tensor &x, const pto_::Number &diagonal = 0, OPENPTO_SITE) {
    return pto_::Op(site, "triu", x, diagonal);
}
inline std::tuple<Tensor, Tensor> Interleave(const Tensor &a, const Tensor &b, OPENPTO_SITE) {
    return pto_::TwoResults(site, "interleave", a, b);
}
inline std::tuple<Tensor, Tensor> Deinterleave(const Tensor &a, const pto_::Optional &b = {}, OPENPTO_SITE) {
    return pto_::TwoResults(site, "deinterleave", a, b);
}
inline Tensor Unpack(const Tensor &x, DataType dtype, OPENPTO_SITE) { return pto_::Op(site, "unpack", x, dtype); }

// Gathers and scatters

inline Tensor Gather(const Tensor &x, const Tensor &indices, int axis, OPENPTO_SITE) {
    return pto_::Op(site, "index_select", x, axis, indices);
}
inline Tensor GatherElements(const Tensor &x, const Tensor &indices, int axis, OPENPTO_SITE) {
    return pto_::Op(site, "gather", x, axis, indices);
}
inline Tensor Gathermask(const Tensor &x, int pattern, OPENPTO_SITE) {
    return pto_::Op(site, "gathermask", x, pattern);
}
inline Tensor Scatter(const Tensor &x, const Tensor &indices, const pto_::Operand &src, int axis,
                      ScatterMode mode = ScatterMode::NONE, OPENPTO_SITE) {
    return pto_::Op(site, ":scatter", "scatter", x, axis, indices, src, mode);
}
inline Tensor Scatter_(Tensor &x, const Tensor &indices, const pto_::Operand &src, int axis,
                       ScatterMode mode = ScatterMode::NONE, OPENPTO_SITE) {
    return pto_::Op(site, ":scatter", "scatter_", x, axis, indices, src, mode);
}
inline Tensor ScatterUpdate(const Tensor &dst, const Tensor &index, const Tensor &src, int axis = -2,
                            const std::string & /* cacheMode */ = "PA_BNSD", int /* chunkSize */ = 1, OPENPTO_SITE) {
    return pto_::Op(site, "scatter_update", dst, axis, index, src);
}
inline void IndexPut_(Tensor &x, const pto_::Tensors &indices, const Tensor &values, bool accumulate = false,
                      OPENPTO_SITE) {
    pto_::Call(site, "index_put_", x, indices, values, accumulate);
}

#define OPENPTO_INDEX_ADD(Name, name, Target)                                                                          \
    inline Tensor Name(Target x, int axis, const Tensor &index, const Tensor &source, const pto_::Operand &alpha = 1,  \
                       OPENPTO_SITE) {                                                                                 \
        return pto_::Op(site, #name, x, axis, index, source, pto_::Keyword("alpha", alpha));                           \
    }
OPENPTO_INDEX_ADD(IndexAdd, index_add, const Tensor &)
OPENPTO_INDEX_ADD(IndexAddUb, index_add_ub, const Tensor &)
OPENPTO_INDEX_ADD(IndexAdd_, index_add_, Tensor &)
OPENPTO_INDEX_ADD(IndexAddUb_, index_add__ub, Tensor &)

// Quantisation and convolution

inline Tensor Quantize(const Tensor &x, const Tensor &scale, DataType dtype, int axis,
                       const pto_::Optional &zeroPoints = {}, OPENPTO_SITE) {
    return pto_::Op(site, "quantize", x, scale, dtype, axis, zeroPoints);
}
inline Tensor Dequantize(const Tensor &x, const Tensor &scale, DataType dtype, int axis,
                         const pto_::Optional &zeroPoints = {}, OPENPTO_SITE) {
    return pto_::Op(site, "dequantize", x, scale, dtype, axis, zeroPoints);
}
inline std::tuple<Tensor, Tensor> QuantMX(const Tensor &x, DataType dtype = DT_FP8E4M3,
                                          DequantScaleRoundingMode mode = DequantScaleRoundingMode::ROUND_DOWN,
                                          int axis = -1, bool performanceMode = true, OPENPTO_SITE) {
    return pto_::TwoResults(site, "quant_mx", x, dtype, mode, axis, performanceMode);
}
inline Tensor Conv(const Tensor &x, const Tensor &weight, DataType dtype, const pto_::Scalars &strides,
                   const pto_::Scalars &paddings, const pto_::Scalars &dilations, int groups = 1,
                   bool transposed = false, const pto_::Scalars &outputPaddings = {}, const ExtendParams &extra = {},
                   OPENPTO_SITE) {
    return pto_::Op(site, "conv", x, weight, dtype, strides, paddings, dilations, pto_::Keyword("groups", groups),
                    pto_::Keyword("transposed", transposed), pto_::Keyword("output_paddings", outputPaddings), extra);
}
inline Tensor ConvBackwardInput(const Tensor &grad, const pto_::Scalars &inputSize, const Tensor &weight,
                                DataType dtype, const pto_::Scalars &strides, const pto_::Scalars &paddings,
                                const pto_::Scalars &dilations, int groups = 1, OPENPTO_SITE) {
    return pto_::Op(site, "conv_backward_input", grad, inputSize, weight, dtype, strides, paddings, dilations,
                    pto_::Keyword("groups", groups));
}
inline Tensor ConvBackwardFilter(const Tensor &grad, const Tensor &x, const pto_::Scalars &filterSize, DataType dtype,
                                 const pto_::Scalars &strides, const pto_::Scalars &paddings,
                                 const pto_::Scalars &dilations, int groups = 1, OPENPTO_SITE) {
    return pto_::Op(site, "conv_backward_filter", grad, x, filterSize, dtype, strides, paddings, dilations,
                    pto_::Keyword("groups", groups));
}

namespace Matrix {

inline Tensor Matmul(DataType dtype, const Tensor &a, const Tensor &b, bool aTrans = false, bool bTrans = false,
                     bool cNZ = false, const ExtendParams &extra = {}, OPENPTO_SITE) {
    return pto_::Op(site, "matmul", a, b, dtype, pto_::Keyword("a_trans", aTrans), pto_::Keyword("b_trans", bTrans),
                    pto_::Keyword("c_matrix_nz", cNZ), extra);
}
inline Tensor BatchMatmul(DataType dtype, const Tensor &a, const Tensor &b, bool aTrans = false, bool bTrans = false,
                          bool cNZ = false, const ExtendParams &extra = {}, OPENPTO_SITE) {
    return Matmul(dtype, a, b, aTrans, bTrans, cNZ, extra, site);
}
inline Tensor MatmulMX(const Tensor &a, const Tensor &b, DataType dtype, const Tensor &scaleA, const Tensor &scaleB,
                       bool aTrans = false, bool bTrans = false, bool scaleATrans = false, bool scaleBTrans = false,
                       bool cNZ = false, const ExtendParams &extra = {}, OPENPTO_SITE) {
    return pto_::Op(site, "scaled_mm", a, b, dtype, scaleA, scaleB, pto_::Keyword("a_trans", aTrans),
                    pto_::Keyword("b_trans", bTrans), pto_::Keyword("scale_a_trans", scaleATrans),
                    pto_::Keyword("scale_b_trans", scaleBTrans), pto_::Keyword("c_matrix_nz", cNZ), extra);
}

} // namespace Matrix

namespace experimental {

inline Tensor GatherInL1(const Tensor &src, const Tensor &indices, const Tensor &blockTable, int blockSize, int size,
                         bool isB, bool isTransposed, OPENPTO_SITE) {
    return pto_::Op(site, "experimental.gather_in_l1", src, indices, blockTable, blockSize, size, isB, isTransposed);
}
inline Tensor GatherInUb(const Tensor &src, const Tensor &indices, const Tensor &blockTable, int blockSize, int axis,
                         OPENPTO_SITE) {
    return pto_::Op(site, "experimental.gather_in_ub", src, indices, blockTable, blockSize, axis);
}
inline Tensor Nop(const pto_::Tensors &tensors, OPENPTO_SITE) { return pto_::Op(site, "experimental.nop", tensors); }
inline Tensor TransposedBatchmatmul(const Tensor &a, const Tensor &b, DataType dtype, OPENPTO_SITE) {
    return pto_::Op(site, "experimental.transposed_batchmatmul", a, b, dtype);
}
inline std::tuple<Tensor, Tensor, Tensor> OnlineSoftmax(const Tensor &scores, const pto_::Number &scale, OPENPTO_SITE) {
    auto answer = pto_::Call(site, "experimental.online_softmax", scores, scale);
    return {Tensor(answer[0], site), Tensor(answer[1], site), Tensor(answer[2], site)};
}
inline std::tuple<Tensor, Tensor, Tensor> OnlineSoftmaxUpdate(const Tensor &previousMax, const Tensor &previousSum,
                                                              const Tensor &previousOutput, const Tensor &max,
                                                              const Tensor &sum, const Tensor &output, OPENPTO_SITE) {
    auto answer = pto_::Call(site, "experimental.online_softmax_update", previousMax, previousSum, previousOutput, max,
                             sum, output);
    return {Tensor(answer[0], site), Tensor(answer[1], site), Tensor(answer[2], site)};
}

} // namespace experimental

#undef OPENPTO_UNARY
#undef OPENPTO_PRECISE_UNARY
#undef OPENPTO_BINARY
#undef OPENPTO_BINARY_EXTREME
#undef OPENPTO_PRECISE_BINARY
#undef OPENPTO_REDUCTION
#undef OPENPTO_EXTREME
#undef OPENPTO_ALONG
#undef OPENPTO_INDEX_ADD

inline Tensor operator+(const Tensor &a, const pto_::Operand &b) { return Add(a, b, b.site); }
inline Tensor operator-(const Tensor &a, const pto_::Operand &b) { return Sub(a, b, b.site); }
inline Tensor operator*(const Tensor &a, const pto_::Operand &b) { return Mul(a, b, b.site); }
inline Tensor operator/(const Tensor &a, const pto_::Operand &b) { return Div(a, b, PrecisionType::INTRINSIC, b.site); }

} // namespace npu::tile_fwk
