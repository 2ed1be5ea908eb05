// The plain matrix product, with which cuBLAS's is compared.
#include "common.cuh"

// One thread per element of the result, which goes to `out` or, if that is null, to `sums`.
KERNEL void matmul(const real *a, const real *b, real *out, float *sums, int rows, int columns,
                   int inner, int transpose_a, int transpose_b) {
    long at = thread_index(), r = at / columns, c = at % columns;
    if (r >= rows) return;
    float sum = 0.f;
    for (long k = 0; k < inner; k++)
        sum += a[transpose_a ? k * rows + r : r * inner + k] * b[transpose_b ? c * inner + k : k * columns + c];
    if (out) out[at] = sum;
    else sums[at] = sum;
}

// One thread per element of `out`.
KERNEL void transpose(const real *x, real *out, int rows, int columns) {
    long at = thread_index();
    if (at < (long)rows * columns) out[at] = x[at % rows * columns + at / rows];
}
