// The expected results of test cases, computed plainly on the host.
#pragma once

#include <functional>
#include <map>

#include "host_tensor.h"

namespace openpto {

// Fills the outputs, which hold what the kernel starts from.
using Golden = std::function<void(const std::vector<HostTensor> &inputs, std::vector<HostTensor> &outputs)>;

namespace detail {

// The inputs are the rows, the row numbers, and the cache.
inline void ScatterUpdateGolden(const std::vector<HostTensor> &inputs, std::vector<HostTensor> &outputs) {
    const HostTensor &source = inputs.at(0), &index = inputs.at(1);
    HostTensor &result = outputs.at(0);
    size_t width = static_cast<size_t>(result.shape.back());
    result.bytes = inputs.at(2).bytes;
    for (size_t row = 0; row < index.Size(); ++row) {
        for (size_t column = 0; column < width; ++column) {
            result.Set(static_cast<size_t>(index.Get(row)) * width + column, source.Get(row * width + column));
        }
    }
}

// The element of `operand` that is broadcast to `position` in `shape`.
inline long double Broadcast(const HostTensor &operand, const npu::tile_fwk::Shape &shape, size_t position) {
    size_t found = 0, stride = 1;
    for (size_t back = 1; back <= std::min(operand.shape.size(), shape.size()); ++back) {
        size_t size = static_cast<size_t>(shape[shape.size() - back]);
        size_t own = static_cast<size_t>(operand.shape[operand.shape.size() - back]);
        found += position % size % own * stride;
        position /= size;
        stride *= own;
    }
    return operand.Get(found);
}

inline Golden Elementwise(size_t operands, long double (*function)(long double, long double)) {
    return [=](const std::vector<HostTensor> &inputs, std::vector<HostTensor> &outputs) {
        HostTensor &result = outputs.at(0);
        for (size_t k = 0; k < result.Size(); ++k) {
            result.Set(k, function(Broadcast(inputs.at(0), result.shape, k),
                                   Broadcast(inputs.at(operands - 1), result.shape, k)));
        }
    };
}

// Empty for an operation that has none.
inline Golden GoldenOf(const std::string &operation) {
    using Real = long double;
    std::map<std::string, Golden> goldens = {
        {"ScatterUpdate", ScatterUpdateGolden},
        {"Add", Elementwise(2, [](Real a, Real b) { return a + b; })},
        {"Sub", Elementwise(2, [](Real a, Real b) { return a - b; })},
        {"Mul", Elementwise(2, [](Real a, Real b) { return a * b; })},
        {"Div", Elementwise(2, [](Real a, Real b) { return a / b; })},
        {"Maximum", Elementwise(2, [](Real a, Real b) { return std::max(a, b); })},
        {"Minimum", Elementwise(2, [](Real a, Real b) { return std::min(a, b); })},
        {"Pow", Elementwise(2, [](Real a, Real b) { return std::pow(a, b); })},
        {"Assign", Elementwise(1, [](Real a, Real) { return a; })},
        {"Relu", Elementwise(1, [](Real a, Real) { return std::max(a, 0.0L); })},
        {"Ln", Elementwise(1, [](Real a, Real) { return std::log(a); })},
        {"Rsqrt", Elementwise(1, [](Real a, Real) { return 1 / std::sqrt(a); })},
        {"Reciprocal", Elementwise(1, [](Real a, Real) { return 1 / a; })},
        {"Sin", Elementwise(1, [](Real a, Real) { return std::sin(a); })},
        {"Cos", Elementwise(1, [](Real a, Real) { return std::cos(a); })},
        {"Tanh", Elementwise(1, [](Real a, Real) { return std::tanh(a); })},
        {"Abs", Elementwise(1, [](Real a, Real) { return std::fabs(a); })},
        {"Neg", Elementwise(1, [](Real a, Real) { return -a; })},
        {"Exp", Elementwise(1, [](Real a, Real) { return std::exp(a); })},
        {"Sqrt", Elementwise(1, [](Real a, Real) { return std::sqrt(a); })},
    };
    return goldens[operation];
}

} // namespace detail
} // namespace openpto
