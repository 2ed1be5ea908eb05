// The part of cuBLAS that hpcdl calls. Matrices are column-major.
#include <cmath>

#include "driver.h"

using namespace standin;

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 7, EXECUTION_FAILED = 13 };

struct Handle {
    CUstream stream = nullptr;
    bool tf32 = false;
};

float to_tf32(float x) {
    int exponent;
    float fraction = std::frexp(x, &exponent);
    return std::ldexp(std::round(fraction * 2048), exponent - 11);
}

struct Matrix {
    const float *values;
    bool transposed;
    long rows, columns, stride;  // rows and columns after transposing

    float at(long row, long column) const {
        return transposed ? values[column + row * stride] : values[row + column * stride];
    }

    bool is_valid() const {
        long along = transposed ? columns : rows, across = transposed ? rows : columns;
        return stride >= along && is_device_memory(values, ((across - 1) * stride + along) * 4);
    }
};

}  // namespace

extern "C" {

int cublasCreate_v2(Handle **handle) {
    *handle = new Handle;
    return SUCCESS;
}

int cublasDestroy_v2(Handle *handle) {
    delete handle;
    return SUCCESS;
}

int cublasSetStream_v2(Handle *handle, CUstream stream) {
    handle->stream = stream;
    return SUCCESS;
}

int cublasSetMathMode(Handle *handle, int mode) {
    handle->tf32 = mode == 3;
    return mode == 0 || mode == 3 ? SUCCESS : INVALID_VALUE;
}

int cublasSetWorkspace_v2(Handle *, void *memory, size_t bytes) {
    return is_device_memory(memory, bytes) ? SUCCESS : INVALID_VALUE;
}

int cublasSgemm_v2(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k,
                   const float *alpha, const float *a_values, int a_stride, const float *b_values,
                   int b_stride, const float *beta, float *c, int c_stride) {
    Matrix a{a_values, transpose_a != 0, m, k, a_stride}, b{b_values, transpose_b != 0, k, n, b_stride};
    if (!a.is_valid() || !b.is_valid() || !Matrix{c, false, m, n, c_stride}.is_valid())
        return INVALID_VALUE;
    auto multiply = [=, scale = *alpha, kept = *beta, tf32 = handle->tf32] {
        for (long column = 0; column < n; column++)
            for (long row = 0; row < m; row++) {
                float sum = 0, &result = c[row + column * c_stride];
                for (long i = 0; i < k; i++) {
                    float left = a.at(row, i), right = b.at(i, column);
                    sum += tf32 ? to_tf32(left) * to_tf32(right) : left * right;
                }
                result = scale * sum + (kept ? kept * result : 0);
            }
    };
    return enqueue(handle->stream, multiply) ? EXECUTION_FAILED : SUCCESS;
}
}
