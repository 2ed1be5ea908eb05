// Shared by the CUDA kernels. Every launch is a line of blocks of BLOCK threads. Sums run in a
// fixed order, with no atomics, so that a step gives the same bits each time.
#pragma once

// hpcdl reads each KERNEL's parameter types from its definition.
#define KERNEL extern "C" __global__

constexpr int BLOCK = 256, WARP = 32, WARPS = BLOCK / WARP;
constexpr unsigned ALL_LANES = 0xffffffff;

__device__ inline long thread_index() { return (long)blockIdx.x * BLOCK + threadIdx.x; }
__device__ inline int lane_index() { return threadIdx.x % WARP; }
__device__ inline int warp_index() { return threadIdx.x / WARP; }

// Written with comparisons that let NaN through, which fminf and fmaxf do not.
__device__ inline float bounded(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

__device__ inline float warp_sum(float x) {
    for (int step = WARP / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

__device__ inline float warp_max(float x) {
    for (int step = WARP / 2; step > 0; step /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Gives every thread the sum over the threads of its block that have the same lane.
__device__ inline float sum_across_warps(float x) {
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

__device__ inline double column_total(const float *partials, int column, int columns, int slices) {
    double total = 0;
    for (long slice = 0; slice < slices; slice++) total += partials[slice * columns + column];
    return total;
}

// In the order of hpcdl.backends.base.ACTIVATIONS.
enum { LINEAR, RELU, LEAKY, TANH, LOGISTIC };

__device__ inline float activate(int activation, float x) {
    switch (activation) {
        case RELU: return x < 0.f ? 0.f : x;
        case LEAKY: return x < 0.f ? 0.1f * x : x;
        case TANH: return tanhf(x);
        case LOGISTIC: return 1.f / (1.f + expf(-x));
        default: return x;
    }
}

// The activation's derivative, from its output.
__device__ inline float slope(int activation, float y) {
    switch (activation) {
        case RELU: return y > 0.f ? 1.f : 0.f;
        case LEAKY: return y > 0.f ? 1.f : 0.1f;
        case TANH: return 1.f - y * y;
        case LOGISTIC: return y * (1.f - y);
        default: return 1.f;
    }
}
