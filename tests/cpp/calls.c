/* Good and bad calls of two exported kernels that double rows of 64 floats. */
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdlib.h>

/* The first header of this ABI version, which lacks the later statuses. */
#define scale scale_v1
#include "scale_v1.h"
#undef scale
#undef OPENPTO_EXPORTED_scale_H

#include "scale.h"
#include "scale_in_place.h"

enum { ROWS = 5001, SIZE = ROWS * 64 };

static int count_threads(void) {
    int count = 0;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) {
        ++count;
    }
    return count;
}

static void *work(void *unused) {
    float *x = malloc(SIZE * sizeof *x), *out = calloc(SIZE, sizeof *out);
    for (int k = 0; k < SIZE; ++k) {
        x[k] = k;
    }
    assert(scale(x, ROWS, out, ROWS, 3) == OPENPTO_OK);
    assert(scale_in_place(out, ROWS, out, ROWS, 0) == OPENPTO_OK);
    assert(scale(x, ROWS, out, 1, 3) == OPENPTO_OUT_OF_RANGE); /* writes just the one row */
    assert(scale(x, 16, out, 1, 3) == OPENPTO_OK);             /* a tile may overhang */
    for (int k = 0; k < SIZE; ++k) {
        assert(out[k] == (k < 64 ? 2 : 4) * x[k]);
    }
    return unused;
}

static void flush_subnormals(int on) {
#ifdef __aarch64__
    __builtin_aarch64_set_fpcr(on << 24);
#else
    __builtin_ia32_ldmxcsr(0x1F80 | on << 15);
#endif
}

/* The workers exist already, so they cannot merely inherit the mode. */
static void check_float_mode(void) {
    static int32_t x[SIZE], out[SIZE];
    for (int k = 0; k < SIZE; ++k) {
        x[k] = 1;
    }
    for (int round = 1; round <= 20; ++round) {
        flush_subnormals(round % 2);
        assert(scale((float *)x, ROWS, (float *)out, ROWS, 3) == OPENPTO_OK);
        for (int k = 0; k < SIZE; ++k) {
            assert(out[k] == (round % 2 ? 0 : 2));
        }
    }
}

int main(void) {
    static float x[128] = {1}, out[128];
    assert(OPENPTO_ABI_VERSION == 1);
    assert(scale(NULL, 1, out, 1, 0) == OPENPTO_BAD_ARGUMENT);
    assert(scale((float *)((char *)x + 1), 1, out, 1, 0) == OPENPTO_BAD_ARGUMENT);
    assert(scale(x, -1, out, 1, 0) == OPENPTO_BAD_ARGUMENT);
    assert(scale(x, INT64_MAX, out, 1, 0) == OPENPTO_BAD_ARGUMENT);
    assert(scale(x, 1, out, 1, -1) == OPENPTO_BAD_ARGUMENT);
    assert(scale(x, 1, x + 8, 1, 0) == OPENPTO_OVERLAP);
    assert(scale_in_place(x, 1, out, 1, 0) == OPENPTO_OVERLAP);
    assert(scale(NULL, 0, NULL, 0, 0) == OPENPTO_OK);
    assert(x[0] == 1 && x[8] == 0 && out[0] == 0);

    int before = count_threads();
    work(NULL);
    assert(count_threads() >= before + 2);
    check_float_mode();

    pthread_t callers[4];
    for (int k = 0; k < 4; ++k) {
        pthread_create(&callers[k], NULL, work, NULL);
    }
    for (int k = 0; k < 4; ++k) {
        pthread_join(callers[k], NULL);
    }
    return 0;
}
