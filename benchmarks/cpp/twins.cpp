// The kernels of examples/cpp behind a C interface, so that twins.py can call them on its tensors.
#include <cstdio>

#include "kernels.h"

static std::vector<openpto::Kernel> kernels;

extern "C" int record(const char *name, const int64_t *n) try {
    std::string which = name;
    kernels.push_back(which == "softmax"       ? RecordSoftmax(n[0])
                      : which == "matmul_fp32" ? RecordMatmul(n[0], n[1])
                                               : RecordPagedAttention(n[0], {n[1], n[2], n[3], n[4]}, n[5]));
    return static_cast<int>(kernels.size()) - 1;
} catch (const Error &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return -1;
}

// Gives 0, or -1 after an error.
extern "C" int run(int kernel, unsigned char **data, const int64_t *bytes, int threads) try {
    std::vector<openpto::Buffer> buffers;
    for (size_t k = 0; k < kernels.at(kernel).Parameters().size(); ++k) {
        buffers.emplace_back(data[k], bytes[k]);
    }
    kernels[kernel].Run(buffers, threads);
    return 0;
} catch (const Error &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return -1;
}
