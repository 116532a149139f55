// The C++ front end, against plain host computations.
#include <gtest/gtest-spi.h>
#include <signal.h>

#include <thread>

#include "test_operation.h"

using namespace tile_fwk::test_operation;
using openpto::Kernel;
using testing::IsSubstring;
using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

namespace {

constexpr auto DYNAMIC_LOOP = FunctionType::DYNAMIC_LOOP;

Floats Count(size_t size, float first = 0) {
    Floats values(size);
    std::iota(values.begin(), values.end(), first);
    return values;
}

Element Number(float value) { return Element(DT_FP32, value); }

template <class Body>
Error Refusal(Body body) {
    try {
        body();
    } catch (const Error &error) {
        return error;
    }
    return Error("", 0, "nothing was thrown");
}

#define EXPECT_REFUSED(text, ...)                                                                                      \
    do {                                                                                                               \
        Error error = Refusal([&] { __VA_ARGS__; });                                                                   \
        EXPECT_PRED_FORMAT2(IsSubstring, text, error.what());                                                          \
        EXPECT_EQ(error.File(), __FILE__);                                                                             \
    } while (false)

TEST(Tensor, DescribesItself) {
    Tensor t(DT_BF16, {-1, 8}, "t", TileOpFormat::TILEOP_NZ), empty;
    EXPECT_EQ(t.GetShape(), (Shape{-1, 8}));
    EXPECT_EQ(t.GetShape(-1), 8);
    EXPECT_EQ(t.GetDataType(), DT_BF16);
    EXPECT_EQ(t.Dim(), 2u);
    EXPECT_EQ(t.Format(), TileOpFormat::TILEOP_NZ);
    EXPECT_EQ(t.GetName(), "t");
    EXPECT_FALSE(t.GetValidShape()[0].ConcreteValid());
    EXPECT_EQ(t.GetValidShape()[1].Concrete(), 8);
    EXPECT_EQ(BytesOf(DT_INT64), 8u);
    EXPECT_TRUE(empty.IsEmpty());
    empty = t;
    EXPECT_EQ(empty.GetShape(), t.GetShape());
    EXPECT_EQ(Add(Tensor(DT_FP32, {4, 1}), Tensor(DT_FP32, {1, 3})).GetShape(), (Shape{4, 3}));
}

TEST(Scalar, FoldsAsCDoes) {
    SymbolicScalar n = -7;
    EXPECT_EQ(int(n / 2), -3);
    EXPECT_EQ(int(n % size_t{4}), -3);
    EXPECT_EQ(int(short{3} * -n + 1L), 22);
    EXPECT_EQ(int((n < 0 && !(n == 1u)) || false), 1);
    EXPECT_EQ(std::min(n, 3).Concrete() + std::max(int64_t{3}, n).Concrete() + std::max(n, n).Concrete(), -11);
    EXPECT_EQ((n += 8).Concrete(), 1);
    EXPECT_EQ((SymbolicScalar(1LL << 40) * 2).Concrete(), 1LL << 41);
    EXPECT_EQ(CeilDiv(int64_t{7}, int64_t{2}), 4);
    EXPECT_THROW((void)int(SymbolicScalar(1LL << 40)), Error);
    EXPECT_THROW((void)int(GetInputShape(Tensor(DT_FP32, {-1}), 0)), Error);
}

TEST(Settings, AreStoredAndReset) {
    TileShape::Current().SetVecTile(2, int64_t{8});
    EXPECT_EQ(TileShape::Current().GetVecTile(), (Shape{2, 8}));
    TileShape::Current().SetVecTile({4});
    TileShape::Current().SetCubeTile({16, 16}, {32, 32}, {16, 16}, true);
    EXPECT_EQ(TileShape::Current().GetVecTile(), Shape{4});
    config::SetPassOption("enable_slice", true);
    EXPECT_REFUSED("no_such_key", config::SetPassOption("no_such_key", 1));
    config::Reset();
    EXPECT_TRUE(TileShape::Current().GetVecTile().empty());
}

TEST(Control, BranchesAtRunTime) {
    const Tensor x(DT_FP32, {4, 2});
    Tensor y(DT_FP32, {4, 2});
    FUNCTION("f", {x}, {y}) {
        LOOP("rows", DYNAMIC_LOOP, i, LoopRange(4), {2, 1}) {
            Tensor v = View(x, {1, 2}, {i, 0});
            SymbolicScalar row = i;
            IF(i == 0) {
                v = Abs(v);
            }
            ELSE IF(IsLoopEnd(i, 4)) { row = 2; }
            ELSE { v = Neg(v); }
            Assemble(v, {row, 0}, y);
        }
    }
    Floats in = Count(8, -2), out(8, 9);
    Kernel::Last().Run({in, out});
    EXPECT_EQ(out, (Floats{2, 1, 0, -1, 4, 5, 9, 9}));
}

TEST(Control, RefusesToReadAScalarThatALoopShouldHaveCarried) {
    Tensor y(DT_INT32, {2});
    auto record = [&](int trips) {
        FUNCTION("f", {}, {y}) {
            SymbolicScalar total = 5, last = 0;
            LOOP("sum", DYNAMIC_LOOP, i, LoopRange(trips)) {
                SymbolicScalar next = total + 2;
                total = next;
                last = i;
                last += 3;
            }
            SetTensorData(last, {0}, y);
            SetTensorData(total, {1}, y);
        }
    };
    EXPECT_REFUSED("from its own old value", record(4));
    record(1);
    Ints out(2);
    Kernel::Last().Run({out});
    EXPECT_EQ(out, (Ints{3, 7}));
}

TEST(Control, BranchesOutsideAnyLoop) {
    Tensor flag(DT_INT32, {1}), y(DT_INT32, {2});
    FUNCTION("f", {flag}, {y}) {
        SetTensorData(GetTensorData(y, {0}) + 1, {0}, y);
        IF(GetTensorData(flag, {0}) > 0) {
            SetTensorData(10, {1}, y);
        }
        ELSE { SetTensorData(20, {1}, y); }
    }
    for (int value : {0, 1}) {
        Ints in = {value}, out(2);
        Kernel::Last().Run({in, out});
        EXPECT_EQ(out, (Ints{1, value ? 10 : 20}));
    }
}

TEST(Control, KnowsTheEndsOfASteppedLoop) {
    Tensor y(DT_INT32, {12});
    FUNCTION("f", {y}) {
        LOOP("l", DYNAMIC_LOOP, i, LoopRange(1, 11, 3)) {
            SetTensorData(IsLoopBegin(i, 1) + 2 * IsLoopEnd(i, 11) + 4 * IsLoopEnd(i, 9) + 8 * IsLoopBegin(i, 4), {i},
                          y);
        }
    }
    Ints out(12);
    Kernel::Last().Run({out});
    EXPECT_EQ(out, (Ints{0, 1, 0, 0, 8, 0, 0, 4, 0, 0, 6, 0}));
}

TEST(Assignment, CarriesAndCopies) {
    Tensor x(DT_FP32, {2}), sum(DT_FP32, {2}), kept(DT_FP32, {2}), outside;
    FUNCTION("f", {x}, {sum, kept}) {
        Tensor total = x, before = total, view = View(x, {1}, {0});
        view = Neg(view);
        LOOP("l", DYNAMIC_LOOP, i, LoopRange(3)) {
            total = total + x;
        }
        Tensor changed = x;
        Assemble(view, {1}, changed);
        outside = total;
        sum = outside;
        kept = before * changed;
    }
    Floats in = {2, 3}, a(2), b(2);
    Kernel::Last().Run({in, a, b});
    EXPECT_EQ(in, (Floats{2, 3}));
    EXPECT_EQ(a, (Floats{8, 12}));
    EXPECT_EQ(b, (Floats{4, -6}));
}

TEST(Assignment, ACopyOfADynamicParameterIsAValue) {
    Tensor x(DT_FP32, {-1}), y(DT_FP32, {2});
    FUNCTION("f", {x}, {y}) {
        Tensor changed = x, before = x;
        Assemble(Full(Number(7), DT_FP32, {1}), {0}, changed);
        Assemble(Full(Number(8), DT_FP32, {1}), {1}, x);
        y = View(changed, {2}, {0}) + View(before, {2}, {0});
    }
    Floats in = {2, 3}, out(2);
    Kernel::Last().Run({in, out});
    EXPECT_EQ(in, (Floats{2, 8}));
    EXPECT_EQ(out, (Floats{9, 6}));
}

TEST(Assignment, SurvivesSwapsAndGrowingVectors) {
    std::vector<Tensor> all = {Tensor(DT_FP32, {1})};
    FUNCTION("fibonacci", all) {
        Tensor a = Zeros({1}), b = Ones({1});
        LOOP("l", DYNAMIC_LOOP, i, LoopRange(10)) {
            a = a + b;
            std::swap(a, b);
        }
        all.resize(100);
        all[0] = a;
    }
    Floats out(1);
    Kernel::Last().Run({out});
    EXPECT_EQ(out[0], 55);
}

TEST(Compare, PacksBits) {
    Tensor x(DT_FP32, {16}), y(DT_UINT8, {2});
    FUNCTION("f", {x}, {y}) {
        y = Compare(x, Number(11), OpType::LT, OutType::BIT);
    }
    Floats in = Count(16);
    std::vector<uint8_t> out(2);
    Kernel::Last().Run({in, out});
    EXPECT_EQ(out, (std::vector<uint8_t>{0xff, 0x07}));
}

TEST(Function, PairsShareMemory) {
    Tensor x(DT_FP32, {2}), listed(DT_FP32, {2}), unlisted(DT_FP32, {2});
    Floats data = {1, 2}, other(2);
    FUNCTION("f", {x}, {}, {{unlisted, x}}) {
        unlisted = x * Number(2);
    }
    Kernel::Last().Run({data});
    FUNCTION("g", {x}, {listed}, {{listed, x}}) {
        listed = x + Number(1);
    }
    Kernel::Last().Run({data, data});
    EXPECT_REFUSED("paired", Kernel::Last().Run({data, other}));
    FUNCTION("h", {x}, {x}) {
        x = Neg(x);
    }
    Kernel::Last().Run({data, data});
    EXPECT_EQ(data, (Floats{-3, -5}));
}

TEST(Errors, HaveTheLineAndLeaveNothingBehind) {
    Tensor x(DT_FP32, {4}), y(DT_FP32, {3});
    int line = 0;
    Error error = Refusal([&] {
        FUNCTION("f", {x}, {y}) {
            LOOP("l", DYNAMIC_LOOP, i, LoopRange(2)) {
                line = __LINE__ + 1;
                y = Add(x, y);
            }
        }
    });
    EXPECT_EQ(error.Line(), line);
    EXPECT_PRED_FORMAT2(IsSubstring, "front_end.cpp:" + std::to_string(line) + ": ", error.what());
    EXPECT_PRED_FORMAT2(IsSubstring, "y = Add(x, y);", error.what());
    EXPECT_REFUSED("no FUNCTION", Kernel::Last());
    EXPECT_REFUSED("left early", FUNCTION("f", {x}) { LOOP("l", DYNAMIC_LOOP, i, LoopRange(2)) { break;
}
} // namespace
);
EXPECT_REFUSED("inside FUNCTION", FUNCTION("f", {x}){FUNCTION("g", {y}){}});
EXPECT_REFUSED("inside a FUNCTION", LOOP("l", DYNAMIC_LOOP, i, LoopRange(2)){});
EXPECT_REFUSED("division by zero", (void)(SymbolicScalar(1) / 0));
EXPECT_REFUSED("two axes", Transpose(x, {0}));
EXPECT_REFUSED("no element", GetTensorData(Tensor(DT_INT32, {2, 2}), {0}));
FUNCTION("g", {x}, {y}) {
    y = View(x, {3}, {1});
}
Floats in = Count(4), out(3);
Kernel::Last().Run({in, out});
EXPECT_EQ(out, Count(3, 1));
}

Kernel Doubling() {
    Tensor x(DT_FP32, {-1, -1}, "x"), y(DT_FP32, {-1, 4}, "y");
    FUNCTION("doubling", {x}, {y}) {
        LOOP("l", DYNAMIC_LOOP, i, LoopRange(GetInputShape(x, 0))) {
            Assemble(View(x, {1, 4}, {i, 0}) * Number(2), {i, 0}, y);
        }
    }
    return Kernel::Last();
}

TEST(Run, RefusesBadBuffers) {
    Kernel kernel = Doubling();
    Floats x(8), y(8), ragged(7);
    Ints integers(8);
    EXPECT_REFUSED("2 parameters", kernel.Run({x}));
    EXPECT_REFUSED("needs its shape", kernel.Run({x, y}));
    EXPECT_REFUSED("another size", kernel.Run({{x, {3, 4}}, y}));
    EXPECT_REFUSED("another size", kernel.Run({{x, {2, 4}}, ragged}));
    EXPECT_REFUSED("another shape", kernel.Run({{x, {2, 4}}, {y, {4, 2}}}));
    EXPECT_REFUSED("another data type", kernel.Run({{x, {2, 4}}, integers}));
    EXPECT_REFUSED("is const", kernel.Run({{x, {2, 4}}, std::as_const(y)}));
    EXPECT_REFUSED("null", kernel.Run({{x, {2, 4}}, {static_cast<float *>(nullptr), 8}}));
    EXPECT_REFUSED("thread count", kernel.Run({{x, {2, 4}}, y}, -1));
}

TEST(Run, ReportsAnIndexOutOfRangeAtItsLine) {
    Tensor table(DT_FP32, {4}), index(DT_INT32, {2}), out(DT_FP32, {2});
    const int line = __LINE__ + 2;
    FUNCTION("f", {table, index}, {out}) {
        out = Gather(table, index, 0);
    }
    Floats data = {1, 2, 3, 4}, result(2);
    Ints bad = {1, 7}, good = {3, -1};
    Error error = Refusal([&] { Kernel::Last().Run({data, bad, result}); });
    EXPECT_EQ(error.Line(), line);
    EXPECT_PRED_FORMAT2(IsSubstring, "index 7 is out of range", error.what());
    EXPECT_PRED_FORMAT2(IsSubstring, "size is 4", error.what());
    Kernel::Last().Run({data, good, result});
    EXPECT_EQ(result, (Floats{4, 0}));
}

TEST(Run, TakesOverlappingBuffersInProgramOrder) {
    Floats data = {1, 2, 3, 4, 0, 0, 0, 0, 0, 0, 0, 0};
    Doubling().Run({{data.data(), 8, {2, 4}}, {data.data() + 4, 8}});
    EXPECT_EQ(data, (Floats{1, 2, 3, 4, 2, 4, 6, 8, 4, 8, 12, 16}));
}

TEST(Run, WorksFromSeveralThreads) {
    Kernel shared = Doubling();
    std::vector<std::thread> threads;
    for (int64_t k = 0; k < 3; ++k) {
        threads.emplace_back([&, k] {
            Kernel kernel = k ? shared : Doubling();
            Floats x(80'000, k + 1), y(x.size());
            for (int repeat = 0; repeat < 5; ++repeat) {
                kernel.Run({{x, {20'000, 4}}, y}, 3);
            }
            EXPECT_EQ(y, Floats(x.size(), 2 * k + 2));
        });
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
}

TEST(HostTensor, RoundsAndReadsHalves) {
    openpto::HostTensor half(DT_FP16, {4}), brain(DT_BF16, {1});
    half.Set(0, 1 + 3 * std::ldexp(1, -11)), half.Set(1, -std::ldexp(1, -24)), half.Set(2, 65520), half.Set(3, 65519);
    brain.Set(0, 257);
    EXPECT_EQ(half.bytes, (std::vector<unsigned char>{0x02, 0x3c, 0x01, 0x80, 0x00, 0x7c, 0xff, 0x7b}));
    EXPECT_EQ(half.Get(1), -std::ldexp(1, -24));
    EXPECT_EQ(brain.Get(0), 256);
}

struct Case {
    Case(const OpFunc &opFunc, const nlohmann::json &data) : opFunc_(opFunc), test_data_(data) {}
    OpFunc opFunc_;
    nlohmann::json test_data_;
};

void Execute(const std::string &operation, const std::string &name, const OpFunc &function) {
    OpFuncArgs args;
    for (const Case &one : GetOpMetaData<Case>({function, function, function}, operation)) {
        if (one.test_data_["case_name"] == name) {
            return TestExecutor::runTest(CreateTestCaseDesc(one, &args));
        }
    }
    FAIL() << "there is no such case";
}

TEST(Executor, FailsAKernelThatDropsOneRow) {
    auto scatter = [](int64_t rows) {
        Execute("ScatterUpdate", "ScatterUpdate_test_9", [=](auto &in, auto &out, auto) {
            FUNCTION("main", {in[0], in[1], in[2]}, {out[0]}) {
                out[0] = ScatterUpdate(in[2], View(in[1], {16, 1}, {rows, 1}, {0, 0}), in[0]);
            }
        });
    };
    scatter(16);
    EXPECT_NONFATAL_FAILURE(scatter(15), "of 4096 elements are wrong");
}

// A case of an element-wise operation, in which the last input is one row.
void Elementwise(const std::string &operation, size_t operands, const std::function<Tensor(Tensor, Tensor)> &body) {
    nlohmann::json whole = {{"shape", {20, 64}}, {"dtype", "fp32"}, {"data_range", {{"min", 0.1}, {"max", 0.5}}}};
    nlohmann::json data = {{"operation", operation}, {"input_tensors", {whole, whole}}, {"output_tensors", {whole}}};
    data["input_tensors"][1]["shape"] = {1, 64};
    OpFunc function = [&](auto &in, auto &out, auto) {
        FUNCTION("main", in, out) {
            out[0] = body(in[0], in[operands - 1]);
        }
    };
    TestExecutor::runTest(CreateTestCaseDesc(Case(function, data), nullptr));
}

TEST(Executor, AllowsSmallErrorsOnly) {
    auto add = [](float error) { Elementwise("Add", 2, [=](Tensor a, Tensor b) { return a + b + Number(error); }); };
    add(0.004f);
    EXPECT_NONFATAL_FAILURE(add(0.006f), "elements are wrong");
}

TEST(Executor, KnowsTheElementwiseOperations) {
#define ONE(Name) Elementwise(#Name, 1, [](Tensor a, Tensor) { return Name(a); })
#define TWO(Name) Elementwise(#Name, 2, [](Tensor a, Tensor b) { return Name(a, b); })
    TWO(Sub), TWO(Mul), TWO(Div), TWO(Pow), TWO(Maximum), TWO(Minimum), ONE(Assign), ONE(Abs), ONE(Neg), ONE(Relu);
    ONE(Exp), ONE(Ln), ONE(Sqrt), ONE(Rsqrt), ONE(Reciprocal), ONE(Sin), ONE(Cos), ONE(Tanh);
}

// Last, since it takes the compiler away.
TEST(Compiler, ThatIsMissingOrDiesIsAnError) {
    Kernel compiled = Doubling();
    Floats x(4, 1), y(4);
    compiled.Run({{x, {1, 4}}, y});
    pid_t compiler = openpto::detail::Bridge::Get().CompilerId();
    Tensor t(DT_FP32, {4});
    EXPECT_REFUSED(
        "has died", FUNCTION("f", {t}) {
            kill(compiler, SIGKILL);
            t = Abs(t);
        });
    setenv("OPENPTO_PYTHON", "/no/such/python", 1);
    EXPECT_REFUSED("No such file", Tensor(DT_FP32, {4}));
    setenv("OPENPTO_PYTHON", "false", 1);
    EXPECT_REFUSED("ended while starting", Tensor(DT_FP32, {4}));
    compiled.Run({{y, {1, 4}}, x});
    EXPECT_EQ(x, Floats(4, 4));
}

} // namespace
