// Records a softmax, runs it on this program's memory, and checks the result.
#include <cstdio>

#include "kernels.h"

int main() try {
    const size_t rows = 100, columns = 256;
    std::vector<float> x(rows * columns), out(x.size());
    for (size_t k = 0; k < x.size(); ++k) {
        x[k] = std::sin(static_cast<float>(k));
    }

    openpto::Kernel softmax = RecordSoftmax(columns);
    softmax.Run({x, out}); // the number of rows follows from the sizes

    int wrong = 0;
    for (size_t start = 0; start < x.size(); start += columns) {
        double total = 0;
        for (size_t k = start; k < start + columns; ++k) {
            total += std::exp(x[k]);
        }
        for (size_t k = start; k < start + columns; ++k) {
            wrong += !(std::fabs(out[k] - std::exp(x[k]) / total) < 1e-7);
        }
    }
    std::printf("%d of %zu values are wrong\n", wrong, out.size());
    return wrong != 0;
} catch (const Error &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
}
