// Typed constants.
#pragma once

#include "data_type.h"

namespace npu::tile_fwk {

class Element {
public:
    template <class T, pto_::IfNumber<T> = 0>
    Element(DataType dtype, T value) : dtype_(dtype), isFloat_(std::is_floating_point_v<T>), value_(value) {}

    DataType GetDataType() const { return dtype_; }

    // The number as it was given, before any rounding to the data type.
    template <class T>
    T Cast() const {
        return static_cast<T>(value_);
    }

    pto_::Message EncodedNumber() const {
        pto_::Message out;
        if (isFloat_) {
            Encode(out, value_);
        } else if (value_ < 0) {
            Encode(out, Cast<int64_t>());
        } else {
            Encode(out, Cast<uint64_t>());
        }
        return out;
    }

    friend void Encode(pto_::Message &out, const Element &element) {
        out.AddAll('c', element.dtype_, element.EncodedNumber());
    }

private:
    DataType dtype_;
    bool isFloat_;
    long double value_; // holds any 64-bit integer too
};

} // namespace npu::tile_fwk
