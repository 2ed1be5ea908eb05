// Products for the kernels that loop over them. They use the BLAS that NumPy has loaded, so that
// there is one library and one pool of threads.
#include "common.h"

enum { ROW_MAJOR = 101, NO_TRANSPOSE = 111, TRANSPOSE = 112 };

#define SGEMM(Int) \
    void (*)(int, int, int, Int, Int, Int, float, const float *, Int, const float *, Int, float, float *, Int)

static intptr_t sgemm;
static int has_long_sizes;

KERNEL void use_blas(long cblas_sgemm, int long_sizes) {
    sgemm = cblas_sgemm;
    has_long_sizes = long_sizes;
}

void multiply(const float *a, int a_form, const float *b, int b_form, float *c, int rows,
              int columns, int inner, float kept) {
#define ARGUMENTS                                                                             \
    ROW_MAJOR, a_form ? TRANSPOSE : NO_TRANSPOSE, b_form ? TRANSPOSE : NO_TRANSPOSE, rows,    \
        columns, inner, 1.f, a, a_form ? rows : inner, b, b_form ? inner : columns, kept, c, \
        columns
    if (has_long_sizes) ((SGEMM(int64_t))sgemm)(ARGUMENTS);
    else ((SGEMM(int32_t))sgemm)(ARGUMENTS);
}
