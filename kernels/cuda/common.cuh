// Shared by the CUDA kernels. Every launch is a line of blocks of BLOCK threads. Sums run in a
// fixed order, with no atomics, so that a step gives the same bits each time.
#pragma once

// hpcdl reads each KERNEL's parameter types from its definition.
#define KERNEL extern "C" __global__
#define INLINE __device__ inline

#ifndef INFINITY  // NVRTC has no C library
#define INFINITY __int_as_float(0x7f800000)
#endif

#include "../shared.h"

#ifdef BFLOAT16  // CUDA's own type would need its headers at run time
struct real {
    unsigned short bits;
    real() = default;
    __device__ real(float x) : bits(to_bfloat16(x)) {}
    __device__ operator float() const { return from_bfloat16(bits); }
};
#else
typedef float real;
#endif

INLINE float rounded(float x) { return real(x); }

// Neighbours that one instruction loads or stores.
template <class T>
struct alignas(4 * sizeof(T)) Four {
    T at[4];
};

template <class T>
INLINE Four<T> load_four(const T *x) { return *reinterpret_cast<const Four<T> *>(x); }

template <class T>
INLINE void store_four(T *x, Four<T> values) { *reinterpret_cast<Four<T> *>(x) = values; }

constexpr int BLOCK = 256, WARP = 32, WARPS = BLOCK / WARP;
constexpr unsigned ALL_LANES = 0xffffffff;

INLINE long thread_index() { return (long)blockIdx.x * BLOCK + threadIdx.x; }
INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int warp_index() { return threadIdx.x / WARP; }

INLINE float warp_sum(float x) {
    for (int step = WARP / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

INLINE float warp_max(float x) {
    for (int step = WARP / 2; step > 0; step /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Of one row, which a whole warp reads together.
struct LogSoftmax {
    float top, log_sum;

    __device__ LogSoftmax(const float *scores, int columns) : top(scores[0]) {
        for (int c = lane_index(); c < columns; c += WARP) top = fmaxf(top, scores[c]);
        top = warp_max(top);
        float sum = 0.f;
        for (int c = lane_index(); c < columns; c += WARP) sum += expf(scores[c] - top);
        log_sum = logf(warp_sum(sum));
    }

    __device__ float operator()(float score) const { return score - top - log_sum; }
};

// Gives every thread the sum over the threads of its block that have the same lane.
INLINE float sum_across_warps(float x) {
    __shared__ float parts[WARPS][WARP];
    __syncthreads();  // an earlier call may still be reading
    parts[warp_index()][lane_index()] = x;
    __syncthreads();
    float sum = 0.f;
    for (int warp = 0; warp < WARPS; warp++) sum += parts[warp][lane_index()];
    return sum;
}

// Column sums take two launches. In the first, a block owns WARP columns of one of `slices`
// interleaved sets of rows, so that reads coalesce and a tall matrix still fills the device. It
// stores a partial sum per column. The second launch adds up the slices.
struct ColumnWalk {
    int column, slice, first_row, row_step;

    __device__ explicit ColumnWalk(int slices)
        : column(blockIdx.x / slices * WARP + lane_index()),
          slice(blockIdx.x % slices),
          first_row(slice * WARPS + warp_index()),
          row_step(slices * WARPS) {}

    // All threads of the block must call this.
    __device__ void store(float sum, float *partials, int columns) const {
        sum = sum_across_warps(sum);
        if (warp_index() == 0 && column < columns) partials[(long)slice * columns + column] = sum;
    }
};

INLINE double column_total(const float *partials, int column, int columns, int slices) {
    double total = 0;
    for (long slice = 0; slice < slices; slice++) total += partials[slice * columns + column];
    return total;
}

// An element's place in an array of [image][y][x][channel].
struct Pixel {
    int channel, x, y;
    long image;

    __device__ Pixel(long at, int height, int width, int channels)
        : channel(at % channels),
          x(at / channels % width),
          y(at / channels / width % height),
          image(at / channels / width / height) {}
};

// Calls visit(output pixel's index, place in the window) for each window that covers an input.
template <class Visit>
INLINE void for_windows_over(Pixel in, Window w, Visit visit) {
    for (int ky = (in.y + w.top) % w.stride_y; ky < w.kernel_height; ky += w.stride_y)
        for (int kx = (in.x + w.left) % w.stride_x; kx < w.kernel_width; kx += w.stride_x) {
            int y = (in.y + w.top - ky) / w.stride_y, x = (in.x + w.left - kx) / w.stride_x;
            if (0 <= y && y < w.out_height && 0 <= x && x < w.out_width)
                visit((in.image * w.out_height + y) * w.out_width + x, ky * w.kernel_width + kx);
        }
}

INLINE float logistic(float x) { return 1.f / (1.f + expf(-x)); }

INLINE float activate(int activation, float x) {
    switch (activation) {
        case RELU: return x < 0.f ? 0.f : x;
        case LEAKY: return x < 0.f ? 0.1f * x : x;
        case TANH: return tanhf(x);
        case LOGISTIC: return logistic(x);
        default: return x;
    }
}
