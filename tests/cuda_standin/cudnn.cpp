// The part of cuDNN that hpcdl calls: convolutions, channels last.
#include <cudnn.h>

#include <vector>

#include "library.h"

using namespace standin;

struct cudnnContext {
    CUstream stream;
};

struct cudnnTensorStruct {
    cudnnDataType_t type;
    long n, c, h, w;
    long size() const { return n * c * h * w; }
};

struct cudnnFilterStruct : cudnnTensorStruct {};

struct cudnnConvolutionStruct {
    int top, left, stride_y, stride_x;
    cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace {

enum { X, W, Y };
constexpr int ALGORITHM = 1;
constexpr size_t WORKSPACE_BYTES = 1000;

cudnnStatus_t valid_if(bool condition) { return condition ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM; }

cudnnStatus_t describe(cudnnTensorStruct *target, cudnnTensorFormat_t format, cudnnTensorStruct given) {
    *target = given;
    return valid_if(format == CUDNN_TENSOR_NHWC && (given.type == CUDNN_DATA_FLOAT || given.type == CUDNN_DATA_BFLOAT16));
}

// The first guess failed and the second is not repeatable, so the caller must take the third.
template <class Performance>
cudnnStatus_t guess(int room, int *count, Performance *guesses) {
    using Algorithm = decltype(guesses->algo);
    if (room < (*count = 3)) return valid_if(false);
    guesses[0] = {Algorithm(2), CUDNN_STATUS_NOT_SUPPORTED, -1, 0, CUDNN_DETERMINISTIC};
    guesses[1] = {Algorithm(0), CUDNN_STATUS_SUCCESS, -1, 0, CUDNN_NON_DETERMINISTIC};
    guesses[2] = {Algorithm(ALGORITHM), CUDNN_STATUS_SUCCESS, -1, 0, CUDNN_DETERMINISTIC};
    return CUDNN_STATUS_SUCCESS;
}

struct Operand : cudnnTensorStruct {
    const void *values;
};

// Each direction sums the same products, into the operand `result`.
cudnnStatus_t convolve(const char *function, cudnnHandle_t handle, int result, Operand x, Operand w, Operand y,
                       cudnnConvolutionStruct moves, int algorithm, void *workspace, size_t bytes,
                       const void *alpha, const void *beta) {
    if (is_named("STANDIN_REFUSES", function)) return CUDNN_STATUS_NOT_SUPPORTED;
    bool halves = x.type == CUDNN_DATA_BFLOAT16, tf32 = !halves && moves.math != CUDNN_FMA_MATH;
    Operand operands[] = {x, w, y};
    Numbers numbers[3];
    for (int role : {X, W, Y}) {
        numbers[role] = {operands[role].values, halves, tf32};
        if (operands[role].type != x.type || !numbers[role].holds(operands[role].size())) return valid_if(false);
    }
    if (x.n != y.n || x.c != w.c || w.n != y.c || y.h != (x.h + 2 * moves.top - w.h) / moves.stride_y + 1 ||
        y.w != (x.w + 2 * moves.left - w.w) / moves.stride_x + 1 || algorithm != ALGORITHM ||
        bytes < WORKSPACE_BYTES || !is_device_memory(workspace, bytes) || *(const float *)beta)
        return valid_if(false);
    float scale = *(const float *)alpha + is_named("STANDIN_WRONG", function);
    auto work = [=] {
        std::vector<float> sums(operands[result].size());
        int first = (result + 1) % 3, second = (result + 2) % 3;
        for (long out = 0; out < y.size(); out++)
            for (long pixel = out / y.c, tap = 0; tap < w.h * w.w; tap++) {
                long row = pixel / y.w % y.h * moves.stride_y - moves.top + tap / w.w;
                long column = pixel % y.w * moves.stride_x - moves.left + tap % w.w;
                for (long c = 0; c < x.c && 0 <= row && row < x.h && 0 <= column && column < x.w; c++) {
                    long at[] = {((pixel / y.w / y.h * x.h + row) * x.w + column) * x.c + c,
                                 (out % y.c * w.h * w.w + tap) * w.c + c, out};
                    sums[at[result]] += numbers[first][at[first]] * numbers[second][at[second]];
                }
            }
        for (size_t i = 0; i < sums.size(); i++) numbers[result].set(i, scale * sums[i]);
    };
    return enqueue(handle->stream, work) ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

}  // namespace

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return number_from_environment("STANDIN_CUDNN_CUDA", CUDA_VERSION); }

#define LIFETIME(Kind, Type)                                                     \
    cudnnStatus_t cudnnCreate##Kind(Type **made) { return valid_if(*made = new Type{}); } \
    cudnnStatus_t cudnnDestroy##Kind(Type *made) { return delete made, CUDNN_STATUS_SUCCESS; }

LIFETIME(, cudnnContext)
LIFETIME(TensorDescriptor, cudnnTensorStruct)
LIFETIME(FilterDescriptor, cudnnFilterStruct)
LIFETIME(ConvolutionDescriptor, cudnnConvolutionStruct)

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) { return valid_if(handle->stream = stream); }

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
    return describe(tensor, format, {type, n, c, h, w});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
    return describe(filter, format, {type, k, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t moves, int pad_h, int pad_w, int u,
                                              int v, int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode, cudnnDataType_t compute) {
    *moves = {pad_h, pad_w, u, v};
    return valid_if(dilation_h == 1 && dilation_w == 1 && mode == CUDNN_CROSS_CORRELATION && compute == CUDNN_DATA_FLOAT);
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t moves, cudnnMathType_t math) {
    moves->math = math;
    return valid_if(math == CUDNN_TENSOR_OP_MATH || math == CUDNN_FMA_MATH);
}

// `a` and `b` are a direction's inputs and `c` its output. The last arguments say which is x, w and y.
#define DIRECTION(Name, Short, A, B, C, RESULT, x, w, y)                                                     \
    cudnnStatus_t cudnnGetConvolution##Name##Algorithm_v7(cudnnHandle_t, A *, B *, cudnnConvolutionStruct *, \
            C *, int room, int *count, cudnnConvolution##Short##AlgoPerf_t *guesses) {                       \
        return guess(room, count, guesses);                                                                  \
    }                                                                                                        \
    cudnnStatus_t cudnnGetConvolution##Name##WorkspaceSize(cudnnHandle_t, A *, B *, cudnnConvolutionStruct *, \
            C *, cudnnConvolution##Short##Algo_t, size_t *bytes) {                                           \
        return valid_if(*bytes = WORKSPACE_BYTES);                                                           \
    }                                                                                                        \
    cudnnStatus_t cudnnConvolution##Name(cudnnHandle_t handle, const void *alpha, A *a, const void *a_values, \
            B *b, const void *b_values, cudnnConvolutionStruct *moves, cudnnConvolution##Short##Algo_t algorithm, \
            void *workspace, size_t bytes, const void *beta, C *c, void *c_values) {                         \
        return convolve(__func__, handle, RESULT, {*x, x##_values}, {*w, w##_values}, {*y, y##_values},      \
                        *moves, algorithm, workspace, bytes, alpha, beta);                                   \
    }

DIRECTION(Forward, Fwd, cudnnTensorStruct, cudnnFilterStruct, cudnnTensorStruct, Y, a, b, c)
DIRECTION(BackwardData, BwdData, cudnnFilterStruct, cudnnTensorStruct, cudnnTensorStruct, X, c, a, b)
DIRECTION(BackwardFilter, BwdFilter, cudnnTensorStruct, cudnnTensorStruct, cudnnFilterStruct, W, a, c, b)
