// The part of cuBLAS that hpcdl calls. Matrices are column-major.
#include <cublas_v2.h>

#include "library.h"

using namespace standin;

struct cublasContext {
    CUstream stream = nullptr;
};

namespace {

struct Matrix {
    Numbers numbers;
    bool transposed;
    long rows, columns, stride;  // rows and columns after transposing

    long index(long row, long column) const { return transposed ? column + row * stride : row + column * stride; }
    float at(long row, long column) const { return numbers[index(row, column)]; }

    bool is_valid() const {
        return stride >= (transposed ? columns : rows) && numbers.holds(index(rows - 1, columns - 1) + 1);
    }
};

cublasStatus_t valid_if(bool condition) { return condition ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE; }

}  // namespace

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : CUBLAS_VER_MINOR;
    return valid_if(type != PATCH_LEVEL);
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) { return valid_if(*handle = new cublasContext); }

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return valid_if(handle->stream = stream); }

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
    return valid_if(mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t, void *memory, size_t bytes) {
    return valid_if(is_device_memory(memory, bytes) && size_t(memory) % 256 == 0);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form,
                            int m, int n, int k, const void *alpha, const void *a_values,
                            cudaDataType a_type, int a_stride, const void *b_values,
                            cudaDataType b_type, int b_stride, const void *beta, void *c_values,
                            cudaDataType c_type, int c_stride, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
    bool halves = a_type == CUDA_R_16BF, tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 && !halves;
    if (a_type != b_type || (!halves && a_type != CUDA_R_32F) || (c_type != a_type && c_type != CUDA_R_32F) ||
        (compute != CUBLAS_COMPUTE_32F && !tf32) || algorithm != CUBLAS_GEMM_DEFAULT ||
        is_named("STANDIN_REFUSES", __func__))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    Matrix a{{a_values, halves, tf32}, a_form == CUBLAS_OP_T, m, k, a_stride};
    Matrix b{{b_values, halves, tf32}, b_form == CUBLAS_OP_T, k, n, b_stride};
    Matrix c{{c_values, c_type == CUDA_R_16BF}, false, m, n, c_stride};
    if (!a.is_valid() || !b.is_valid() || !c.is_valid() || *(const float *)beta) return valid_if(false);
    float scale = *(const float *)alpha + is_named("STANDIN_WRONG", __func__);
    auto multiply = [=] {
        for (long column = 0; column < n; column++)
            for (long row = 0; row < m; row++) {
                float sum = 0;
                for (long i = 0; i < k; i++) sum += a.at(row, i) * b.at(i, column);
                c.numbers.set(c.index(row, column), scale * sum);
            }
    };
    return enqueue(handle->stream, multiply) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n, int k,
    const void *alpha, const void *a, cudaDataType a_type, int a_stride, long long a_step, const void *b,
    cudaDataType b_type, int b_stride, long long b_step, const void *beta, void *c, cudaDataType c_type,
    int c_stride, long long c_step, int count, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    auto at = [](const void *x, cudaDataType type, long offset) { return (char *)x + offset * (type == CUDA_R_16BF ? 2 : 4); };
    for (long i = 0; i < count; i++)
        if (auto status = cublasGemmEx(handle, a_form, b_form, m, n, k, alpha, at(a, a_type, i * a_step), a_type,
                                       a_stride, at(b, b_type, i * b_step), b_type, b_stride, beta,
                                       at(c, c_type, i * c_step), c_type, c_stride, compute, algorithm))
            return status;
    return valid_if(count > 0);
}
