// A test's data: bytes in a tensor's dtype, read and written as numbers.
#pragma once

#include <algorithm>
#include <cmath>

#include "../data_type.h"

namespace openpto {

class HostTensor {
public:
    // All zeros.
    HostTensor(npu::tile_fwk::DataType dtype, const npu::tile_fwk::Shape &shape) : dtype(dtype), shape(shape) {
        size_t count = 1;
        for (int64_t size : shape) {
            count *= static_cast<size_t>(size);
        }
        Dispatch([&](auto zero) { bytes.resize(count * (width_ = sizeof zero)); });
    }

    size_t Size() const { return bytes.size() / width_; }

    bool IsFloat() const {
        using namespace npu::tile_fwk;
        return dtype == DT_FP16 || dtype == DT_BF16 || dtype == DT_FP32 || dtype == DT_DOUBLE;
    }

    long double Get(size_t position) const {
        long double result = 0;
        Dispatch([&](auto element) {
            std::memcpy(&element, &bytes.at(position * width_), sizeof element);
            result = static_cast<long double>(element);
        });
        return result;
    }

    // Rounds a float to nearest, and wraps an integer.
    void Set(size_t position, long double value) {
        Dispatch([&](auto element) {
            using T = decltype(element);
            if constexpr (std::is_integral_v<T>) {
                element = value < 0 ? static_cast<T>(static_cast<int64_t>(value))
                                    : static_cast<T>(static_cast<uint64_t>(value));
            } else {
                element = static_cast<T>(static_cast<double>(value));
            }
            std::memcpy(&bytes.at(position * width_), &element, sizeof element);
        });
    }

    npu::tile_fwk::DataType dtype;
    npu::tile_fwk::Shape shape;
    std::vector<unsigned char> bytes;

private:
    // A 16-bit float with this many bits of fraction.
    template <int FRACTION>
    struct Half {
        static constexpr int ONE = 1 << FRACTION, TOP = (1 << (15 - FRACTION)) - 1, BIAS = TOP / 2;

        Half() = default;
        explicit Half(double value) : bits(std::signbit(value) ? 0x8000 : 0) {
            double code = TOP * ONE + (std::isnan(value) ? ONE / 2 : 0);
            if (std::isfinite(value)) {
                int exponent = value ? std::max(std::ilogb(value), 1 - BIAS) : 1 - BIAS;
                double steps = std::nearbyint(std::ldexp(std::fabs(value), FRACTION - exponent));
                code = std::min(code, (exponent + BIAS - 1) * ONE + steps);
            }
            bits |= static_cast<uint16_t>(code);
        }

        explicit operator long double() const {
            int exponent = (bits & 0x7fff) >> FRACTION, fraction = bits & (ONE - 1);
            double size = exponent == TOP
                              ? (fraction ? NAN : INFINITY)
                              : std::ldexp(fraction + (exponent ? ONE : 0), std::max(exponent, 1) - BIAS - FRACTION);
            return bits & 0x8000 ? -size : size;
        }

        uint16_t bits;
    };

    template <class Visitor>
    void Dispatch(Visitor visit) const {
        using namespace npu::tile_fwk;
        switch (dtype) {
        case DT_BOOL: return visit(bool{});
        case DT_INT8: return visit(int8_t{});
        case DT_INT16: return visit(int16_t{});
        case DT_INT32: return visit(int32_t{});
        case DT_INT64: return visit(int64_t{});
        case DT_UINT8: return visit(uint8_t{});
        case DT_UINT16: return visit(uint16_t{});
        case DT_UINT32: return visit(uint32_t{});
        case DT_UINT64: return visit(uint64_t{});
        case DT_FP16: return visit(Half<10>{});
        case DT_BF16: return visit(Half<7>{});
        case DT_FP32: return visit(float{});
        case DT_DOUBLE: return visit(double{});
        default: throw std::invalid_argument("a HostTensor cannot hold 8-bit floats or 4-bit types");
        }
    }

    size_t width_ = 1;
};

} // namespace openpto
