// Table-driven tests of one operation: cases from a JSON file, checked against the host.
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <unordered_map>

#include "tilefwk/detail/goldens.h"
#include "tilefwk/tilefwk.h"

#ifndef OPENPTO_TEST_CASES
#define OPENPTO_TEST_CASES "."
#endif

using namespace npu::tile_fwk;

inline int CeilDiv(int a, int b) { return b ? (a + b - 1) / b : 0; }

namespace npu::tile_fwk::stest {

template <class T>
class TestSuite_STest_Ops_Aihac_param : public testing::TestWithParam<T> {
public:
    void SetUp() override { config::Reset(); }
    void TearDown() override {}
};

} // namespace npu::tile_fwk::stest

namespace tile_fwk::test_operation {

struct OpFuncArgs {
    std::unordered_map<size_t, size_t> inplaceInfo; // [output] = the input whose buffer it is
};

using OpFunc = std::function<void(const std::vector<Tensor> &, std::vector<Tensor> &, const OpFuncArgs *)>;

struct TestCaseDesc {
    std::vector<Tensor> inputTensors, outputTensors;
    const OpFuncArgs *args = nullptr;
    OpFunc opFunc;
    nlohmann::json testData;
    openpto::Golden golden; // set it for an operation that has none built in
};

} // namespace tile_fwk::test_operation

namespace openpto::detail {

// A field of the case, or else of its `params`.
inline nlohmann::json Field(const nlohmann::json &testCase, const std::string &key) {
    return testCase.contains(key) ? testCase[key]
                                  : testCase.value("params", nlohmann::json::object()).value(key, nlohmann::json());
}

inline Shape ShapeField(const nlohmann::json &testCase, const std::string &key) {
    nlohmann::json field = Field(testCase, key);
    return field.is_null() ? Shape() : field.get<Shape>();
}

inline std::vector<Tensor> DeclareTensors(const nlohmann::json &descriptions) {
    static const std::map<std::string, DataType> dtypes = {
        {"bool", DT_BOOL},   {"int8", DT_INT8},     {"int16", DT_INT16},   {"int32", DT_INT32},   {"int64", DT_INT64},
        {"uint8", DT_UINT8}, {"uint16", DT_UINT16}, {"uint32", DT_UINT32}, {"uint64", DT_UINT64}, {"fp16", DT_FP16},
        {"bf16", DT_BF16},   {"fp32", DT_FP32},     {"fp64", DT_DOUBLE},   {"double", DT_DOUBLE}};
    std::vector<Tensor> tensors;
    for (const nlohmann::json &tensor : descriptions) {
        auto dtype = dtypes.find(tensor.at("dtype").get<std::string>());
        if (dtype == dtypes.end()) {
            throw std::invalid_argument("a test case cannot have the dtype " + tensor.at("dtype").dump());
        }
        auto format = tensor.value("format", "ND") == "NZ" ? TileOpFormat::TILEOP_NZ : TileOpFormat::TILEOP_ND;
        tensors.emplace_back(dtype->second, tensor.at("shape").get<Shape>(), tensor.value("name", ""), format);
    }
    return tensors;
}

inline HostTensor Zeroed(const nlohmann::json &description, const Tensor &tensor) {
    return HostTensor(tensor.GetDataType(), description.at("shape").get<Shape>());
}

// Uniform in [min, max).
inline void Draw(HostTensor &data, const nlohmann::json &range, bool isDistinct, std::mt19937_64 &random) {
    long double low = range.at("min").get<double>(), span = range.at("max").get<double>() - low;
    if (isDistinct) {
        std::vector<int64_t> values(static_cast<size_t>(std::max(span, 1.0L)));
        if (values.size() < data.Size()) {
            throw std::invalid_argument("the range " + range.dump() + " has too few distinct indices");
        }
        std::iota(values.begin(), values.end(), static_cast<int64_t>(low));
        std::shuffle(values.begin(), values.end(), random);
        for (size_t k = 0; k < data.Size(); ++k) {
            data.Set(k, values[k]);
        }
        return;
    }
    for (size_t k = 0; k < data.Size(); ++k) {
        long double value = low + span * std::ldexp(static_cast<long double>(random() >> 11), -53);
        data.Set(k, data.IsFloat() ? value : std::floor(value));
        if (span > 0 && data.Get(k) >= low + span) { // rounded up to the bound
            data.Set(k, low);
        }
    }
}

inline void ExpectClose(const HostTensor &actual, const HostTensor &expected, bool isExact, const std::string &what) {
    constexpr double TOLERANCE = 0.005, SHARE_WRONG = 0.005;
    isExact |= !expected.IsFloat();
    size_t wrong = 0;
    testing::Message examples;
    for (size_t k = 0; k < expected.Size(); ++k) {
        long double a = actual.Get(k), e = expected.Get(k);
        bool isClose = !isExact && std::isfinite(e) && std::fabs(a - e) <= TOLERANCE * std::max(1.0L, std::fabs(e));
        if (a != e && !isClose && !(std::isnan(a) && std::isnan(e)) && ++wrong <= 5) {
            examples << "\n  element " << k << " is " << a << ", not " << e;
        }
    }
    if (wrong > (isExact ? 0 : SHARE_WRONG * expected.Size())) {
        ADD_FAILURE() << what << ": " << wrong << " of " << expected.Size() << " elements are wrong" << examples;
    }
}

} // namespace openpto::detail

namespace tile_fwk::test_operation {

inline Shape GetViewShape(const nlohmann::json &testCase) {
    return openpto::detail::ShapeField(testCase, "view_shape");
}
inline Shape GetTileShape(const nlohmann::json &testCase) {
    return openpto::detail::ShapeField(testCase, "tile_shape");
}

// The cases of `<op>_st_test_cases.json`, in the folder that OPENPTO_TEST_CASES names.
template <class T>
std::vector<T> GetOpMetaData(const std::vector<OpFunc> &funcs, const std::string &op) {
    const char *folder = std::getenv("OPENPTO_TEST_CASES");
    std::string path = std::string(folder && *folder ? folder : OPENPTO_TEST_CASES) + "/" + op + "_st_test_cases.json";
    std::vector<T> cases;
    try {
        std::ifstream file(path);
        for (const nlohmann::json &testCase : file ? nlohmann::json::parse(file).at("test_cases") : nlohmann::json()) {
            if (testCase.at("operation") != op) {
                continue;
            }
            nlohmann::json chosen = openpto::detail::Field(testCase, "func_id");
            size_t id = chosen.is_number_integer() ? chosen.get<size_t>() : funcs.size();
            if (id >= funcs.size()) {
                id = std::max<size_t>(GetViewShape(testCase).size(), 2) - 2;
            }
            OpFunc missing = [id](auto &&...) {
                FAIL() << "the case needs function " << id << ", which is not listed";
            };
            cases.push_back(T(id < funcs.size() ? funcs[id] : missing, testCase));
        }
    } catch (const nlohmann::json::exception &error) { // no test is running yet that could fail
        std::fprintf(stderr, "%s: %s\n", path.c_str(), error.what());
        std::exit(EXIT_FAILURE);
    }
    return cases;
}

template <class T>
TestCaseDesc CreateTestCaseDesc(const T &param, const OpFuncArgs *args) {
    const nlohmann::json &testCase = param.test_data_;
    TestCaseDesc desc;
    desc.inputTensors = openpto::detail::DeclareTensors(testCase.at("input_tensors"));
    desc.outputTensors = openpto::detail::DeclareTensors(testCase.at("output_tensors"));
    desc.args = args;
    desc.opFunc = param.opFunc_;
    desc.testData = testCase;
    desc.golden = openpto::detail::GoldenOf(testCase.at("operation").get<std::string>());
    return desc;
}

class TestExecutor {
public:
    static void runTest(const TestCaseDesc &desc) {
        using namespace openpto;
        const nlohmann::json &testCase = desc.testData;
        SCOPED_TRACE("case " + testCase.value("case_name", "without a name"));
        ASSERT_TRUE(desc.golden) << "there is no host computation for this operation: set TestCaseDesc::golden";
        bool isScatter = testCase.at("operation") == "ScatterUpdate";
        std::vector<Tensor> inputs = desc.inputTensors, outputs = desc.outputTensors;

        std::mt19937_64 random(std::hash<std::string>()(testCase.dump()));
        std::vector<HostTensor> initial, expected;
        for (size_t k = 0; k < inputs.size(); ++k) {
            const nlohmann::json &description = testCase.at("input_tensors").at(k);
            initial.push_back(detail::Zeroed(description, inputs[k]));
            detail::Draw(initial[k], description.at("data_range"), isScatter && k == 1, random);
        }
        for (size_t k = 0; k < outputs.size(); ++k) {
            expected.push_back(detail::Zeroed(testCase.at("output_tensors").at(k), outputs[k]));
        }

        desc.opFunc(inputs, outputs, desc.args);
        Kernel kernel = Kernel::Last();

        // Inputs and outputs are numbered in one row, and each has the memory of its owner.
        std::vector<HostTensor> memory = initial;
        memory.insert(memory.end(), expected.begin(), expected.end());
        std::vector<size_t> owners(memory.size()), passed = Positions(kernel, inputs, outputs);
        std::iota(owners.begin(), owners.end(), 0);
        for (size_t k = 0; k < passed.size(); ++k) {
            owners.at(passed[k]) = passed[kernel.Parameters()[k].sharesWith];
        }
        for (auto [output, input] : desc.args ? desc.args->inplaceInfo : decltype(desc.args->inplaceInfo)()) {
            ASSERT_TRUE(output < outputs.size() && input < inputs.size()) << "inplaceInfo names no tensor";
            owners[inputs.size() + output] = input;
        }
        for (size_t k = 0; k < outputs.size(); ++k) {
            ASSERT_EQ(expected[k].bytes.size(), memory[owners[inputs.size() + k]].bytes.size()) << "in output " << k;
            expected[k].bytes = memory[owners[inputs.size() + k]].bytes;
        }

        std::vector<Buffer> buffers;
        for (size_t position : passed) {
            buffers.emplace_back(memory[owners[position]].bytes, memory[position].shape);
        }
        kernel.Run(buffers);

        desc.golden(initial, expected);
        for (size_t k = 0; k < outputs.size(); ++k) {
            HostTensor actual = expected[k];
            actual.bytes = memory[owners[inputs.size() + k]].bytes;
            detail::ExpectClose(actual, expected[k], isScatter, "output " + std::to_string(k));
        }
    }

private:
    // Which tensor each parameter is. A copy of one stands for the tensor in its place.
    static std::vector<size_t> Positions(const openpto::Kernel &kernel, const std::vector<Tensor> &inputs,
                                         const std::vector<Tensor> &outputs) {
        std::map<int64_t, size_t> byId;
        for (size_t k = 0; k < inputs.size() + outputs.size(); ++k) {
            byId[(k < inputs.size() ? inputs[k] : outputs[k - inputs.size()]).Id()] = k;
        }
        std::vector<size_t> positions;
        for (const openpto::Parameter &parameter : kernel.Parameters()) {
            positions.push_back(byId.count(parameter.id) ? byId[parameter.id] : positions.size());
        }
        return positions;
    }
};

} // namespace tile_fwk::test_operation
