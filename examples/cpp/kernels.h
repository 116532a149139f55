// Softmax, matmul and paged attention. Each function records a kernel for tensors of given sizes.
#pragma once

#include <cmath>

#include "tilefwk/tilefwk.h"

using namespace npu::tile_fwk;

inline openpto::Kernel RecordSoftmax(int64_t columns) {
    constexpr int64_t TILE = 32;
    Tensor x(DT_FP32, {-1, columns}, "x"), out(DT_FP32, {-1, columns}, "out");
    FUNCTION("softmax", {x}, {out}) {
        SymbolicScalar rows = GetInputShape(x, 0);
        LOOP("rows", FunctionType::DYNAMIC_LOOP, i, LoopRange((rows + TILE - 1) / TILE)) {
            Tensor tile = View(x, {TILE, columns}, {std::min(rows - i * TILE, TILE), columns}, {i * TILE, 0});
            Tensor weights = Exp(Sub(tile, Amax(tile, -1, true)));
            Assemble(Div(weights, Sum(weights, -1, true)), {i * TILE, 0}, out);
        }
    }
    return openpto::Kernel::Last();
}

inline openpto::Kernel RecordMatmul(int64_t k, int64_t n) {
    constexpr int64_t TILE_M = 128, TILE_N = 256;
    Tensor a(DT_FP32, {-1, k}, "a"), b(DT_FP32, {k, n}, "b"), out(DT_FP32, {-1, n}, "out");
    FUNCTION("matmul", {a, b}, {out}) {
        LOOP("m", FunctionType::DYNAMIC_LOOP, i, LoopRange(CeilDiv(GetInputShape(out, 0), TILE_M))) {
            LOOP("n", FunctionType::DYNAMIC_LOOP, j, LoopRange((n + TILE_N - 1) / TILE_N)) {
                Tensor rows = View(a, {TILE_M, k}, {i * TILE_M, 0}), columns = View(b, {k, TILE_N}, {0, j * TILE_N});
                Assemble(Matrix::Matmul(DT_FP32, rows, columns), {i * TILE_M, j * TILE_N}, out);
            }
        }
    }
    return openpto::Kernel::Last();
}

// Grouped-query decode attention over a BF16 cache of [blocks, tokens, KV heads, head size].
inline openpto::Kernel RecordPagedAttention(int64_t heads, const Shape &cache, int64_t tableWidth) {
    const int64_t blocks = cache[0], block = cache[1], kvHeads = cache[2], dim = cache[3], group = heads / kvHeads;
    Tensor q(DT_BF16, {-1, heads, dim}, "q"), kCache(DT_BF16, cache, "k_cache"), vCache(DT_BF16, cache, "v_cache");
    Tensor table(DT_INT32, {-1, tableWidth}, "block_table"), lengths(DT_INT32, {-1}, "lengths");
    Tensor out(DT_BF16, {-1, heads, dim}, "out");
    FUNCTION("paged_attention", {q, kCache, vCache, table, lengths}, {out}) {
        SymbolicScalar batch = GetInputShape(q, 0);
        Tensor queries = Reshape(q, {batch * heads, dim}, true);
        Tensor keys = Reshape(kCache, {blocks * block, kvHeads * dim}, true);
        Tensor values = Reshape(vCache, {blocks * block, kvHeads * dim}, true);
        LOOP("batch", FunctionType::DYNAMIC_LOOP, b, LoopRange(batch)) {
            SymbolicScalar length = GetTensorData(lengths, {b}), used = (length + block - 1) / block;
            LOOP("kv heads", FunctionType::DYNAMIC_LOOP, h, LoopRange(kvHeads)) {
                Tensor acc(DT_FP32, {group, dim}), rowSum(DT_FP32, {group, 1}), rowMax(DT_FP32, {group, 1});
                LOOP("blocks", FunctionType::DYNAMIC_LOOP, j, LoopRange(used)) {
                    std::vector<SymbolicScalar> at = {std::max(GetTensorData(table, {b, j}), 0) * block, h * dim};
                    std::vector<SymbolicScalar> live = {std::min(length - j * block, block), dim};
                    Tensor qTile = View(queries, {group, dim}, {b * heads + h * group, 0});
                    Tensor kTile = View(keys, {block, dim}, live, at), vTile = View(values, {block, dim}, live, at);
                    Tensor scores = Matrix::Matmul(DT_FP32, qTile, kTile, false, true);
                    scores = Mul(scores, Element(DT_FP32, 1 / std::sqrt(dim)));
                    IF(IsLoopBegin(j, 0)) {
                        rowMax = Amax(scores, -1, true);
                        Tensor p = Exp(Sub(scores, rowMax));
                        rowSum = Sum(p, -1, true);
                        acc = Matrix::Matmul(DT_FP32, Cast(p, DT_BF16), vTile);
                    }
                    ELSE {
                        Tensor newMax = Maximum(rowMax, Amax(scores, -1, true));
                        Tensor p = Exp(Sub(scores, newMax)), decay = Exp(Sub(rowMax, newMax));
                        Tensor part = Matrix::Matmul(DT_FP32, Cast(p, DT_BF16), vTile);
                        rowSum = Add(Mul(rowSum, decay), Sum(p, -1, true));
                        acc = Add(Mul(acc, decay), part);
                        rowMax = newMax;
                    }
                    IF(IsLoopEnd(j, used)) {
                        Tensor result = Reshape(Div(acc, rowSum), {1, group, dim});
                        Assemble(Cast(result, DT_BF16), {b, h * group, 0}, out);
                    }
                }
            }
        }
    }
    return openpto::Kernel::Last();
}
