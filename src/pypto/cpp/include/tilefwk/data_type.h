// Data types and the other enumerations. Members have the numbers that they have in Python.
#pragma once

#include "detail/bridge.h"

namespace npu::tile_fwk {

using Shape = std::vector<int64_t>;

enum DataType {
    DT_INT4,
    DT_INT8,
    DT_INT16,
    DT_INT32,
    DT_INT64,
    DT_FP8,
    DT_FP16,
    DT_FP32,
    DT_BF16,
    DT_HF4,
    DT_HF8,
    DT_UINT8,
    DT_UINT16,
    DT_UINT32,
    DT_UINT64,
    DT_BOOL,
    DT_DOUBLE,
    DT_FP8E4M3,
    DT_FP8E5M2,
    DT_FP8E8M0,
    DT_FP4_E2M1X2,
    DT_FP4_E1M2X2,
    DT_FP4_E2M1,
    DT_FP4_E1M2,
    DT_BOTTOM
};
enum CastMode { CAST_NONE, CAST_RINT, CAST_ROUND, CAST_FLOOR, CAST_CEIL, CAST_TRUNC, CAST_ODD };

enum class CachePolicy { PREFETCH, NONE_CACHEABLE };
enum class DequantScaleRoundingMode { ROUND_UP, ROUND_DOWN };
enum class OpType { EQ, NE, LT, LE, GT, GE };
enum class OutType { BOOL, BIT };
enum class PrecisionType { INTRINSIC, HIGH_PRECISION };
enum class ReLuType { NO_RELU, RELU };
enum class SaturationMode { ON, OFF };
enum class ScatterMode { NONE, ADD, MULTIPLY };
enum class TileOpFormat { TILEOP_ND, TILEOP_NZ };
enum class TopKAlgo { MERGE_SORT, RADIX_SELECT };
enum class TransMode { CAST_NONE, CAST_RINT, CAST_ROUND };

} // namespace npu::tile_fwk

namespace openpto::detail {

#define OPENPTO_ENUM(Name)                                                                                             \
    inline void Encode(Message &out, npu::tile_fwk::Name member) { out.AddAll('e', #Name, static_cast<int>(member)); }
OPENPTO_ENUM(CachePolicy)
OPENPTO_ENUM(CastMode)
OPENPTO_ENUM(DataType)
OPENPTO_ENUM(DequantScaleRoundingMode)
OPENPTO_ENUM(OpType)
OPENPTO_ENUM(OutType)
OPENPTO_ENUM(PrecisionType)
OPENPTO_ENUM(ReLuType)
OPENPTO_ENUM(SaturationMode)
OPENPTO_ENUM(ScatterMode)
OPENPTO_ENUM(TileOpFormat)
OPENPTO_ENUM(TopKAlgo)
OPENPTO_ENUM(TransMode)
#undef OPENPTO_ENUM

} // namespace openpto::detail

namespace npu::tile_fwk {

// The size of an element, rounded up to a whole byte.
inline size_t BytesOf(DataType dtype, OPENPTO_SITE) {
    return static_cast<size_t>(pto_::Call(site, "bytes_of", dtype).number);
}

} // namespace npu::tile_fwk
